"""Process-wide tuning of the allocator and the garbage collector, for the command line only."""

import ctypes
import gc
import importlib
import platform

# Parameters of glibc's `mallopt`.
_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def disable_heap_trimming() -> None:
    """Make glibc retain up to 1 GiB of freed memory. Does nothing on other platforms.

    By default glibc returns each step's tensors to the kernel, and page faults take a fifth of the run time.
    """
    if platform.system() != "Linux":
        return
    libc = ctypes.CDLL(None)
    if hasattr(libc, "mallopt"):
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)


def import_without_gc(module_name: str) -> None:
    """Import `module_name` and exclude its objects from garbage collection.

    This saves half a second of traversing them, during the import and at exit.
    """
    gc.disable()
    importlib.import_module(module_name)
    gc.freeze()
    gc.enable()
