"""Looks inside a compiled model by calling it once more, uncompiled."""

from __future__ import annotations

import contextlib
import warnings
from typing import Any

import torch

from hyperhooks.collector.context import Context
from hyperhooks.events import Detail, FunctionCall, Hook, Root
from hyperhooks.events.model import unwrap
from hyperhooks.hooks.audit.data.evidence import graph
from hyperhooks.hooks.audit.data.evidence.functions import read_function
from hyperhooks.hooks.audit.data.evidence.record import Given, Pass
from hyperhooks.hooks.audit.data.evidence.targets import read_targets
from hyperhooks.hooks.audit.second_look import copied
from hyperhooks.tensors.nested import flatten


class _Listener(Hook):
    def __init__(self, seen: Pass) -> None:
        self._seen = seen

    def wants(self, step: int, mode: Any) -> Detail:
        return Detail.FUNCTIONS

    def on_function_call(self, event: FunctionCall, context: Context) -> None:
        self._seen.rehearsed = True
        read_function(self._seen, event)


def _is_sharded(root: Root) -> bool:
    """Then a forward gathers parameters, which the other ranks would never join."""
    return "FullyShardedDataParallel" in root.wrappers or any(
        type(module).__name__.startswith("FSDP") for _, module in root.named_modules()
    )


def _call_again(call: Given) -> Any:
    """Call it inside `context.replay`. The graph that comes back holds no activations."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(graph.keep_integers, graph.unpack))
        if call.autocast is not None:
            stack.enter_context(torch.autocast(call.autocast[0], call.autocast[1]))
        return unwrap(call.module)(*copied(call.args), **copied(dict(call.kwargs)))


def rehearse(seen: Pass, context: Context) -> None:
    """Add to the pass what its compiled call hid."""
    call = next((call for call in seen.calls if call.module is not None and call.root.compiled), None)
    if call is None or _is_sharded(call.root):
        return
    try:
        with context.replay(_Listener(seen)):
            output = _call_again(call)
    except Exception:  # out of memory, or a model that cannot be called twice: its insides stay unseen
        seen.rehearsed, seen.lookups, seen.mixers = False, [], []
        return
    losses = [tensor for _, tensor in flatten(output) if tensor.dim() == 0]
    seen.targets += read_targets(seen, graph.loss_nodes(losses), listen=False)
    seen.derived.clear()
