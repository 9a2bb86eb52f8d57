"""Named torchvision datasets, cached as split and class directories of PNG files."""

import shutil
from pathlib import Path
from typing import Any

from filelock import FileLock

from toughen.core.atomic_files import create_cache_directory, get_cache_directory
from toughen.core.errors import ToughenError
from toughen.core.progress import track_progress

_TRAIN_FLAG_ARGUMENTS: dict[str, dict[str, Any]] = {"train": {"train": True}, "test": {"train": False}}
_SPLIT_NAME_ARGUMENTS: dict[str, dict[str, Any]] = {"train": {"split": "train"}, "test": {"split": "test"}}
# The class in torchvision.datasets, and the constructor arguments of each split.
TORCHVISION_DATASETS = {
    "cifar10": ("CIFAR10", _TRAIN_FLAG_ARGUMENTS),
    "cifar100": ("CIFAR100", _TRAIN_FLAG_ARGUMENTS),
    "mnist": ("MNIST", _TRAIN_FLAG_ARGUMENTS),
    "fashion-mnist": ("FashionMNIST", _TRAIN_FLAG_ARGUMENTS),
    "svhn": ("SVHN", _SPLIT_NAME_ARGUMENTS),
    "stl10": ("STL10", _SPLIT_NAME_ARGUMENTS),
}


def prepare_torchvision_dataset(name: str) -> Path:
    """Download and unpack a dataset, unless it is cached.

    Args:
        name: A key of `TORCHVISION_DATASETS`.

    Returns:
        The dataset's directory in the cache.

    Raises:
        ToughenError: The download failed, or the cache directory is unwritable.
    """
    directory = get_cache_directory() / "data" / name
    if directory.exists():
        return directory
    create_cache_directory("data")
    with FileLock(directory.with_suffix(".lock")):
        if not directory.exists():
            staging_directory = directory.with_suffix(".partial")
            shutil.rmtree(staging_directory, ignore_errors=True)
            _write_dataset(name, staging_directory)
            staging_directory.rename(directory)
    return directory


def _write_dataset(name: str, directory: Path) -> None:
    import torchvision.datasets

    type_name, arguments_by_split = TORCHVISION_DATASETS[name]
    dataset_type = getattr(torchvision.datasets, type_name)
    for split, arguments in arguments_by_split.items():
        try:
            dataset = dataset_type(directory.parent / "downloads", download=True, **arguments)
        except (OSError, RuntimeError) as error:
            raise ToughenError(
                f"Cannot download {name} ({error}). Check the connection, or pass a directory of images."
            ) from error
        for index in track_progress(range(len(dataset)), f"Unpacking {name}", len(dataset)):
            image, label = dataset[index]
            class_name = dataset.classes[label] if hasattr(dataset, "classes") else str(label)
            class_directory = directory / split / class_name.replace("/", "-")
            class_directory.mkdir(parents=True, exist_ok=True)
            image.save(class_directory / f"{index:05}.png", compress_level=1)
