"""Errors that a user can correct. Each message names the cause and the fix."""

import difflib
from collections.abc import Collection, Iterable


class ToughenError(ValueError):
    """Invalid input or settings. The command line prints the message and exits with status 2."""

    def __str__(self) -> str:
        return escape_control_characters(super().__str__())


class UnreadableImageError(ToughenError):
    """A file is missing, damaged, too large or not an image."""


class NoFaceError(ToughenError):
    """An image contains no face that a mesh can be fitted to."""


def escape_control_characters(text: str) -> str:
    """Return `text` with unprintable characters escaped, so that a file name cannot send terminal control codes."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def require_choice(name: str, value: str, choices: Collection[str]) -> None:
    """Raise `ToughenError` unless `value`, of the setting called `name`, is in `choices`."""
    if value not in choices:
        suggestion = format_suggestion(value, choices)
        raise ToughenError(f"Unknown {name} {value!r}.{suggestion} Choose from: {', '.join(choices)}.")


def require_range(name: str, value: float, low: float, high: float) -> None:
    """Raise `ToughenError` unless `value`, of the setting called `name`, is from `low` to `high` inclusive."""
    if not low <= value <= high:
        raise ToughenError(f"Expected {name} from {low:,} to {high:,}, got {value}. Choose a value in that range.")


def format_suggestion(value: str, choices: Iterable[str]) -> str:
    """Return " Did you mean ...?" for the entry of `choices` closest to `value`, or "" if none is close."""
    matches = difflib.get_close_matches(value.lower(), list(choices), n=1)
    return f" Did you mean {matches[0]!r}?" if matches else ""


def format_truncated_list(names: Collection[str], max_count: int = 5) -> str:
    """Return the first `max_count` of `names`, quoted, and the count of the remainder, for a one-line message."""
    text = ", ".join(repr(name) for name in list(names)[:max_count])
    if len(names) <= max_count:
        return text
    return f"{text} and {len(names) - max_count:,} more"
