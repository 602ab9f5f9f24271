"""Tells the NaN tape of each call of a graph in a training pass. This runs on every step."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from hyperhooks._torch.autograd import in_backward, in_function_forward, is_checkpointing
from hyperhooks._torch.dynamo import Backend
from hyperhooks._torch.modules import own_tensors
from hyperhooks._torch.tracing import is_being_traced, is_compiling, transparent
from hyperhooks.events.graphs import Graph, GraphCall, GraphReturn
from hyperhooks.events.loop import TRAIN
from hyperhooks.events.model import Node, unwrap
from hyperhooks.objects import items_of
from hyperhooks.runtime.compiled import memory, replay
from hyperhooks.runtime.compiled.program import (
    InlinedModule,
    Kind,
    Program,
    Value,
    in_order,
    leaves,
    name_of,
    why_not_plain,
)
from hyperhooks.runtime.probes.modules import running_modules

if TYPE_CHECKING:
    from hyperhooks.runtime.core import Runtime

ModuleFinder = Callable[[InlinedModule], Module | None]
_MOST_PLACES = 4096


class Taping:
    def __init__(
        self, runtime: Runtime, program: Program, backend: Backend, make_finder: Callable[[], ModuleFinder]
    ) -> None:
        self._runtime, self._program, self._backend = runtime, program, backend
        self._make_finder = make_finder
        self._graphs: dict[tuple[int, int], Graph] = {}
        self._known_nodes = runtime.models.nodes
        self._inlines_modules = any(step.kind is Kind.ENTER_MODULE for step in in_order(program.steps))
        settings = [step for step in in_order(program.steps) if "autocast" in name_of(step.target)]
        dtypes = leaves([step.args for step in settings], torch.dtype)
        self._casts_to_float16 = bool(settings) and (torch.float16 in dtypes or not dtypes)

    def around(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        runtime = self._runtime

        @transparent
        def run_taped(*inputs: Any) -> Any:
            is_heard = not (is_compiling() or runtime.replaying) and runtime.listens()
            if not (is_heard and runtime.shield(self._before, inputs)):
                return compiled(*inputs)
            result = compiled(*inputs)
            runtime.shield(self._after, result)
            return result

        return run_taped

    def _before(self, inputs: Sequence[Any]) -> bool:
        runtime, stack = self._runtime, self._runtime.calls.stack
        if not runtime.dispatcher.subscribers[GraphCall.handler, TRAIN] or runtime.steps.repeating:
            return False
        grad_enabled = torch.is_grad_enabled() or (in_function_forward() and is_checkpointing())
        if stack:
            trains = stack[-1].mode is TRAIN
        else:
            trains = grad_enabled and any(getattr(item, "requires_grad", False) for item in inputs)
        if not trains or in_backward() or is_being_traced():
            return False
        runtime.emit(GraphCall(*runtime.steps.stamp(), self._graph_here(inputs), inputs, grad_enabled))
        return True

    def _after(self, result: Sequence[Any]) -> None:
        self._runtime.emit(GraphReturn(*self._runtime.steps.stamp(), result, self._guarded))

    def _guarded(self, function: Callable[..., None]) -> Callable[..., None]:
        return functools.partial(self._runtime.shield, function)

    def _graph_here(self, inputs: Sequence[Any]) -> Graph:
        """Looking up the inlined modules is slow. The running module and a weight tell the places apart."""
        models = self._runtime.models
        if models.nodes is not self._known_nodes or len(self._graphs) > _MOST_PLACES:
            self._graphs, self._known_nodes = {}, models.nodes
        running = next(filter(None, map(models.node, running_modules())), None)
        weight = next((item for item in inputs if type(item) is Parameter), None)
        key = id(running), id(weight)
        if key not in self._graphs or (weight is None and self._inlines_modules):
            self._graphs[key] = self._place(running, inputs)
        return self._graphs[key]

    def _place(self, running: Node | None, inputs: Sequence[Any]) -> Graph:
        program, find_module = self._program, self._make_finder()
        modules: dict[str, Node] = {}
        fields: dict[int, tuple[weakref.ref[Module], str]] = {}
        for step in in_order(program.steps):
            module = find_module(step.target) if step.kind is Kind.ENTER_MODULE else None
            if module is not None and (node := self._runtime.models.node(module)) is not None:
                modules[step.target.source] = node
                if running is None and step.target in program.models:
                    for value, path in _paths({**dict(enumerate(step.args)), **step.kwargs}):
                        if value in program.inputs:
                            fields.setdefault(
                                program.inputs.index(value), (weakref.ref(unwrap(module)), path)
                            )
        tensors = leaves(list(inputs), Tensor)
        device = next((tensor.device for tensor in tensors if not tensor.is_cpu), None)
        first = running or next(iter(modules.values()), None)
        owners = (node.module() for node in (*modules.values(), running) if node is not None)
        owned = {id(item) for owner in owners if owner is not None for item in own_tensors(owner).values()}
        return Graph(
            play=functools.partial(replay.play, program, modules),
            hidden=program.hidden or self._obstacle(tensors),
            root=None if first is None else first.root,
            module=None if running is None else running.name,
            fields=fields,
            written=frozenset(index for index, value in enumerate(program.inputs) if value.is_written),
            buffers=frozenset(index for index, item in enumerate(inputs) if id(item) in owned),
            may_use_float16=self._casts_to_float16 or any(item.dtype is torch.float16 for item in tensors),
            by_inductor=self._backend.is_inductor,
            has_eager_draws=self._backend.has_eager_draws,
            spare_bytes=functools.partial(memory.spare_bytes, device),
        )

    def _obstacle(self, tensors: Sequence[Tensor]) -> str | None:
        if self._backend.records_cuda_graphs and any(tensor.is_cuda for tensor in tensors):
            return "CUDA graphs reuse their memory, so the inputs of compiled code cannot be kept"
        return why_not_plain(tensors)


def _paths(nested: Any, path: str = "") -> list[tuple[Value, str]]:
    if isinstance(nested, Value):
        return [(nested, path)]
    items = items_of(nested) if isinstance(nested, (dict, list, tuple)) else ()
    return [found for key, item in items for found in _paths(item, f"{path}.{key}".lstrip("."))]
