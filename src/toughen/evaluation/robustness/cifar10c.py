"""Evaluation on a local copy of Hendrycks and Dietterich's CIFAR-10-C files."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from toughen.core.atomic_files import PathLike
from toughen.core.errors import ToughenError, format_truncated_list
from toughen.evaluation.intervals import Estimate
from toughen.evaluation.robustness.audit_result import AccuracyGrid
from toughen.evaluation.robustness.corruptions import SEVERITIES
from toughen.evaluation.robustness.probes import Probe, measure_corruptions
from toughen.ood.model_adapter import Model

CLASS_NAMES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
CORRUPTION_NAMES = (
    "gaussian_noise", "shot_noise", "impulse_noise", "defocus_blur", "glass_blur", "motion_blur", "zoom_blur", "snow",
    "frost", "fog", "brightness", "contrast", "elastic_transform", "pixelate", "jpeg_compression",
)  # fmt: skip


class Cifar10C:
    """The memory-mapped CIFAR-10-C files. Each holds the test set five times, by ascending severity.

    Args:
        directory: The directory with labels.npy and one .npy file per corruption.
        classes: The model's class names, in the order of its logits. If None, CIFAR-10's order is assumed.

    Raises:
        ToughenError: If `classes` lacks a class of CIFAR-10, or a file is missing or malformed.
    """

    def __init__(self, directory: PathLike, classes: list[str] | None) -> None:
        if classes is None:
            classes = list(CLASS_NAMES)
        if missing_classes := [name for name in CLASS_NAMES if name not in classes]:
            raise ToughenError(
                "Expected a model with all classes of CIFAR-10-C, but it lacks "
                f"{format_truncated_list(missing_classes)}. Omit --cifar10-c."
            )
        labels = _open_array(Path(directory) / "labels.npy")
        self._image_count = labels.size // len(SEVERITIES)
        self._arrays = {name: _open_array(Path(directory) / f"{name}.npy") for name in CORRUPTION_NAMES}
        for name, array in self._arrays.items():
            if (array.shape, array.dtype) != ((labels.size, 32, 32, 3), np.uint8) or self._image_count == 0:
                raise ToughenError(
                    f"Expected {name}.npy in {directory} to be uint8 (N, 32, 32, 3), with one image per label in "
                    f"labels.npy and N >= {len(SEVERITIES)}, got {array.dtype} {array.shape} for {labels.size} labels. "
                    "Extract CIFAR-10-C again."
                )
        if labels.ndim != 1 or not np.isin(labels, range(len(CLASS_NAMES))).all():
            raise ToughenError(
                f"Expected labels.npy in {directory} to be a vector of labels from 0 to 9, got another shape or other "
                "values. Extract CIFAR-10-C again."
            )
        logit_index_by_label = torch.tensor([classes.index(name) for name in CLASS_NAMES])
        self._labels = logit_index_by_label[labels[: self._image_count].astype(int)]

    def measure_corruptions(
        self, model: Model, image_size: tuple[int, ...], count_per_cell: int
    ) -> tuple[AccuracyGrid, Estimate]:
        """Measure a model's accuracy on the files.

        Args:
            model: A forward function from `run_in_eval_mode`.
            image_size: The (height, width) that the images are resized to.
            count_per_cell: The maximum number of images per corruption and severity.

        Returns:
            The accuracy by corruption and severity, and the mean error rate.
        """

        def load_corrupted(indices: Tensor, name: str, severity: int) -> Tensor:
            pixels = self._arrays[name][(severity - 1) * self._image_count + indices.numpy()]
            images = torch.from_numpy(pixels).permute(0, 3, 1, 2)
            return torch.nn.functional.interpolate(images, image_size, mode="bilinear")

        placeholders = torch.zeros((), dtype=torch.uint8).expand(self._image_count, 3, *image_size)
        probe = Probe(model, placeholders, self._labels)
        return measure_corruptions(probe, count_per_cell, CORRUPTION_NAMES, load_corrupted)


def _open_array(path: Path) -> np.ndarray:
    try:
        return np.load(path, mmap_mode="r")
    except (OSError, ValueError, EOFError) as error:
        raise ToughenError(f"Cannot read {path}. Pass the directory that holds CIFAR-10-C's .npy files.") from error
