"""Adapt a user's model and its input transform to toughen's convention of float images in 0..1."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from toughen.core.errors import ToughenError, UnreadableImageError
from toughen.core.progress import logger
from toughen.datasets.image_set import ImageSet
from toughen.datasets.scanning import Sample
from toughen.evaluation.results import EvaluationResult
from toughen.imaging.decode import ImageSource, open_image, to_pillow
from toughen.imaging.high_bit_depth import estimate_intensity_levels
from toughen.models.classifier import Classifier
from toughen.ood.detector import Loader, iter_image_batches
from toughen.ood.model_adapter import Model, compute_logits
from toughen.preprocessing import PreparedImage, compute_batch_size
from toughen.runtime.image_tensors import Preprocessing

Transform = Callable[[Any], Any]
"""Maps one image, PIL or floats (3, H, W) in 0..1, to a model's input tensor."""

# The (mean, std) pairs that models are most often trained with: ImageNet's, the range -1..1, and the range 0..255.
COMMON_NORMALIZATIONS = (
    ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
    ((0.0, 0.0, 0.0), (0.003922, 0.003922, 0.003922)),
)
# The normalization check runs on at most this many images, and only for a model below this accuracy.
NORMALIZATION_SAMPLE_COUNT = 128
NORMALIZATION_ACCURACY_LIMIT = 0.9
DEFAULT_EXAMPLE_SIZE = 224
LOADER_HINT = "Put the transform in your own Dataset, and pass a DataLoader instead of each directory."


