"""Experiment trackers.

Each module has `find(trainer)`, which returns a `Tracker` for a run that the script has already started,
or None. It must not wait, connect or start anything.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any

from hyperhooks.objects import attributes


def loggers(trainer: Any) -> list[Any]:
    """Lightning's loggers, Accelerate's trackers, or the callbacks of the transformers Trainer."""
    handler = getattr(trainer, "callback_handler", None)
    holders = ((trainer, "loggers"), (trainer, "trackers"), (handler, "callbacks"))
    return [logger for holder, name in holders for logger in getattr(holder, name, None) or ()]


def held_by(trainer: Any) -> list[Any]:
    """What those hold. Their properties are left alone, since some start a run when they are read."""
    return [value for logger in loggers(trainer) for value in attributes(logger).values()]


def first_instance(candidates: Iterable[Any], module: str, name: str) -> Any:
    """The first candidate of the class `module.name`, if the script has imported that."""
    kind = getattr(sys.modules.get(module), name, None)
    # type(), since isinstance() wakes lazy proxies.
    return kind and next((item for item in candidates if issubclass(type(item), kind)), None)
