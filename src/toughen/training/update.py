"""`--update`: restores the stored options and config of a run, and compares its classes with those of the data."""

import json
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from toughen.core.atomic_files import PathLike
from toughen.core.errors import ToughenError, format_truncated_list
from toughen.core.progress import logger
from toughen.datasets.index import DatasetIndex
from toughen.runs.file_names import CLASSIFIER_FILE, CONFIG_FILE, FINGERPRINTS_FILE
from toughen.runs.migrations import reconstruct_config
from toughen.runs.output_directory import FORMAT_VERSION, read_run_metadata
from toughen.runtime.image_tensors import Preprocessing
from toughen.runtime.tensor_files import load_tensors
from toughen.synthesis.config import Augmentation
from toughen.synthesis.parameters import restore_augmentation
from toughen.training.config import RunConfig
from toughen.training.config_resolution import resolve_config
from toughen.training.options import TrainOptions
from toughen.training.tasks.registry import get_task_class
from toughen.training.training_data import Split

MAX_LISTED_CLASSES = 50


def resolve_update_config(
    run_directory: Path,
    data: PathLike,
    options: TrainOptions,
    augmentations: Sequence[Augmentation],
    mine: bool,
    seed: int | None,
) -> tuple[DatasetIndex, RunConfig]:
    """Restore the config of a run for data that has changed.

    An option that is given replaces the stored one. If that changes the run's settings, locking the directory fails.

    Args:
        run_directory: The run to update.
        data: The current data set.
        options: The options given with `--update`.
        augmentations: The augmentation given with `--update`, or none.
        mine: Whether `--mine` was given.
        seed: The seed given with `--update`, or None.

    Returns:
        The files of `data`, and the config.

    Raises:
        ToughenError: If the stored config is damaged, or `data` cannot be listed or has none of the run's classes.
    """
    stored = _read_stored_config(run_directory)
    options = _merge_options(stored["options"], options)
    is_default_augmentation = not augmentations and stored["is_default_augmentation"]
    augmentation = augmentations[0] if augmentations else restore_augmentation(**stored["augmentation"])
    index = DatasetIndex.from_source(data, run_directory, augmentation.reads_meshes)
    _require_shared_class(run_directory, {sample.class_name for sample in [*index.train, *index.meshes]})

    # Defaults depend on the data and on the release. The stored values are kept, so that cached features stay valid.
    preprocessing = Preprocessing(**stored["preprocessing"])
    resolved_values = {
        "task": stored["task"],
        "model": stored["model"],
        "pretrained": stored["pretrained"],
        "freeze": stored["freeze"],
        "size": preprocessing.size,
        "crop": preprocessing.crop,
    }
    pinned_options = _merge_options(resolved_values, options)
    preset = get_task_class(stored["task"]).presets.get(stored["preset"]["name"])
    config = resolve_config(pinned_options, index, [augmentation], mine, preset, preprocessing)
    levels = preprocessing.levels or config.preprocessing.levels
    config = replace(
        config,
        options=options,
        seed=stored["seed"] if seed is None else seed,
        preprocessing=replace(config.preprocessing, levels=levels, framing=preprocessing.framing),
        upscaled_size=stored["upscaled_size"],
        is_default_augmentation=is_default_augmentation,
    )
    return index, _restore_unrecorded_steps(config, run_directory)


def report_changes(run_directory: Path, train: Split) -> None:
    """Log the classes and images that an update adds and removes.

    Args:
        run_directory: The run to update. Nothing is logged if it is unfinished.
        train: The decoded training images of the update.

    Raises:
        ToughenError: If none of the run's classes has a readable image.
    """
    stored_classes, classes = _read_stored_classes(run_directory), train.images.classes
    if not stored_classes:
        return
    _require_shared_class(run_directory, classes)
    if added_classes := sorted(set(classes) - set(stored_classes)):
        logger.info(f"The update adds {_format_classes(added_classes)}.")
    if removed_classes := sorted(set(stored_classes) - set(classes)):
        # The report omits this warning, so that the run keeps no name of a removed class.
        logger.warning(f"The update removes {_format_classes(removed_classes)}.", extra={"is_transient": True})
    logger.info(_describe_image_changes(run_directory, train))


def _read_stored_classes(run_directory: Path) -> list[str]:
    """Return the classes of a finished run, or none if the run is unfinished or damaged."""
    with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        return list(json.loads((run_directory / CLASSIFIER_FILE).read_bytes())["classes"])
    return []


def _require_shared_class(run_directory: Path, classes: Collection[str]) -> None:
    stored_classes = _read_stored_classes(run_directory)
    if stored_classes and set(stored_classes).isdisjoint(classes):
        raise ToughenError(
            f"--update would remove every class of {run_directory} ({format_truncated_list(stored_classes)}), because "
            f"the data has only others ({format_truncated_list(sorted(classes))}). To add classes, give data that "
            "also contains the existing ones. For a separate model, choose another --out."
        )


def _format_classes(classes: list[str]) -> str:
    noun = "class" if len(classes) == 1 else "classes"
    return f"{len(classes):,} {noun}: {format_truncated_list(classes, MAX_LISTED_CLASSES)}"


def _describe_image_changes(run_directory: Path, train: Split) -> str:
    metadata = read_run_metadata(run_directory)
    # The fingerprints of an earlier format may differ for the same files.
    if metadata["format_version"] == FORMAT_VERSION:
        with suppress(ToughenError):  # A run works without its fingerprints.
            stored_fingerprints = load_tensors(run_directory / FINGERPRINTS_FILE, "")["signatures"].numpy()
            before, after = (
                Counter(hash(fingerprint.tobytes()) for fingerprint in fingerprints)
                for fingerprints in (stored_fingerprints, train.fingerprints)
            )
            return f"Training images: {(after - before).total():,} added, {(before - after).total():,} removed."
    return f"Training images: {len(train):,}, previously {metadata['settings']['training_images']:,}."


def _read_stored_config(run_directory: Path) -> dict[str, Any]:
    settings, path = read_run_metadata(run_directory)["settings"], run_directory / CONFIG_FILE
    if not path.exists():
        return reconstruct_config(run_directory, settings)
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ToughenError(f"{path} is damaged ({error}). Delete it, and give the run's options again.") from error


def _merge_options(stored_values: dict[str, Any], options: TrainOptions) -> TrainOptions:
    given_values = {name: value for name, value in asdict(options).items() if value is not None}
    if options.epochs or options.steps:
        # Either option replaces the stored length.
        given_values |= {"epochs": options.epochs, "steps": options.steps}
    return TrainOptions(**stored_values | given_values)


def _restore_unrecorded_steps(config: RunConfig, run_directory: Path) -> RunConfig:
    """Keep the step count of a run without `config.json` if it is not the recipe's, and so was requested."""
    if config.freeze or config.options.epochs or config.options.steps or (run_directory / CONFIG_FILE).exists():
        return config
    settings = read_run_metadata(run_directory)["settings"]
    if settings["steps"] == config.compute_schedule(settings["training_images"])[1]:
        return config
    return replace(config, options=replace(config.options, steps=settings["steps"]))
