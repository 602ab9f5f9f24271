"""Asks the installed integrations whether their trainer is running the loop."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from hyperhooks.events import TrainerFacts
from hyperhooks.runtime.stack import objects_in_scope, receivers


@functools.cache
def _integrations() -> list[EntryPoint]:
    return list(entry_points(group="hyperhooks.integrations"))


def _describe(candidates: Iterable[Any], accepts: str) -> TrainerFacts | None:
    loaded = [entry.load() for entry in _integrations() if entry.name in sys.modules]
    describers = [getattr(module, accepts) for module in loaded if hasattr(module, accepts)]
    for candidate in candidates if describers else ():
        for describe in describers:
            if (facts := describe(candidate)) is not None:
                return facts
    return None


def find_trainer() -> TrainerFacts | None:
    """A trainer whose method is running; failing that, a helper that the loop holds, as an Accelerator."""
    return _describe(receivers(), "describe_trainer") or _describe(objects_in_scope(), "describe_helper")
