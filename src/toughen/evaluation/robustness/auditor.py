"""Runs every probe of a robustness audit on one fixed sample of test images, so that models are comparable."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor, nn

from toughen.core.errors import ToughenError
from toughen.core.progress import logger
from toughen.datasets.disk_list import DiskList
from toughen.datasets.image_set import ImageSet
from toughen.evaluation import intervals
from toughen.evaluation.robustness import budget, probes
from toughen.evaluation.robustness.audit_result import AuditResult
from toughen.evaluation.robustness.cifar10c import Cifar10C
from toughen.evaluation.robustness.corruptions import CORRUPTIONS
from toughen.evaluation.robustness.saliency import compute_grad_cam
from toughen.models.classifier import Classifier
from toughen.ood.detector import Loader, concatenate_labels, iter_image_batches
from toughen.ood.model_adapter import Model, require_batches, run_in_eval_mode, to_model_input
from toughen.preprocessing import compute_batch_size
from toughen.runtime import seeds

MAX_SAMPLE_BYTES = 2**28


class Auditor:
    """Audits one or more models on the same test images.

    Args:
        test_data: The labeled test images. A loader is read once, by the constructor.
        faces: Test images that all have a fitted face, or None to skip pose, light and occlusion.
        cifar10c: The CIFAR-10-C files, or None to generate the corruptions.

    Attributes:
        test_data: The test images in a repeatable order. Evaluate the model on these, not on the original loader.

    Raises:
        ToughenError: If a loader is empty, or does not yield labeled RGB images of one size, as uint8 or in 0..1.
    """

    def __init__(self, test_data: ImageSet | Loader, faces: ImageSet | None, cifar10c: Cifar10C | None) -> None:
        self._faces, self._cifar10c = faces, cifar10c
        self.test_data = test_data if isinstance(test_data, ImageSet) else _CachedLoader(test_data)
        self._sample_counts: budget.SampleCounts | None = None

    def audit_model(self, model: Model, groups: np.ndarray | None) -> AuditResult:
        """Run all probes on a model. The cost of the first model audited fixes the sample counts for later ones.

        Args:
            model: A function from float images in 0..1 to logits.
            groups: The near-duplicate group of each image of `test_data`, or None if the images are independent.

        Returns:
            The accuracy grids and Grad-CAM maps. A model without gradients gets neither attacks nor maps.
        """
        model = _disable_view_averaging(model)
        examples = self.test_data.load_batch(torch.arange(min(2, len(self.test_data))))
        with run_in_eval_mode(model) as forward, _freeze_parameters(model):
            has_gradients = _has_gradients(forward, examples)
            if self._sample_counts is None:
                self._sample_counts = budget.compute_sample_counts(
                    examples.shape,
                    budget.count_flops(forward, examples[:1], has_gradients),
                    on_gpu=not to_model_input(examples, model).is_cpu,
                    with_faces=bool(self._faces),
                )
            counts = self._sample_counts
            max_images_in_memory = max(counts.default, MAX_SAMPLE_BYTES // examples[0].numel())
            sample_size = min(len(CORRUPTIONS) * counts.default, max_images_in_memory)
            indices = _sample_one_per_group(np.arange(len(self.test_data)) if groups is None else groups)[:sample_size]
            probe = probes.Probe(forward, self.test_data.load_batch(indices), self.test_data.labels[indices])
            correct = probe.check_predictions(torch.arange(len(indices)), probe.get_float_images)

            if self._cifar10c:
                corruption_grid, corruption_error = self._cifar10c.measure_corruptions(
                    forward, examples.shape[2:], counts.default
                )
            else:
                corruption_grid, corruption_error = probes.measure_corruptions(probe, counts.default)
            grids = {"corruptions": corruption_grid}
            saliency_images, heatmaps = probe.images[: counts.attacks], None
            if has_gradients:
                grids["adversarial"] = probes.measure_attacks(probe, counts.attacks)
                heatmaps = _compute_heatmaps(model, forward, saliency_images)
            else:
                logger.warning("The model has no gradients with respect to its input. Skipping attacks and Grad-CAM.")
            grids["frequencies"] = probes.measure_frequency_bands(probe, counts.default)
            grids["fourier"] = probes.measure_fourier_sensitivity(probe, counts.waves)
            if self._faces:
                from toughen.evaluation.robustness.face_probes import measure_face_robustness

                grids |= measure_face_robustness(forward, self._faces.sample(counts.faces))
        clean_accuracy = intervals.estimate_rate([correct.mean()], len(correct))
        corruption_source = "CIFAR-10-C" if self._cifar10c else "toughen"
        return AuditResult(clean_accuracy, corruption_source, corruption_error, grids, saliency_images, heatmaps)


class _CachedLoader:
    """A loader's images, cached on disk because a loader may shuffle or be a single-use iterator."""

    def __init__(self, loader: Loader) -> None:
        self._images: DiskList[np.ndarray] = DiskList()
        label_batches: list[Tensor] = []
        shapes = set()
        for batch in iter_image_batches(loader, label_batches):
            shapes.add(batch.shape[1:])
            is_in_range = batch.dtype == torch.uint8 or (batch.min() >= -0.01 and batch.max() <= 1.01)
            if not is_in_range or batch.shape[1] != 3 or len(shapes) > 1:
                raise ToughenError(
                    "Expected RGB images of one size for the audit, uint8 or in 0..1, got shapes "
                    f"{sorted(map(tuple, shapes))} and values in {float(batch.min()):.3g}..{float(batch.max()):.3g}. "
                    "Resize them in the loader, and move any Normalize into the model."
                )
            if batch.dtype != torch.uint8:
                batch = (255 * batch.float()).round().clamp(0, 255).byte()
            for image in batch:
                self._images.append(image.cpu().numpy())
        self._batch_size = compute_batch_size(require_batches(list(shapes))[0][1])
        self.labels = concatenate_labels(label_batches, len(self))

    def __len__(self) -> int:
        return len(self._images)

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor]]:
        index_batches = torch.arange(len(self)).split(self._batch_size)
        return ((self.load_batch(indices), self.labels[indices]) for indices in index_batches)

    def get_path(self, index: int) -> str:
        """Return a placeholder for the path of the image at `index`, since a loader gives no paths."""
        return f"image {index}"

    def load_batch(self, indices: Tensor) -> Tensor:
        """Return the images at `indices` as uint8 (B, 3, H, W)."""
        return torch.from_numpy(np.stack([self._images[index] for index in indices.tolist()]))


