"""Everything that differs between the stored formats of a run.

The functions take tensors of any array library and only move them between keys, so this module imports no torch.

Format 1 differs from format 2 in these ways:

- The weights file holds one network that ends in its logits, and `classifier.json` has no `backbones`.
- The training images are recorded as exact digests, not as fingerprints.

Formats 1 and 2 lack `config.json` and `settings.task`, which are derived from the other settings.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from toughen.runs.file_names import CLASSIFIER_FILE, LEGACY_DIGESTS_FILE

# The name of the last layer in each of toughen's own networks of format 1. Any other model of format 1 is timm's.
_FORMAT_1_HEAD_LAYERS = {"compact": "head", "compact-wide": "head", "paper-resnet18": "fc", "paper-cnn": "10"}
_FORMAT_1_DIGEST_DTYPE = "<u8"
_OBJECT_PRESETS = ("cutouts", "drawings", "kinds", "views", "meshes")
_DEFAULT_ACCEPT_RATE = 0.95


def has_format_1_weights(weights: Mapping[str, Any]) -> bool:
    """Return whether `weights`, the tensors of a run's weights file, have the layout of format 1."""
    return "mean" in weights


def migrate_classifier[T](
    description: dict[str, Any], weights: dict[str, T], settings: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, T]]:
    """Convert a stored classifier to the current format, in memory.

    A timm network of format 1 is returned unchanged, so `has_format_1_weights` still holds for it. Its last layer has
    no standard name, and its reference statistics were fitted to the whole network.

    Args:
        description: The content of `classifier.json`.
        weights: The tensors of the weights file, by name.
        settings: The `settings` of `toughen.json`.

    Returns:
        The description and the weights.

    Raises:
        KeyError: If a required field is missing.
    """
    if not has_format_1_weights(weights) or settings["model"] not in _FORMAT_1_HEAD_LAYERS:
        return description, weights
    head_prefix = f"network.{_FORMAT_1_HEAD_LAYERS[settings['model']]}."
    migrated_weights = {}
    for name, tensor in weights.items():
        if name.startswith(head_prefix):
            migrated_weights[f"head.{name.removeprefix(head_prefix)}"] = tensor
        else:
            migrated_weights[f"backbone.{name}"] = tensor
    architecture = {"name": settings["model"], "input_size": description["preprocessing"]["size"]}
    return description | {"backbones": [architecture]}, migrated_weights


def read_format_1_digests(run_directory: Path) -> np.ndarray:
    """Return the uint64 digests of the training images in `run_directory`. Runs of later formats have none."""
    path = run_directory / LEGACY_DIGESTS_FILE
    return np.fromfile(path, _FORMAT_1_DIGEST_DTYPE) if path.exists() else np.zeros(0, _FORMAT_1_DIGEST_DTYPE)


def get_task_name(settings: Mapping[str, Any]) -> str:
    """Return the task of a run from its `settings`, which may name only a preset, or neither."""
    if "task" in settings:
        return settings["task"]
    if settings.get("preset") == "people":
        return "people"
    return "objects" if settings.get("preset") in _OBJECT_PRESETS else "photos"


def reconstruct_config(run_directory: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """Derive the content of `config.json` for a run that has none.

    Args:
        run_directory: The run.
        settings: The `settings` of its `toughen.json`.

    Returns:
        The keys that `--update` reads. `options` has only the options that the settings determine.
    """
    classifier_path = run_directory / CLASSIFIER_FILE
    if classifier_path.exists():
        preprocessing = json.loads(classifier_path.read_bytes())["preprocessing"]
    else:
        preprocessing = {name: settings.get(name) for name in ("size", "crop", "levels")}
    options = {name: settings.get(name) for name in ("batch_size", "lr")}
    if settings.get("accept") != _DEFAULT_ACCEPT_RATE:
        options["accept"] = settings.get("accept")
    return {
        "options": options,
        "task": get_task_name(settings),
        "preset": {"name": settings.get("preset")},
        "augmentation": {"name": settings["augment"], "parameters": settings.get("augment_parameters", {})},
        "model": settings["model"],
        "pretrained": settings.get("pretrained"),
        "freeze": settings.get("freeze", False),
        "preprocessing": preprocessing,
        "seed": settings["seed"],
        "is_default_augmentation": settings.get("chose_augment", False),
        "upscaled_size": settings.get("enlarged"),
    }
