"""What a step has to leave behind so that it can be run again. This runs on every step."""

from __future__ import annotations

import copy
import ctypes
import inspect
import math
import random
import weakref
from collections import UserDict
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module, Parameter

from hyperhooks.events import GradientNorms, RootCall
from hyperhooks.events.model import unwrap
from hyperhooks.events.operators import Lines, LossCodeCall, calling_lines
from hyperhooks.tensors import tensor_stats
from hyperhooks.tensors.nested import MAX_DEPTH, MAX_TENSORS, flatten
from hyperhooks.tensors.raw import size_in_bytes

_COPIED_BYTES = 2**20
"""A tensor up to this size is copied, since the loop may reuse its buffer. A larger one is only held."""
_MOST_BYTES = 256 * 2**20
"""Of one micro-batch, not counting what the script holds anyway."""
_MOST_EARLIER_BYTES = 64 * 2**20
_MOST_ENTRIES = 1024
_MOST_SEGMENTS = 256
_KEPT_WITH_NO_RESULT = ("__setitem__", "register_hook")
_TWISTER_WORDS = 624
_CPU = torch.device("cpu")
_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps")
PLAIN = frozenset({type(None), bool, int, float, str, slice, torch.Size, torch.dtype, torch.device})


class Link(NamedTuple):
    """Stands for a tensor that an earlier entry made."""

    segment: int
    entry: int
    slot: str


@dataclass(eq=False, slots=True)
class Kept:
    """A tensor that came from outside the tape, such as a field of the batch."""

    value: Tensor
    version: int | None
    """Of a tensor that is only held, and so may be changed later."""
    path: str
    module: weakref.ref[Module] | None
    """What it was passed to; None for the loss code."""
    requires_grad: bool
    computed: bool
    """It has a history that this micro-batch's tape lacks."""
    link: Link | None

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


class Entry(NamedTuple):
    module: weakref.ref[Module] | None
    function: Callable[..., Any] | None
    args: Any
    kwargs: Any
    grad_enabled: bool
    autocast: tuple[tuple[str, torch.dtype], ...]
    random_states: dict[torch.device, Tensor]
    lines: Lines


@dataclass(eq=False)
class Segment:
    """One micro-batch."""

    number: int
    micro: int = 0
    entries: list[Entry] = field(default_factory=list)
    kept: list[Kept] = field(default_factory=list)
    known: dict[int, tuple[weakref.ref[Tensor], Link | Kept]] = field(default_factory=dict)
    size: int = 0
    communicates: bool = False
    host_random_states: Any = None
    seeds: list[Link | Kept | None] = field(default_factory=list)
    """What backward started from."""
    norms: GradientNorms | None = None
    abandoned_loss: float | None = None
    """A bad loss that the script stopped at, with no backward."""

    def find(self, tensor: Tensor) -> Link | Kept | None:
        found = self.known.get(id(tensor))
        return found[1] if found is not None and found[0]() is tensor else None

    @property
    def too_large(self) -> bool:
        if self.size <= _MOST_BYTES:
            return False
        shared = (item for tensor, item in self.known.values() if tensor() is not None)
        held = [item.value for item in shared if isinstance(item, Kept) and item.version is not None]
        return self.size - sum(map(size_in_bytes, held)) > _MOST_BYTES

    @property
    def loss(self) -> float | None:
        """The sum of the step's losses up to here."""
        return self.abandoned_loss if self.norms is None else self.norms.loss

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
    if isinstance(value, (Tensor, Link, Kept)) or depth > MAX_DEPTH:
        return change(value, path)
    prefix, depth = f"{path}." if path else "", depth + 1
    if kind is tuple or kind is list or (isinstance(value, tuple) and hasattr(value, "_make")):
        if len(value) > MAX_TENSORS:
            return value
        items = [rebuild(item, change, f"{prefix}{index}", depth) for index, item in enumerate(value)]
        return value._make(items) if kind not in (tuple, list) else kind(items)
    if kind is dict:
        return {key: rebuild(item, change, f"{prefix}{key}", depth) for key, item in value.items()}
    if isinstance(value, (dict, UserDict)) or hasattr(kind, "__dataclass_fields__"):
        other = copy.copy(value)
        members = other if isinstance(other, MutableMapping) else getattr(other, "__dict__", {})
        for key, item in list(members.items()):
            members[key] = rebuild(item, change, f"{prefix}{key}", depth)
        return other
    return change(value, path)


def _autocast_state() -> tuple[tuple[str, torch.dtype], ...]:
    if not torch._C._is_any_autocast_enabled():
        return ()
    enabled = filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)
    return tuple((device, torch.get_autocast_dtype(device)) for device in enabled)


def _numpy_state() -> Any:
    """For `np.random.set_state`. `get_state` takes longer than all the rest of a step's tape."""
    generator = np.random.get_bit_generator()  # type: ignore[attr-defined, unused-ignore]
    if type(generator) is not np.random.MT19937:
        return np.random.get_state(legacy=False)
    words = np.frombuffer(
        ctypes.string_at(generator.ctypes.state_address, 4 * (_TWISTER_WORDS + 1)), np.uint32
    )
    return "MT19937", words[:_TWISTER_WORDS], int(words[_TWISTER_WORDS])


