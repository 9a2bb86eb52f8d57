"""Format the results of commands for standard output."""

import json
import os
from pathlib import Path
from typing import Any

from toughen.core.errors import escape_control_characters
from toughen.runs.file_names import RESULTS_FILE


def print_metrics(metrics: dict[str, Any], as_json: bool) -> None:
    """Print the result of `evaluate` or `compare`, in the main process only.

    Args:
        metrics: The content of `results.json`.
        as_json: Whether to print JSON instead of text.
    """
    if os.environ.get("RANK", "0") != "0":
        return
    if as_json:
        _print_json(metrics)
        return
    print(escape_control_characters(metrics["verdict"]))
    if "detection" in metrics:
        _print_detection(metrics["detection"])
    # The metrics of a single run are at the top level, and have no variant name.
    for variant_name, variant_metrics in metrics.get("arms", {"": metrics}).items():
        if variant_name:
            print(
                f"{escape_control_characters(variant_name)}: accuracy {_format_estimate(variant_metrics, 'accuracy')}"
            )
        for ood_name, ood_metrics in variant_metrics.get("ood", {}).items():
            auroc, fpr95 = _format_estimate(ood_metrics, "auroc"), _format_estimate(ood_metrics, "fpr95")
            print(f"  {escape_control_characters(ood_name)}: AUROC {auroc}, FPR95 {fpr95}")
        for weakness in variant_metrics.get("weaknesses", ()):
            print(f"  {escape_control_characters(weakness)}")


def print_saved_metrics(output_directory: Path) -> None:
    """Print the `results.json` in `output_directory` as text."""
    print_metrics(json.loads((output_directory / RESULTS_FILE).read_bytes()), as_json=False)


def print_predictions(predictions: list[dict[str, Any]], as_json: bool) -> None:
    """Print the rows `predictions` of `predict`: as JSON if `as_json` is set, and otherwise one line each."""
    if as_json:
        _print_json(predictions)
        return
    for prediction in predictions:
        description = f"{prediction['label']} {prediction['confidence']:.1%}"
        if prediction["unknown"]:
            reason = prediction.get("reason") or f"nearest: {description}"
            description = f"unknown ({reason})"
        box = f" {prediction['box']}" if prediction.get("box") else ""
        frame = f" frame {prediction['frame']} at {prediction['time']:.2f} s" if "frame" in prediction else ""
        print(escape_control_characters(f"{prediction['path']}{frame}{box}: {description}"))


def print_calibration(metrics: dict[str, Any], as_json: bool) -> None:
    """Print the result `metrics` of `calibrate`: as JSON if `as_json` is set, and otherwise as text."""
    if as_json:
        _print_json(metrics)
        return
    if "detection" in metrics:
        change = _format_change(metrics["min_confidence"], metrics["previous_min_confidence"])
        print(f"Threshold on boxes {change}, set on {metrics['detection']['object_count']:,} annotated objects.")
        _print_detection(metrics["detection"])
    if "threshold" not in metrics:
        return
    change = _format_change(metrics["threshold"], metrics["previous_threshold"])
    print(f"Threshold {change}, set to accept {100 * metrics['accept']:g}% of known images.")
    if "count" in metrics:
        accuracy = metrics["accuracy_when_accepted"]
        accuracy_clause = "" if accuracy is None else f", and {accuracy:.1%} of those are correct"
        print(f"  Known: accepts {_format_estimate(metrics, 'accepted')} of {metrics['count']:,}{accuracy_clause}")
    for ood_name, ood_metrics in metrics["ood"].items():
        acceptance_rate = _format_estimate(ood_metrics, "accepted")
        print(
            f"  Unknown, {escape_control_characters(ood_name)}: accepts {acceptance_rate} of {ood_metrics['count']:,}"
        )


def _print_detection(metrics: dict[str, Any]) -> None:
    print(f"  AP50 {_format_estimate(metrics, 'ap50')}, AP {_format_estimate(metrics, 'ap')}")
    print(f"  Precision {_format_estimate(metrics, 'precision')}, recall {_format_estimate(metrics, 'recall')}")


def _format_change(threshold: float, previous_threshold: float | None) -> str:
    if previous_threshold == threshold:
        return f"{threshold:.4g} (as before)"
    if previous_threshold is None:
        return f"{threshold:.4g} (none before)"
    return f"{threshold:.4g} (was {previous_threshold:.4g})"


def _print_json(content: Any) -> None:
    print(json.dumps(content, indent=2))


def _format_estimate(metrics: dict[str, Any], name: str) -> str:
    lower_bound, upper_bound = metrics[f"{name}_interval"]
    return f"{metrics[name]:.1%} ({100 * lower_bound:.1f} to {100 * upper_bound:.1f})"
