"""Reading the inputs of an augmentation: source images, the subjects to render, and background images."""

import hashlib
import os
import zlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from toughen.core.atomic_files import PathLike
from toughen.core.errors import ToughenError
from toughen.core.progress import track_progress
from toughen.core.threads import map_in_threads
from toughen.datasets.disk_list import DiskList
from toughen.datasets.image_reader import ImageReader
from toughen.datasets.image_set import ImageSet
from toughen.datasets.scanning import Sample, list_images
from toughen.preprocessing import MAX_SIZE
from toughen.runtime import seeds
from toughen.runtime.image_tensors import Preprocessing
from toughen.synthesis.config import Augmentation, RendererSpec

# A render shows a crop of its background, so backgrounds are stored at this multiple of the render size.
BACKGROUND_SCALE = 2
RENDERS_PER_MESH = 64


class BackgroundImages:
    """The user's background images, decoded once and selected by scene seed.

    Args:
        directory: Directory of the images.
        render_size: Height and width of the renders in pixels.

    Attributes:
        content_hash: A hexadecimal hash of the images' pixels, in order.

    Raises:
        ToughenError: If `directory` has no readable image.
    """

    def __init__(self, directory: PathLike, render_size: int) -> None:
        preprocessing = Preprocessing(min(BACKGROUND_SCALE * render_size, MAX_SIZE))
        reader = ImageReader(list_images(Path(directory)), preprocessing, "Reading backgrounds")
        self._pixels: DiskList[np.ndarray] = DiskList()
        digest = hashlib.blake2b(digest_size=8)
        for decoded in reader:
            self._pixels.append(decoded.pixels)
            digest.update(decoded.pixels.tobytes())
        self.content_hash = digest.hexdigest()
        self._paths = reader.paths

    def get_path(self, seed: int) -> str | None:
        """Return the path of the background that `seed` selects."""
        return self._paths[seed % len(self._paths)]

    def get_image(self, seed: int) -> Image.Image:
        """Return the background that `seed` selects."""
        return Image.fromarray(self._pixels[seed % len(self._paths)])


def get_shared_renderer(augmentations: Sequence[Augmentation]) -> RendererSpec | None:
    """Find the renderer whose subjects all variants of a comparison use.

    Args:
        augmentations: The variants.

    Returns:
        The renderer, or None if no variant has one.

    Raises:
        ToughenError: If the variants need different subject classes. An image set holds one subject per image.
    """
    renderer_by_path = {
        augmentation.renderer.subject_path: augmentation.renderer
        for augmentation in augmentations
        if augmentation.renderer
    }
    if len(renderer_by_path) > 1:
        names = ", ".join(augmentation.name for augmentation in augmentations if augmentation.renderer)
        raise ToughenError(
            f"Expected augmentations that render the same type of subject, got {names}. Compare each type separately."
        )
    return next(iter(renderer_by_path.values()), None)


def read_backgrounds(directory: PathLike | None, renderer: RendererSpec | None, size: int) -> BackgroundImages | None:
    """Read the `--backgrounds` directory.

    Args:
        directory: Directory of the images, or None.
        renderer: The renderer that will use them.
        size: Height and width of the renders in pixels.

    Returns:
        The images, or None if `directory` is None.

    Raises:
        ToughenError: If `renderer` does not accept backgrounds, or `directory` has no readable image.
    """
    if directory is None:
        return None
    if not (renderer and renderer.has_backgrounds):
        raise ToughenError("--backgrounds requires mesh or cutouts in --augment. Add one, or remove --backgrounds.")
    return BackgroundImages(directory, size)


def read_source_images(
    image_samples: Sequence[Sample],
    mesh_samples: Sequence[Sample],
    preprocessing: Preprocessing,
    renderer: RendererSpec | None,
    backgrounds: BackgroundImages | None = None,
) -> ImageSet:
    """Read the images and subjects that an augmentation uses.

    Args:
        image_samples: The image files.
        mesh_samples: The mesh files, used if `renderer` reads meshes.
        preprocessing: The crop and size of the images.
        renderer: The renderer whose subjects to fit or load, if any.
        backgrounds: Background images for the renders of meshes.

    Returns:
        The images, followed by `RENDERS_PER_MESH` fixed renders of each mesh as substitutes for real images.

    Raises:
        ToughenError: If a mesh is invalid, or no image is readable.
    """
    if renderer is None or renderer.fits_training_images:
        fit_subject = renderer.create_subject_fitter(image_samples) if renderer else None
        return ImageSet.read(image_samples, preprocessing, "Reading images", fit_subject=fit_subject)
    # Imported lazily, because only augmentations that render need the renderer's dependencies.
    from toughen.render.subject import SceneAssets

    mesh_by_sample = {}
    for sample in track_progress(mesh_samples, "Reading meshes", len(mesh_samples)):
        if mesh := renderer.subject_class.fit_file(sample.path, preprocessing):
            mesh_by_sample[sample] = mesh

    # Texture files are in their mesh's directory or below it, and are not training images.
    textures = {
        (Path(sample.path).parent, file_name)
        for sample, mesh in mesh_by_sample.items()
        for file_name in getattr(mesh, "assets", ())
    }
    image_samples = [
        sample
        for sample in image_samples
        if textures.isdisjoint((parent, Path(sample.path).name.casefold()) for parent in Path(sample.path).parents)
    ]
    classes = sorted({sample.class_name for sample in (*mesh_samples, *image_samples)})
    images = ImageSet.read(image_samples, preprocessing, "Reading images", classes)

    jobs = []
    for sample, mesh in mesh_by_sample.items():
        # A mesh's renders do not depend on the other meshes, so that an update finds their features in the cache.
        with seeds.seed_torch(zlib.crc32(os.fsencode(f"{sample.class_name}/{Path(sample.path).name}"))):
            jobs += [(sample, scene) for scene in mesh.ranges(1).sample(RENDERS_PER_MESH)]

    def render_job(job: tuple) -> tuple:
        sample, scene = job
        mesh = mesh_by_sample[sample]
        assets = SceneAssets(background=backgrounds.get_image(scene.seed) if backgrounds else None)
        return sample, mesh, mesh.render_sample(scene, preprocessing, assets)

    return images.with_renders(track_progress(map_in_threads(render_job, jobs), "Rendering meshes", len(jobs)))
