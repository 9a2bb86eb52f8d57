"""Decorators that hold all of the numba JIT flags."""

import functools
import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import numba

_SOURCE_ROOT = Path(__file__).parents[2]
# A top-level import of a toughen module, with any names that it imports.
_IMPORT_STATEMENT = re.compile(r"^(?:from|import) (toughen[\w.]*)(?: import (\([^)]*\)|.*))?", re.MULTILINE)


def compile_exact_kernel[F: Callable[..., Any]](function: F) -> F:
    """Return `function` compiled with IEEE arithmetic, for code that needs equal expressions to give equal results."""
    return _compile(function, fastmath=False)


def compile_kernel[F: Callable[..., Any]](function: F) -> F:
    """Return `function` compiled with `fastmath`."""
    return _compile(function, fastmath=True)


def compile_inlined_kernel[F: Callable[..., Any]](function: F) -> F:
    """Return `function` compiled with `fastmath` and inlined, for inner loops where call overhead would dominate."""
    return _compile(function, fastmath=True, forceinline=True)


def _compile[F: Callable[..., Any]](function: F, **flags: bool) -> F:
    # No `parallel`: numba's thread pools crash after a fork. Callers use threads, hence `nogil`.
    options = {"nogil": True, "error_model": "numpy", **flags}
    # numba invalidates a cached kernel only if its own file changes, although the kernels and constants that it uses
    # from other files are compiled into it. The qualified name is part of the cache file's name.
    function.__qualname__ += f"_{_hash_sources(Path(function.__code__.co_filename))}"
    try:
        return cast(F, numba.njit(cache=True, **options)(function))
    except RuntimeError:  # Neither the installation directory nor the home directory is writable.
        return cast(F, numba.njit(**options)(function))


@functools.cache
def _hash_sources(path: Path) -> str:
    """Return a hash of the module at `path`, and of the toughen modules that it imports directly or indirectly."""
    source_by_path: dict[Path, str] = {}
    pending_paths = [path]
    while pending_paths:
        path = pending_paths.pop()
        if path in source_by_path or not path.is_file():
            continue
        source_by_path[path] = path.read_text(encoding="utf-8")
        for module_name, imported_names in _IMPORT_STATEMENT.findall(source_by_path[path]):
            module_path = _SOURCE_ROOT.joinpath(*module_name.split("."))
            pending_paths += [module_path.with_suffix(".py"), module_path / "__init__.py"]
            pending_paths += [module_path / f"{name}.py" for name in re.findall(r"\w+", imported_names)]
    return hashlib.sha256("".join(source_by_path.values()).encode()).hexdigest()[:12]
