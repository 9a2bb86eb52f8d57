"""A PyTorch data set that applies any augmentation."""

import operator
import os
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import Dataset

from toughen.core.atomic_files import PathLike
from toughen.core.errors import ToughenError, require_range
from toughen.core.progress import logger
from toughen.datasets.index import estimate_image_size, is_single_file, list_splits_with_meshes, list_synthesis_sources
from toughen.imaging.high_bit_depth import estimate_intensity_levels
from toughen.preprocessing import MIN_SIZE
from toughen.runtime.image_tensors import Preprocessing
from toughen.synthesis.config import Augmentation
from toughen.synthesis.pipeline import SynthesisPipeline
from toughen.synthesis.source_images import read_backgrounds, read_source_images

DEFAULT_RENDER_SIZE = 120


class SynthDataset(Dataset[tuple[Tensor, Tensor]]):
    """The training images of `data`, augmented on every access with torch's global random generator.

    An item is a uint8 image (3, size, size) and its float32 class probabilities (classes,).

    Args:
        data: Path of a data directory, a label table or a single file.
        augment: An `--augment` value such as `"rfc+apr"`. It must not contain `mine`.
        size: Height and width in pixels. Defaults to 120 with a renderer, otherwise to the images' typical size.
        crop: A `--crop` value. Defaults to `"face"` when rendering faces from a single file, otherwise to `"none"`.
        backgrounds: Directory of background images, for `mesh` and `cutouts`.
        mirror: If False, no image is mirrored.
        always: If True, every item that can be synthesized is. Otherwise a fraction stays real, as in `train`.

    Attributes:
        classes: Class names, in the order of the probabilities.
        targets: The class index of each item's source image, for samplers.
        preprocessing: The transform that crops and resizes a test image like the items.

    Raises:
        ToughenError: If an argument is invalid, or `data` has no images that `augment` can use.
    """

    def __init__(
        self,
        data: PathLike,
        augment: str | Augmentation = "camera",
        size: int | None = None,
        *,
        crop: str | None = None,
        backgrounds: PathLike | None = None,
        mirror: bool = True,
        always: bool = False,
    ) -> None:
        if not isinstance(data, str | os.PathLike):
            raise ToughenError(
                f"Expected data to be the path of a directory or table, got a {type(data).__name__}. "
                "For a custom data set, use toughen.RFC, toughen.APR or toughen.Face."
            )
        augmentation = Augmentation.parse(augment) if mirror else Augmentation.parse(augment, mirror=False)
        if augmentation.uses_mining:
            raise ToughenError(
                "SynthDataset does not support 'mine', which needs the model's losses. Remove it from augment, and use "
                "toughen.ImageMiner or toughen.SceneMiner in your training loop."
            )
        self._pipeline = create_pipeline(data, augmentation, size, crop, backgrounds, always)
        if augmentation.uses_outlier_exposure and not self._pipeline.generates_ood:
            logger.warning(
                "The augmentation 'unknowns' is skipped: the images have no canonical orientation, "
                "so a rotated image may be a valid one."
            )
        images = self._pipeline.images
        self.classes = images.classes
        self.targets: list[int] = images.labels.tolist()
        self.preprocessing = images.preprocessing
        # Shared memory makes an update visible to DataLoader workers that are already running.
        self._progress = torch.zeros(()).share_memory_()

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        # Indexing a range resolves a negative index, and raises IndexError for one that is out of bounds.
        indices = torch.tensor([range(len(self))[operator.index(index)]])
        if self._pipeline.augmentation.label_mixes:
            # A label mix combines each image with its predecessor in the batch.
            indices = torch.cat([torch.randint(len(self), (1,)), indices])
        batch = self._pipeline(indices, float(self._progress))
        return batch.images[-1].clone(memory_format=torch.contiguous_format), batch.targets[-1].clone()

    def set_progress(self, done: float) -> None:
        """Set the training progress. As in `train`, RFC and APR are disabled from 0.75 on.

        Args:
            done: The completed fraction of training, from 0 to 1.

        Raises:
            ToughenError: If `done` is out of range.
        """
        require_range("done", done, 0, 1)
        self._progress.fill_(done)


def create_pipeline(
    source: PathLike,
    augmentation: Augmentation,
    size: int | None,
    crop: str | None,
    backgrounds: PathLike | None,
    always: bool,
    output_directory: Path = Path(os.devnull),
) -> SynthesisPipeline:
    """Read the training images of `source`, and create a pipeline over them.

    Args:
        source: Path of a data directory, a label table or a single file.
        augmentation: The stages to apply.
        size: Image size in pixels, or None for `SynthDataset`'s default.
        crop: Crop mode, or None for `SynthDataset`'s default.
        backgrounds: Directory of background images, if any.
        always: Whether to synthesize every image.
        output_directory: Where the caller writes. Directories on that path are not treated as classes.

    Returns:
        The pipeline.

    Raises:
        ToughenError: If `source` has no images that `augmentation` can use.
    """
    renderer = augmentation.renderer
    if augmentation.reads_meshes:
        mesh_samples, splits = list_splits_with_meshes(source, output_directory)
        image_samples = [] if always else splits["train"]
    else:
        mesh_samples = []
        image_samples = list_synthesis_sources(source, output_directory)
    if not crop:
        crop = "face" if augmentation.renders_faces and is_single_file(source) else "none"
    if size is None:
        size = DEFAULT_RENDER_SIZE if renderer else max(MIN_SIZE, estimate_image_size(image_samples))
    preprocessing = Preprocessing(size, crop, estimate_intensity_levels([sample.path for sample in image_samples]))
    background_images = read_backgrounds(backgrounds, renderer, size)
    images = read_source_images(image_samples, mesh_samples, preprocessing, renderer, background_images)
    return SynthesisPipeline(images, augmentation, always, backgrounds=background_images)
