"""Fixtures that the whole test suite shares."""

import importlib.util
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import hypothesis
import pytest
import skimage.data
import torch
from PIL import Image
from samples import FAST_OPTIONS, write_classes, write_images

import toughen
from toughen import cli

hypothesis.settings.register_profile("quick", max_examples=60, derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("quick")

# Tests that call timm directly need a timeout that the HTTP client of the hub can represent.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "60"
# The tests load the face network from an installed package, so that they never download it.
os.environ.setdefault("TOUGHEN_MODELS", str(Path(importlib.util.find_spec("face_recognition_models").origin).parent))


@pytest.fixture(autouse=True)
def _seed_torch():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def real_data():
    if "TOUGHEN_TEST_DATA" not in os.environ:
        pytest.skip("TOUGHEN_TEST_DATA is not set to a directory of real datasets")
    return Path(os.environ["TOUGHEN_TEST_DATA"])


@pytest.fixture(scope="session")
def portrait(tmp_path_factory):
    path = tmp_path_factory.mktemp("portrait") / "astronaut.png"
    Image.fromarray(skimage.data.astronaut()).save(path)
    return path


@pytest.fixture(scope="session")
def portraits(portrait):
    """scikit-image's portrait, and two of its thumbnails of other people."""
    second, third = (
        Image.fromarray((255 * face).astype("uint8")).resize((120, 120)) for face in skimage.data.lfw_subset()[1:3]
    )
    return {"eileen": Image.open(portrait).crop((110, 10, 340, 240)), "second": second, "third": third}


@pytest.fixture(scope="session")
def face(portrait):
    return toughen.Face.from_photo(portrait)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """A dataset of three color classes with train, val and test splits. Tests must not modify it."""
    root = tmp_path_factory.mktemp("colors")
    for seed, (split, count) in enumerate({"train": 12, "val": 60, "test": 20}.items()):
        write_classes(root / split, count, seed)
    return root


@pytest.fixture(scope="session")
def unknown(tmp_path_factory):
    """A directory of 20 images that belong to no class of `data`."""
    return write_images(tmp_path_factory.mktemp("unknown") / "grey", (110, 110, 110), 20)


@pytest.fixture(scope="session")
def run(data, tmp_path_factory):
    """The directory of a finished run on `data`. Tests must copy it before they modify it."""
    run_directory = tmp_path_factory.mktemp("runs") / "colors"
    toughen.train(data, run_directory, "rfc+apr", **FAST_OPTIONS)
    return run_directory


@pytest.fixture(scope="session")
def archive(run, tmp_path_factory):
    """The MODEL.zip of `run`."""
    return toughen.export(run, tmp_path_factory.mktemp("archive") / "colors.zip")


@pytest.fixture
def shell(monkeypatch, capsys):
    """Run the command line in this process, which avoids importing torch again."""

    def run_cli(*arguments):
        monkeypatch.setattr(sys, "argv", ["toughen", *map(str, arguments)])
        monkeypatch.setattr(cli, "_configure_logging", lambda: None)
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        captured = capsys.readouterr()
        return SimpleNamespace(status=exit_info.value.code, out=captured.out, err=captured.err)

    return run_cli
