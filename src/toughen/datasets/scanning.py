"""Recursive directory scanning. This module does not import torch."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from toughen.core.errors import ToughenError
from toughen.core.progress import logger
from toughen.datasets.archives import resolve_archive_path
from toughen.datasets.names import IGNORED_NAMES, match_split_name, normalize_class_name
from toughen.datasets.skipped_files import (
    describe_skipped_files,
    find_skipped_format,
    is_3d_model,
    warn_about_skipped_files,
)
from toughen.imaging.decode import IMAGE_EXTENSIONS
from toughen.imaging.formats import find_unsupported_format, is_mesh_path
from toughen.imaging.video import VIDEO_EXTENSIONS
from toughen.runs.file_names import MANIFEST_FILE, METADATA_FILE

IMAGE_AND_VIDEO_EXTENSIONS = (*IMAGE_EXTENSIONS, *VIDEO_EXTENSIONS)
_DOCUMENTATION_PATTERN = re.compile(r"(read.?me|licen[cs]es?|copying)\.pdf", re.IGNORECASE)


class Sample(NamedTuple):
    """The `path` of an image, mesh or video frame, and its `class_name`."""

    path: str
    class_name: str


@dataclass(eq=False)
class DirectoryTree:
    """A scanned directory. Instances compare and hash by identity.

    Attributes:
        path: The path of the directory.
        name: Its base name, normalized as a class name.
        files: The paths of the matching files directly in it.
        subdirectories: The subdirectories that contain a matching file at some depth.
        empty_subdirectories: The paths of the other subdirectories.
        skipped_files: The paths, at any depth, of the data files in other formats that have no matching counterpart.
    """

    path: str
    name: str
    files: list[str] = field(default_factory=list)
    subdirectories: list[DirectoryTree] = field(default_factory=list)
    empty_subdirectories: list[str] = field(default_factory=list)
    skipped_files: list[str] = field(default_factory=list)

    def list_files(self) -> list[str]:
        """Return the paths of the files at any depth, sorted by name."""
        if not self.subdirectories:
            return self.files
        entries = [(normalize_class_name(os.path.basename(path)), [path]) for path in self.files]
        entries += [(child.name, child.list_files()) for child in self.subdirectories]
        return [path for _, paths in sorted(entries) for path in paths]

    def count_files(self) -> int:
        """Return the number of files at any depth."""
        return len(self.files) + sum(child.count_files() for child in self.subdirectories)

    def get_subdirectory_names(self) -> set[str]:
        """Return the case-folded names of `subdirectories`."""
        return {child.name.casefold() for child in self.subdirectories}


def scan_directory(directory: Path, extensions: tuple[str, ...] = IMAGE_EXTENSIONS) -> DirectoryTree:
    """Scan a directory recursively, skipping hidden entries, `IGNORED_NAMES` and toughen's output directories.

    Args:
        directory: The root of the scan.
        extensions: The lower-case file extensions to include.

    Returns:
        The tree of matching files. A subdirectory that cannot be listed is skipped with a warning.

    Raises:
        ToughenError: `directory` is missing, is a file, or cannot be listed.
    """
    if not os.path.isdir(directory):
        if os.path.exists(directory) and (unsupported_format := find_unsupported_format(directory)):
            format_name, fix = unsupported_format
            raise ToughenError(f"Cannot read {directory}: the {format_name} format is not supported. {fix}.")
        problem = "is a file, not a directory" if os.path.exists(directory) else "does not exist"
        raise ToughenError(f"{directory} {problem}. Check the path.")
    try:
        name = normalize_class_name(directory.resolve().name)
        return _scan_recursively(str(directory), name, extensions, (os.path.realpath(directory),))
    except OSError as error:
        raise ToughenError(f"Cannot list {directory}: {error.strerror}. Check its permissions.") from error


def list_images(directory: Path) -> list[str]:
    """List the images under a directory, and warn about data files in other formats.

    Args:
        directory: The root of the scan, or a zip archive.

    Returns:
        The paths of the images at any depth, sorted by name.

    Raises:
        ToughenError: `directory` cannot be scanned or contains no image.
    """
    tree = scan_directory(resolve_archive_path(directory))
    if paths := tree.list_files():
        warn_about_skipped_files(tree.skipped_files, tree.path)
        return paths
    fix = describe_skipped_files(tree.skipped_files, tree.path)
    raise ToughenError(
        f"{directory} holds no images. {fix or 'Pass a directory with JPEG, PNG, HEIC or similar files.'}"
    )


def _scan_recursively(path: str, name: str, extensions: tuple[str, ...], ancestors: tuple[str, ...]) -> DirectoryTree:
    tree = DirectoryTree(path, name)
    other_files: list[str] = []
    for entry, is_directory in _iter_entries(path):
        if not is_directory:
            # A broken symbolic link is included, so that it is reported as unreadable.
            if entry.is_symlink() or entry.is_file():
                (tree.files if entry.name.lower().endswith(extensions) else other_files).append(entry.path)
            continue
        real_path = os.path.realpath(entry.path)
        is_cycle = any(os.path.join(ancestor, "").startswith(os.path.join(real_path, "")) for ancestor in ancestors)
        if is_cycle or _is_output_directory(entry):
            continue
        try:
            child = _scan_recursively(entry.path, normalize_class_name(entry.name), extensions, (*ancestors, real_path))
        except OSError as error:
            logger.warning(f"Left out {entry.path}, which cannot be listed: {error.strerror}.")
            continue
        tree.skipped_files += child.skipped_files
        if child.files or child.subdirectories:
            tree.subdirectories.append(child)
        else:
            tree.empty_subdirectories.append(child.path)
    tree.skipped_files += _filter_skipped_files(other_files, tree)
    return tree


def _filter_skipped_files(paths: list[str], tree: DirectoryTree) -> list[str]:
    """Return the data files among `paths`, except those with a counterpart in `tree`, such as a RAW file's JPEG."""
    paths = list(filter(find_skipped_format, paths))
    if not paths:
        return []
    stems = {os.path.splitext(path)[0] for path in tree.files} | {child.path for child in tree.subdirectories}
    # An image with the stem of a 3D model is its texture.
    mesh_stems = {os.path.splitext(path)[0] for path in tree.files if is_mesh_path(path)}
    return [path for path in paths if os.path.splitext(path)[0] not in (mesh_stems if is_3d_model(path) else stems)]


def _iter_entries(path: str) -> Iterator[tuple[os.DirEntry[str], bool]]:
    """Yield each visible entry of `path` in name order, and whether it is a directory."""
    with os.scandir(path) as entries:
        sorted_entries = sorted(entries, key=lambda entry: (normalize_class_name(entry.name), entry.name))
    for entry in sorted_entries:
        is_ignored = entry.name in IGNORED_NAMES or _DOCUMENTATION_PATTERN.fullmatch(entry.name)
        if not entry.name.startswith(".") and not is_ignored:
            # DirEntry.is_dir raises OSError on a symbolic link to itself.
            yield entry, os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()


def _is_output_directory(entry: os.DirEntry[str]) -> bool:
    """Return whether toughen wrote `entry`. The output of `synth` counts as data if it is named as a split."""
    if not os.path.exists(os.path.join(entry.path, METADATA_FILE)):
        return False
    return not (match_split_name(entry.name) and os.path.exists(os.path.join(entry.path, MANIFEST_FILE)))
