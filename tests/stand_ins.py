"""Cheap replacements for the default networks and schedules, for tests that do not measure accuracy."""

from dataclasses import replace

import torch

from toughen.models import registry
from toughen.models.backbones import siglip2
from toughen.training import config_resolution, recipes
from toughen.training.detection import detector_training
from toughen.training.presets import RenderNetworkConfig
from toughen.training.tasks import objects, people, photos

PRESET_LOCATIONS = {
    "objects": (objects, "TEMPLATES", objects.ObjectsTask),
    "people": (people, "PEOPLE", people.PeopleTask),
    "photos": (photos, "PHOTOS", photos.PhotosTask),
}


def override_preset(monkeypatch, task, **changes):
    """Apply `changes` to the default preset of `task`, for new and for updated runs."""
    module, name, task_class = PRESET_LOCATIONS[task]
    preset = replace(getattr(module, name), **changes)
    monkeypatch.setattr(module, name, preset)
    monkeypatch.setitem(task_class.presets, preset.name, preset)


def use_small_models(monkeypatch):
    """Make `train` take seconds with any options. Only the face network and the detector keep their backbones."""
    monkeypatch.setattr(siglip2, "_EMBEDDING_DIM", 64)
    monkeypatch.setattr(siglip2, "_DEPTH", 2)
    spec = replace(registry.BACKBONE_SPECS[siglip2.SIGLIP2_NAME], pretrained_constructor=build_random_siglip2)
    monkeypatch.setitem(registry.BACKBONE_SPECS, spec.name, spec)
    network = RenderNetworkConfig(image_size=24, step_limits=(2, 2), fine_tuning_steps=2, validation_render_count=20)
    override_preset(monkeypatch, "objects", size=64, views_per_class=4, render_network=network)
    override_preset(monkeypatch, "people", views_per_class=4)
    override_preset(monkeypatch, "photos", model=spec.name, size=32, view_budget=24)
    monkeypatch.setattr(photos, "SIGLIP2_PHOTOS", photos.PHOTOS)
    monkeypatch.setattr(config_resolution, "MOBILENET", "compact-small")
    monkeypatch.setattr(config_resolution, "UPSCALED_SIZE_LIMITS", (32, 32))
    monkeypatch.setattr(detector_training, "DEFAULT_RECIPE", detector_training.DetectorRecipe(2, 2, 1))
    for name, recipe in recipes.RECIPES.items():
        monkeypatch.setitem(recipes.RECIPES, name, replace(recipe, batch_size=16, compute_step_count=lambda _: 2))


def build_random_siglip2(architecture):
    backbone = siglip2.Siglip2Backbone(architecture)
    generator = torch.Generator().manual_seed(0)
    for name, tensor in backbone.state_dict().items():
        if name.endswith("integers"):
            tensor.random_(-63, 64, generator=generator)
        elif name.endswith("scales"):
            tensor.fill_(0.002)
        elif name.startswith(("network.", "pool.")) and "norm" not in name:
            tensor.normal_(0, 0.05, generator=generator)
    return backbone
