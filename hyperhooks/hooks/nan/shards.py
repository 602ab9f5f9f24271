"""Under FSDP a block's weights are whole only while it runs, so a bad call of its graph is copied then."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from hyperhooks._torch.autograd import is_custom
from hyperhooks._torch.tensors import version_of
from hyperhooks.events.graphs import GraphCall, GraphReturn
from hyperhooks.events.operators import Site
from hyperhooks.hooks.nan.causes import NoOrigin
from hyperhooks.hooks.nan.entries import Entry, Kept, Link, Segment
from hyperhooks.hooks.nan.tape import graph_entry
from hyperhooks.hooks.nan.values import only_minus_infinity
from hyperhooks.hooks.nan.weights import spare_host_bytes
from hyperhooks.tensors.nested import flatten
from hyperhooks.tensors.norms import Norms
from hyperhooks.tensors.raw import size_in_bytes
from hyperhooks.tensors.unwrap import readable, unobserved

_MOST_WASTED_COPIES = 8
"""A graph may hand on a NaN that does no harm, and on every step."""
_ALWAYS_HELD_BYTES = 2**20


def _is_bad(values: Sequence[Any]) -> bool:
    tensors = [item for item in values if isinstance(item, Tensor) and item.is_floating_point()]
    norms = Norms(tensors).result()[0]
    bad = (tensor for tensor, norm in zip(tensors, norms, strict=True) if not math.isfinite(norm))
    return not all(map(only_minus_infinity, bad))


class _Input:
    """An activation is held only for as long as the run holds it, which is mostly until its backward."""

    def __init__(self, tensor: Tensor, is_written: bool) -> None:
        self.requires_grad = tensor.requires_grad
        self._held: Tensor | None = None
        if size_in_bytes(tensor) <= _ALWAYS_HELD_BYTES or tensor.layout is not torch.strided:
            self._held = tensor.clone() if is_written else tensor.detach()
        else:
            self._storage = weakref.ref(tensor.untyped_storage())
            self._view = tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride())

    def hold(self) -> Tensor | None:
        if self._held is None and (storage := self._storage()) is not None:
            dtype, geometry = self._view
            with unobserved():
                self._held = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *geometry)
        return self._held


class _Copy:
    """On the host, since the real pass is still under way and may need all of the device."""

    def __init__(self, tensor: Tensor, requires_grad: bool = False) -> None:
        with unobserved():
            if (values := readable(tensor)) is None:
                raise NoOrigin("the weights of a compiled block had been freed")
            self._values = values.to("cpu", copy=True)
        self._device, self._requires_grad = tensor.device, requires_grad

    def tensor(self) -> Tensor:
        return self._values.to(self._device)

    def kept(self) -> Kept:
        """With no address, a value that came in bad is not taken for an origin."""
        return Kept(self.tensor(), False, None, 0, self._requires_grad, computed=self._requires_grad)


@dataclass
class Snapshot:
    """A call that went bad, with copies of its inputs and, in backward, of its outputs' gradients."""

    entry: Entry | None = None
    gradients: dict[str, _Copy] | None = None
    missing: str = ""
    """Why there are no copies."""

    def as_segment(self, loss: float | None) -> Segment:
        if self.entry is None:
            raise NoOrigin(self.missing)
        args = [item.kept() if isinstance(item, _Copy) else item for item in self.entry.args]
        segment = Segment(0, entries=[self.entry._replace(args=args)], own_loss=loss)
        segment.graphs = [self.entry.graph] if self.entry.graph is not None else []
        for slot, link in self.entry.results:
            if _is_bad([link.held]) if self.gradients is None else slot in self.gradients:
                segment.seeds.append(link)
                link.gradient = None if self.gradients is None else self.gradients[slot].tensor()
        return segment


