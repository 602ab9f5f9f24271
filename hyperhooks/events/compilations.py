"""The events of `torch.compile`. They come after Dynamo has worked on a function, never on a cache hit."""

from __future__ import annotations

from dataclasses import dataclass
from types import CodeType

from hyperhooks.events.loop import Event


@dataclass(frozen=True, slots=True)
class FailedGuard:
    """A condition under which an earlier compilation holds, and which the call did not meet."""

    text: str
    line: str | None
    """Where the compiled code reads the guarded value, if Dynamo says so."""
    on_shape: bool


@dataclass(slots=True)
class Compilation(Event):
    """Dynamo has compiled a function. This event comes only beside the default hooks."""

    code: CodeType
    """What Dynamo keeps a cache for. What follows a graph break has a code of its own."""
    name: str
    """The class of the module, or else the name of the function."""
    called_at: str | None
    seconds: float
    leads_to_graph: bool
    """Whether it, or a function that it calls, has given a graph so far."""
    failed_guards: tuple[FailedGuard, ...]
    """One for each earlier compilation that could have served."""
    limit: str | None
    """The setting that made Dynamo give up, and run this and all later misses eagerly."""


@dataclass(slots=True)
class GraphBreak(Event):
    """The compiled code has broken its graph. Breaks that torch makes by design give no event. This event
    comes only beside the default hooks."""

    reason: str
    line: str
