"""Training a detector: render scenes, embed them once, fit the head, and bootstrap it on its own false boxes."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from toughen.core.progress import logger, track_progress
from toughen.core.threads import map_in_threads
from toughen.inference.object_detector import HEAD_INPUT_NAMES, HEAD_OUTPUT_NAMES, DetectorNetwork
from toughen.inference.token_maps import MAX_WINDOW_SIZE, PATCH_SIZE, TokenFunction
from toughen.models.backbones.dinov2 import Dinov2Backbone
from toughen.models.backbones.quantized_vit import build_vit_graph
from toughen.models.backbones.vit_runner import VitRunner
from toughen.models.heads.detection_head import DetectionHead
from toughen.models.onnx_export import export_module
from toughen.models.registry import create_backbone
from toughen.render.composition.scene_object import SceneObject
from toughen.runtime import seeds
from toughen.synthesis.detection_scenes import DetectionSceneConfig, DetectionSceneGenerator
from toughen.synthesis.source_images import BackgroundImages
from toughen.training.detection.head_training import train_head
from toughen.training.detection.samples import SCENE_SIZE, DetectionSample, embed_scene, weight_false_cells
from toughen.training.presets import DINOV2_SMALL

# The seeds of the scenes of a run start at this multiple of its seed.
SCENE_SEED_STRIDE = 10**6


@dataclass(frozen=True)
class DetectorRecipe:
    """The amount and the kind of training.

    Attributes:
        scene_count: The number of scenes with objects.
        step_count: The number of training steps for templates. Meshes, which show every side, get twice as many.
        bootstrapping_scene_count: The number of scenes without a class in which false boxes are searched.
        scenes: The distribution of the scenes.
    """

    scene_count: int = 560
    step_count: int = 1000
    bootstrapping_scene_count: int = 60
    scenes: DetectionSceneConfig = field(default_factory=lambda: DetectionSceneConfig(SCENE_SIZE))


DEFAULT_RECIPE = DetectorRecipe()


def create_detector_backbone() -> Dinov2Backbone:
    """Return the detector's frozen backbone, which is downloaded on first use."""
    with seeds.seed_torch(0):
        backbone = create_backbone(DINOV2_SMALL, PATCH_SIZE * MAX_WINDOW_SIZE, pretrained=True, frozen=True)
    assert isinstance(backbone, Dinov2Backbone)
    return backbone


def train_detector_network(
    backbone: Dinov2Backbone,
    objects: Sequence[SceneObject],
    labels: Sequence[int],
    class_count: int,
    backgrounds: BackgroundImages | None,
    recipe: DetectorRecipe,
    seed: int,
) -> DetectorNetwork:
    """Train a detector on the CPU.

    Args:
        backbone: The output of `create_detector_backbone`.
        objects: The cut-outs and meshes.
        labels: The class index of each object.
        class_count: The number of classes.
        backgrounds: The user's images that show no class, or None.
        recipe: The amount of training.
        seed: Determines the scenes and the training.

    Returns:
        The network.
    """
    mesh_fraction = sum(scene_object.shape == "scan" for scene_object in objects) / len(objects)
    step_count = round(recipe.step_count * (1 + mesh_fraction))
    compute_tokens = VitRunner(backbone.network, is_resizable=True).compute_tokens
    scene_seeds = range(seed * SCENE_SEED_STRIDE, (seed + 1) * SCENE_SEED_STRIDE)
    generator = DetectionSceneGenerator(objects, labels, recipe.scenes, backgrounds)
    samples = _embed_scenes(compute_tokens, generator, scene_seeds[: recipe.scene_count], "Embedding scenes")
    empty_generator = DetectionSceneGenerator(objects, labels, replace(recipe.scenes, empty_probability=1), backgrounds)
    empty_seeds = scene_seeds[recipe.scene_count :][: recipe.bootstrapping_scene_count]
    empty_samples = _embed_scenes(compute_tokens, empty_generator, empty_seeds, "Embedding scenes of no class")
    with seeds.seed_torch(seed):
        head = DetectionHead(samples[0].tokens.shape[-1], class_count)
        train_head(head, samples, step_count, functools.partial(_find_hard_negatives, head, empty_samples))
    patch_count = SCENE_SIZE // PATCH_SIZE
    example = samples[0].tokens[None, :, 1:].float(), samples[0].pixels[None, :, PATCH_SIZE:]
    rows, columns = (torch.export.Dim(name, min=1, max=patch_count * 10**4) for name in ("rows", "columns"))
    dynamic_shapes = {1: rows, 2: columns}, {1: PATCH_SIZE * rows, 2: PATCH_SIZE * columns}
    head_graph = export_module(head, example, HEAD_INPUT_NAMES, HEAD_OUTPUT_NAMES, dynamic_shapes)
    backbone_graph = build_vit_graph(backbone.network, is_resizable=True)
    return DetectorNetwork(
        np.frombuffer(backbone_graph.SerializeToString(deterministic=True), np.uint8),
        np.frombuffer(head_graph.SerializeToString(deterministic=True), np.uint8),
        head.class_layer.weight.detach().numpy(),
        head.class_layer.bias.detach().numpy(),
    )


def _embed_scenes(
    compute_tokens: TokenFunction, generator: DetectionSceneGenerator, scene_seeds: range, title: str
) -> list[DetectionSample]:
    def create_sample(seed: int) -> DetectionSample:
        # Each scene has a thread of its own, so its windows are embedded one at a time.
        return embed_scene(
            lambda images: [compute_tokens([image])[0] for image in images], generator.render(seed), seed
        )

    return list(track_progress(map_in_threads(create_sample, scene_seeds), title, len(scene_seeds)))


@torch.no_grad()
def _find_hard_negatives(head: DetectionHead, empty_samples: Sequence[DetectionSample]) -> list[DetectionSample]:
    """Return the samples in which `head` finds a box, with more weight on those cells."""
    weighted_samples = [
        weight_false_cells(sample, head(sample.tokens[None].float(), sample.pixels[None]).quality_logits[0].sigmoid())
        for sample in empty_samples
    ]
    hard_samples = [sample for sample in weighted_samples if sample]
    if empty_samples:
        logger.info(f"Bootstrapping: {len(hard_samples)} of {len(empty_samples)} scenes of no class have a false box.")
    return hard_samples
