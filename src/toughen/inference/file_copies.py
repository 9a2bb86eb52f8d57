"""What `--sort-into` and `--draw` share: listing the source files, and writing copies without overwriting a file."""

import filecmp
import itertools
import os
import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from toughen.core.atomic_files import PARTIAL_PREFIX, create_writable_directory, delete_temporary_files
from toughen.core.errors import ToughenError
from toughen.imaging.decode import ImageSource
from toughen.inference.pipeline import expand_directories

# File systems allow 255 bytes per name, which must also hold a numeric suffix and the extension.
_MAX_STEM_BYTES = 230
_TEMPORARY_PREFIX = f"{PARTIAL_PREFIX}copy-"


class FileCopier:
    """Copies files into an output directory. It never overwrites a file, and a rerun adds only missing copies.

    Args:
        option: The command-line option that names `output_directory`, for error messages.
        output_directory: The root of the copies.
        subdirectory_names: The directories in it that receive copies. "." is `output_directory` itself.

    Raises:
        ToughenError: If a file exists where one of the directories is needed.
    """

    def __init__(self, option: str, output_directory: Path, subdirectory_names: Collection[str] = (".",)) -> None:
        self.option = option
        self.output_directory = output_directory
        self._subdirectory_names = subdirectory_names
        self._candidates_by_path: dict[Path, Iterator[Path]] = {}
        for directory in (output_directory, *(output_directory / name for name in subdirectory_names)):
            if directory.exists() and not directory.is_dir():
                raise ToughenError(f"{directory} is a file, but a directory is needed. Choose another {option}.")

    def exclude_copies(self, source: str | os.PathLike[str], paths: list[str]) -> list[str]:
        """Return `paths`, the files of `source`, without earlier copies. Raise `ToughenError` if none remains."""
        output_directory = self.output_directory.resolve()
        if not output_directory.is_relative_to(Path(source).resolve()):
            return paths
        copy_directories = {output_directory / name for name in self._subdirectory_names}
        if remaining_paths := [path for path in paths if Path(path).parent.resolve() not in copy_directories]:
            return remaining_paths
        raise ToughenError(
            f"Every image of {source} is in a directory that receives copies. Choose another {self.option}."
        )

    def delete_partial_copies(self) -> None:
        """Delete the temporary files that a killed process has left."""
        for name in self._subdirectory_names:
            delete_temporary_files(self.output_directory / name, _TEMPORARY_PREFIX)

    def copy_file(self, source: str, relative_path: Path) -> None:
        """Copy `source` to `relative_path` in the output directory, with a numeric suffix if that name is taken."""
        preferred_path = self.output_directory / relative_path
        preferred_path.parent.mkdir(parents=True, exist_ok=True)
        # Each candidate path is used once, so that identical files from two directories each get a copy.
        for candidate in self._candidates_by_path.setdefault(preferred_path, _iter_candidate_paths(preferred_path)):
            if _try_copy_file(source, candidate):
                return


def list_source_files(sources: list[ImageSource], copiers: list[FileCopier]) -> list[str]:
    """List the files to copy, and create the output directories so that a failure precedes the prediction.

    Args:
        sources: Paths of images, videos or directories.
        copiers: One or more copiers.

    Returns:
        The file paths, without earlier copies if a source directory contains an output directory.

    Raises:
        ToughenError: If a source is not a path, or has no files but earlier copies.
        OSError: If an output directory is unwritable.
    """
    all_paths = []
    for source in sources:
        if not isinstance(source, str | os.PathLike):
            raise ToughenError(f"{copiers[0].option} copies files. Expected paths, got a {type(source).__name__}.")
        paths = [os.fspath(path) for path in expand_directories([source]) if isinstance(path, str | os.PathLike)]
        for copier in copiers:
            paths = copier.exclude_copies(source, paths)
        all_paths += paths
    for copier in copiers:
        create_writable_directory(copier.output_directory)
    return all_paths


def _iter_candidate_paths(path: Path) -> Iterator[Path]:
    """Yield `path`, then the same path with the suffixes -2, -3 and so on."""
    yield path
    stem = os.fsdecode(os.fsencode(path.stem)[:_MAX_STEM_BYTES])
    for suffix_number in itertools.count(2):
        yield path.with_name(f"{stem}-{suffix_number}{path.suffix}")


def _try_copy_file(source: str, target: Path) -> bool:
    """Return whether `target` now holds a copy of `source`, which is false if a different file has that path."""
    while not os.path.lexists(target):
        temporary_path, source_stat = target.with_name(_TEMPORARY_PREFIX + uuid.uuid4().hex), os.stat(source)
        try:
            shutil.copyfile(source, temporary_path)
            # A concurrent sorter may delete the temporary file or create `target`. The loop handles both.
            with suppress(FileNotFoundError, FileExistsError):
                # Image managers order files by modification time.
                os.utime(temporary_path, ns=(source_stat.st_atime_ns, source_stat.st_mtime_ns))
                _publish_file(temporary_path, target)
                return True
        finally:
            temporary_path.unlink(missing_ok=True)
    return target.is_file() and filecmp.cmp(source, target, shallow=False)


def _publish_file(temporary_path: Path, target: Path) -> None:
    """Make the content of `temporary_path` appear at `target` in one step, or raise `FileExistsError`."""
    try:
        target.hardlink_to(temporary_path)  # A rename would overwrite an existing file.
    except OSError:
        if os.path.lexists(target):
            raise FileExistsError(target) from None
        temporary_path.rename(target)  # FAT, exFAT and some network file systems have no hard links.
