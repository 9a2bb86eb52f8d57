"""Comparisons with the two papers, all trained from scratch. Experiments are resumable.

    python benchmarks/quality.py EXPERIMENT DATA WORK [--save]

DATA contains the data sets as directories with train/ and test/. WORK receives the runs and their reports.
"""

import json
import subprocess
import sys
from collections import Counter
from pathlib import Path

from timing import publish_results

OOD_DATASETS = ("svhn", "lsun-bedroom", "tiny-imagenet", "cifar100")


def run_compare(*arguments: object) -> dict:
    """Run `toughen compare` and return its JSON, with counts instead of the entries that name files."""
    command = [sys.executable, "-m", "toughen", "compare", *map(str, arguments), "--json"]
    metrics = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout)
    for key in ("suspects", "warnings", "next_steps"):
        metrics.pop(key, None)
    return metrics | {"remarks": dict(Counter(warning["text"] for warning in metrics["remarks"]))}


def drop_variant_keys(metrics: dict, *keys: str) -> dict:
    """Delete the bulky `keys` from each variant in `metrics`, and return `metrics`."""
    for variant in metrics["arms"].values():
        for key in keys:
            del variant[key]
    return metrics


def build_augment_options(*names: str) -> list[str]:
    return [argument for name in names for argument in ("--augment", name)]


def build_ood_options(data_directory: Path) -> list[object]:
    return [argument for name in OOD_DATASETS for argument in ("--ood", data_directory / "ood" / name)]


def measure_compact(data_directory: Path, work_directory: Path) -> dict:
    """Use a short schedule, on which mixed images replace the originals."""
    augments = build_augment_options("standard", "apr", "rfc", "apr-single+hybrid-single", "unknowns", "unknowns+mine")
    options = "--model", "compact", "--batch-size", 256, "--epochs", 6, "--score", "softmax", "--audit"
    ood_options = build_ood_options(data_directory)
    metrics = run_compare(data_directory / "cifar10", "--out", work_directory, *augments, *ood_options, *options)
    return drop_variant_keys(metrics, "fourier", "classes", "calibration")


def measure_rfc_paper(data_directory: Path, work_directory: Path) -> dict:
    """Use the paper's method, scaled down to about four hours on one core."""
    augments = build_augment_options("standard", "rfc+apr", "rfc")
    options = "--model", "paper-resnet18-quarter", "--epochs", 10, "--holdout", 0, "--score", "softmax"
    ood_options = build_ood_options(data_directory)
    return run_compare(data_directory / "cifar10", "--out", work_directory, *augments, *ood_options, *options)


def measure_face_paper(data_directory: Path, work_directory: Path) -> dict:
    augments = build_augment_options("flip", "faces-paper", "strong2d", "faces")
    options = "--model", "paper-cnn", "--crop", "face", "--holdout", 0
    metrics = run_compare(data_directory / "celebrities", "--out", work_directory, *augments, *options)
    return drop_variant_keys(metrics, "classes")


EXPERIMENTS = {"rfc-paper": measure_rfc_paper, "paper-faces": measure_face_paper, "compact": measure_compact}


if __name__ == "__main__":
    if len(sys.argv) < 4 or sys.argv[1] not in EXPERIMENTS:
        sys.exit(f"{__doc__}\nExperiments: {', '.join(EXPERIMENTS)}")
    name = sys.argv[1]
    publish_results(name, EXPERIMENTS[name](Path(sys.argv[2]), Path(sys.argv[3]) / name))
