"""Capture of the warnings that a command logs, so that its report can list them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from toughen.core.progress import logger

_captured_messages: ContextVar[set[str]] = ContextVar("captured_messages")


@contextmanager
def capture_warnings() -> Iterator[None]:
    """Record the warnings of toughen's logger without suppressing them. This also works as a decorator.

    A warning that is logged with `extra={"is_transient": True}` is not recorded.
    """
    messages: set[str] = set()

    def record_warning(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING and not getattr(record, "is_transient", False):
            messages.add(record.getMessage())
        return True

    # A handler would disable `logging.lastResort`, which prints the warnings when logging is not configured.
    logger.addFilter(record_warning)
    token = _captured_messages.set(messages)
    try:
        yield
    finally:
        _captured_messages.reset(token)
        logger.removeFilter(record_warning)


def get_captured_warnings() -> list[str]:
    """Return the messages of the active `capture_warnings`, sorted because threads log in any order."""
    return sorted(_captured_messages.get(()))
