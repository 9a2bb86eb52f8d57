"""Probes that measure accuracy on perturbed copies of test images."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from toughen.core.progress import track_progress
from toughen.evaluation import intervals
from toughen.evaluation.intervals import Estimate
from toughen.evaluation.robustness import attacks
from toughen.evaluation.robustness.audit_result import AccuracyGrid
from toughen.evaluation.robustness.corruptions import CORRUPTIONS, SEVERITIES, corrupt_images
from toughen.ood.model_adapter import Model
from toughen.preprocessing import compute_batch_size
from toughen.runtime import seeds

# The bounds of the attacks, in units of 1/255.
EPSILONS = (0.5, 1, 2, 4, 8)
# The cutoff frequencies, in cycles per pixel.
BAND_RADII = (1 / 16, 1 / 8, 3 / 16, 1 / 4, 3 / 8, 1 / 2)
# The number of steps from DC to the Nyquist frequency.
WAVE_STEPS = 4
# The root mean square of an added wave. It is a quarter of the value in Yin et al., "A Fourier Perspective on Model
# Robustness in Computer Vision", at which the compact networks are near chance for almost every frequency.
WAVE_RMS = 1 / 32


@dataclass(frozen=True)
class Probe:
    """A model and the sample that it is tested on.

    Attributes:
        model: A forward function from `run_in_eval_mode`.
        images: uint8 (N, 3, H, W), shuffled.
        labels: Class indices, shape (N,).
    """

    model: Model
    images: Tensor
    labels: Tensor

    def check_predictions(self, indices: Tensor, make_inputs: Callable[[Tensor], Tensor]) -> np.ndarray:
        """Classify perturbed images in batches.

        Args:
            indices: The indices of the images to test.
            make_inputs: Returns the model's input for a batch of indices.

        Returns:
            For each of `indices`, whether the prediction is correct.
        """
        index_batches = indices.split(compute_batch_size(self.images.shape[2]))
        correct = [self.model(make_inputs(batch)).argmax(dim=1) == self.labels[batch] for batch in index_batches]
        return torch.cat(correct).numpy()

    def measure_grid[Row, Column](
        self,
        title: str,
        rows: dict[str, Row],
        columns: dict[str, Column],
        count_per_cell: int,
        perturb: Callable[[Tensor, Row, Column], Tensor],
    ) -> AccuracyGrid:
        """Measure the accuracy under each combination of two conditions.

        Args:
            title: The label of the progress bar.
            rows: The first condition's values, by name.
            columns: The second condition's values, by name.
            count_per_cell: Every cell uses the first `count_per_cell` images.
            perturb: Returns the model's input for a batch of indices, a row value and a column value.

        Returns:
            The accuracy of each cell.
        """
        indices = torch.arange(min(count_per_cell, len(self.images)))
        cells = [(row, column) for row in rows.values() for column in columns.values()]
        accuracies = []
        for cell_index, (row, column) in enumerate(track_progress(cells, title, len(cells))):
            with seeds.seed_torch(cell_index):
                correct = self.check_predictions(indices, lambda batch: perturb(batch, row, column))  # noqa: B023
            accuracies.append(correct.mean())
        return AccuracyGrid(list(rows), list(columns), np.reshape(accuracies, (len(rows), -1)), len(indices))

    def get_float_images(self, indices: Tensor) -> Tensor:
        """Return the images at `indices` as floats in 0..1."""
        return self.images[indices] / 255


def measure_corruptions(
    probe: Probe,
    count_per_cell: int,
    names: Sequence[str] = (),
    corrupt: Callable[[Tensor, str, int], Tensor] | None = None,
) -> tuple[AccuracyGrid, Estimate]:
    """Measure the accuracy under each corruption and severity.

    Args:
        probe: The model and the sample.
        count_per_cell: Each corruption uses the next `count_per_cell` images, so that the mean covers many images.
        names: The corruptions. The default is all keys of CORRUPTIONS.
        corrupt: Returns the model's input for a batch of indices, a name and a severity. The default applies
            `corrupt_images` to the sample.

    Returns:
        The accuracy by corruption and severity, and the mean error rate.
    """
    names = names or list(CORRUPTIONS)
    corrupt = corrupt or (lambda batch, name, severity: corrupt_images(probe.images[batch], name, severity))
    image_count = len(probe.images)
    count_per_cell = min(count_per_cell, image_count)
    accuracy = np.zeros((len(names), len(SEVERITIES)))
    error_counts, trial_counts = np.zeros(image_count), np.zeros(image_count)
    for row, column in track_progress(np.ndindex(accuracy.shape), "Corruptions", accuracy.size):
        name, severity = names[row], SEVERITIES[column]
        indices = (row * count_per_cell + torch.arange(count_per_cell)) % image_count
        with seeds.seed_torch(row, column):
            correct = probe.check_predictions(indices, lambda batch: corrupt(batch, name, severity))  # noqa: B023
        accuracy[row, column] = correct.mean()
        error_counts[indices.numpy()] += ~correct
        trial_counts[indices.numpy()] += 1
    # Corrupted copies of one image are correlated, so the interval treats each source image as one sample.
    mean_error, is_used = 1 - accuracy.mean(), trial_counts > 0
    error_by_image = mean_error + (error_counts - mean_error * trial_counts)[is_used] / trial_counts[is_used].mean()
    grid = AccuracyGrid(list(names), list(map(str, SEVERITIES)), accuracy, count_per_cell)
    return grid, intervals.estimate_mean(error_by_image[None])


def measure_attacks(probe: Probe, count_per_cell: int) -> AccuracyGrid:
    """Return the accuracy of `probe` by attack and epsilon, on `count_per_cell` images."""
    return probe.measure_grid(
        "Attacks",
        {"fgsm": attacks.run_fgsm, "pgd": attacks.run_pgd},
        {f"{epsilon}/255": epsilon / 255 for epsilon in EPSILONS},
        count_per_cell,
        lambda batch, attack, epsilon: attack(probe.model, probe.get_float_images(batch), probe.labels[batch], epsilon),
    )


def measure_frequency_bands(probe: Probe, count_per_cell: int) -> AccuracyGrid:
    """Return the accuracy of `probe` by filter type and cutoff in cycles per image, on `count_per_cell` images."""
    radii = [radius * min(probe.images.shape[2:]) for radius in BAND_RADII]
    return probe.measure_grid(
        "Frequency bands",
        {"low-pass": True, "high-pass": False},
        {f"{radius:.3g}": radius for radius in radii},
        count_per_cell,
        lambda batch, low_pass, radius: filter_frequency_band(probe.get_float_images(batch), radius, low_pass),
    )


def measure_fourier_sensitivity(probe: Probe, count_per_cell: int) -> AccuracyGrid:
    """Return the accuracy of `probe` by the y and x frequency of an added wave, on `count_per_cell` images."""
    height, width = probe.images.shape[2:]
    # The spectrum of a real image is symmetric, so half of the Fourier plane covers all waves.
    y_frequencies = [round(step * height / 2 / WAVE_STEPS) for step in range(WAVE_STEPS + 1)]
    x_frequencies = [round(step * width / 2 / WAVE_STEPS) for step in range(-WAVE_STEPS, WAVE_STEPS + 1)]
    return probe.measure_grid(
        "Fourier waves",
        {str(cycles): cycles for cycles in y_frequencies},
        {str(cycles): cycles for cycles in x_frequencies},
        count_per_cell,
        lambda batch, y_cycles, x_cycles: add_fourier_wave(probe.get_float_images(batch), y_cycles, x_cycles),
    )


def filter_frequency_band(images: Tensor, radius: float, low_pass: bool) -> Tensor:
    """Apply an ideal low-pass or high-pass filter. Both preserve the mean color.

    Args:
        images: Floats in 0..1, shape (B, 3, H, W).
        radius: The cutoff, in cycles per image.
        low_pass: If True, keep the frequencies strictly below `radius`. If False, keep the others.

    Returns:
        The filtered images, clamped to 0..1.
    """
    height, width = images.shape[2:]
    is_low = torch.fft.fftfreq(height, 1 / height)[:, None].hypot(torch.fft.rfftfreq(width, 1 / width)) < radius
    mask = is_low if low_pass else ~is_low
    mask[0, 0] = True
    return torch.fft.irfft2(torch.fft.rfft2(images) * mask, s=(height, width)).clamp_(0, 1)


def add_fourier_wave(images: Tensor, y_cycles: int, x_cycles: int) -> Tensor:
    """Add one Fourier basis image, with a random sign in each channel.

    Args:
        images: Floats in 0..1, shape (B, 3, H, W).
        y_cycles: The vertical frequency, in cycles per image.
        x_cycles: The horizontal frequency, in cycles per image.

    Returns:
        The perturbed images, clamped to 0..1.
    """
    height, width = images.shape[2:]
    phase = y_cycles * torch.arange(height)[:, None] / height + x_cycles * torch.arange(width) / width
    wave = math.sqrt(2) * (2 * math.pi * phase + math.pi / 4).cos()
    signs = 2.0 * torch.randint(2, (*images.shape[:2], 1, 1)) - 1
    return (images + WAVE_RMS * signs * wave).clamp_(0, 1)
