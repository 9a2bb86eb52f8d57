"""Runs the code blocks of the README and of every page under docs/.

A page's `python` and `sh` blocks run in order, in one empty directory, with the networks of `use_small_models`. A path
from `documentation_inputs.WRITERS_BY_PATH` is created when a block first reads it. Show output in a `text` block.
"""

import queue
import re
import shlex
import shutil
import subprocess
import threading
from pathlib import Path

import pytest
import torch.distributed.run
import uvicorn
from documentation_inputs import WRITERS_BY_PATH
from markdown_it import MarkdownIt
from stand_ins import use_small_models

from toughen.cli import app
from toughen.datasets import demo_digits
from toughen.evaluation.robustness import budget
from toughen.faces.litert_models import PIP_ARGUMENTS

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXECUTED_LANGUAGES = ("python", "sh")
# CI has no Windows machine for `powershell` blocks.
OTHER_LANGUAGES = ("text", "csv", "json", "powershell")
MAX_COUNT = 2
DOCUMENTED_URL = "http://127.0.0.1:8000/"
TIMEOUT_SECONDS = 120
DOWNLOAD_COMMAND = f"pip {PIP_ARGUMENTS}"
# For each installation command: the file that runs it in CI, and its form there. `pip install` of a directory builds
# a wheel and installs it, which CI does in two steps.
CI_STEPS_BY_COMMAND = {
    "make demo": (".ci/check-installs", 'toughen" demo --out'),
    "make test": (".ci/run", "make test"),
    "python3.14 -m venv .venv": ("Makefile", "$(PYTHON) -m venv"),
    "source .venv/bin/activate": (".ci/check-installs", "source .venv/bin/activate"),
    "python -m pip install .": (".ci/check-installs", '--wheel-dir wheel "$checkout"'),
    "python -m pip install ./light": (".ci/check-light", '--wheel-dir wheel "$checkout/light"'),
    'python -m pip install "git+URL#subdirectory=light"': (".ci/check-light", "$checkout#subdirectory=light"),
    DOWNLOAD_COMMAND: (".ci/check-installs", DOWNLOAD_COMMAND),
}


def list_blocks(page):
    """Return the language and the content of each code block of `page`. An indented block has the language ""."""
    tokens = MarkdownIt().parse(page.read_text(encoding="utf-8"))
    return [(token.info, token.content) for token in tokens if token.type in ("fence", "code_block")]


def list_commands(block):
    """Return the lines of the shell `block`, without comments and with continuation lines joined."""
    lines = (re.sub(r"(^|\s)#.*", "", line).strip() for line in block.replace("\\\n", "").splitlines())
    return [line for line in lines if line]


