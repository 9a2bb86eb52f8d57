"""The CUDA tests, training and embedding beside plain PyTorch, and Table 1 of the RFC paper at its own recipe.

    python benchmarks/gpu.py tests
    python benchmarks/gpu.py speed [--save]
    python benchmarks/gpu.py table DATA WORK [VARIANT...] [--save]

`table` resumes from its checkpoints in WORK, and skips the variants that results/gpu-table.json already has. Several
processes can run different variants at once.
"""

import functools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import timm
import torch
from timing import RESULTS_DIRECTORY, load_or_compute, publish_results
from training import create_classifier, write_portraits

import toughen
from toughen.datasets.image_set import ImageSet
from toughen.datasets.index import list_splits
from toughen.models.registry import create_backbone
from toughen.runtime import distributed
from toughen.runtime.image_tensors import Preprocessing
from toughen.synthesis.config import Augmentation
from toughen.synthesis.loaders import BatchLoader
from toughen.training.config_resolution import MOBILENET
from toughen.training.loop import train_classifier
from toughen.training.presets import DINOV2_SMALL
from toughen.training.recipes import Recipe, get_recipe

CUDA_TEST_PATHS = (
    "training/test_gpu.py",
    "synthesis/test_loaders.py",
    "augment/test_frequency.py",
)
# The image size of each network whose step is timed.
IMAGE_SIZES = {"paper-resnet18": 32, "compact": 32, "compact-wide": 32, MOBILENET: 224}
WARMUP_CALL_COUNT, ROUND_COUNT, CALLS_PER_ROUND = 20, 5, 40
CALL_COUNT = WARMUP_CALL_COUNT + ROUND_COUNT * CALLS_PER_ROUND + 1
OOD_DATASETS = ("svhn", "lsun-bedroom", "tiny-imagenet", "cifar100")
# The augmentation and the epoch count of each variant. RFC doubles the steps of an epoch.
VARIANTS = {
    "standard": ("standard", 200),
    "rfc+apr": ("rfc+apr", 200),
    "rfc": ("rfc", 200),
    "standard-equal-steps": ("standard", 400),
    "apr": ("apr", 200),
    "cutmix": ("cutmix", 200),
    "mixup": ("mixup", 200),
}


class CallTimer:
    """Times rounds of consecutive calls. It waits for the device only between two rounds."""

    def __init__(self) -> None:
        self._round_start_times: list[float] = []

    def record_call(self, call_index: int) -> None:
        if call_index >= WARMUP_CALL_COUNT and (call_index - WARMUP_CALL_COUNT) % CALLS_PER_ROUND == 0:
            torch.get_device_module(distributed.get_device()).synchronize()
            self._round_start_times.append(time.perf_counter())

    def summarize_milliseconds(self) -> dict[str, float]:
        """Return the median and the range, over the rounds, of the time per call."""
        times = torch.tensor(self._round_start_times, dtype=torch.float64)
        milliseconds = (times.diff() * 1e3 / CALLS_PER_ROUND).round(decimals=2).tolist()
        return {"median": statistics.median(milliseconds), "min": min(milliseconds), "max": max(milliseconds)}


class TimedBatchLoader(BatchLoader):
    timer: CallTimer

    def get_batch(self, step: int) -> tuple[torch.Tensor, torch.Tensor]:
        self.timer.record_call(step)
        return super().get_batch(step)


def measure_milliseconds(workload: Callable[[], object]) -> dict[str, float]:
    timer = CallTimer()
    for call_index in range(CALL_COUNT):
        timer.record_call(call_index)
        workload()
    return timer.summarize_milliseconds()


def measure_plain_step(model: str, recipe: Recipe, images: ImageSet, is_tuned: bool) -> dict[str, float]:
    """Time an eager loop with the recipe's optimizers. Its one batch is on the device, and is not augmented."""
    device, indices = distributed.get_device(), torch.arange(recipe.batch_size) % len(images)
    classifier = create_classifier(model, images).to(device)
    inputs = classifier.backbone.normalize(images.load_batch(indices).to(device) / 255)
    labels = images.labels[indices].to(device)
    memory_format = torch.channels_last if is_tuned else torch.contiguous_format
    classifier.to(memory_format=memory_format).train()
    inputs = inputs.contiguous(memory_format=memory_format)
    optimizers = recipe.create_optimizers(classifier, recipe.batch_size, None)

    def run_step() -> None:
        with torch.autocast(device.type, torch.bfloat16, enabled=is_tuned):
            logits = classifier.head(classifier.backbone.network(inputs))
            loss = torch.nn.functional.cross_entropy(logits, labels, label_smoothing=recipe.label_smoothing)
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        classifier.zero_grad()

    return measure_milliseconds(run_step)


