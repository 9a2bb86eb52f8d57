"""Locking an output directory on behalf of all processes of a job."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from toughen.runs.output_directory import acquire_output_directory
from toughen.runtime import distributed


@contextmanager
def lock_output_directory(directory: Path, kind: str, settings: dict[str, Any]) -> Iterator[None]:
    """Run `acquire_output_directory` in the main process, while the other processes wait at a barrier.

    Args:
        directory: The output directory.
        kind: The name of the command, such as "train".
        settings: The JSON-serializable settings that identify the job.

    Raises:
        ToughenError: If the directory is locked, or contains anything but a job with the same `kind` and `settings`.
    """
    with ExitStack() as stack:
        if distributed.is_main_process():
            stack.enter_context(acquire_output_directory(directory, kind, settings))
        distributed.wait_at_barrier()
        yield
