"""Compare `toughen train` at its defaults with logistic regression on each frozen backbone, on real test images.

    python benchmarks/photos.py EXPERIMENT DATA WORK [--save]

DATA contains the data sets as directories with train/ and test/. WORK receives the runs and features, so experiments
are resumable. Times are valid only if the experiment starts from an empty WORK, on an idle machine.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from feature_cache import cache_features
from sklearn.linear_model import LogisticRegression
from subsets import ALL, link_classes
from timing import load_or_compute, publish_results, time_command

import toughen
from toughen.datasets.image_set import ImageSet
from toughen.datasets.index import list_test_images
from toughen.evaluation import intervals
from toughen.evaluation.evaluator import evaluate_dataset, list_ood_sources, read_ood_datasets
from toughen.evaluation.results import Variant
from toughen.models.backbones.frozen_backbone import MAIN_BLOCK
from toughen.models.backbones.siglip2 import SIGLIP2_NAME
from toughen.models.registry import create_backbone
from toughen.runtime.image_tensors import Preprocessing
from toughen.training.presets import DINOV2_SMALL

PROBE_MODELS = (SIGLIP2_NAME, DINOV2_SMALL)
PROBE_INPUT_SIZE, PROBE_REGULARIZATION = 224, 0.01
OOD_DATASETS = ("svhn", "lsun-bedroom", "tiny-imagenet", "cifar100")
EVERY_EIGHTH = slice(0, None, 8)


def train_once(source: Path, run_directory: Path, *options: object) -> dict:
    """Train in a subprocess unless an earlier invocation did, and return the cost of training."""
    return load_or_compute(
        run_directory.with_suffix(".json"), lambda: time_command("train", source, "--out", run_directory, *options)
    )


def evaluate_run(run_directory: Path, test_directory: Path, ood_directories: dict[str, Path]) -> Variant:
    """Evaluate as `toughen evaluate` does."""
    classifier = toughen.load(run_directory)
    images = ImageSet.read(list_test_images(test_directory), classifier.preprocessing, "Reading", classifier.classes)
    ood_datasets = read_ood_datasets(list_ood_sources(ood_directories), classifier.preprocessing)
    return Variant("toughen", [evaluate_dataset(classifier.detector(), images, ood_datasets)])


@torch.no_grad()
def run_probe(
    model: str, preprocessing: Preprocessing, train_directory: Path, test_directories: list[Path]
) -> tuple[np.ndarray, list[np.ndarray]]:
    """Fit logistic regression to the pooled features of `model`.

    Returns:
        Whether each image of the first test directory is classified correctly, and for each test directory the
        unknown scores, which fall with the cosine to the nearest training image.
    """
    backbone = create_backbone(model, PROBE_INPUT_SIZE, pretrained=True, frozen=True)

    def embed(directory: Path) -> tuple[np.ndarray, np.ndarray]:
        samples = list_test_images(directory)
        features = torch.cat([backbone.extract_features(preprocessing(sample.path)[None] / 255) for sample in samples])
        labels = np.array([sample.class_name for sample in samples])
        return features[:, : backbone.feature_blocks[MAIN_BLOCK]].numpy(), labels

    train_features, train_labels = embed(train_directory)
    head = LogisticRegression(alpha=PROBE_REGULARIZATION, max_iter=1000).fit(train_features, train_labels)
    tests = list(map(embed, test_directories))
    scores = [-(features @ train_features.T).max(axis=1) for features, _ in tests]
    return head.predict(tests[0][0]) == tests[0][1], scores


def compare_with_peers(
    train_directory: Path, test_directory: Path, work_directory: Path, ood_directory: Path | None = None
) -> dict:
    """Return the metrics of the default run, and of each peer with toughen's paired gain over it."""
    ood_directories = {ood_directory.name: ood_directory} if ood_directory else {}
    run_directory, plain_directory = work_directory / "run", work_directory / "no-views"
    preprocessing = toughen.train(train_directory, run_directory).preprocessing
    toughen.train(train_directory, plain_directory, "none")
    variant = evaluate_run(run_directory, test_directory, ood_directories)
    result, plain = variant.results[0], evaluate_run(plain_directory, test_directory, ood_directories).results[0]
    peers = {"no views": (plain.correct, [plain.known_scores, *plain.ood_scores.values()])}
    for model in PROBE_MODELS:
        peers[model] = run_probe(model, preprocessing, train_directory, [test_directory, *ood_directories.values()])

    def summarize_peer(correct: np.ndarray, scores: list[np.ndarray]) -> dict:
        metrics = intervals.estimate_rate([correct.mean()], len(correct)).as_fields("accuracy")
        gains = intervals.estimate_gain(result.correct[None] - correct.astype(float)).as_fields("accuracy")
        if ood_directory:
            components = intervals.compute_auroc_components([scores[0]], [[scores[1]]])
            own = intervals.compute_auroc_components([result.known_scores], [list(result.ood_scores.values())])
            metrics |= intervals.estimate_auroc(*components).as_fields("auroc")
            differences = [first - second for first, second in zip(own, components, strict=True)]
            gains |= intervals.estimate_gain(*differences).as_fields("auroc")
        return metrics | {"gain": gains}

    reported = json.loads((run_directory / "results.json").read_text())
    training = {key: reported[key] for key in ("accuracy", "accuracy_interval", "choices")}
    return {"toughen": variant.as_dict(), "training": training} | {
        name: summarize_peer(*outputs) for name, outputs in peers.items()
    }


