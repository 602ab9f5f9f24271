"""What a step has to leave behind so that it can be played again. This runs on every step."""

from __future__ import annotations

import re
import weakref
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module, Parameter

from hyperhooks._torch.operators import VALUELESS, is_torch_builtin
from hyperhooks.events import GradientNorms, Root, RootCall
from hyperhooks.events.graphs import Graph, GraphCall
from hyperhooks.events.model import unwrap
from hyperhooks.events.operators import LOSS_CODE, Site, TorchCall, calling_lines
from hyperhooks.hooks.nan.entries import PLAIN, Entry, Kept, Link, Segment, rebuild
from hyperhooks.hooks.nan.values import address_of, is_unchanged
from hyperhooks.tensors.autocast import autocast_state
from hyperhooks.tensors.nested import flatten
from hyperhooks.tensors.random_state import quick_host_random_states, random_states
from hyperhooks.tensors.raw import size_in_bytes
from hyperhooks.tensors.unwrap import write_count

_COPIED_BYTES = 2**20
"""A tensor up to this size is copied, since the loop may reuse its buffer. A larger one is only held."""
_MOST_BYTES = 256 * 2**20
"""Of one micro-batch, not counting what the script holds anyway."""
_MOST_EARLIER_BYTES = 64 * 2**20
_MOST_MODEL_CALLS = 1024
_MOST_GRAPH_CALLS = 8192
_MOST_ENTRIES = 100_000
_MOST_SEGMENTS = 256
_KEPT_WITH_NO_RESULT = ("__setitem__", "register_hook")
_GIVES_MEMORY_AWAY = ("data_ptr", "numpy", "untyped_storage", "__array__", "__dlpack__")
_MAY_DRAW = re.compile(
    "rand|dropout|bernoulli|normal|uniform|gumbel|exponential|attention|rrelu|lstm|gru|rnn"
)


def _random_states(root: Root) -> dict[torch.device, Tensor]:
    tensor = root.parameters[0].tensor if root.parameters else None
    return random_states(() if tensor is None or tensor.is_cpu else (tensor.device,))


@lru_cache(maxsize=4096)
def _traits(function: Any) -> tuple[str, bool, bool]:
    """Its name, whether it can be played, and whether it may draw random numbers."""
    name = getattr(function, "__name__", "")
    playable = bool(name) and is_torch_builtin(function) and name not in _GIVES_MEMORY_AWAY
    return name, playable, bool(_MAY_DRAW.search(name))


def _is_too_large(segment: Segment) -> bool:
    if segment.size <= _MOST_BYTES:
        return False
    shared = segment.known.alive()
    held = [item.value for item in shared if isinstance(item, Kept) and item.path and not item.copied]
    return segment.size - sum(map(size_in_bytes, held)) > _MOST_BYTES


def graph_entry(event: GraphCall, site: Site, args: list[Any]) -> Entry:
    graph, states = event.graph, _random_states(site.root)
    inside = graph.module is not None
    return Entry(None, None, args, {}, event.grad_enabled, autocast_state(), states, site, inside, [], graph)


