"""Hears the gradients of outputs, through hooks on the autograd graph that die with it."""

from __future__ import annotations

import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hyperhooks._torch import Unavailable
from hyperhooks._torch.autograd import next_node_number, node_number
from hyperhooks._torch.lookup import is_available
from hyperhooks._torch.tensors import base_of
from hyperhooks._torch.tracing import is_compiling, is_dynamo_tracing, transparent
from hyperhooks.events import Call, OutputGradient, Root
from hyperhooks.events.loop import RECOMPUTE, REPLAY, TRAIN
from hyperhooks.runtime.host import Host
from hyperhooks.runtime.steps import Steps
from hyperhooks.runtime.visit import Visit
from hyperhooks.tensors.nested import flatten

_MOST_ROOT_OUTPUTS = 64
_NUMBERS_NODES = is_available(next_node_number)


@dataclass(slots=True)
class _Listener:
    """Waits for one output's gradient."""

    owner: OutputGradients
    visit: Visit
    step: int
    slot: str
    number: int
    shape: torch.Size | None
    heard: bool = False

    @transparent
    def __call__(self, gradients: Sequence[Tensor | None]) -> None:
        if is_dynamo_tracing() or self.heard or (gradient := gradients[self.number]) is None:
            return
        owner = self.owner
        with owner.one_at_a_time:
            if not owner.runtime.busy:
                owner.runtime.shield(owner.hear, self, gradient)


@transparent
def _confirm(runtime: Host, steps: Steps, call: Call, _: Any) -> None:
    # On any thread, since a device has its own for `autograd.grad` too.
    if not (is_compiling() or runtime.replaying or runtime.busy):
        runtime.shield(steps.confirm, call)


class OutputGradients:
    def __init__(self, runtime: Host, steps: Steps) -> None:
        self.runtime = runtime
        self.one_at_a_time = threading.RLock()
        """With several devices, gradients come on several threads."""
        self._steps = steps
        self.in_training_backward = False
        self._awaiting_recompute: defaultdict[tuple[Root, str, str], list[Visit]] = defaultdict(list)

    def start_step(self) -> None:
        self._awaiting_recompute.clear()

    def confirm_when_reached(self, call: Call, output: Any) -> None:
        reached = partial(_confirm, self.runtime, self._steps, call)
        tensors = [tensor for _, tensor in flatten(output)[:_MOST_ROOT_OUTPUTS]]
        # An in-place operator on a view leaves the view's own node out of the graph.
        tensors += [base for tensor in tensors if (base := base_of(tensor)) is not None]
        for node in {tensor.grad_fn for tensor in tensors}:
            if node is not None:
                node.register_prehook(reached)

    def listen(self, visit: Visit, output: Any, step: int) -> None:
        for slot, tensor in (("", output),) if type(output) is Tensor else flatten(output):
            shape, base = None, base_of(tensor)
            if base is not None and _stands_for(base, tensor, visit.first_node):
                shape, tensor = tensor.shape, base
            if (node := tensor.grad_fn) is not None:
                node.register_prehook(_Listener(self, visit, step, slot, tensor.output_nr, shape))
            elif visit.mode is TRAIN and not visit.grad_enabled:
                # The first pass of reentrant checkpointing: only its recompute will have a graph.
                self._awaiting_recompute[visit.root, visit.name, slot].append(visit)

    def hear(self, listener: _Listener, gradient: Tensor) -> None:
        runtime, visit = self.runtime, listener.visit
        if runtime.replaying != (visit.mode is REPLAY):
            return
        if not runtime.replaying:
            # `autograd.grad`, as for a gradient penalty, is not the gradient that trains.
            if not self.in_training_backward or listener.step != runtime.run.step:
                return
            listener.heard = True
        if visit.mode is RECOMPUTE:
            waiting = self._awaiting_recompute.get((visit.root, visit.name, listener.slot))
            if not waiting:
                return
            visit = waiting.pop()  # gradients come in the reverse order of the calls
        if listener.shape is not None:
            gradient = gradient.reshape(listener.shape)
        root, name, step, slot = visit.root, visit.name, listener.step, listener.slot
        runtime.emit(
            OutputGradient(
                step, visit.micro, visit.mode, root, name, visit.count, visit.parent, slot, gradient
            )
        )


def _is_made_since(node: Any, first_node: int) -> bool:
    try:
        return _NUMBERS_NODES and node_number(node) >= first_node
    except Unavailable:
        return False


def _stands_for(base: Tensor, view: Tensor, first_node: int) -> bool:
    """Whether `view` is just `base` reshaped inside the module, as with a Linear on three dimensions.

    Then the base has the same gradient, and keeps its node if the view is later changed in place.
    """
    node = base.grad_fn
    return (
        node is not None
        and _is_made_since(node, first_node)
        and type(base) is Tensor
        and base.layout is torch.strided
        and not base.is_nested
        and base.dtype is view.dtype
        and base.numel() == view.numel()
        and base.is_contiguous()
        and view.is_contiguous()
    )
