"""The policy that sets a classifier's temperature and unknown threshold in `train`, `--update` and `calibrate`."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import torch

from toughen.core.atomic_files import encode_json
from toughen.core.errors import ToughenError
from toughen.core.progress import logger, track_progress
from toughen.models.classifier import Classifier
from toughen.models.heads.prototype_head import ClosedFormHead
from toughen.ood.calibration import (
    MIN_COSINE_TEMPERATURE,
    MIN_NETWORK_TEMPERATURE,
    MIN_THRESHOLD_SAMPLES,
    HeldOutPredictions,
    compute_acceptance_threshold,
    fit_temperature,
)
from toughen.ood.detector import DEFAULT_ACCEPT_RATE
from toughen.ood.outliers import LABEL_ERROR_LIMITS, find_outliers
from toughen.runs.file_names import THRESHOLD_POLICY_FILE
from toughen.training.run_records import TrainingLog, load_held_out
from toughen.training.training_data import Split
from toughen.training.user_calibration import UserCalibration

THRESHOLD_OUTLIER = "unlike the other images of its class, so it does not raise the unknown threshold"


@dataclass(frozen=True)
class ThresholdPolicy:
    """How held-out predictions become a threshold. A task creates it after training, and the run stores it.

    The threshold is a quantile of the held-out scores that outliers cannot determine. Unless all images are the
    user's val images, it is shifted by the offset that brings the quantile at the rate `accept` within the bounds.
    The offset is the same for every rate, so a lower rate never gives a higher threshold.

    Attributes:
        accept: The acceptance rate to which the other fields refer.
        estimate: The threshold to use with fewer than MIN_THRESHOLD_SAMPLES held-out groups.
        min_threshold: The lower bound, for held-out images that are easier than later images.
        max_threshold: The upper bound.
        has_synthetic_samples: Whether the held-out training images are templates, which val images then replace.
        ceiling: A limit on the threshold at rates up to `accept`, which also holds for the user's val images.
    """

    accept: float
    estimate: float | None = None
    min_threshold: float | None = None
    max_threshold: float | None = None
    has_synthetic_samples: bool = False
    ceiling: float | None = None

    @classmethod
    def load(cls, run_directory: Path, classifier: Classifier, accept: float) -> ThresholdPolicy:
        """Read the policy of a run.

        Args:
            run_directory: The run.
            classifier: The run's classifier.
            accept: The rate at which its threshold was last set.

        Returns:
            The stored policy. If there is none, the current threshold is the lower bound, which preserves any offset.

        Raises:
            ToughenError: If the file is damaged.
        """
        path = run_directory / THRESHOLD_POLICY_FILE
        if not path.exists():
            return cls(accept, classifier.threshold, min_threshold=classifier.threshold)
        try:
            return cls(**json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise ToughenError(f"{path} is damaged ({error}). Delete it: the run works without it.") from error

    def to_bytes(self) -> bytes:
        """Return the content of `threshold-policy.json`."""
        return encode_json(asdict(self))

    def select_samples(self, held_out: HeldOutPredictions | None, val_only: bool = False) -> HeldOutPredictions | None:
        """Select the predictions that set the threshold.

        Args:
            held_out: All held-out predictions.
            val_only: Whether the user asked for the val images alone.

        Returns:
            The selected rows, without images that lack a required face, or None if `held_out` is None.
        """
        if not held_out:
            return None
        if val_only or (self.has_synthetic_samples and held_out.is_val.any()):
            samples = held_out.select_rows(held_out.is_val)
        else:
            samples = held_out.select_calibration_samples()
        return samples.select_rows(~samples.is_rejected)

    def apply(self, classifier: Classifier, samples: HeldOutPredictions | None, accept: float) -> bool:
        """Set the temperature and the threshold of a classifier.

        Args:
            classifier: The classifier to modify.
            samples: The output of `select_samples`.
            accept: The fraction of known images to accept.

        Returns:
            Whether the threshold was measured. If not, a classifier without a threshold gets `estimate`.
        """
        if not samples or samples.group_count < MIN_THRESHOLD_SAMPLES:
            if classifier.threshold is None:
                classifier.threshold = self.estimate
            return False
        samples = _remove_label_errors(samples, classifier.score)
        is_cosine_head = isinstance(classifier.head, ClosedFormHead)
        min_temperature = MIN_COSINE_TEMPERATURE if is_cosine_head else MIN_NETWORK_TEMPERATURE
        temperature = fit_temperature(samples.logits, samples.labels, samples.group_count, min_temperature)
        classifier.set_temperature(temperature)
        quantile = _compute_quantile(classifier, samples, accept)
        classifier.threshold = quantile + self._compute_offset(classifier, samples)
        if self.ceiling is not None and accept <= self.accept and classifier.threshold > self.ceiling:
            classifier.threshold = self.ceiling
            logger.info(
                f"To keep strangers out, the threshold accepts fewer than {100 * accept:g}% of the held-out images. "
                f"An --accept above {self.accept:g} removes that limit."
            )
        return True

    def compute_offset(self, classifier: Classifier, samples: HeldOutPredictions) -> float:
        """Return the amount that the bounds add to a quantile of the scores that `classifier` gives `samples`."""
        return self._compute_offset(classifier, _remove_label_errors(samples, classifier.score))

    def _compute_offset(self, classifier: Classifier, samples: HeldOutPredictions) -> float:
        if samples.is_val.all():
            return 0.0
        quantile = _compute_quantile(classifier, samples, self.accept)
        return float(np.clip(quantile, self.min_threshold, self.max_threshold)) - quantile


def can_recalibrate(run_directory: Path, classifier: Classifier) -> bool:
    """Return whether the run of `classifier` stores enough predictions for `calibrate --accept` without `--val`."""
    with suppress(ToughenError):  # `calibrate` reports a damaged file, and the other commands work without it.
        calibration = UserCalibration.load(run_directory)
        policy = ThresholdPolicy.load(run_directory, classifier, DEFAULT_ACCEPT_RATE)
        samples = policy.select_samples(load_held_out(run_directory), val_only=bool(calibration and calibration.val))
        return samples is not None and samples.group_count >= MIN_THRESHOLD_SAMPLES
    return False


def replace_val_predictions(
    held_out: HeldOutPredictions | None, classifier: Classifier, val: Split, is_user_val: bool = True
) -> HeldOutPredictions | None:
    """Score val images, and use them instead of any earlier ones.

    Args:
        held_out: The current held-out predictions.
        classifier: The classifier.
        val: The new val images.
        is_user_val: Whether the user gave them, as opposed to a holdout from the training images.

    Returns:
        The rows of `held_out` that are not val images followed by those of `val`, or None if there are no rows.
    """
    tables = [held_out.select_rows(~held_out.is_val)] if held_out else []
    if len(val):
        batches = track_progress(val.images.iter_batches(), "Scoring val images", len(val.images.get_label_batches()))
        scored = classifier.detector().score_batches(batches)
        val_predictions = HeldOutPredictions(
            logits=scored.logits * classifier.temperature,
            scores=dict(sorted(scored.scores.items())),
            labels=val.images.labels,
            groups=torch.from_numpy(val.groups),
            digests=torch.from_numpy(val.images.entries["digest"].view(np.int64).copy()),
            is_val=torch.full((len(val),), is_user_val),
            is_rejected=classifier.find_rejected(scored.logits, val.images.entries["lacks_face"]),
        )
        tables.append(val_predictions)
    return HeldOutPredictions.concatenate(tables) if tables else None


def report_outliers(
    classifier: Classifier, samples: HeldOutPredictions | None, splits: Sequence[Split], log: TrainingLog
) -> None:
    """Name the outliers that the threshold rejects.

    Args:
        classifier: The calibrated classifier.
        samples: The predictions that set its threshold.
        splits: The images among which to look up the paths.
        log: Receives the warning. An image that already has a remark there is not named again.
    """
    if not samples or samples.group_count < MIN_THRESHOLD_SAMPLES:
        return
    is_outlier = find_outliers(samples.scores[classifier.score], samples.is_misclassified, samples.groups)
    is_rejected = classifier.is_unknown(samples.apply_temperature(classifier.temperature))
    digests = samples.digests[is_outlier & is_rejected].numpy()
    paths = []
    for split in splits:
        indices = np.flatnonzero(np.isin(split.images.entries["digest"].view(np.int64), digests))
        paths += [split.images.get_path(index) for index in indices.tolist()]
    named_paths = {remark.path for remark in log.remarks}
    log.record_file_warnings([path for path in paths if path not in named_paths], THRESHOLD_OUTLIER)


def _compute_quantile(classifier: Classifier, samples: HeldOutPredictions, accept: float) -> float:
    scores = samples.apply_temperature(classifier.temperature).scores[classifier.score]
    quantile = compute_acceptance_threshold(scores, accept, samples.group_count)
    is_inlier = ~find_outliers(samples.scores[classifier.score], samples.is_misclassified, samples.groups)
    inlier_quantile = compute_acceptance_threshold(scores[is_inlier], accept, len(samples.groups[is_inlier].unique()))
    # The quantile of all samples gives the requested rate, so it is used unless the outliers determine it.
    return min(quantile, max(inlier_quantile, float(scores[is_inlier].max())))


def _remove_label_errors(samples: HeldOutPredictions, score_name: str) -> HeldOutPredictions:
    is_error = find_outliers(samples.scores[score_name], samples.is_misclassified, samples.groups, LABEL_ERROR_LIMITS)
    return samples.select_rows(~is_error)
