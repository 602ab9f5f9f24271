"""Asks the installed integrations whether their trainer is running the loop."""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from hyperhooks.events import TrainerFacts
from hyperhooks.runtime.stack import objects_in_scope, receivers
from hyperhooks.wiring.installed import installed


def _describe(candidates: Iterable[Any], accepts: str) -> TrainerFacts | None:
    loaded = [entry.load() for name, entry in installed("integrations").items() if name in sys.modules]
    describers = [getattr(module, accepts) for module in loaded if hasattr(module, accepts)]
    for candidate in candidates if describers else ():
        for describe in describers:
            if (facts := describe(candidate)) is not None:
                return facts
    return None


def find_trainer() -> TrainerFacts | None:
    """A trainer whose method is running; failing that, a helper that the loop holds, as an Accelerator."""
    return _describe(receivers(), "describe_trainer") or _describe(objects_in_scope(), "describe_helper")