def measure_toughen_step(model: str, recipe: Recipe, images: ImageSet, augment: str) -> dict[str, float]:
    """Time the loop of `toughen train`, including its sampling and augmentation."""
    loader = TimedBatchLoader(
        images, Augmentation.parse(augment, unmixed_final_fraction=0), recipe.batch_size, CALL_COUNT, seed=0
    )
    loader.timer = CallTimer()
    with tempfile.TemporaryDirectory() as run_directory:
        train_classifier(create_classifier(model, images), loader, recipe, Path(run_directory) / "checkpoint")
    return loader.timer.summarize_milliseconds()


def measure_training(model: str) -> dict[str, dict]:
    with tempfile.TemporaryDirectory() as data_directory:
        write_portraits(Path(data_directory))
        images = ImageSet.read(list_splits(Path(data_directory))["train"], Preprocessing(IMAGE_SIZES[model]), "Reading")
    recipe = get_recipe(model, pretrained=True)
    return {
        "eager float32": measure_plain_step(model, recipe, images, is_tuned=False),
        "eager bfloat16 channels_last": measure_plain_step(model, recipe, images, is_tuned=True),
        "toughen standard": measure_toughen_step(model, recipe, images, "standard"),
        "toughen rfc+apr": measure_toughen_step(model, recipe, images, "rfc+apr"),
    }


@torch.no_grad()
def measure_embedding() -> dict[str, dict]:
    """Time a batch of 64 images of 224 px. Both networks have the same random weights."""
    device = distributed.get_device()
    images = torch.rand(64, 3, 224, 224, device=device)
    network = timm.create_model(DINOV2_SMALL, img_size=224).eval()
    backbone = create_backbone(DINOV2_SMALL, 224, frozen=True)
    backbone.network.load_timm(network)
    network, backbone = network.to(device), backbone.to(device)
    milliseconds = {"timm float32": measure_milliseconds(lambda: network(images))}
    with torch.autocast(device.type, torch.bfloat16):
        milliseconds["timm bfloat16"] = measure_milliseconds(lambda: network(images))
    return milliseconds | {"toughen": measure_milliseconds(lambda: backbone.extract_features(images))}


def measure_variant(name: str, data_directory: Path, run_directory: Path) -> dict:
    augment, epochs = VARIANTS[name]
    toughen.train(data_directory / "cifar10", run_directory, augment, model="paper-resnet18", epochs=epochs, holdout=0)
    ood_directories = [data_directory / "ood" / ood_name for ood_name in OOD_DATASETS]
    with tempfile.TemporaryDirectory() as report_directory:
        test_directory = data_directory / "cifar10" / "test"
        metrics = toughen.evaluate(
            run_directory, test_directory, ood_directories, score="softmax", out=report_directory
        )
    kept_metrics = {key: value for key, value in metrics.items() if key.startswith(("accuracy", "ood", "mean_auroc"))}
    return kept_metrics | {"steps": metrics["settings"]["steps"]}


def measure_table(data_directory: Path, work_directory: Path, names: list[str]) -> dict:
    saved_path = RESULTS_DIRECTORY / "gpu-table.json"
    variants = json.loads(saved_path.read_text())["variants"] if saved_path.exists() else {}
    work_directory.mkdir(parents=True, exist_ok=True)
    for name in names or VARIANTS:
        if name not in variants:
            compute = functools.partial(measure_variant, name, data_directory, work_directory / name)
            load_or_compute(work_directory / f"{name}.json", compute)
    variants |= {path.stem: json.loads(path.read_text()) for path in work_directory.glob("*.json")}
    return {"variants": variants}


if __name__ == "__main__":
    match [argument for argument in sys.argv[1:] if argument != "--save"]:
        case ["tests"]:
            paths = [Path(__file__).parent.parent / "tests" / path for path in CUDA_TEST_PATHS]
            sys.exit(subprocess.run([sys.executable, "-m", "pytest", "-q", *paths]).returncode)
        case ["speed"]:
            step_milliseconds = {model: measure_training(model) for model in IMAGE_SIZES}
            publish_results("gpu-speed", {"step": step_milliseconds, "DINOv2-S batch": measure_embedding()})
        case ["table", data, work, *variant_names]:
            publish_results("gpu-table", measure_table(Path(data), Path(work), variant_names))
        case _:
            sys.exit(__doc__)
