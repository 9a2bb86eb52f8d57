"""Atomic file writes: a crash or a full disk never leaves a partial file, or a mixture of two sets of files."""

import json
import os
import tempfile
import uuid
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import platformdirs

from toughen.core.errors import ToughenError

PathLike = str | os.PathLike[str]

PARTIAL_PREFIX = ".partial-"
# Exists from the commit point of `write_files_atomically` until all of its files are in place.
JOURNAL_FILE = ".toughen.journal"


def write_atomically(path: Path, content: bytes | Iterable[bytes], sync: bool = True) -> None:
    """Write a file so that it holds either all of the new content or its previous content.

    Args:
        path: The destination. Its directory must exist.
        content: The bytes, or an iterable of chunks.
        sync: Whether to call `fsync`, which extends the guarantee to a power failure, and to delete the temporary
            files of killed writes to `path`. Disable it for bulk writes into a directory that is cleaned as a whole.

    Raises:
        OSError: If the write fails. The error names `path`, not the temporary file.
    """
    temporary_prefix = f"{PARTIAL_PREFIX}{zlib.crc32(os.fsencode(path.name)):08x}-"
    temporary_path = path.with_name(temporary_prefix + uuid.uuid4().hex)
    try:
        with temporary_path.open("xb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
            if sync:
                file.flush()
                os.fsync(file.fileno())
        try:
            temporary_path.replace(path)
        except FileNotFoundError:
            # A concurrent write to `path` has finished and deleted this temporary file. It counts as the later write.
            if not path.exists():
                raise
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        with suppress(OSError):
            temporary_path.unlink()
    if sync:
        delete_temporary_files(path.parent, temporary_prefix)


def delete_temporary_files(directory: Path, prefix: str) -> None:
    """Delete the files in `directory` whose names start with `prefix`, except those that cannot be deleted."""
    for path in directory.glob(f"{prefix}*"):
        with suppress(OSError):  # Windows does not delete a file that another process is writing.
            path.unlink()


def write_files_atomically(
    directory: Path, content_by_name: dict[str, bytes], deleted_names: Iterable[str] = ()
) -> None:
    """Replace and delete several files as one transaction. The caller must be the directory's only writer.

    The new files are staged first. A journal then commits them, so that `replay_journal` can complete the transaction
    if this process is killed.

    Args:
        directory: The existing destination directory.
        content_by_name: The content of each file, by file name. The files are moved into place in this order.
        deleted_names: The names of files to delete, which need not exist.

    Raises:
        OSError: If a write fails. The error names the destination file.
    """
    try:
        for name, content in content_by_name.items():
            try:
                write_atomically(directory / f"{PARTIAL_PREFIX}{name}", content)
            except OSError as error:
                raise OSError(error.errno, error.strerror, str(directory / name)) from error
        write_json(directory / JOURNAL_FILE, {"replace": list(content_by_name), "delete": list(deleted_names)})
    finally:
        if not (directory / JOURNAL_FILE).exists():
            for name in content_by_name:
                (directory / f"{PARTIAL_PREFIX}{name}").unlink(missing_ok=True)
    replay_journal(directory)


def replay_journal(directory: Path) -> None:
    """Complete the committed transaction in `directory`, if there is one. The caller must be its only writer."""
    journal_path = directory / JOURNAL_FILE
    if not journal_path.exists():
        return
    journal = json.loads(journal_path.read_bytes())
    # Only entries of `directory` are touched, because the journal of a run from elsewhere may name any path.
    entry_names = set(os.listdir(directory))
    for name in entry_names.intersection(journal["delete"]):
        (directory / name).unlink()
    for name in journal["replace"]:
        if f"{PARTIAL_PREFIX}{name}" in entry_names:
            (directory / f"{PARTIAL_PREFIX}{name}").replace(directory / name)
    journal_path.unlink()


def create_writable_directory(directory: Path) -> None:
    """Create `directory` if it is missing, and raise an `OSError` that names it unless a file can be created in it."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(directory)) from error


def encode_json(content: Any) -> bytes:
    """Return `content` as indented JSON with a trailing newline."""
    return (json.dumps(content, indent=2) + "\n").encode()


def write_json(path: Path, content: Any) -> None:
    """Write `content` to `path` as indented JSON, atomically."""
    write_atomically(path, encode_json(content))


def get_cache_directory() -> Path:
    """Return `TOUGHEN_CACHE`, or else the platform's user cache directory. It need not exist."""
    return Path(os.environ.get("TOUGHEN_CACHE") or platformdirs.user_cache_dir("toughen"))


def create_cache_directory(*subdirectories: str) -> Path:
    """Create the cache directory, or a directory in it.

    Args:
        subdirectories: The path components below `get_cache_directory()`.

    Returns:
        The directory.

    Raises:
        ToughenError: If the directory cannot be created or written to.
    """
    directory = get_cache_directory().joinpath(*subdirectories)
    try:
        create_writable_directory(directory)
    except OSError as error:
        raise ToughenError(
            f"Cannot write to the cache directory {directory}: {error.strerror}. "
            "Set TOUGHEN_CACHE to a writable directory."
        ) from error
    return directory


def create_scratch_directory() -> Path:
    """Return a writable directory for large temporary files.

    It is the cache directory, because the system's temporary directory is often memory-backed. The latter is used only
    if the default cache directory is unwritable.

    Raises:
        ToughenError: If `TOUGHEN_CACHE` is set and unwritable.
    """
    try:
        return create_cache_directory()
    except ToughenError:
        if os.environ.get("TOUGHEN_CACHE"):
            raise
        return Path(tempfile.gettempdir())
