"""What is remembered of a module call, from its start until its gradient comes back."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from hyperhooks.events import Call, Mode, Root


@dataclass(slots=True)
class Visit:
    """A module call that is under way."""

    root: Root
    name: str
    module: Any
    mode: Mode
    micro: int
    grad_enabled: bool
    parent: str | None = None
    count: int = 0
    first_node: int = 0
    announced: bool = False
    """Whether it has module events. A wrapper has none, since the module inside it has."""
    compiled: bool = False
    call: Call | None = None
