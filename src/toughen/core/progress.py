"""The logger and progress bars. Both write to standard error."""

import logging
import os
import time
from collections.abc import Iterable, Iterator
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from toughen.core.errors import escape_control_characters

LOG_INTERVAL_SECONDS = 30


def _escape_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = escape_control_characters(record.getMessage()), ()
    return True


logger = logging.getLogger("toughen")
# A filter on the logger applies before every handler, including those of a program that imports toughen.
logger.addFilter(_escape_record)


def track_progress[T](items: Iterable[T], title: str, total: int, completed: int = 0) -> Iterator[T]:
    """Iterate with a progress bar, or with a line every `LOG_INTERVAL_SECONDS` if standard error is not a terminal.

    Under `torchrun`, only the process of rank 0 prints.

    Args:
        items: The remaining items.
        title: The text before the bar.
        total: The item count, including `completed`.
        completed: The count of items that were processed before this call.

    Yields:
        Each of `items`.
    """
    title = escape_control_characters(title)
    console = Console(stderr=True, quiet=_is_secondary_process())
    if console.is_terminal or console.is_jupyter:
        columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn()
        with Progress(*columns, TimeRemainingColumn(), console=console, transient=True, redirect_stdout=False) as bar:
            yield from bar.track(items, total=total, completed=completed, description=title)
        return
    start_time = last_log_time = time.monotonic()
    for count, item in enumerate(items, start=1):
        yield item
        now = time.monotonic()
        if now - last_log_time >= LOG_INTERVAL_SECONDS:
            remaining_time = timedelta(seconds=round((now - start_time) / count * max(0, total - completed - count)))
            console.out(f"{title}: {completed + count:,}/{total:,}, {remaining_time} left", highlight=False)
            last_log_time = now


def _is_secondary_process() -> bool:
    # `torchrun` sets both variables. Reading them avoids an import of torch.
    return os.environ.get("WORLD_SIZE", "1") != "1" and os.environ.get("RANK", "0") != "0"
