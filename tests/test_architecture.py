"""The import graph follows the layers in docs/architecture.md, has no cycle, and keeps torch out of inference."""

import ast
import graphlib
import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

import toughen

PACKAGE_DIRECTORY = Path(toughen.__file__).parent
LAYER_TABLE = (Path(__file__).parent.parent / "docs" / "architecture.md").read_text().split("\n## ")[0]
LAYER_BY_PACKAGE = {
    package: layer
    for layer, row in enumerate(line for line in LAYER_TABLE.splitlines() if line.startswith("| `"))
    for package in re.findall(r"`(\w+)`", row.split("|")[1])
}
PATH_BY_MODULE = {
    ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE_DIRECTORY.rglob("*.py")
}
TORCH_FREE_PACKAGES = ("core", "runs", "imaging", "faces", "preprocessing", "inference")


def iter_imported_modules(source, package):
    """Yield each toughen module that `source` imports, in any form and at any depth."""
    for node in ast.walk(ast.parse(source)):
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Constant) and re.fullmatch(r"toughen(\.\w+){2,}", str(node.value)):
            names = [node.value]  # An argument of importlib.import_module.
        for name in names:
            while name and name not in PATH_BY_MODULE:
                name = name.rpartition(".")[0]
            if name:
                yield name


def get_package(module):
    return module.split(".")[1] if "." in module else "__init__"


@pytest.fixture(scope="module")
def import_graph():
    graph = {}
    for module, path in PATH_BY_MODULE.items():
        package = module if path.name == "__init__.py" else module.rpartition(".")[0]
        graph[module] = set(iter_imported_modules(path.read_text(), package)) - {module}
    return graph


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("import toughen.report.page as page", "toughen.report.page"),
        ("from toughen import report", "toughen.report"),
        ("def import_late():\n    from ..report.page import Report", "toughen.report.page"),
        ("from .. import report", "toughen.report"),
        ("importlib.import_module('toughen.report.page')", "toughen.report.page"),
        ("from toughen import train", "toughen"),
        ("import toughen", "toughen"),
    ],
)
def test_every_form_of_import_is_detected(source, expected):
    assert list(iter_imported_modules(source, "toughen.datasets")) == [expected]


def test_packages_import_only_lower_layers(import_graph):
    assert {get_package(module) for module in import_graph} == set(LAYER_BY_PACKAGE)
    edges = {(get_package(module), get_package(target)) for module in import_graph for target in import_graph[module]}
    assert len(edges) > 20
    edges = {(source, target) for source, target in edges if source != target}
    assert not {(source, target) for source, target in edges if LAYER_BY_PACKAGE[target] >= LAYER_BY_PACKAGE[source]}
    # The corruptions that test a model must be independent of the augmentations that trained it.
    assert not {("evaluation", "augment"), ("evaluation", "synthesis")} & edges


def test_modules_have_no_import_cycle(import_graph):
    order = list(graphlib.TopologicalSorter(import_graph).static_order())  # Raises CycleError.
    assert len(order) == len(import_graph)


def test_inference_packages_do_not_import_torch():
    modules = [module for module in PATH_BY_MODULE if get_package(module) in TORCH_FREE_PACKAGES]
    script = f"import sys, {', '.join(modules)}; print(*{{'torch', 'timm', 'torchvision'}} & set(sys.modules))"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert result.stdout.strip() == ""
    for module in modules:
        assert not re.search(r"^\s*(import|from) (torch|timm)", PATH_BY_MODULE[module].read_text(), re.MULTILINE), (
            module
        )
