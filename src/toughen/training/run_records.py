"""What a run stores in addition to its classifier: its log, its held-out predictions and its image fingerprints."""

import json
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from toughen.core.atomic_files import encode_json
from toughen.core.errors import ToughenError, format_truncated_list
from toughen.core.progress import logger
from toughen.datasets.image_reader import FileWarning
from toughen.datasets.near_duplicates.grouping import UNKNOWN_LABEL, FingerprintSet, find_duplicates
from toughen.imaging.video import parse_frame_path
from toughen.models.serialization import RESTORE_HINT
from toughen.ood.calibration import HeldOutPredictions
from toughen.runs.file_names import FILE_WARNINGS_FILE, FINGERPRINTS_FILE, HELD_OUT_FILE, TRAINING_LOG_FILE
from toughen.runs.migrations import read_format_1_digests
from toughen.runtime.tensor_files import load_tensors, serialize_tensors
from toughen.training.training_data import Split

DELETE_HINT = "Delete it: the run works without it"


@dataclass
class TrainingLog:
    """The messages of a training run, for its report. The field names are the stored keys.

    Attributes:
        choices: The values that toughen selected, with the reasons.
        warnings: Problems with the run as a whole.
        suspects: Probable label errors, each with `path`, `label` and `suggested`, in descending order of likelihood.
        remarks: Problems with single files.
    """

    choices: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    suspects: list[dict[str, str]] = field(default_factory=list)
    remarks: list[FileWarning] = field(default_factory=list)

    def record_choice(self, message: str) -> None:
        """Log `message` at level INFO, and append it to `choices`."""
        logger.info(message)
        self.choices.append(message)

    def record_warning(self, message: str) -> None:
        """Log `message` at level WARNING, and append it to `warnings`."""
        logger.warning(message)
        self.warnings.append(message)

    def record_file_warnings(self, paths: list[str], text: str) -> None:
        """Log one warning that names `paths`, and append `text` to `remarks` for each that has no such remark yet."""
        if paths:
            logger.warning(f"{format_truncated_list(paths, 10)}: {text}.")
        self.remarks += [FileWarning(path, text) for path in paths if FileWarning(path, text) not in self.remarks]

    def serialize_files(self) -> dict[str, bytes]:
        """Return the content of `notes.json` and, if there are remarks, of `remarks.json`, by file name."""
        messages = {"choices": self.choices, "warnings": self.warnings, "suspects": self.suspects}
        files = {TRAINING_LOG_FILE: encode_json(messages)}
        if self.remarks:
            files[FILE_WARNINGS_FILE] = encode_json([remark._asdict() for remark in self.remarks])
        return files

    @classmethod
    def load(cls, run_directory: Path) -> TrainingLog:
        """Read the log of a run.

        Args:
            run_directory: The run.

        Returns:
            The log, which is empty if the run was shared without it.

        Raises:
            ToughenError: If a file is damaged.
        """
        path = run_directory / TRAINING_LOG_FILE
        try:
            log = cls(**json.loads(path.read_bytes())) if path.exists() else cls()
            path = run_directory / FILE_WARNINGS_FILE
            if path.exists():
                log.remarks = [FileWarning(**values) for values in json.loads(path.read_bytes())]
        except (ValueError, TypeError, KeyError) as error:
            raise ToughenError(f"{path} is damaged ({error}). {DELETE_HINT}.") from error
        return log


def serialize_held_out(held_out: HeldOutPredictions | None) -> bytes:
    """Return the content of `held-out.safetensors`, which has no tensors if `held_out` is None."""
    return serialize_tensors(held_out.to_tensors() if held_out else {})


def load_held_out(run_directory: Path) -> HeldOutPredictions | None:
    """Return the held-out predictions stored in `run_directory`, or None if there are none."""
    path = run_directory / HELD_OUT_FILE
    tensors = load_tensors(path, RESTORE_HINT) if path.exists() else {}
    return HeldOutPredictions.from_tensors(tensors) if tensors else None


def serialize_fingerprints(train: Split) -> bytes:
    """Return the content of `training-signatures.safetensors` for the images of `train`."""
    arrays = {"signatures": train.fingerprints, "labels": train.images.labels, "is_lookalike": train.is_lookalike}
    return serialize_tensors({name: torch.as_tensor(array) for name, array in arrays.items()})


def separate_lookalikes(run_directory: Path, split: Split) -> Split:
    """Regroup a split of one class if that class's training images are lookalikes, such as those of a fixed camera.

    Only other classes show that similar images are separate samples, so a split that lacks them cannot tell.

    Args:
        run_directory: The run.
        split: New images, whose labels index the run's classes.

    Returns:
        `split`, with each such image grouped only with its exact copies, unless it is a video frame.
    """
    path = run_directory / FINGERPRINTS_FILE
    tensors = load_tensors(path, DELETE_HINT) if path.exists() else {}
    entries = split.images.entries
    if "is_lookalike" not in tensors or len(np.unique(entries["label"])) > 1:
        return split
    is_class_member = tensors["labels"].numpy() == entries["label"][0]
    if 2 * tensors["is_lookalike"].numpy()[is_class_member].sum() <= is_class_member.sum():
        return split
    is_still = np.array([parse_frame_path(split.images.get_path(index)) is None for index in range(len(split))])
    copy_groups = np.unique(entries["digest"], return_inverse=True)[1]
    groups = np.unique(np.where(is_still, len(split) + copy_groups, split.groups), return_inverse=True)[1]
    return replace(split, groups=groups, is_lookalike=is_still)


def find_training_duplicates(run_directory: Path, split: Split) -> np.ndarray:
    """Find near-duplicates of a run's training images.

    Args:
        run_directory: The run.
        split: The images to check, whose labels index the run's classes.

    Returns:
        A mask over `split`. It is all False if the run was shared without its fingerprints.
    """
    path = run_directory / FINGERPRINTS_FILE
    if not path.exists():
        return np.isin(split.images.entries["digest"], read_format_1_digests(run_directory))
    arrays = {name: tensor.numpy() for name, tensor in load_tensors(path, DELETE_HINT).items()}
    fingerprints = arrays["signatures"]
    # Format 2 stores only the fingerprints.
    labels = arrays.get("labels", np.full(len(fingerprints), UNKNOWN_LABEL))
    is_lookalike = arrays.get("is_lookalike", np.zeros(len(fingerprints), bool))
    return find_duplicates(split.fingerprint_set, FingerprintSet(fingerprints, labels, is_lookalike)) >= 0