class PageRunner:
    """Runs blocks in the current directory. A block's variables and files, and a server, remain for later blocks."""

    def __init__(self, request):
        self._request = request
        self._namespace = {"__name__": "__main__"}
        self._server_url = None

    def run_page(self, page):
        for language, block in list_blocks(page):
            if language == "python":
                self._create_inputs(re.findall(r'"([^"\n]*)"', block))
                exec(block, self._namespace)
            elif language == "sh":
                for command in list_commands(block):
                    self._run_command(command)

    def _run_command(self, command):
        if command in CI_STEPS_BY_COMMAND:
            return
        words = shlex.split(command)
        self._create_inputs(word.rpartition("@")[2] for word in shlex.split(re.sub(r"--out \S+", "", command)))
        match words:
            case ["toughen", "serve", *arguments]:
                self._start_server(arguments)
            case ["toughen", *arguments]:
                self._run_toughen(arguments)
            case ["torchrun", *arguments]:
                # The command runs as one process here. commands/test_multiprocessing.py starts two with torchrun.
                options = torch.distributed.run.parse_args(arguments)
                assert (options.no_python, options.training_script) == (True, "toughen")
                self._run_toughen(options.training_script_args)
            case ["curl", *arguments, url] if url.startswith(DOCUMENTED_URL) and self._server_url:
                self._run_curl([*arguments, self._server_url + url.removeprefix(DOCUMENTED_URL)])
            case ["python", script, *arguments] if script.startswith("benchmarks/"):
                # A benchmark needs real data sets and up to hours, so only its file and its options are checked.
                source = (ROOT / script).read_text(encoding="utf-8")
                assert [word for word in arguments if word.startswith("--") and word not in source] == [], command
            case _:
                pytest.fail(f"Cannot run {command!r}. Add a case to PageRunner, or a step to CI_STEPS_BY_COMMAND.")

    def _create_inputs(self, words):
        for word in words:
            for name, write_input in WRITERS_BY_PATH.items():
                if f"{word}/".startswith(f"{name}/") and not Path(name).exists():
                    write_input(Path(name), self._request.getfixturevalue)

    def _run_toughen(self, arguments):
        if "--count" in arguments:
            index = arguments.index("--count") + 1
            arguments[index] = min(int(arguments[index]), MAX_COUNT)
        result = self._request.getfixturevalue("shell")(*arguments)
        assert result.status == 0, f"toughen {arguments}: {result.err}"

    def _start_server(self, arguments):
        """Run `toughen serve` in a thread, on a free port, until the end of the test."""
        started_servers, run_server = queue.Queue(), uvicorn.Server.run

        def record_and_run(server, sockets):
            started_servers.put((server, sockets[0].getsockname()[1]))
            run_server(server, sockets)

        self._request.getfixturevalue("monkeypatch").setattr(uvicorn.Server, "run", record_and_run)
        thread = threading.Thread(target=lambda: app(["serve", *arguments, "--port", "0"], standalone_mode=False))
        thread.start()
        server, port = started_servers.get(timeout=TIMEOUT_SECONDS)
        self._server_url = f"http://127.0.0.1:{port}/"
        self._request.addfinalizer(thread.join)
        self._request.addfinalizer(lambda: setattr(server, "should_exit", True))

    def _run_curl(self, arguments):
        if not shutil.which("curl"):
            pytest.skip("needs curl")
        command = ["curl", "--fail", "--silent", "--noproxy", "*", *arguments]
        assert b'"label"' in subprocess.check_output(command, timeout=TIMEOUT_SECONDS)


@pytest.fixture
def runner(request, run, tmp_path, monkeypatch):
    """A `PageRunner` in an empty directory. It requests `run`, so that the shared run is trained without stand-ins."""
    use_small_models(monkeypatch)
    monkeypatch.setattr(demo_digits, "TEST_IMAGES_PER_CLASS", 2)
    monkeypatch.setattr(budget, "CPU_FLOP_BUDGET", 0)
    monkeypatch.setattr(budget, "MIN_IMAGES_PER_CELL", 2)
    monkeypatch.chdir(tmp_path)
    return PageRunner(request)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks_run(page, runner):
    assert {language for language, _ in list_blocks(page)} <= {*EXECUTED_LANGUAGES, *OTHER_LANGUAGES}
    runner.run_page(page)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("toughen predict runs/missing new-photo.jpg", "runs/missing"),
        ("toughen train photos --out runs/b --augment missing", "missing"),
        ("python benchmarks/scale.py --missing", "--missing"),
        ("pip install toughen", "Cannot run"),
    ],
)
def test_wrong_command_fails(command, message, runner, tmp_path):
    (page := tmp_path / "page.md").write_text(f"```sh\n{command}\n```\n")
    with pytest.raises((AssertionError, pytest.fail.Exception), match=message):
        runner.run_page(page)


def test_ci_runs_every_installation_command():
    blocks = [block for page in PAGES for language, block in list_blocks(page) if language == "sh"]
    assert CI_STEPS_BY_COMMAND.keys() <= {command for block in blocks for command in list_commands(block)}
    for file_name, step in CI_STEPS_BY_COMMAND.values():
        assert step in (ROOT / file_name).read_text()
