"""The source of each synthesized image, as recorded in the manifests of `toughen synth`."""

import functools
import json
import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from toughen.core.errors import ToughenError
from toughen.runs.file_names import MANIFEST_FILE
from toughen.runs.output_directory import read_run_metadata


class Origin(NamedTuple):
    """The provenance of one image.

    Attributes:
        source: The absolute path of the source file if it exists, else the path as written in the manifest.
        is_mixed: Whether part of the image comes from a second source.
    """

    source: str
    is_mixed: bool


def find_origins(paths: Sequence[str]) -> dict[int, Origin]:
    """Look up images in the manifests of their ancestor directories.

    Args:
        paths: Image paths.

    Returns:
        The origins by index into `paths`, for the images that `synth` wrote and for their sources.
    """

    @functools.cache
    def load_manifests(directory: str) -> list[dict[str, Origin]]:
        parent = os.path.dirname(directory)
        ancestor_manifests = load_manifests(parent) if parent != directory else []
        manifest = _read_manifest(Path(directory))
        return [manifest, *ancestor_manifests] if manifest else ancestor_manifests

    resolve_directory = functools.cache(os.path.realpath)
    real_paths, origins = [], {}
    for index, path in enumerate(paths):
        directory, file_name = os.path.split(os.path.realpath(path) if os.path.islink(path) else path)
        real_directory = resolve_directory(directory)
        real_path = os.path.join(real_directory, file_name)
        real_paths.append(real_path)
        for manifest in load_manifests(real_directory):
            if real_path in manifest:
                origins[index] = manifest[real_path]
    if not origins:
        return {}
    return origins | _find_source_images(real_paths, origins)


def _find_source_images(paths: list[str], synthesized_origins: dict[int, Origin]) -> dict[int, Origin]:
    """Find the sources among `paths`. A source may have been copied, so a unique match of its suffix is sufficient."""
    indices_by_suffix = defaultdict(list)
    for index, path in enumerate(paths):
        if index not in synthesized_origins:
            components = Path(path).parts
            indices_by_suffix[components[-2:]].append(index)
            indices_by_suffix[components[-1:]].append(index)
    source_origins = {}
    for source in sorted({origin.source for origin in synthesized_origins.values()}):
        matches = indices_by_suffix.get(Path(source).parts[-2:], [])
        matches = [index for index in matches if paths[index] == source] or matches
        if len(matches) == 1:
            source_origins[matches[0]] = Origin(source, is_mixed=False)
    return source_origins


def _read_manifest(directory: Path) -> dict[str, Origin]:
    @functools.cache
    def locate_source(source: str) -> str:
        # `source` is relative to the working directory of `synth`, which is usually an ancestor of its output.
        for base_directory in (*directory.parents, Path.cwd()):
            if os.path.isfile(base_directory / source):
                return os.path.realpath(base_directory / source)
        return source

    origins = {}
    for record in _iter_manifest_records(directory):
        mixes = [value for value in record.values() if isinstance(value, dict) and "partner" in value]
        # A mix belongs to the source that contributes most of it.
        source = next((mix["partner"] for mix in mixes if mix.get("own_share", 1) < 0.5), record["source"])
        origins[str(directory / record["file"])] = Origin(locate_source(source), is_mixed=bool(mixes))
    return origins


def _iter_manifest_records(directory: Path) -> Iterator[dict[str, Any]]:
    """Yield the valid records of a manifest. Other tools use the same file name, so the run metadata is checked."""
    with suppress(OSError, ToughenError), (directory / MANIFEST_FILE).open("rb") as lines:
        if read_run_metadata(directory).get("kind") != "synth":
            return
        for line in lines:
            with suppress(ValueError):
                record = json.loads(line)
                if isinstance(record, dict) and all(isinstance(record.get(key), str) for key in ("file", "source")):
                    yield record
