"""Resolution of a label table's cell to an image file, by relative path or by name under the table's directory."""

import functools
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from toughen.datasets.archives import find_archive_root
from toughen.datasets.names import is_generic_name, parse_split_name
from toughen.datasets.scanning import IMAGE_AND_VIDEO_EXTENSIONS, Sample, scan_directory
from toughen.imaging.video import is_video_path

# A path prefix that matches at least this fraction of the cells of a split is dominant.
DOMINANT_PREFIX_FRACTION = 0.8


class PathMatch(NamedTuple):
    """A file that matches a cell.

    Attributes:
        path: The path of the file.
        prefix: The case-folded directory names between the table's directory and the start of the cell's path.
    """

    path: str
    prefix: tuple[str, ...]


class PathResolver:
    """Finds the files that the cells of a table refer to.

    Args:
        directory: The directory of the table. It is scanned once, on the first search by name.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._archive_root = find_archive_root(directory)

    def join_path(self, cell: str) -> str:
        """Return `cell` as a normalized path under the table's directory, whether or not it exists."""
        return os.path.normpath(os.path.join(self._directory, cell.replace("\\", "/")))

    def is_file(self, cell: str) -> bool:
        """Return whether `join_path(cell)` is an existing file that the table may refer to."""
        return self.is_permitted(cell) and os.path.isfile(self.join_path(cell))

    def is_permitted(self, cell: str) -> bool:
        """Return False if the table is from an archive and `cell` is a path that leaves that archive."""
        return not self._archive_root or Path(os.path.abspath(self.join_path(cell))).is_relative_to(self._archive_root)

    def find_matches(self, cell: str) -> list[PathMatch]:
        """Return the files whose paths end with `cell`, ignoring case, and with any extension if `cell` has none."""
        *directory_names, file_name = _split_path(cell) or [""]
        # Spreadsheets drop the leading zeros of an id. "/" is never a key.
        files = self._files_by_name.get(file_name) or self._files_by_name.get(_make_numeric_key(file_name) or "/", [])
        matches = []
        for path, components in files:
            prefix_length = len(components) - len(directory_names)
            if list(components[prefix_length:]) == directory_names:
                matches.append(PathMatch(path, components[:prefix_length]))
        return matches

    def resolve_paths(self, samples: Sequence[Sample], split: str) -> list[list[str]]:
        """Resolve all cells of one split together.

        Args:
            samples: The rows of the split, with the unresolved cell as `path`.
            split: The split whose directories take precedence.

        Returns:
            The best paths for each sample: none, one or, if the cell is ambiguous, several.
        """
        matches_by_sample = [self._find_candidates(cell, class_name) for cell, class_name in samples]
        if not any(matches_by_sample):
            return [self._find_by_suffix(cell) for cell, _ in samples]
        prefix_counts: Counter[tuple[str, ...]] = Counter()
        for matches in matches_by_sample:
            prefix_counts.update({match.prefix for match in matches})
        # Ids often restart in each directory. The correct directory contains nearly all ids of the table.
        dominant_prefixes = {
            prefix for prefix, count in prefix_counts.items() if count >= DOMINANT_PREFIX_FRACTION * len(samples)
        }
        main_prefix = max(
            dominant_prefixes, key=lambda prefix: (_find_split(prefix) == split, prefix_counts[prefix]), default=()
        )
        main_split = _find_split(main_prefix)

        def rank_prefix(prefix: tuple[str, ...]) -> tuple[bool, ...]:
            return prefix in dominant_prefixes, _find_split(prefix) == split, not prefix, _is_generic_prefix(prefix)

        paths_by_sample = []
        for matches in matches_by_sample:
            if main_split:
                matches = [match for match in matches if _find_split(match.prefix) in (None, main_split)]
            if len(matches) > 1:
                best_rank = max(rank_prefix(match.prefix) for match in matches)
                matches = [match for match in matches if rank_prefix(match.prefix) == best_rank]
            paths_by_sample.append([match.path for match in matches])
        return paths_by_sample

    def _find_candidates(self, cell: str, class_name: str) -> list[PathMatch]:
        """Return the file at the literal path, else the matches in a directory `class_name`, else all matches."""
        if self.is_file(cell):
            return [PathMatch(self.join_path(cell), ())]
        matches, class_components = self.find_matches(cell), _split_path(class_name)
        return [PathMatch(path, prefix[:-1]) for path, prefix in matches if prefix[-1:] == class_components] or matches

    def _find_by_suffix(self, cell: str) -> list[str]:
        """Resolve a path from another machine or directory by its longest existing suffix."""
        components = cell.replace("\\", "/").split("/")
        for start in range(1, len(components)):
            suffix = "/".join(components[start:])
            if self.is_file(suffix):
                return [self.join_path(suffix)]
        return []

    @functools.cached_property
    def _files_by_name(self) -> dict[str, list[tuple[str, tuple[str, ...]]]]:
        """The path and directory components of each image, keyed by file name, stem and numeric value of the stem."""
        files_by_name: dict[str, list[tuple[str, tuple[str, ...]]]] = {}
        # Breadth-first traversal: the loop appends to `queue`.
        queue = [(scan_directory(self._directory, IMAGE_AND_VIDEO_EXTENSIONS), tuple[str, ...]())]
        for directory, components in queue:
            for child in directory.subdirectories:
                queue.append((child, components + _split_path(os.path.basename(child.path))))
            image_stems = {os.path.splitext(path)[0] for path in directory.files if not is_video_path(path)}
            for path in directory.files:
                file_name = _split_path(os.path.basename(path))[-1]
                is_shadowed_video = is_video_path(path) and os.path.splitext(path)[0] in image_stems
                stem = "" if is_shadowed_video else file_name.rpartition(".")[0]
                for key in filter(None, (file_name, stem, _make_numeric_key(stem))):
                    files_by_name.setdefault(key, []).append((os.path.normpath(path), components))
        return files_by_name


def _split_path(path: str) -> tuple[str, ...]:
    folded_path = unicodedata.normalize("NFC", path).casefold()
    return tuple(component for component in re.split(r"[/\\]", folded_path) if component not in ("", "."))


def _make_numeric_key(name: str) -> str | None:
    """Return "/7" for "007" or "7.0", and None for other names. The slash prevents collisions with file names."""
    match = re.fullmatch(r"0*(\d+)(\.0+)?", name)
    return f"/{match[1]}" if match else None


@functools.lru_cache(maxsize=4096)
def _find_split(prefix: tuple[str, ...]) -> str | None:
    for name in prefix:
        if split := parse_split_name(name)[0]:
            return split
    return None


@functools.lru_cache(maxsize=4096)
def _is_generic_prefix(prefix: tuple[str, ...]) -> bool:
    """Return whether every component is like "images" or "train_images", and none is like "masks"."""
    return all(is_generic_name(name) or not parse_split_name(name)[1] for name in prefix)
