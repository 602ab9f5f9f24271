"""The calls of compiled graphs in a training pass, for the NaN tape. They come on every step."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hyperhooks.events.loop import Event
from hyperhooks.events.model import Root
from hyperhooks.events.operators import Site

if TYPE_CHECKING:
    from torch.nn import Module

Values = dict[Any, Any]
InPiece = Callable[[Callable[[Values], Values], Values], Values]
"""Is handed some steps of a graph and what they read, and returns what they leave. It may run them twice."""


@dataclass(frozen=True, eq=False, slots=True)
class Graph:
    """A compiled graph at one place. Blocks that share their code have one each."""

    play: Callable[[Sequence[Any], Site, InPiece | None], Sequence[Any]]
    """Runs it node by node, with autograd. `recorded_site()` gives each node's module and lines."""
    hidden: str | None
    """Why it cannot be played."""
    root: Root | None
    """The model that it runs in, or whose call it holds."""
    module: str | None
    """The innermost module that is running; None outside the model."""
    fields: Mapping[int, tuple[weakref.ref[Module], str]]
    """For each input that it passes to a model: that model, and the path among its arguments."""
    written: frozenset[int]
    """The inputs that it changes."""
    buffers: frozenset[int]
    """The inputs that belong to a module: its weights and buffers."""
    may_use_float16: bool
    by_inductor: bool
    has_eager_draws: bool
    """Its random numbers are those of eager code."""
    spare_bytes: Callable[[], float]
    """How much can be held with no mark on the run's peak memory."""


@dataclass(slots=True)
class GraphCall(Event):
    graph: Graph
    inputs: Sequence[Any]
    grad_enabled: bool


@dataclass(slots=True)
class GraphReturn(Event):
    result: Sequence[Any]
    guarded: Callable[[Callable[..., None]], Callable[..., None]]
    """Wraps a hook for the graph's autograd node, so that it cannot raise into training."""
