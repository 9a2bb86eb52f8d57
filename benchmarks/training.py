"""The cost of one training step, on random crops of a portrait.

    python benchmarks/training.py [--save]

It compares toughen's convolutions with torch's, and a step with synthesis with one without, in float32.
All but the first case run on one core.
"""

import itertools
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import skimage.data
import torch
from PIL import Image
from timing import measure_min_seconds, publish_results

from toughen import Classifier
from toughen.core.memory import disable_heap_trimming
from toughen.datasets.image_set import ImageSet
from toughen.datasets.index import list_splits
from toughen.models.convolution.layers import FastConv2d
from toughen.models.registry import create_backbone, create_linear_head
from toughen.runtime.image_tensors import Preprocessing
from toughen.synthesis.config import Augmentation
from toughen.synthesis.loaders import BatchLoader
from toughen.synthesis.source_images import get_shared_renderer, read_source_images
from toughen.training.config_resolution import MOBILENET
from toughen.training.recipes import Recipe, get_recipe

IMAGE_COUNT = 200
CLASS_COUNT = 10


def write_portraits(directory: Path) -> None:
    image = Image.fromarray(skimage.data.astronaut())
    offsets = np.random.default_rng(0).integers(40, size=(IMAGE_COUNT, 2)).tolist()
    for index, (left, top) in enumerate(offsets):
        class_directory = directory / str(index % CLASS_COUNT)
        class_directory.mkdir(exist_ok=True)
        image.crop((110 + left, top, 300 + left, 190 + top)).save(class_directory / f"{index}.jpg")


def create_classifier(model: str, images: ImageSet) -> Classifier:
    backbone = create_backbone(model, images.preprocessing.size)
    return Classifier(backbone, create_linear_head(backbone, CLASS_COUNT), images.classes, images.preprocessing)


def make_training_step(model: str, recipe: Recipe, images: ImageSet, use_winograd: bool) -> Callable[[], None]:
    classifier = create_classifier(model, images)
    for layer in classifier.modules():
        if isinstance(layer, FastConv2d):
            layer._supports_winograd &= use_winograd
    classifier.to(memory_format=torch.channels_last).train()
    optimizers = recipe.create_optimizers(classifier, recipe.batch_size, None)
    indices = torch.arange(recipe.batch_size)
    batch = images.load_batch(indices % IMAGE_COUNT)

    def run_step() -> None:
        torch.nn.functional.cross_entropy(classifier(batch), indices % CLASS_COUNT).backward()
        for optimizer in optimizers:
            optimizer.step()
        classifier.zero_grad()

    return run_step


def make_loading_step(images: ImageSet, augment: str, batch_size: int) -> Callable[[], object]:
    loader = BatchLoader(images, Augmentation.parse(augment), batch_size, 10**6, seed=0)
    step_indices = itertools.count()
    return lambda: loader.get_batch(next(step_indices))


def measure_model(data_directory: Path, model: str, image_size: int, augments: tuple[str, ...]) -> dict:
    renderer = get_shared_renderer(list(map(Augmentation.parse, augments)))
    recipe = get_recipe(model, pretrained=True)
    images = read_source_images(list_splits(data_directory)["train"], [], Preprocessing(image_size), renderer)
    training_steps = {"toughen": make_training_step(model, recipe, images, use_winograd=True)}
    if model != MOBILENET:
        training_steps["torch"] = make_training_step(model, recipe, images, use_winograd=False)
    loading_steps = {name: make_loading_step(images, name, recipe.batch_size) for name in ("none", *augments)}
    seconds = measure_min_seconds(training_steps | loading_steps, rounds=1)
    baseline_seconds = seconds["toughen"] + seconds["none"]
    return {
        "images_per_second": {name: round(recipe.batch_size / seconds[name]) for name in training_steps},
        "step_with_synthesis": {
            name: round((seconds["toughen"] + seconds[name]) / baseline_seconds, 3) for name in augments
        },
    }


def main() -> None:
    disable_heap_trimming()
    with tempfile.TemporaryDirectory() as temporary_directory:
        data_directory = Path(temporary_directory)
        write_portraits(data_directory)
        cases = {"compact-wide, every core": measure_model(data_directory, "compact-wide", 32, ())}
        torch.set_num_threads(1)
        cases["compact-wide"] = measure_model(data_directory, "compact-wide", 32, ("unknowns", "rfc+apr"))
        cases[MOBILENET] = measure_model(data_directory, MOBILENET, 112, ("unknowns", "faces"))
    publish_results("training", {"cases": cases})


if __name__ == "__main__":
    main()
