"""Extraction of a zip archive into the cache, where it is listed like any other directory."""

import hashlib
import os
import re
import shutil
import stat
import zipfile
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from toughen.core.atomic_files import PathLike, create_cache_directory
from toughen.core.errors import ToughenError, format_truncated_list
from toughen.core.progress import logger, track_progress

MAX_UNPACKED_BYTES = 16 * 2**30
MAX_MEMBER_COUNT = 1_000_000
# Above MIN_BYTES_FOR_RATIO_LIMIT, the unpacked size is also limited to this multiple of the archive's size.
MAX_COMPRESSION_RATIO, MIN_BYTES_FOR_RATIO_LIMIT = 100, 2**28
# It lies beside the extracted directory, identifies the archive's content, and is written last.
_SIGNATURE_FILE = ".toughen-archive"
# zipfile bounds the output of one read only for these methods.
_COMPRESSION_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_ENCRYPTED_FLAG, _UTF8_FLAG = 0x1, 0x800
_MANUAL_FIX = "Unpack it yourself, and pass the directory"


def is_archive(path: PathLike) -> bool:
    """Return whether `path` is an existing file with the extension `.zip`."""
    return Path(path).suffix.lower() == ".zip" and os.path.isfile(path)


def resolve_archive_path(path: PathLike) -> Path:
    """Extract the archive that a path names or passes through, unless the cache has its current content.

    Args:
        path: Any path, such as "photos", "photos.zip" or "photos.zip/labels.csv".

    Returns:
        The corresponding path in the cache, or `path` itself if it involves no archive.

    Raises:
        ToughenError: The archive is damaged, encrypted, over a limit, or has a member path that leaves it.
    """
    path = Path(path)
    for candidate in (path, *path.parents):
        if is_archive(candidate):
            return _extract_to_cache(candidate) / path.relative_to(candidate)
    return path


def find_archive_root(path: Path) -> Path | None:
    """Return the absolute directory of the extracted archive that contains `path`, or None outside any archive."""
    path = Path(os.path.abspath(path))
    return next((root for root in (path, *path.parents) if os.path.isfile(root.parent / _SIGNATURE_FILE)), None)


def _extract_to_cache(archive_path: Path) -> Path:
    # The key is the path, so that a new version of an archive replaces the old one, including its deleted files.
    key = hashlib.sha256(os.fsencode(archive_path.resolve())).hexdigest()[:12]
    entry_directory = create_cache_directory("archives") / key
    root = entry_directory / (archive_path.stem.strip(". ") or "data")
    signature_path = entry_directory / _SIGNATURE_FILE
    with FileLock(entry_directory.with_suffix(".lock")), _open_archive(archive_path) as archive:
        member_by_path = _list_members(archive, archive_path)
        checksums = [(member.filename, member.file_size, member.CRC) for member in member_by_path.values()]
        signature = hashlib.sha256(ascii(checksums).encode()).hexdigest()
        is_cached = signature_path.is_file() and signature_path.read_text() == signature
        # A cache cleaner may have deleted some of the files.
        if is_cached and root.is_dir() and all((root / path).exists() for path in member_by_path):
            return root
        shutil.rmtree(entry_directory, ignore_errors=True)
        root.mkdir(parents=True)
        try:
            _extract_members(archive, member_by_path, root)
        except Exception as error:  # zipfile and zlib raise several exception types on damaged data.
            shutil.rmtree(entry_directory, ignore_errors=True)
            if isinstance(error, OSError) and error.errno and not isinstance(error, FileExistsError):
                fix = "If the disk is full, free space or set TOUGHEN_CACHE to a directory on another disk"
            else:
                fix = "It is damaged or has two members of one name. Download or create it again"
            raise ToughenError(f"Cannot unpack {archive_path} ({error}). {fix}.") from error
        signature_path.write_text(signature)
    logger.info(f"Unpacked {archive_path} into {root}.")
    return root


def _open_archive(archive_path: Path) -> zipfile.ZipFile:
    try:
        return zipfile.ZipFile(archive_path)
    except (zipfile.BadZipFile, OSError, ValueError, NotImplementedError) as error:
        raise ToughenError(f"Cannot read {archive_path} as a zip ({error}). Download or create it again.") from error


def _list_members(archive: zipfile.ZipFile, archive_path: Path) -> dict[str, zipfile.ZipInfo]:
    """Validate the central directory, and return the members to extract by relative path."""
    members = archive.infolist()
    # zipfile reads no more of a member than its declared size.
    unpacked_bytes = sum(member.file_size for member in members)
    ratio_limit = max(MIN_BYTES_FOR_RATIO_LIMIT, MAX_COMPRESSION_RATIO * archive_path.stat().st_size)
    if unpacked_bytes > min(MAX_UNPACKED_BYTES, ratio_limit) or len(members) > MAX_MEMBER_COUNT:
        raise ToughenError(
            f"{archive_path} unpacks to {unpacked_bytes / 2**30:,.1f} GiB in {len(members):,} files. The limit is "
            f"{MAX_UNPACKED_BYTES // 2**30} GiB, {MAX_COMPRESSION_RATIO} times the archive's size and "
            f"{MAX_MEMBER_COUNT:,} files. If you trust it, unpack it yourself and pass the directory."
        )
    member_by_path, link_names = {}, []
    for member in members:
        name = _decode_member_name(member)
        components = [component for component in name.split("/") if component not in ("", ".")]
        # Windows ignores trailing dots and spaces, and a drive letter restarts a path at any component.
        if name.startswith("/") or any(re.fullmatch(r"\.\.[. ]*|[a-zA-Z]:.*", component) for component in components):
            raise ToughenError(f"{archive_path} has a path that leaves the archive: {name!r}. Create it again.")
        if member.flag_bits & _ENCRYPTED_FLAG:
            raise ToughenError(f"{archive_path} is encrypted. {_MANUAL_FIX}.")
        if member.compress_type not in _COMPRESSION_METHODS:
            raise ToughenError(f"{archive_path} uses a compression method other than Deflate. {_MANUAL_FIX}.")
        if stat.S_ISLNK(member.external_attr >> 16):
            link_names.append(name)
        elif components:
            relative_path = "/".join(components) + ("/" if name.endswith("/") else "")
            member_by_path[relative_path] = member
    if link_names:
        logger.warning(f"Left out of {archive_path}, as they are symbolic links: {format_truncated_list(link_names)}.")
    return member_by_path


def _decode_member_name(member: zipfile.ZipInfo) -> str:
    name = member.filename
    if not member.flag_bits & _UTF8_FLAG:
        # macOS and Info-ZIP write UTF-8 without the flag, which zipfile then decodes as CP437.
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return name.replace("\\", "/")


def _extract_members(archive: zipfile.ZipFile, member_by_path: dict[str, zipfile.ZipInfo], root: Path) -> None:
    for relative_path, member in track_progress(member_by_path.items(), "Unpacking", len(member_by_path)):
        path = root / relative_path
        if relative_path.endswith("/"):
            path.mkdir(parents=True, exist_ok=True)
            continue
        path.parent.mkdir(parents=True, exist_ok=True)
        with archive.open(member) as source, path.open("xb") as target:
            shutil.copyfileobj(source, target)
