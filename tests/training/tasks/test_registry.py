import pytest
from samples import FROZEN_OPTIONS, TEXTURES, read_results, write_patches

import toughen
from toughen.training.presets import Preset
from toughen.training.tasks import registry
from toughen.training.tasks.task import Task
from toughen.training.thresholds import ThresholdPolicy


class TexturesTask(Task):
    name = "textures"
    presets = {"textures": Preset("textures", reason="", augment="none")}  # noqa: RUF012

    def matches_dataset(self):
        return "brick" in {sample.class_name for sample in self.request.index.train}

    def get_defaults(self):
        return self.presets["textures"]

    @classmethod
    def get_threshold_policy(cls, context, result):
        return ThresholdPolicy(context.config.accept, estimate=0.25)


def test_one_registry_entry_adds_a_task(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "TASK_CLASSES", (TexturesTask, *registry.TASK_CLASSES))
    classifier = toughen.train(write_patches(tmp_path / "data", TEXTURES, 1), tmp_path / "run", **FROZEN_OPTIONS)
    settings = read_results(tmp_path / "run")["settings"]
    assert (settings["task"], settings["augment"], classifier.threshold) == ("textures", "none", 0.25)


def test_unknown_task_is_refused_with_the_choices(data, tmp_path):
    with pytest.raises(toughen.ToughenError, match="people, objects, photos"):
        toughen.train(data, tmp_path, task="faces")
