"""The declared dependencies and the Makefile's environment."""

import importlib.metadata
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pillow_heif
import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from toughen.core.installation import FORMATS_INSTALL_COMMAND

ROOT = Path(__file__).parent.parent
DEPENDENCIES = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
REQUIREMENT_BY_NAME = {requirement.name: requirement for requirement in DEPENDENCIES}


@pytest.mark.parametrize(
    ("system", "machine", "has_wheel"),
    [
        ("linux", "x86_64", True),
        ("darwin", "arm64", True),
        ("win32", "AMD64", True),
        ("darwin", "x86_64", False),
        ("linux", "ppc64le", False),
    ],
)
def test_litert_is_required_only_on_platforms_with_a_wheel(system, machine, has_wheel):
    platform = {"sys_platform": system, "platform_machine": machine}
    assert REQUIREMENT_BY_NAME["ai-edge-litert"].marker.evaluate(platform) == has_wheel


def test_pip_accepts_only_the_python_that_the_readme_names():
    version = (ROOT / ".python-version").read_text().strip()
    specifiers = SpecifierSet(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["requires-python"])
    assert list(specifiers.filter(f"3.{minor}.1" for minor in range(10, 20))) == [f"{version}.1"]
    for command in (f"python{version} -m venv", f"py -{version} -m venv"):
        assert command in (ROOT / "README.md").read_text()


def test_light_distribution_has_a_subset_of_the_requirements():
    full, light = (tomllib.loads((path / "pyproject.toml").read_text())["project"] for path in (ROOT, ROOT / "light"))
    format_requirements = light["optional-dependencies"]["formats"]
    assert {*light["dependencies"], *format_requirements} < set(full["dependencies"])
    assert [light[key] == full[key] for key in ("requires-python", "license", "scripts")] == [True] * 3
    assert [Requirement(text).name for text in format_requirements] == FORMATS_INSTALL_COMMAND.split()[2:]


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_installs_pip_into_an_environment_without_it(tmp_path):
    for name in ("Makefile", "pyproject.toml", ".python-version"):
        shutil.copy(ROOT / name, tmp_path)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / ".venv"], check=True)
    assert "ensurepip" in subprocess.check_output(["make", "--dry-run", "demo"], cwd=tmp_path, text=True)
    subprocess.run(["make", "pip"], cwd=tmp_path, check=True, capture_output=True)
    assert str(tmp_path) in subprocess.check_output([tmp_path / ".venv/bin/python", "-m", "pip", "-V"], text=True)


def test_heif_decoder_is_maintained():
    assert "pi-heif" not in REQUIREMENT_BY_NAME
    # Earlier versions corrupt memory while decoding (CVE-2026-84383).
    assert Version(pillow_heif.libheif_version()) >= Version("1.23.2")


def test_hub_client_is_a_declared_dependency():
    assert importlib.metadata.version("huggingface-hub") in REQUIREMENT_BY_NAME["huggingface-hub"].specifier
