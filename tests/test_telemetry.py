"""onnxruntime's telemetry is off in the package, the tests and the examples, unless the user sets the variable."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
# Prints the variable at the first attempt to import onnxruntime, and exits before that library is loaded.
IMPORT_HOOK = """
import os, runpy, sys

class Finder:
    def find_spec(self, name, path=None, target=None):
        if name == "onnxruntime":
            print(os.environ.get("ORT_DISABLE_TELEMETRY"), flush=True)
            os._exit(0)

sys.meta_path.insert(0, Finder())
"""


def read_variable_at_import(script, variables):
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"} | variables
    command = [sys.executable, "-c", IMPORT_HOOK + script]
    return subprocess.check_output(command, env=environment, cwd=ROOT / "tests", text=True).strip()


@pytest.mark.parametrize(("variables", "expected"), [({}, "1"), ({"ORT_DISABLE_TELEMETRY": "0"}, "0")])
def test_any_import_of_the_package_sets_the_variable_unless_the_user_did(variables, expected):
    assert read_variable_at_import("import toughen.core.errors, onnxruntime", variables) == expected


def test_hub_client_sends_no_telemetry():
    environment = {name: value for name, value in os.environ.items() if "TELEMETRY" not in name}
    script = "import toughen, huggingface_hub.constants as constants; print(constants.HF_HUB_DISABLE_TELEMETRY)"
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).strip() == "True"


def test_conftest_sets_the_variable_before_any_test_module_is_imported():
    assert read_variable_at_import("import conftest, onnxruntime", {}) == "1"


def test_documentation_and_scripts_disable_telemetry_before_importing_onnxruntime():
    paths = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/**/*.py"), *ROOT.glob("benchmarks/*.py")]
    for path in paths:
        preceding_text, statement, _ = path.read_text().partition("import onnxruntime")
        assert not statement or "ORT_DISABLE_TELEMETRY" in preceding_text, path