def measure_withheld_classes(data_directory: Path, work_directory: Path) -> dict:
    """Use every fourth product as an OOD class."""
    source = data_directory / "groceries"
    ood_indices = list(range(1, 81, 4))
    known_indices = [index for index in range(81) if index not in ood_indices]
    train_directory = link_classes(source / "train", work_directory / "train", known_indices)
    test_directory = link_classes(source / "test", work_directory / "test", known_indices)
    ood_directory = link_classes(source / "test", work_directory / "withheld", ood_indices)
    return compare_with_peers(train_directory, test_directory, work_directory, ood_directory)


def measure_cifar10_subset(data_directory: Path, work_directory: Path) -> dict:
    train_directory = link_classes(data_directory / "cifar10" / "train", work_directory / "train", ALL, slice(40))
    test_directory = link_classes(data_directory / "cifar10" / "test", work_directory / "test", ALL, slice(20))
    return compare_with_peers(train_directory, test_directory, work_directory)


def measure_cifar10(data_directory: Path, work_directory: Path) -> dict:
    source = data_directory / "cifar10"
    link_classes(data_directory / "ood", work_directory / "ood", ALL, EVERY_EIGHTH)
    training = train_once(source / "train", work_directory / "run")
    ood_directories = {name: work_directory / "ood" / name for name in OOD_DATASETS}
    variant = evaluate_run(work_directory / "run", source / "test", ood_directories)
    return {"training": training, "toughen": variant.as_dict()}


def measure_update(data_directory: Path, work_directory: Path) -> dict:
    """Train on 400 images, and then add one class with `--update`."""
    source, run_directory = data_directory / "groceries" / "train", work_directory / "run"
    image_directory = link_classes(source, work_directory / "photos", slice(80))
    initial_cost = train_once(image_directory, run_directory, "--model", DINOV2_SMALL)
    link_classes(source, image_directory)
    update_cost = time_command("train", image_directory, "--out", run_directory, "--update")
    return {"400 photos": initial_cost, "one class more": update_cost}


EXPERIMENTS = {
    "groceries": lambda data, work: compare_with_peers(data / "groceries/train", data / "groceries/test", work),
    "steel": lambda data, work: compare_with_peers(data / "steel/train", data / "steel/test", work),
    "withheld": measure_withheld_classes,
    "cifar10-subset": measure_cifar10_subset,
    "cifar10-all": measure_cifar10,
    "update": measure_update,
}


def main() -> None:
    if len(sys.argv) < 4 or sys.argv[1] not in EXPERIMENTS:
        sys.exit(f"{__doc__}\nExperiments: {', '.join(EXPERIMENTS)}")
    name = sys.argv[1]
    work_directory = Path(sys.argv[3]) / name
    work_directory.mkdir(parents=True, exist_ok=True)
    with cache_features(work_directory.parent / "features"):
        publish_results(f"photos-{name}", EXPERIMENTS[name](Path(sys.argv[2]), work_directory))


if __name__ == "__main__":
    main()
