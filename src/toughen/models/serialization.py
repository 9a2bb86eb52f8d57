"""Saving and loading a run's classifier as JSON and safetensors, so that loading executes no stored code."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from toughen.core.atomic_files import PathLike, encode_json
from toughen.core.errors import ToughenError
from toughen.inference.keypoints import KeypointVerifier
from toughen.inference.object_detector import ObjectDetector
from toughen.models.backbones.backbone import Architecture, Backbone, EnsembleBackbone
from toughen.models.backbones.frozen_backbone import FrozenBackbone
from toughen.models.backbones.paired_backbone import PairedBackbone
from toughen.models.classifier import Classifier
from toughen.models.heads.legacy_person_head import LegacyPersonHead
from toughen.models.heads.person_head import ConditionalPersonHead, PersonHead
from toughen.models.heads.prototype_head import ClosedFormHead, EnsembleHead, PrototypeHead
from toughen.models.heads.routing_head import RoutingHead
from toughen.models.legacy_classifier import build_legacy_classifier
from toughen.models.registry import build_backbone, create_linear_head
from toughen.ood.statistics import ReferenceStatistics
from toughen.runs.file_names import CLASSIFIER_FILE, DETECTOR_FILE, KEYPOINTS_FILE, REFERENCES_FILE, WEIGHTS_FILE
from toughen.runs.migrations import has_format_1_weights, migrate_classifier
from toughen.runs.output_directory import read_run_metadata
from toughen.runtime import distributed, seeds
from toughen.runtime.image_tensors import Preprocessing
from toughen.runtime.tensor_files import load_tensors, select_by_prefix, serialize_tensors

RESTORE_HINT = f"Restore it from a copy, or delete the run's {CLASSIFIER_FILE} and run the same `toughen train` again"


def is_finished(run_directory: Path) -> bool:
    """Return whether the training in `run_directory` has finished."""
    return (run_directory / CLASSIFIER_FILE).exists()


def serialize_classifier(classifier: Classifier) -> dict[str, bytes]:
    """Return the content of each file of `classifier` by name. The last file marks a run as finished."""
    files = {WEIGHTS_FILE: serialize_tensors(classifier.state_dict())}
    if classifier.keypoints:
        files[KEYPOINTS_FILE] = classifier.keypoints.to_bytes()
    if classifier.object_detector:
        files[DETECTOR_FILE] = classifier.object_detector.to_bytes()
    return files | serialize_calibration(classifier)


def serialize_calibration(classifier: Classifier) -> dict[str, bytes]:
    """Return those files of `classifier` that depend on its temperature or threshold, by name."""
    backbone = classifier.backbone
    backbones = [backbone.frozen, backbone.trained] if isinstance(backbone, EnsembleBackbone) else [backbone]
    if isinstance(backbone, PairedBackbone):
        backbones = list(backbone.members)
    description = {
        "classes": classifier.classes,
        "preprocessing": asdict(classifier.preprocessing),
        "backbones": [asdict(member.architecture) for member in backbones],
        "score": classifier.score,
        "threshold": classifier.threshold,
        "views": classifier.views,
        "temperature": classifier.temperature,
    }
    if classifier.keypoints:
        description["has_keypoints"] = True
    if classifier.object_detector:
        description["min_confidence"] = classifier.object_detector.min_confidence
    files = {}
    if classifier.references:
        files[REFERENCES_FILE] = serialize_tensors(classifier.references.to_tensors())
    files[CLASSIFIER_FILE] = encode_json(description)
    return files


def to_run_directory(run: PathLike) -> Path:
    """Validate the type of a public function's `run` argument.

    Args:
        run: The caller's argument.

    Returns:
        `run` as a path.

    Raises:
        ToughenError: If `run` is not a string or a path.
    """
    if not isinstance(run, str | os.PathLike):
        raise ToughenError(
            f"Expected a run directory, got a {type(run).__name__}. Give the `out` of toughen.train. "
            "A model of your own works with toughen.evaluate and toughen.Detector."
        )
    return Path(run)


def load(run: PathLike, device: str | None = "cpu") -> Classifier:
    """Load the classifier of a finished run. Loading leaves torch's random state unchanged.

    Args:
        run: The `out` directory of `toughen.train`, in the current or an earlier format.
        device: A torch device, such as "cpu" or "cuda:1". None selects a GPU if there is one.

    Returns:
        The classifier on `device`, in eval mode.

    Raises:
        ToughenError: If `run` is not a finished run, is damaged or has a newer format, or `device` is unavailable.
    """
    run_directory = to_run_directory(run)
    target_device = distributed.get_device(None if device is None else str(device))
    metadata = read_run_metadata(run_directory)
    kind = metadata.get("kind")
    if kind != "train":
        raise ToughenError(
            f"{run_directory} holds the output of `toughen {kind}`, not one run. Give the directory of one run."
        )
    if not is_finished(run_directory):
        raise ToughenError(f"The training in {run_directory} has not finished. Run the same command to continue it.")
    try:
        classifier = _read_classifier(run_directory, metadata["settings"])
    except ToughenError:
        raise
    except (FileNotFoundError, ValueError, LookupError, TypeError, RuntimeError, AttributeError) as error:
        cause = str(error).splitlines()[0]
        raise ToughenError(f"The run in {run_directory} is damaged ({cause}). {RESTORE_HINT}.") from error
    return classifier.to(target_device).eval()


def _read_classifier(run_directory: Path, settings: dict[str, Any]) -> Classifier:
    description = json.loads((run_directory / CLASSIFIER_FILE).read_bytes())
    weights = load_tensors(run_directory / WEIGHTS_FILE, RESTORE_HINT)
    description, weights = migrate_classifier(description, weights, settings)
    classes = description["classes"]
    preprocessing_fields: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in description["preprocessing"].items()
    }
    preprocessing = Preprocessing(**preprocessing_fields)
    # Building a network draws its initial weights, which must not advance the caller's random state.
    with seeds.seed_torch(0):
        if has_format_1_weights(weights):
            classifier = build_legacy_classifier(weights, settings["model"], classes, preprocessing)
        else:
            backbone, head = _build_backbone_and_head(description["backbones"], weights, len(classes))
            classifier = Classifier(backbone, head, classes, preprocessing)
            classifier.load_state_dict(weights)
    classifier.threshold = description["threshold"]
    classifier.views = description["views"]
    classifier.temperature = description["temperature"]
    if description.get("has_keypoints"):
        classifier.keypoints = KeypointVerifier.from_bytes((run_directory / KEYPOINTS_FILE).read_bytes())
    # Deleting the detector's file removes it from the run.
    if "min_confidence" in description and (run_directory / DETECTOR_FILE).exists():
        content = (run_directory / DETECTOR_FILE).read_bytes()
        classifier.object_detector = ObjectDetector.from_bytes(content, description["min_confidence"], len(classes))
    if description["score"] != classifier.score:
        reference_tensors = load_tensors(run_directory / REFERENCES_FILE, RESTORE_HINT)
        classifier.references = ReferenceStatistics.from_tensors(reference_tensors)
    return classifier


def _build_backbone_and_head(
    architectures: list[dict[str, Any]], weights: dict[str, Tensor], class_count: int
) -> tuple[Backbone | EnsembleBackbone, nn.Module]:
    backbone, *auxiliary_backbones = (build_backbone(Architecture(**fields)) for fields in architectures)
    head_tensors = select_by_prefix(weights, "head.")
    if (
        auxiliary_backbones
        and isinstance(backbone, FrozenBackbone)
        and isinstance(auxiliary_backbones[0], FrozenBackbone)
    ):
        person_head = _build_frozen_head(select_by_prefix(head_tensors, "person."))
        general_head = PrototypeHead(select_by_prefix(head_tensors, "general."))
        tensors = {name: tensor for name, tensor in head_tensors.items() if "." not in name}
        return PairedBackbone(backbone, auxiliary_backbones[0]), RoutingHead(tensors, person_head, general_head)
    if auxiliary_backbones:
        trained = auxiliary_backbones[0]
        return EnsembleBackbone(backbone, trained, create_linear_head(trained, class_count)), EnsembleHead(head_tensors)
    if not backbone.architecture.frozen:
        return backbone, create_linear_head(backbone, class_count)
    return backbone, _build_frozen_head(head_tensors)


def _build_frozen_head(head_tensors: dict[str, Tensor]) -> ClosedFormHead:
    """Return the type of head that has the buffers `head_tensors`."""
    if "people" not in head_tensors:
        return PrototypeHead(head_tensors)
    if "margins" not in head_tensors:
        return LegacyPersonHead(head_tensors)
    return ConditionalPersonHead(head_tensors) if "gate" in head_tensors else PersonHead(head_tensors)