def _sample_one_per_group(groups: np.ndarray) -> Tensor:
    """Return the index of one image per group, shuffled, because the intervals assume independent images."""
    with seeds.seed_torch(0):
        order = torch.randperm(len(groups))
    return order[np.sort(np.unique(groups[order.numpy()], return_index=True)[1])]


def _disable_view_averaging(model: Model) -> Model:
    """Return `model` with a single test-time view, because the audit's run time is proportional to the view count."""
    if isinstance(model, Classifier):
        model = copy.copy(model)
        model.views = 1
    return model


@contextmanager
def _freeze_parameters(model: Model) -> Iterator[None]:
    """Turn off the gradients of the parameters of `model`, which attacks do not need."""
    parameters = []
    if isinstance(model, nn.Module):
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in parameters:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in parameters:
            parameter.requires_grad_(True)


def _has_gradients(forward: Model, images: Tensor) -> bool:
    try:
        with torch.enable_grad():
            inputs = (images / 255).requires_grad_()
            torch.autograd.grad(forward(inputs).sum(), inputs)
    except RuntimeError:  # For example, from a model that converts its input to NumPy.
        return False
    return True


def _compute_heatmaps(model: Model, forward: Model, images: Tensor) -> Tensor | None:
    if not isinstance(model, nn.Module):
        return None
    batches = images.split(compute_batch_size(images.shape[2]))
    heatmap_batches = [compute_grad_cam(model, forward, batch / 255) for batch in batches]
    if heatmap_batches[0] is None:
        return None
    return torch.cat([heatmaps for heatmaps in heatmap_batches if heatmaps is not None])
