"""Reading the cut-outs and meshes of a data set for scenes with many objects."""

import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from toughen.core.atomic_files import PathLike
from toughen.core.errors import ToughenError
from toughen.core.progress import track_progress
from toughen.datasets.image_set import ImageSet
from toughen.datasets.index import list_meshes, list_splits_with_meshes, list_synthesis_sources
from toughen.render.composition.scene_object import SceneObject
from toughen.runtime.image_tensors import Preprocessing
from toughen.synthesis.config import RENDERERS
from toughen.synthesis.source_images import read_source_images

# Few objects are larger than this in a scene, so textures are not kept at a higher resolution.
MAX_TEXTURE_SIZE = 512
MAX_CACHED_CUTOUTS = 192


class LabeledObjects(NamedTuple):
    """The objects of a data set.

    Attributes:
        classes: The sorted names of the classes that have an object.
        objects: The meshes, then the cut-outs.
        labels: The class index of each object.
        paths: The file of each object.
        content_hash: A hexadecimal hash of the objects and their classes.
    """

    classes: list[str]
    objects: Sequence[SceneObject]
    labels: list[int]
    paths: list[str]
    content_hash: str


class _LazyObjects(Sequence[SceneObject]):
    """Meshes in memory, followed by cut-outs that are read from disk on access."""

    def __init__(self, meshes: list[Any], templates: ImageSet | None) -> None:
        self._meshes, self._template_count = meshes, len(templates or ())
        # A cut-out builds its mesh and its mipmaps on first use, which takes longer than rendering it.
        self._get_cutout = functools.lru_cache(MAX_CACHED_CUTOUTS)(templates.get_subject) if templates else None

    def __len__(self) -> int:
        return len(self._meshes) + self._template_count

    def __getitem__(self, index: Any) -> Any:
        if index < len(self._meshes) or self._get_cutout is None:
            return self._meshes[index]
        return self._get_cutout(index - len(self._meshes))


def read_objects(source: PathLike, scene_size: int, output_directory: Path) -> LabeledObjects:
    """Load the meshes of a data set, and cut out the templates of the classes that have no mesh.

    Args:
        source: One image or mesh, or labeled data in any form that `train` takes.
        scene_size: The width and height of the scenes, in pixels.
        output_directory: Where the caller writes. Directories on that path are not treated as classes.

    Returns:
        The objects.

    Raises:
        ToughenError: If `source` cannot be read, or has neither a mesh nor an image that is not blank.
    """
    preprocessing = Preprocessing(min(scene_size, MAX_TEXTURE_SIZE))
    if list_meshes(source):
        mesh_samples, splits = list_splits_with_meshes(source, output_directory)
        mesh_classes = {sample.class_name for sample in mesh_samples}
        image_samples = [sample for sample in splits["train"] if sample.class_name not in mesh_classes]
    else:
        mesh_samples, image_samples = [], list_synthesis_sources(source, output_directory)
    digest = hashlib.sha256()
    meshes: list[Any] = []
    for sample in track_progress(mesh_samples, "Reading meshes", len(mesh_samples)):
        meshes.append(RENDERERS["mesh"].subject_class.fit_file(sample.path, preprocessing))
        for surface in meshes[-1].surfaces:
            for values in (surface.vertices, surface.triangles, surface.color, surface.texture):
                digest.update(np.asarray(values).tobytes())
    paths, class_names = [sample.path for sample in mesh_samples], [sample.class_name for sample in mesh_samples]
    templates = None
    if image_samples:
        images = read_source_images(image_samples, [], preprocessing, RENDERERS["cutouts"])
        templates = images.select(images.entries["has_subject"])
        digest.update(templates.compute_content_hash().encode())
        paths += map(templates.get_path, range(len(templates)))
        class_names += [templates.classes[label] for label in templates.entries["label"]]
    if not paths:
        raise ToughenError(f"Found no object in {source}: its images are blank. Pass templates or meshes.")
    digest.update(repr(class_names).encode())
    label_by_class = {name: label for label, name in enumerate(sorted(set(class_names)))}
    labels = [label_by_class[name] for name in class_names]
    return LabeledObjects(list(label_by_class), _LazyObjects(meshes, templates), labels, paths, digest.hexdigest()[:16])
