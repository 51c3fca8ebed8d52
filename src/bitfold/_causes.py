"""Quoting other libraries' errors."""

import textwrap


def cause_of(error: Exception) -> str:
    """Another library's error, short enough to stand inside a message of ours."""
    return textwrap.shorten(str(error), 240).rstrip(".") or type(error).__name__
