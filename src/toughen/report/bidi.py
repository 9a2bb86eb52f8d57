"""Isolation of right-to-left text, so that a class or file name cannot reorder the text around it."""

import re

from toughen.core.errors import escape_control_characters

# The blocks that Unicode reserves for right-to-left scripts.
_RTL_CHARACTER = r"[\u0590-\u08ff\ufb1d-\ufdff\ufe70-\ufefc\U00010800-\U00010fff\U0001e800-\U0001efff]"
# Quotes, commas, slashes and arrows separate names, so they end a run.
_RTL_RUN = re.compile(rf"{_RTL_CHARACTER}(?:[\u0300-\u036f\u200c\u200d 0-9_.-]*{_RTL_CHARACTER})*")
_BIDI_CONTROL = re.compile(r"[\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]")
_TEXT_NODE = re.compile(r"(?<=>)[^<]+")


def isolate_rtl_text(page: str) -> str:
    """Wrap each right-to-left run in the body of an HTML page in <bdi>, and make bidirectional controls visible.

    Args:
        page: HTML with a <body> tag, in whose text and attributes `<` and `>` are escaped.

    Returns:
        The modified page.
    """
    page = _BIDI_CONTROL.sub(lambda match: escape_control_characters(match[0]), page)
    head, body_tag, body = page.partition("<body")
    return head + body_tag + _TEXT_NODE.sub(lambda match: _RTL_RUN.sub(r"<bdi>\g<0></bdi>", match[0]), body)
