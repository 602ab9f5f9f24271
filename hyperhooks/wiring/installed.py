"""The integrations that installed packages register by entry point."""

from __future__ import annotations

from functools import cache
from importlib.metadata import EntryPoint, entry_points

_all_entry_points = cache(entry_points)  # each call reads a file of every installed package


@cache
def installed(kind: str) -> dict[str, EntryPoint]:
    """The `integrations`, `libraries` or `trackers`, by the name of the module that each is for."""
    return {entry.name: entry for entry in _all_entry_points().select(group=f"hyperhooks.{kind}")}