class _TransformedModel(nn.Module):
    """Applies `transform` before `model`. It is a module so that the scores and the audit find the model's layers."""

    def __init__(self, model: Model, transform: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.transform = transform
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        transformed_images = [self.transform(image) for image in images]
        # A transform that was written for batches may add a batch axis.
        return self.model(torch.stack([image.reshape(image.shape[-3:]) for image in transformed_images]))


@dataclass(frozen=True)
class _TransformPreprocessing(Preprocessing):
    """Resizes and crops as a transform of PIL images does. `prepare` undoes its scaling and `normalize` redoes it.

    Attributes:
        transform: The user's transform.
        black: Its output for the pixel value 0, (C, 1, 1).
        white: Its output for the pixel value 255, (C, 1, 1).
    """

    transform: Transform = field(kw_only=True)
    black: Tensor = field(kw_only=True, compare=False)
    white: Tensor = field(kw_only=True, compare=False)

    def prepare(self, source: ImageSource) -> PreparedImage:
        values = (self.transform(open_image(source, levels=self.levels)) - self.black) / (self.white - self.black)
        image = to_pillow((255 * values).round().clamp(0, 255).byte().expand(3, -1, -1))
        return PreparedImage(np.asarray(image.resize((self.size, self.size), Image.Resampling.BILINEAR)))

    def normalize(self, image: Tensor) -> Tensor:
        return torch.lerp(self.black.to(image), self.white.to(image), image[: len(self.black)])


def adapt_model_input(
    model: Model, transform: Transform | None, size: int | None, test_samples: list[Sample]
) -> tuple[Model, Preprocessing | None]:
    """Wrap a model so that it takes floats in 0..1, and determine how to read directories for it.

    Args:
        model: A `Classifier`, or any callable from images to logits.
        transform: The user's transform of one PIL image or tensor, if any.
        size: The model's input width and height in pixels, if given.
        test_samples: The test files. Empty if the test images come from a loader.

    Returns:
        The wrapped model, and its preprocessing. That is None if the input size is unknown.

    Raises:
        ToughenError: If `transform` is given for a `Classifier`, is not callable, takes PIL images while the test
            images are tensors, or does more than resize, crop and normalize a PIL image.
    """
    if isinstance(model, Classifier):
        if transform is not None:
            raise ToughenError("A run has its own preprocessing. Remove transform=, which is only for your own model.")
        return model, model.preprocessing
    levels = estimate_intensity_levels([sample.path for sample in test_samples])
    default_preprocessing = Preprocessing(size, levels=levels) if size else None
    if transform is None:
        return model, default_preprocessing
    if not callable(transform):
        raise ToughenError(f"Expected a callable as transform, such as Normalize, got a {type(transform).__name__}.")
    example_size = size or DEFAULT_EXAMPLE_SIZE
    example_image = _open_first_readable_image(test_samples) or Image.new("RGB", (example_size, example_size))
    try:
        example_output = transform(example_image)
    except TypeError, AttributeError:  # The transform takes tensors.
        example_output = None
    if not isinstance(example_output, Tensor):
        return _TransformedModel(model, transform), default_preprocessing
    if not test_samples:
        raise ToughenError(
            "The transform takes PIL images, but a loader yields tensors. Move the transform into the loader's Dataset."
        )
    preprocessing = _infer_preprocessing(transform, example_image, example_output, size)
    return _TransformedModel(model, preprocessing.normalize), replace(preprocessing, levels=levels)


def warn_if_normalization_missing(model: Model, test: ImageSet | Loader, result: EvaluationResult) -> None:
    """Log a warning if a common normalization significantly raises the accuracy on a sample of the test images.

    Args:
        model: The user's model.
        test: The test images. An iterator is skipped, because the evaluation has exhausted it.
        result: The model's result on `test` without normalization.
    """
    if result.correct.mean() >= NORMALIZATION_ACCURACY_LIMIT or isinstance(test, Iterator):
        return
    images, labels = _sample_images(test, math.ceil(len(result.labels) / NORMALIZATION_SAMPLE_COUNT))
    if images.shape[1] != 3 or not 0 <= images.min() <= images.max() <= 1:
        return

    def check_predictions(inputs: Tensor) -> Tensor:
        return compute_logits(model, inputs.split(compute_batch_size(inputs.shape[2]))).argmax(dim=1) == labels

    baseline_correct = check_predictions(images)
    correct_by_normalization = {}
    for mean, std in COMMON_NORMALIZATIONS:
        normalized_images = (images - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(std).view(3, 1, 1)
        try:
            correct_by_normalization[mean, std] = check_predictions(normalized_images)
        except ValueError, AssertionError:  # The model validates its input range, so it expects no normalization.
            return
    (mean, std), best_correct = max(correct_by_normalization.items(), key=lambda item: int(item[1].sum()))
    win_count = int((best_correct & ~baseline_correct).sum())
    loss_count = int((baseline_correct & ~best_correct).sum())
    # A sign test at three standard deviations, because this is the best of several candidates.
    if win_count - loss_count > 3 * math.sqrt(win_count + loss_count):
        logger.warning(
            f"The model seems to expect normalized input: its accuracy on {len(labels)} test images is "
            f"{best_correct.float().mean():.0%} with normalization, and {baseline_correct.float().mean():.0%} on "
            "floats in 0..1. Pass its transform to evaluate, such as "
            f"transform=torchvision.transforms.Normalize({mean}, {std})."
        )


def _infer_preprocessing(
    transform: Transform, example_image: Image.Image, example_output: Tensor, size: int | None
) -> _TransformPreprocessing:
    if example_output.ndim != 3 or len(example_output) not in (1, 3) or not example_output.is_floating_point():
        raise ToughenError(
            "Expected the transform to return floats (3, H, W), "
            f"got {example_output.dtype} {tuple(example_output.shape)}. End it with ToTensor or Normalize."
        )
    height, width = example_output.shape[1:]
    keeps_size = (width, height) == example_image.size
    if height != width and not (size and keeps_size):
        hint = "Pass size=, or add a Resize." if keeps_size else LOADER_HINT
        raise ToughenError(
            f"The transform returns {width}×{height} pixels, but images from a directory must be square. {hint}"
        )
    # Three uniform images give the transform's affine scaling, and show whether it is affine.
    outputs = [transform(Image.new("RGB", example_image.size, (level,) * 3)) for level in (0, 51, 255)]
    black, gray, white = (output[:, height // 2, width // 2].view(-1, 1, 1) for output in outputs)
    if not torch.allclose((gray - black) / (white - black), torch.tensor(51 / 255).to(gray), atol=0.01):
        raise ToughenError(
            f"Expected the transform only to resize, crop and normalize, but it is nonlinear. {LOADER_HINT}"
        )
    return _TransformPreprocessing(size or height, transform=transform, black=black, white=white)


def _open_first_readable_image(samples: list[Sample]) -> Image.Image | None:
    for sample in samples:
        try:
            return open_image(sample.path)
        except UnreadableImageError:  # Reported later, when the whole dataset is read.
            continue
    return None


def _sample_images(test: ImageSet | Loader, step: int) -> tuple[Tensor, Tensor]:
    """Return every `step`-th image as floats, and its label. The first images alone are often all of one class."""
    if isinstance(test, ImageSet):
        indices = torch.arange(0, len(test), step)
        return test.load_batch(indices) / 255, test.labels[indices]
    label_batches: list[Tensor] = []
    image_batches = []
    offset = 0
    for batch in iter_image_batches(test, label_batches):
        image_batches.append(batch[-offset % step :: step].cpu().clone())
        offset += len(batch)
    images = torch.cat(image_batches)
    if images.dtype == torch.uint8:
        images = images / 255
    return images, torch.cat(label_batches)[::step]