def _random_states(event: RootCall) -> dict[torch.device, Tensor]:
    states = {_CPU: torch.get_rng_state()}
    parameters = event.call.root.parameters
    tensor = parameters[0].tensor if parameters else None
    if tensor is not None and not (tensor.is_cpu or tensor.is_meta):
        states[tensor.device] = torch.get_device_module(tensor.device).get_rng_state(tensor.device)
    return states


class Tape:
    def __init__(self, on_kept: Callable[[Tensor, Kept], None] | None = None) -> None:
        self.segments: list[Segment] = []
        """This step's finished micro-batches."""
        self.previous: Segment | None = None
        """The last of the step before. With several optimizers, this step may train on what it made."""
        self.current = Segment(0)
        self._on_kept = on_kept
        self._calling: weakref.ref[Module] | None = None
        self._pending: Entry | None = None

    def call_model(self, event: RootCall) -> None:
        segment = self.current
        if len(segment.entries) >= _MOST_ENTRIES or segment.too_large:
            segment = self.current = Segment(segment.number + 1)  # as in a validation with grad on
        if segment.host_random_states is None:
            segment.host_random_states = random.getstate(), _numpy_state()
        self._calling = weakref.ref(unwrap(event.module))
        self._begin(None, event.args, dict(event.kwargs), True, _random_states(event))

    def call_function(self, event: LossCodeCall) -> None:
        self._calling = self._pending = None
        function = event.function
        # It must not talk to other ranks again, nor draw from a generator of the user's.
        foreign = (getattr(function, "__module__", None) or "").startswith("torch.distributed")
        self.current.communicates |= foreign
        if not (foreign or event.kwargs.get("generator") is not None):
            self._begin(function, event.args, event.kwargs, event.grad_enabled, {})

    def _begin(self, function: Any, args: Any, kwargs: Any, grad_enabled: bool, states: Any) -> None:
        find = self.current.find  # most arguments are numbers, or what an earlier entry made
        args = [
            item if type(item) in PLAIN else find(item) or rebuild(item, self._stand_in, str(index))
            for index, item in enumerate(args)
        ]
        kwargs = rebuild(kwargs, self._stand_in) if kwargs else {}
        self._pending = Entry(
            self._calling, function, args, kwargs, grad_enabled, _autocast_state(), states, calling_lines()
        )

    def returned(self, result: Any) -> None:
        entry, self._pending = self._pending, None
        if entry is None:
            return
        segment, tensors = self.current, flatten(result)
        if tensors or entry.module or getattr(entry.function, "__name__", "") in _KEPT_WITH_NO_RESULT:
            for slot, tensor in tensors:
                if not isinstance(tensor, Parameter):
                    link = Link(segment.number, len(segment.entries), slot)
                    segment.known[id(tensor)] = weakref.ref(tensor), link
            segment.entries.append(entry)

    def _stand_in(self, value: Any, path: str) -> Any:
        if not isinstance(value, Tensor) or isinstance(value, Parameter):
            return value
        found = self.current.find(value)
        return self._keep(value, path) if found is None else found

    def _keep(self, tensor: Tensor, path: str) -> Kept:
        segment, size, computed = self.current, size_in_bytes(tensor), tensor.grad_fn is not None
        earlier = self.segments[-1] if self.segments else self.previous
        link = earlier.find(tensor) if computed and earlier is not None else None
        copied = size <= _COPIED_BYTES and type(tensor) is Tensor
        kept = Kept(
            tensor.clone() if copied else tensor.detach(),
            None if copied or tensor.is_inference() else tensor._version,
            path if self._calling else f"loss.{len(segment.kept)}",
            self._calling,
            tensor.requires_grad,
            computed,
            link if isinstance(link, Link) else None,
        )
        segment.known[id(tensor)] = weakref.ref(tensor), kept
        segment.kept.append(kept)
        segment.size += size
        if self._on_kept is not None:
            self._on_kept(tensor, kept)
        return kept

    def start_backward(self, outputs: Any, micro: int) -> None:
        if self.current.too_large:
            self.current = Segment(self.current.number + 1)
        self.current.micro = micro
        self.current.seeds = [self.current.find(output) for output in outputs]

    def end_backward(self, norms: GradientNorms) -> None:
        segments = self.segments
        self.current.norms = norms
        segments.append(self.current)
        self.current = Segment(self.current.number + 1)
        # Reading a micro-batch's norms waits for the device, so the sound ones go only when room is short.
        if len(segments) > _MOST_SEGMENTS or sum(old.size for old in segments[:-1]) > _MOST_EARLIER_BYTES:
            self.segments = list(dict.fromkeys([self.first_bad() or segments[-1], segments[-1]]))

    def first_bad(self) -> Segment | None:
        """Where the gradients went bad and stayed so. Earlier trouble, the loop has cleared away."""
        first = None
        for segment in reversed(self.segments):
            if not segment.bad:
                break
            first = segment
        return first

    def abandoned(self) -> Segment | None:
        """The open micro-batch, if the script has been left holding a bad loss, as when it asserts on it."""
        segment = self.current
        for reference, link in reversed(list(segment.known.values())):
            loss = reference()
            if isinstance(link, Link) and loss is not None and loss.requires_grad and loss.numel() == 1:
                stats = tensor_stats(loss)
                segment.seeds, segment.abandoned_loss = [link], math.nan if stats.nan else math.inf
                return segment if stats.nan or stats.inf else None
        return None

    def end_step(self, carry: bool) -> None:
        self.previous = (self.segments[-1] if self.segments else self.previous) if carry else None
        self.segments, self.current, self._pending = [], Segment(self.current.number + 1), None