class Tape:
    def __init__(self, on_kept: Callable[[Tensor, Kept], None] | None = None) -> None:
        self.segments: list[Segment] = []
        """This step's finished micro-batches."""
        self.previous: Segment | None = None
        """An earlier one whose results this step may still train on, as with several optimizers."""
        self.current = Segment(0)
        self._on_kept = on_kept
        self._root: Root | None = None
        self._model_entry: Entry | None = None
        self._function_entry: Entry | None = None
        self._spare, self._asked_in = 0.0, -1
        # These three are about the call whose arguments are being taken in.
        self._model: weakref.ref[Module] | None = None
        self._inside = self._has_foreign_argument = False

    def call_model(self, event: RootCall) -> None:
        segment, root = self.current, event.call.root
        if len(segment.calls) >= _MOST_MODEL_CALLS or _is_too_large(segment):
            segment = self.current = Segment(segment.number + 1)  # as in a validation with grad on
        if segment.host_random_states is None:
            segment.host_random_states = quick_host_random_states()
        segment.calls.append(event.call)
        self._root, self._model, self._inside = root, weakref.ref(unwrap(event.module)), False
        site = Site(root, event.call.name, "", calling_lines())
        self._model_entry = self._entry(None, event.args, event.kwargs, True, _random_states(root), site)

    def model_returned(self, output: Any) -> None:
        entry, self._model_entry = self._model_entry, None
        if entry is not None:
            for slot, tensor in flatten(output):
                link = self._find_unchanged(tensor)
                if not isinstance(link, Link):
                    link = self._link(tensor)
                    link.untaped = True
                link.escapes = True
                entry.results.append((slot, link))
            self.current.entries.append(entry)

    def call_function(self, event: TorchCall) -> None:
        segment, root, function = self.current, event.root or self._root, event.function
        self._function_entry, self._model, self._inside = None, None, event.root is not None
        is_full = self._inside and (len(segment.entries) > _MOST_ENTRIES or segment.inner_size > _MOST_BYTES)
        if root is None or is_full:
            return
        name, playable, may_draw = _traits(function)
        if playable and not event.in_function:
            site = Site(root, LOSS_CODE if event.module is None else event.module, name, calling_lines())
            states = _random_states(root) if may_draw else {}
            entry = self._entry(function, event.args, event.kwargs, event.grad_enabled, states, site)
            # A tensor that starts empty is often filled by a kernel that no mode sees.
            if name == "register_hook" or not (self._has_foreign_argument or name in VALUELESS):
                self._function_entry = entry
        else:
            home = str(getattr(function, "__module__", ""))
            segment.communicates |= home.startswith("torch.distributed")
        if self._function_entry is None:
            self._let_escape((event.args, event.kwargs))

    def begin_graph(self, graph: Graph) -> Site | None:
        """Where it is called. None before any model's call."""
        root = self._root = graph.root or self._root
        self._function_entry = None
        if root is None:
            return None
        if len(self.current.graphs) >= _MOST_GRAPH_CALLS or (graph.fields and _is_too_large(self.current)):
            self.current = Segment(self.current.number + 1)  # as in a validation with grad on
        self.current.graphs.append(graph)
        return Site(root, LOSS_CODE if graph.module is None else graph.module, "", calling_lines())

    def call_graph(self, event: GraphCall, site: Site) -> None:
        graph, segment, args = event.graph, self.current, list(event.inputs)
        if graph.hidden is not None:
            return self._leave_out(event, graph.hidden)
        # Weights, and buffers that are only read, stand for themselves.
        only_read = graph.buffers - graph.written
        segment.buffers += [(args[index], write_count(args[index])) for index in only_read]
        given = {i: item for i, item in enumerate(args) if type(item) is Tensor and i not in only_read}
        fresh = {index: item for index, item in given.items() if self._find_unchanged(item) is None}
        # What eager code has made between two graphs. Backward would let go of it much sooner.
        inner = {i for i, item in fresh.items() if graph.module is not None or item.grad_fn is not None}
        if inner:
            size = segment.inner_size + sum(size_in_bytes(fresh[index]) for index in inner)
            if size > _COPIED_BYTES and size > self._spare_bytes(graph, size):
                return self._leave_out(event, "the inputs of compiled code were too large to keep")
        for index, tensor in given.items():
            self._model, path = graph.fields.get(index, (None, ""))
            self._inside = index in inner or index in graph.buffers
            if index in fresh and segment.find(tensor) is None:
                self._keep(tensor, path, may_copy=not self._inside or index in graph.written)
            args[index] = self._stand_in(tensor, path)
        self._function_entry = graph_entry(event, site, args)
        return None

    def _spare_bytes(self, graph: Graph, needed: int) -> float:
        """Asking is slow, and the answer only grows."""
        if needed > self._spare and self._asked_in != self.current.number:
            self._spare, self._asked_in = graph.spare_bytes(), self.current.number
        return self._spare

    def _leave_out(self, event: GraphCall, reason: str) -> None:
        if event.graph.root is not None:
            self.current.unplayable = self.current.unplayable or reason
        self._inside = False
        self._let_escape([item for item in event.inputs if type(item) is Tensor])

    def graph_returned(self, result: Any) -> None:
        entry = self._function_entry
        self.function_returned(result)
        for _, link in entry.results if entry is not None else ():
            link.escapes, link.version = True, write_count(link.tensor())  # type: ignore[arg-type]

    def _find_unchanged(self, tensor: Tensor) -> Link | Kept | None:
        """The code around a compiled graph is not on the tape, and may have written to the tensor."""
        found = self.current.find(tensor)
        if found is None or found.version is None or is_unchanged(tensor, found.version):
            return found
        self.current.known.forget(tensor)
        return None

    def _let_escape(self, arguments: Any) -> None:
        for _, tensor in flatten(arguments):
            found = self.current.find(tensor)
            if isinstance(found, Link):
                found.escapes = True
            if found is not None and self._inside and not tensor.requires_grad:
                self.current.known.forget(tensor)  # it may be written to, so its next use keeps it anew

    def function_returned(self, result: Any) -> None:
        entry, self._function_entry = self._function_entry, None
        if entry is None:
            return
        for slot, tensor in flatten(result):
            # Indices are kept and not computed again: with other dropout masks they could go out of range.
            if entry.inside and not (tensor.is_floating_point() or tensor.is_complex()):
                self.current.known.forget(tensor)
            elif not isinstance(tensor, Parameter):
                entry.results.append((slot, self._link(tensor)))
        if entry.results or entry.site.operator in _KEPT_WITH_NO_RESULT:
            self.current.entries.append(entry)

    def _entry(self, function: Any, args: Any, kwargs: Any, grad: bool, states: Any, site: Site) -> Entry:
        self._has_foreign_argument = False
        args = [
            item if type(item) in PLAIN else rebuild(item, self._stand_in, str(index))
            for index, item in enumerate(args)
        ]
        kwargs = rebuild(dict(kwargs), self._stand_in) if kwargs else {}
        return Entry(
            self._model, function, args, kwargs, grad, autocast_state(), states, site, self._inside, []
        )

    def _link(self, tensor: Tensor) -> Link:
        segment, reference = self.current, weakref.ref(tensor)
        shape = None if tensor.is_nested else tensor.shape
        link = Link(segment.number, reference, shape, tensor.device, len(segment.entries))
        segment.known.set(tensor, link)
        if tensor.requires_grad and tensor.numel() == 1:
            segment.newest_loss = link
        return link

    def _stand_in(self, value: Any, path: str) -> Any:
        kind = type(value)
        if kind is torch.Generator:
            return value.clone_state()
        if not issubclass(kind, Tensor):
            # torch would call the object's own methods, such as `__index__`.
            self._has_foreign_argument |= not issubclass(kind, (np.number, np.bool_))
            return value
        if issubclass(kind, Parameter):
            return value
        found = self.current.find(value)
        if found is None or (self._inside and self._is_stale(found, value)):
            return self._keep(value, path)
        if isinstance(found, Link):
            found.last_use = len(self.current.entries)
            if found.untaped and found.version is None:
                found.version = write_count(value)
                found.held = value.detach() if size_in_bytes(value) <= _COPIED_BYTES else None
        return found

    def _is_stale(self, found: Link | Kept, tensor: Tensor) -> bool:
        is_index = isinstance(found, Kept) and not tensor.is_floating_point()
        return is_index and not is_unchanged(tensor, found.version)  # type: ignore[union-attr, unused-ignore]

    def _keep(self, tensor: Tensor, path: str, may_copy: bool = True) -> Kept:
        segment, size, computed = self.current, size_in_bytes(tensor), tensor.grad_fn is not None
        copied = may_copy and size <= _COPIED_BYTES and type(tensor) is Tensor
        value = (
            tensor.clone() if copied else tensor.detach() if computed or type(tensor) is Tensor else tensor
        )
        kept = Kept(value, copied, write_count(tensor), address_of(tensor), tensor.requires_grad, computed)
        if self._inside:
            segment.inner_size += size if copied or computed or not may_copy else 0
        else:
            kept.path, kept.module = path if self._model else f"loss.{len(segment.kept)}", self._model
            segment.size += size
        for earlier in self._earlier() if computed else ():
            if isinstance(link := earlier.find(tensor), Link):
                kept.link, link.escapes = link, True
        segment.known.set(tensor, kept)
        segment.kept.append(kept)
        if self._on_kept is not None:
            self._on_kept(tensor, kept)
        return kept

    def _earlier(self) -> Iterator[Segment]:
        return filter(None, (self.previous, *self.segments[-1:]))

    def needed_by(self, segment: Segment) -> list[Segment]:
        needed = {kept.link.segment for kept in segment.kept if kept.link is not None}
        return [other for other in (self.previous, *self.segments) if other and other.number in needed]

    def start_backward(self, outputs: Any, micro: int) -> None:
        if _is_too_large(self.current):
            self.current = Segment(self.current.number + 1, calls=self.current.calls)
        self.current.micro = micro
        self.current.seeds = [self.current.find(output) for output in outputs]

    def end_backward(self, norms: GradientNorms) -> None:
        segments = self.segments
        self.current.norms = norms
        segments.append(self.current)
        self.current = Segment(self.current.number + 1)
        # Reading a micro-batch's norms waits for the device, so the sound ones go only when room is short.
        size = sum(old.size + old.inner_size for old in segments[:-1])
        if len(segments) > _MOST_SEGMENTS or size > _MOST_EARLIER_BYTES:
            self.segments = list(dict.fromkeys([self.first_bad() or segments[-1], segments[-1]]))

    def see_final(self, norms: GradientNorms) -> None:
        """Gradients that are reduced after backward show only then, and count as the last micro-batch's."""
        if self.segments and not (norms.finite or self.segments[-1].bad):
            self.segments[-1].norms = norms

    def first_bad(self) -> Segment | None:
        """Where the gradients went bad and stayed so. Earlier trouble, the loop has cleared away."""
        first = None
        for segment in reversed(self.segments):
            if segment.dropped or not segment.bad:
                break
            first = segment
        return first

    def abandon(self) -> None:
        """The loop has gone on without a backward."""
        self.previous, self.current = self.current, Segment(self.current.number + 1)

    def end_step(self, carry: bool) -> None:
        self.previous = (self.segments[-1] if self.segments else self.previous) if carry else None
        self.segments, self.current = [], Segment(self.current.number + 1)
        self._model_entry = self._function_entry = None
