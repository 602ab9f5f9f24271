"""What a trainer logs itself."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from hyperhooks.events.loop import Event


@dataclass(frozen=True)
class Logging:
    """The method that all of a trainer's logged values pass through."""

    owner: type
    method: str
    values_of: Callable[..., Mapping[str, Any] | None]
    """It takes the method's arguments."""
    roles: Mapping[str, str] = field(default_factory=dict)
    """For the names that rules can use, what each means: see `LoopLog.logged`."""


@dataclass(slots=True)
class TrainerLog(Event):
    """A trainer logs its own numbers."""

    values: Mapping[str, Any]
    """By the trainer's own names. They may be of any type, and tensors may lie on a device."""
    by_role: Mapping[str, float]
