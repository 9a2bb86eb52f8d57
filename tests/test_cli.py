"""The command line and the package's lazy exports."""

import errno
import json
import os
import shutil
import subprocess
import sys

import pytest
from samples import read_files, run_command, write_images

import toughen


def test_import_and_help_load_no_torch():
    code = "import sys, toughen, toughen.cli; assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
    assert "compare" in run_command("--help").stdout


def test_every_public_name_resolves():
    assert {"train", "load", "Classifier", "functional", "metrics"} <= set(toughen.__all__)
    assert all(getattr(toughen, name) for name in toughen.__all__)


def test_evaluate_prints_only_json(run, data, unknown, tmp_path):
    run_directory = shutil.copytree(run, tmp_path / "run")
    result = run_command("evaluate", run_directory, "--test", data / "test", "--ood", unknown, "--json")
    metrics = json.loads(result.stdout)
    assert (metrics["accuracy"], metrics["count"]) == (1, 60)
    assert metrics["ood"]["grey"]["auroc"] > 0.95
    assert metrics["ood"]["grey"]["fpr95"] < 0.2
    assert "AUROC, grey" in (run_directory / "report.html").read_text()


def test_predict_prints_json_or_escaped_text(shell, run, data, tmp_path):
    path = shutil.copy(data / "test" / "red" / "000.png", tmp_path / "a\x1b[31m.png")
    (prediction,) = json.loads(shell("predict", run, path, "--json").out)
    assert list(prediction) == ["path", "label", "confidence", "unknown", "score", "top"]
    assert (prediction["path"], prediction["label"]) == (str(path), "red")
    assert "a\\x1b[31m.png: " in shell("predict", run, path).out


@pytest.mark.parametrize(
    ("command_line", "expected_values"),
    [
        ("train {tmp}/missing --out {out}", ["{tmp}/missing", "exist"]),
        ("train {tmp}/empty --out {out}", ["{tmp}/empty", "no image"]),
        ("train {tmp}/one --out {out}", ["{tmp}/one", "class", "'cat'"]),
        ("train {tmp}/one/cat --out {out}", ["{tmp}/one/cat", "class"]),
        ("train {data} --out {out} --augment rcf", ["'rcf'", "'rfc'"]),
        ("train {data} --out {out} --augment flip+standard", ["flip", "standard"]),
        ("train {data} --out {out} --model resnet81", ["'resnet81'", "mean 'resnet"]),
        ("train {data} --out {out} --model inception_v3 --no-pretrained --size 16", ["inception_v3", "--size 299"]),
        ("train {data} --out {out} --crop head", ["'head'", "none, face"]),
        ("train {data} --out {out} --epochs 0", ["epochs", "from 1"]),
        ("train {data} --out {out} --size 100000", ["size", "from 16"]),
        ("train {data} --out {out} --seed -1", ["seed", "from 0", "-1"]),
        ("train {data} --out {out} --augment faces --model compact", ["no face"]),
        ("train {data} --out {tmp}/one", ["{tmp}/one", "'cat'", "--out"]),
        ("train {data} --out {tmp}/bad.jpg", ["{tmp}/bad.jpg", "file", "--out"]),
        ("synth {tmp}/one/cat/000.png --out {out} --augment faces-paper", ["no face"]),
        ("synth {tmp}/one/cat/000.png --out {out} --augment rfc", ["rfc", "two images"]),
        ("synth {tmp}/bad.jpg --out {out} --augment faces", ["{tmp}/bad.jpg", "not an image"]),
        ("synth {tmp}/missing.jpg --out {out} --augment faces", ["{tmp}/missing.jpg", "exist"]),
        ("synth {data} --out {run} --augment flip", ["{run}", "`toughen train`", "--out"]),
        ("compare {data} --out {out} --augment rfc", ["--augment", "got 1"]),
        ("evaluate {tmp}/one --test {data}", ["{tmp}/one", "toughen.json"]),
        ("evaluate {run} --test {data} --score best", ["'best'", "softmax"]),
        ("evaluate {run} --test {data} --ood {tmp}/empty", ["{tmp}/empty", "no image"]),
        ("predict {run} {tmp}/bad.jpg", ["bad.jpg"]),
        ("predict {run} {tmp}/missing.jpg", ["missing.jpg", os.strerror(errno.ENOENT)]),
    ],
)
def test_user_error_exits_with_status_2_and_changes_no_file(shell, data, run, tmp_path, command_line, expected_values):
    (tmp_path / "empty").mkdir()
    (tmp_path / "bad.jpg").write_text("plain text")
    write_images(tmp_path / "one" / "cat", (9, 9, 9), 2)
    files_before = read_files(tmp_path)
    paths = {"tmp": tmp_path, "out": tmp_path / "out", "data": data, "run": run}
    result = shell(*(argument.format(**paths) for argument in command_line.split()))
    assert (result.status, result.out) == (2, "")
    for value in expected_values:
        assert value.format(**paths) in result.err
    assert result.err.count("\n") == 1
    files_after = read_files(tmp_path)
    # A directory with only these two files still counts as empty for the next command.
    files_after.pop("out/toughen.json", None)
    files_after.pop("out/config.json", None)
    assert files_after == files_before


@pytest.mark.skipif(sys.platform != "linux", reason="reads the diagnostics of GNU OpenMP")
@pytest.mark.parametrize(("overrides", "expected_spinning"), [({}, False), ({"OMP_WAIT_POLICY": "ACTIVE"}, True)])
def test_idle_threads_sleep_unless_omp_wait_policy_is_set(overrides, expected_spinning, run, unknown):
    environment = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    result = run_command("predict", run, unknown, env=environment | overrides | {"OMP_DISPLAY_ENV": "VERBOSE"})
    assert result.returncode == 0
    assert ("GOMP_SPINCOUNT = '0'" not in result.stderr) == expected_spinning
