"""Reporting of the files that a scan skips although they may be data: unsupported formats, meshes and videos."""

import os
from collections import defaultdict
from collections.abc import Sequence

from toughen.core.errors import ToughenError, format_truncated_list
from toughen.core.progress import logger
from toughen.imaging.formats import (
    EXPORT_MESH_FIX,
    UnsupportedFormat,
    find_unsupported_format,
    is_mesh_path,
)
from toughen.imaging.video import VIDEO_EXTENSIONS

_MESH_AMONG_IMAGES = UnsupportedFormat("mesh", "To train on meshes, pass --augment mesh")
_VIDEO_AMONG_IMAGES = UnsupportedFormat("video", "Export some frames as JPEG, or give `predict` the video's path")


def find_skipped_format(path: str) -> UnsupportedFormat | None:
    """Return the format of a file that a scan does not include, or None if it is no data, such as a text file."""
    if is_mesh_path(path):
        return _MESH_AMONG_IMAGES
    if path.lower().endswith(VIDEO_EXTENSIONS):
        return _VIDEO_AMONG_IMAGES
    return find_unsupported_format(path)


def is_3d_model(path: str) -> bool:
    """Return whether `path` has the extension of a mesh, or of a 3D format that can be exported as one."""
    skipped_format = find_skipped_format(path)
    return skipped_format is not None and skipped_format.fix in (EXPORT_MESH_FIX, _MESH_AMONG_IMAGES.fix)


def describe_skipped_files(paths: Sequence[str], directory: str) -> str:
    """Return, for each format among `paths`, its name, its files relative to `directory`, and the fix."""
    names_by_format = defaultdict(list)
    for path in paths:
        if skipped_format := find_skipped_format(path):
            names_by_format[skipped_format].append(os.path.relpath(path, directory))
    return " ".join(
        f"{format_name} files: {format_truncated_list(names)}. {fix}."
        for (format_name, fix), names in names_by_format.items()
    )


def warn_about_skipped_files(paths: Sequence[str], directory: str) -> None:
    """Log one warning that describes the skipped `paths` under `directory`, if there are any."""
    if paths:
        description = describe_skipped_files(paths, directory)
        logger.warning(f"Left out {len(paths):,} files of {directory} because of their format. {description}")


def make_skipped_classes_error(paths_by_class: dict[str, list[str]], directory: str) -> ToughenError:
    """Return the error for the classes of `directory` that consist of the skipped files in `paths_by_class`."""
    description = describe_skipped_files([path for paths in paths_by_class.values() for path in paths], directory)
    return ToughenError(
        f"Cannot read the classes {format_truncated_list(paths_by_class)} of {directory}. {description} "
        "If they are not classes, move them out."
    )
