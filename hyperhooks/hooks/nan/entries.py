"""What a tape is made of: calls, and stand-ins for their arguments."""

from __future__ import annotations

import inspect
import math
import weakref
from collections import UserDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from hyperhooks.events import Call, GradientNorms
from hyperhooks.events.graphs import Graph
from hyperhooks.events.operators import Site
from hyperhooks.objects import attributes, class_attribute, is_plain_list
from hyperhooks.tensors.nested import MAX_DEPTH, MAX_ITEMS
from hyperhooks.tensors.origins import ByTensor

PLAIN = frozenset(
    {type(None), type(...), bool, int, float, complex, str, slice, range}
    | {torch.Size, torch.dtype, torch.device, torch.layout, torch.memory_format}
)


@dataclass(eq=False, slots=True)
class Link:
    """Stands for a tensor that an entry made."""

    segment: int
    tensor: weakref.ref[Tensor]
    shape: torch.Size | None
    device: torch.device
    last_use: int
    """The index of an entry."""
    escapes: bool = False
    """Code that is not on the tape has had it, so a gradient may come back to it from there."""
    untaped: bool = False
    """A model returned it, and the calls that made it are not on the tape."""
    held: Tensor | None = None
    version: int | None = None
    """Of an untaped one, when the loss code first used it. Of a graph's output, when it was returned."""
    gradient: Tensor | None = None
    """The real one, where backward is played from here."""


@dataclass(eq=False, slots=True)
class Kept:
    """A tensor that came from outside the tape, such as a field of the batch."""

    value: Tensor
    copied: bool
    version: int | None
    address: int
    """Of the real tensor's storage."""
    requires_grad: bool
    computed: bool
    """It has a history that this micro-batch's tape lacks."""
    path: str = ""
    """Empty for one that turned up inside a model, such as a buffer."""
    module: weakref.ref[Module] | None = None
    """The model that it was passed to, if any."""
    link: Link | None = None

    @property
    def name(self) -> str:
        head, dot, rest = self.path.partition(".")
        module = None if self.module is None else self.module()
        if module is None or not head.isdigit():
            return self.path
        try:
            parameter = list(inspect.signature(module.forward).parameters.values())[int(head)]
        except (TypeError, ValueError, IndexError):
            return f"args.{self.path}"
        named = parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        return parameter.name + dot + rest if named else f"args.{self.path}"


@dataclass(eq=False, slots=True)
class Opened:
    """A dataclass or mapping of the user's, in parts, since copying it would run its methods."""

    kind: type
    items: dict[Any, Any]
    attributes: dict[str, Any]


class Entry(NamedTuple):
    """A call of a model, of a compiled graph, or else of a torch function."""

    model: weakref.ref[Module] | None
    function: Any
    args: list[Any]
    kwargs: dict[str, Any]
    grad_enabled: bool
    autocast: tuple[tuple[str, torch.dtype], ...]
    random_states: dict[torch.device, Tensor]
    site: Site
    inside: bool
    """A model made the call."""
    results: list[tuple[str, Link]]
    graph: Graph | None = None


@dataclass(eq=False)
class Segment:
    """One micro-batch."""

    number: int
    micro: int = 0
    calls: list[Call] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    kept: list[Kept] = field(default_factory=list)
    known: ByTensor[Link | Kept] = field(default_factory=ByTensor)
    size: int = 0
    inner_size: int = 0
    communicates: bool = False
    host_random_states: Any = None
    newest_loss: Link | None = None
    """The last single number with a graph. The script may never call backward on it."""
    seeds: list[Link | Kept | None] = field(default_factory=list)
    """What backward started from."""
    norms: GradientNorms | None = None
    own_loss: float | None = None
    """A bad loss that was seen before backward."""
    clue: Any = None
    """What the graph or the tracer showed of a bad value, while it still could."""
    examined: bool = False
    dropped: bool = False
    """The loop has thrown its gradients away."""
    graphs: list[Graph] = field(default_factory=list)
    """The compiled ones that have run, with or without an entry."""
    buffers: list[tuple[Tensor, int | None]] = field(default_factory=list)
    """Those that a graph has read, with their versions then."""
    unplayable: str = ""
    """Why one of a model's graphs has no entry."""
    bad_forward: Any = None
    bad_backward: Any = None
    """In a sharded model, the `Snapshot` of the graph whose results or gradients went bad."""

    def find(self, tensor: Tensor) -> Link | Kept | None:
        return self.known.get(tensor)

    @property
    def has_compiled_model(self) -> bool:
        return any(graph.root is not None for graph in self.graphs)

    @property
    def loss(self) -> float | None:
        """The sum of the step's losses up to here."""
        return self.own_loss if self.norms is None else self.norms.loss

    @property
    def bad_loss(self) -> bool:
        return not math.isfinite(self.loss or 0.0)

    @property
    def bad(self) -> bool:
        return self.norms is not None and self.norms.readable and (self.bad_loss or not self.norms.finite)


def rebuild(value: Any, change: Callable[[Any, str], Any], path: str = "", depth: int = 0) -> Any:
    """A copy of nested arguments, with `change` applied to all that is neither plain nor a container."""
    kind = type(value)
    if kind in PLAIN:
        return value
    if issubclass(kind, (Tensor, Link, Kept, Opened)) or depth > MAX_DEPTH:
        return change(value, path)
    prefix, depth = f"{path}." if path else "", depth + 1
    if kind is list or issubclass(kind, tuple):
        if is_plain_list(value):
            return value
        if kind not in (list, tuple) and not class_attribute(value, "_fields"):
            return change(value, path)
        if len(value) > MAX_ITEMS:
            return change(value, path)
        items = [rebuild(item, change, f"{prefix}{index}", depth) for index, item in enumerate(value)]
        return items if kind is list else tuple.__new__(kind, items)
    if kind is dict:
        return {key: rebuild(item, change, f"{prefix}{key}", depth) for key, item in value.items()}
    if issubclass(kind, (dict, UserDict)) or class_attribute(value, "__dataclass_fields__"):
        own = attributes(value)
        stored = dict(dict.items(value)) if issubclass(kind, dict) else {}
        stored = own.pop("data", {}) if issubclass(kind, UserDict) else stored
        if stored or own:
            parts = (rebuild(part, change, path, depth) for part in (stored, own))
            return change(Opened(kind, *parts), path)
    return change(value, path)