class ShardedCalls:
    """Reads the outputs and gradients of each graph at once. On an accelerator that is a sync."""

    def __init__(self) -> None:
        self._call: Entry | None = None
        self._copies_left = _MOST_WASTED_COPIES

    def note_bad_step(self) -> None:
        self._copies_left = _MOST_WASTED_COPIES

    def call_graph(self, event: GraphCall, site: Site, segment: Segment, may_sync: bool) -> None:
        self._call, graph = None, event.graph
        if graph.hidden is not None:
            segment.unplayable = graph.hidden
        elif not (may_sync or all(item.is_cpu for item in event.inputs if isinstance(item, Tensor))):
            segment.unplayable = "the model is sharded, so its weights are gone by the time that a NaN shows"
        elif self._copies_left <= 0:
            segment.unplayable = (
                "compiled blocks keep handing on non-finite values, so they are no longer read"
            )
        else:
            args = [
                _Input(item, index in graph.written) if type(item) is Tensor else item
                for index, item in enumerate(event.inputs)
            ]
            self._call = graph_entry(event, site, args)

    def graph_returned(self, event: GraphReturn, segment: Segment) -> None:
        entry, self._call, result = self._call, None, event.result
        if entry is None:
            return
        outputs = {str(slot): item for slot, item in enumerate(result) if isinstance(item, Tensor)}
        for slot, tensor in outputs.items():
            if tensor.is_floating_point():
                entry.results.append((slot, Link(0, weakref.ref(tensor), tensor.shape, tensor.device, 0)))
        # A later block that was handed sound values has made a NaN of its own.
        if _is_bad(result) and (segment.bad_forward is None or not _is_bad(_hold_inputs(entry))):
            segment.bad_forward = self._snapshot(entry, None)
            for slot, link in entry.results:
                link.held, link.version = outputs[slot].detach(), version_of(outputs[slot])
        nodes = (tensor.grad_fn for tensor in outputs.values())
        if (node := next((node for node in nodes if is_custom(node)), None)) is not None:
            slots = {tensor.output_nr: slot for slot, tensor in outputs.items() if tensor.grad_fn is node}
            self._watch_backward(node, slots, entry, segment, event)

    def model_returned(self, output: Any, segment: Segment) -> None:
        if segment.bad_forward is not None and not _is_bad([tensor for _, tensor in flatten(output)]):
            segment.bad_forward = None  # it did no harm

    def _watch_backward(
        self, node: Any, slots: dict[int, str], entry: Entry, segment: Segment, event: GraphReturn
    ) -> None:
        """The node's hooks run between FSDP's gathering of the weights and its freeing them."""
        waiting = [entry]
        gradients: dict[str, Tensor] = {}

        def before(given: Sequence[Tensor | None]) -> None:
            for call in waiting:
                _hold_inputs(call)
                found = ((slot, given[number]) for number, slot in slots.items())
                gradients.update((slot, item) for slot, item in found if item is not None)

        def after(made: Sequence[Tensor | None], _: Any) -> None:
            call = waiting.pop() if waiting else None
            if call is not None and _is_bad(made) and not _is_bad(list(gradients.values())):
                segment.bad_backward = segment.bad_backward or self._snapshot(call, gradients)
            gradients.clear()

        node.register_prehook(event.guarded(before))
        node.register_hook(event.guarded(after))

    def _snapshot(self, entry: Entry, gradients: dict[str, Tensor] | None) -> Snapshot:
        self._copies_left -= 1
        given = [*_hold_inputs(entry), *(gradients or {}).values()]
        weights = [item for item in entry.args if isinstance(item, Parameter)]
        if any(tensor is None for tensor in given):
            return Snapshot(missing="the input of a compiled block had been freed")
        if (
            sum(size_in_bytes(tensor) for tensor in (*given, *weights) if tensor is not None)
            > spare_host_bytes()
        ):
            return Snapshot(missing="a copy of the compiled block does not fit into memory")
        try:
            args = [_copied(item) for item in entry.args]
        except NoOrigin as error:
            return Snapshot(missing=str(error))
        copies = None if gradients is None else {slot: _Copy(item) for slot, item in gradients.items()}
        return Snapshot(entry._replace(args=args), copies)


def _hold_inputs(entry: Entry) -> list[Tensor | None]:
    return [item.hold() for item in entry.args if isinstance(item, _Input)]


def _copied(item: Any) -> Any:
    tensor = item.hold() if isinstance(item, _Input) else item
    return _Copy(tensor, item.requires_grad) if isinstance(tensor, Tensor) else item
