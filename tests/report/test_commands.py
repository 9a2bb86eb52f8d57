"""The data that the commands pass to the report."""

import logging
import re

import pytest
import torch
from markupsafe import escape
from PIL import Image
from samples import FAST_OPTIONS, read_files, read_results, write_classes
from sklearn.datasets import load_digits

import toughen
from toughen.core.progress import logger
from toughen.report.warning_capture import capture_warnings, get_captured_warnings


def iter_digits(count_per_class, start):
    rows, labels = load_digits(return_X_y=True)
    for label in (0, 1, 4, 7):
        for pixels in rows[labels == label][start : start + count_per_class]:
            yield str(label), Image.fromarray((255 - 15 * pixels).astype("uint8").reshape(8, 8))


def write_mislabeled_dataset(directory, samples):
    """Write `samples` to `directory`, with six of them in the directory of the preceding class."""
    samples = list(samples)
    class_names = sorted({name for name, _ in samples})
    mislabeled_indices = range(1, len(samples), len(samples) // 6)[:6]
    for index, (name, image) in enumerate(samples):
        if index in mislabeled_indices:
            path = directory / class_names[class_names.index(name) - 1] / f"mislabeled-{index}.png"
        else:
            path = directory / name / f"correct-{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        image.save(path)
    return directory


def assert_mislabeled_images_reported(run_directory, data_directory):
    top_paths = [issue["path"] for issue in read_results(run_directory)["suspects"][:10]]
    mislabeled_paths = [path for path in top_paths if "mislabeled-" in path and path.startswith(str(data_directory))]
    assert len(mislabeled_paths) >= 5
    cards = re.findall(r"<figure><img.*?</figure>", (run_directory / "report.html").read_text(), re.DOTALL)
    for path in mislabeled_paths:
        assert any(path in card for card in cards)


def test_report_lists_every_logged_warning_and_is_reproducible(tmp_path, caplog):
    data_directory, options = write_classes(tmp_path / "data"), FAST_OPTIONS | {"steps": 2}
    (data_directory / "red" / "empty.jpg").touch()
    (data_directory / "empty_class").mkdir()
    commands = {
        tmp_path / "run": lambda out: toughen.train(data_directory, out, **options),
        tmp_path / "evaluation": lambda out: toughen.evaluate(tmp_path / "run", data_directory, out=out),
        tmp_path / "comparison": lambda out: toughen.compare(data_directory, out, ["none", "flip"], **options),
    }
    for output_directory, run_command in commands.items():
        caplog.clear()
        run_command(output_directory)
        warnings = {record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING}
        assert len(warnings) >= 3
        assert any("1 of 37" in warning for warning in warnings)
        assert set(read_results(output_directory)["warnings"]) == warnings
        page = (output_directory / "report.html").read_text()
        assert all(str(escape(warning)) in page for warning in warnings)
        expected_files = read_files(output_directory)
        run_command(output_directory)
        assert read_files(output_directory) == expected_files


def test_capture_warnings_does_not_suppress_them(monkeypatch, capsys):
    monkeypatch.setattr(logger, "propagate", False)
    monkeypatch.setattr(logger, "handlers", [])
    with capture_warnings():
        logger.warning("Test warning.")
        assert get_captured_warnings() == ["Test warning."]
    assert (capsys.readouterr().err, get_captured_warnings()) == ("Test warning.\n", [])


def test_mislabeled_images_rank_first_and_have_thumbnails(tmp_path):
    train_directory = write_mislabeled_dataset(tmp_path / "data" / "train", iter_digits(12, 0))
    test_directory = write_mislabeled_dataset(tmp_path / "new", iter_digits(6, 50))
    # This validation set is too small to use alone, so it is pooled with the training set.
    for index, (name, image) in enumerate(iter_digits(1, 30)):
        (tmp_path / "data" / "val" / name).mkdir(parents=True)
        image.save(tmp_path / "data" / "val" / name / f"{index}.png")
    toughen.train(tmp_path / "data", tmp_path / "run", "none")
    assert_mislabeled_images_reported(tmp_path / "run", train_directory)
    assert "<h2>Mistakes and doubtful labels" in (tmp_path / "run" / "report.html").read_text()
    toughen.evaluate(tmp_path / "run", test_directory)
    assert_mislabeled_images_reported(tmp_path / "run", test_directory)


@pytest.mark.parametrize("use_directory", [True, False])
def test_evaluate_recommends_no_cli_flags_for_a_custom_model(data, tmp_path, use_directory):
    test_data = data / "test" if use_directory else [(torch.rand(30, 3, 16, 16), torch.arange(30) % 3)]
    metrics = toughen.evaluate(lambda images: images.mean(dim=(2, 3)), test_data, size=16, out=tmp_path)
    assert "toughen." in " ".join(metrics["next_steps"])
    assert "--" not in " ".join(metrics["next_steps"])
    assert bool(metrics["suspects"]) == use_directory
