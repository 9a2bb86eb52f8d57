import shutil
import subprocess
import sys
from pathlib import Path

import toughen

DECORATOR = "from toughen.core.jit import compile_kernel\n\n@compile_kernel\n"
SOURCE_BY_MODULE = {
    "constants": "OFFSET = 10\n",
    "callee": f"from toughen import constants\n{DECORATOR}def add_offset(x):\n    return x + constants.OFFSET\n",
    "caller": f"from toughen.callee import (\n    add_offset,\n)\n{DECORATOR}def run(x):\n    return add_offset(x)\n",
    "unrelated": "VALUE = 10\n",
}
SCRIPT = "from toughen.caller import run; print(run(1), len(run.stats.cache_hits))"


def test_cache_follows_the_kernels_and_constants_of_other_files(tmp_path):
    package = tmp_path / "toughen"
    (package / "core").mkdir(parents=True)
    (package / "__init__.py").touch()
    shutil.copy(Path(toughen.__file__).parent / "core" / "jit.py", package / "core")
    for module, source in SOURCE_BY_MODULE.items():
        (package / f"{module}.py").write_text(source)

    def edit_and_run(module, old_text, new_text):
        """Return the kernel's result in a new process, and its number of cache hits."""
        (package / f"{module}.py").write_text(SOURCE_BY_MODULE[module].replace(old_text, new_text))
        return tuple(map(int, subprocess.check_output([sys.executable, "-c", SCRIPT], cwd=tmp_path).split()))

    assert edit_and_run("unrelated", "10", "20") == (11, 0)
    assert edit_and_run("unrelated", "10", "300") == (11, 1)
    assert edit_and_run("callee", "x +", "2 * x +") == (12, 0)
    assert edit_and_run("constants", "10", "100") == (102, 0)
