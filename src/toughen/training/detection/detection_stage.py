"""The stage of `train --detect` that follows the classifier: it adds a detector to a finished run."""

from pathlib import Path

from toughen.core.atomic_files import PathLike, encode_json, write_files_atomically
from toughen.core.errors import ToughenError
from toughen.inference.object_detector import ConfidenceRule, ObjectDetector
from toughen.models import serialization
from toughen.models.backbones.dinov2 import Dinov2Backbone
from toughen.runs.file_names import CONFIG_FILE, DETECTOR_FILE
from toughen.synthesis.detection_objects import read_objects
from toughen.synthesis.source_images import BackgroundImages
from toughen.training.config import RunConfig
from toughen.training.detection import detector_training
from toughen.training.detection.samples import SCENE_SIZE
from toughen.training.runner import Run

DEFAULT_MIN_CONFIDENCE = 0.4


def add_detector(run: Run, backbone: Dinov2Backbone, data: PathLike, config: RunConfig, run_directory: Path) -> None:
    """Train a detector for the classes of a run, and store it in the run.

    Args:
        run: A finished run. Its classifier and its log are modified.
        backbone: The output of `create_detector_backbone`.
        data: The run's data set, whose templates and meshes are rendered.
        config: The run's config.
        run_directory: The run's directory, which the caller has locked.
    """
    classifier, recipe = run.classifier, detector_training.DEFAULT_RECIPE
    labeled = read_objects(data, SCENE_SIZE, run_directory)
    label_by_class = {name: label for label, name in enumerate(classifier.classes)}
    labels = [label_by_class.get(labeled.classes[label], -1) for label in labeled.labels]
    if -1 in labels:
        raise ToughenError(
            f"The classifier has not learned {labeled.paths[labels.index(-1)]}, so --detect cannot either. Give every "
            "class a mesh, or every class an image."
        )
    backgrounds = BackgroundImages(config.options.backgrounds, SCENE_SIZE) if config.options.backgrounds else None
    network = detector_training.train_detector_network(
        backbone, labeled.objects, labels, len(classifier.classes), backgrounds, recipe, config.seed
    )
    rule = ConfidenceRule(reference_score=classifier.threshold or 0.0)
    classifier.object_detector = ObjectDetector(network, rule, DEFAULT_MIN_CONFIDENCE)
    run.training_log.record_choice(
        f"Detector: a head on DINOv2-S, trained on {recipe.scene_count:,} scenes. The classifier names its boxes."
    )
    files = {DETECTOR_FILE: classifier.object_detector.to_bytes(), CONFIG_FILE: encode_json(config.to_dict())}
    files |= run.training_log.serialize_files() | serialization.serialize_calibration(classifier)
    write_files_atomically(run_directory, files)
