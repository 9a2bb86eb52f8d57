"""`train` with a frozen backbone, against that backbone alone on the same number of images.

    python benchmarks/frozen_training.py DATA WORK [--all-cores] [--save]

The time of `train` includes reading, rendering, fitting the head and writing the report. It leaves one run for each
backbone in WORK, which predicting.py uses.
"""

import sys
from pathlib import Path
from unittest import mock

import torch
from subsets import link_classes
from timing import publish_results, select_clock

import toughen
from toughen.core.memory import disable_heap_trimming
from toughen.training.feature_extraction import IMAGES_PER_THREAD, FeatureCache

# The data set, the number of its classes and of images per class, and the options.
CASE_BY_BACKBONE = {
    "dinov2": ("groceries", 40, 5, {"task": "photos", "model": "vit_small_patch14_dinov2", "freeze": True}),
    "siglip2": ("products", 25, 1, {}),
    "dlib": ("celebrities", 40, 1, {}),
}
TIMED_BATCH_COUNT = 3


def measure_training(name: str, data_directory: Path, work_directory: Path) -> dict:
    dataset, class_count, image_count, options = CASE_BY_BACKBONE[name]
    source, clock = data_directory / dataset / "train", select_clock()
    subset = link_classes(source, work_directory / f"{name}-data", slice(class_count), slice(image_count))
    with mock.patch.object(
        FeatureCache, "_compute_tables", autospec=True, side_effect=FeatureCache._compute_tables
    ) as spy:
        start_time = clock()
        classifier = toughen.train(subset, work_directory / name, **options)
        training_seconds = clock() - start_time
    embedded_count = sum(len(call.args[2]) for call in spy.call_args_list)
    backbone = spy.call_args.args[0].backbone
    paths = sorted(subset.glob("*/*"))
    pixels = [classifier.preprocessing(paths[index % len(paths)]) for index in range(IMAGES_PER_THREAD)]
    batch = torch.stack(pixels * torch.get_num_threads()) / 255
    start_time = clock()
    with torch.no_grad():
        for _ in range(TIMED_BATCH_COUNT):
            backbone.extract_features(batch)
    backbone_seconds = (clock() - start_time) / (TIMED_BATCH_COUNT * len(batch)) * embedded_count
    return {
        "embedded_images": embedded_count,
        "seconds": {"train": round(training_seconds, 1), "backbone": round(backbone_seconds, 1)},
        "ratio": round(backbone_seconds / training_seconds, 2),
    }


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    disable_heap_trimming()
    results = {name: measure_training(name, *map(Path, sys.argv[1:3])) for name in CASE_BY_BACKBONE}
    publish_results("frozen-training", results | {"threads": torch.get_num_threads()})
