"""Counts and lists, as messages word them."""

from __future__ import annotations

from collections.abc import Iterable

MOST_LISTED = 6


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_few(names: Iterable[str], most: int = MOST_LISTED, count: int | None = None) -> str:
    """Such as `a, b and 3 more`. `count` says how many there are, where `names` has only the first."""
    names = list(names)
    more = (len(names) if count is None else count) - len(names[:most])
    return ", ".join(names[:most]) + (f" and {more:,} more" if more else "")
