"""The steps of check-installs: `train` runs the demo on a shorter schedule, and `verify` checks its result."""

import json
import sys
from dataclasses import replace
from pathlib import Path

# A fifth of the default, which halves the demo's processor time.
STEP_COUNT = 240
MIN_GAIN = 0.05
MIN_CLASS_ACCURACY = 0.25


def train_demo() -> None:
    """Run the demo with the real networks, of which the auxiliary one is trained for STEP_COUNT steps."""
    import toughen
    from toughen.training.tasks import objects

    network = replace(objects.TEMPLATES.render_network, step_limits=(STEP_COUNT, STEP_COUNT))
    objects.TEMPLATES = replace(objects.TEMPLATES, render_network=network)
    toughen.demo("demo")


def verify_result() -> None:
    """Check that the run clearly beats the nearest template, and reads every digit."""
    metrics, baselines = (json.loads(Path("demo", name).read_text()) for name in ("results.json", "baselines.json"))
    assert baselines["features"]["gain_interval"][0] > MIN_GAIN, baselines
    assert min(row["accuracy"] for row in metrics["classes"].values()) >= MIN_CLASS_ACCURACY, metrics["classes"]
    assert "predictions for the first handwritten digits" in Path("demo/report.html").read_text()


if __name__ == "__main__":
    {"train": train_demo, "verify": verify_result}[sys.argv[1]]()
