"""Watches module calls by wrapping `Module.__call__`.

torch's own module hooks would travel with the model into pickles and copies, switch off the fused
transformer layers, and be traced into compiled graphs. This leaves nothing on the model at all.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from threading import get_ident
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch.nn import Module

from hyperhooks._torch.autograd import next_node_number
from hyperhooks._torch.modules import parameters_in
from hyperhooks._torch.tracing import (
    frame_callback,
    is_compiling,
    is_dynamo_tracing,
    never_compiled,
    transparent,
)
from hyperhooks.runtime.patching import observe, replace
from hyperhooks.runtime.probes.data_parallel import as_training_thread
from hyperhooks.runtime.replicas import Replica
from hyperhooks.runtime.stack import variables

if TYPE_CHECKING:
    from hyperhooks.runtime.core import Runtime


def _has_weights(module: Module) -> bool:
    return any(parameter.requires_grad for parameter in parameters_in(module))


def running_modules() -> Iterator[Module]:
    """Innermost first. Unlike `Calls.stack`, this has those of a steady step too."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_globals is globals() and frame.f_code.co_name == "call":
            yield variables(frame)["module"]
        frame = frame.f_back


def install(runtime: Runtime) -> None:
    original = Module.__call__
    calls, shield, replicas = runtime.calls, runtime.shield, runtime.calls.replicas

    @never_compiled
    def may_enter(module: Module) -> bool:
        # A script may train on another thread than the one that imported torch.
        if not runtime.steps.started and module.training and torch.is_grad_enabled() and _has_weights(module):
            runtime.claim_thread()
        return runtime.listens()

    @transparent
    def call_replica(replica: Replica, module: Module, args: Any, kwargs: Any) -> Any:
        if runtime.stopped or runtime.replaying or calls.in_backward or not calls.stack:
            return original(module, *args, **kwargs)
        if calls.is_detailed:
            with replicas.turn(replica) as granted:
                if granted:
                    with as_training_thread(runtime, module):
                        return call(module, *args, **kwargs)
            return original(module, *args, **kwargs)
        # On a steady step they run side by side. Their new threads number the same nodes alike.
        spans = calls.spans
        if spans is None or replica.number:
            return original(module, *args, **kwargs)
        first = next_node_number()
        output = original(module, *args, **kwargs)
        spans.append((first, next_node_number(), id(replica.original())))
        return output

    @functools.wraps(original)
    @transparent
    def call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_tracing():
            return original(module, *args, **kwargs)
        if (
            calls.blind
            and (spans := calls.spans) is not None
            and get_ident() == runtime.thread
            and not runtime.busy
        ):
            # This is all that a steady step pays for a module. With it, the graph tells where a NaN was born.
            first = next_node_number()
            output = original(module, *args, **kwargs)
            spans.append((first, next_node_number(), id(module)))
            return output
        if is_compiling():
            return original(module, *args, **kwargs)
        if replicas.known and get_ident() != runtime.thread and (replica := replicas.start(module)):
            return call_replica(replica, module, args, kwargs)
        if runtime.busy or calls.blind:
            return original(module, *args, **kwargs)
        if get_ident() != runtime.thread and not may_enter(module):
            return original(module, *args, **kwargs)
        # The callback is set between the graphs of a compiled region.
        visit = shield(calls.enter, module, args, kwargs, frame_callback() is not None)
        if visit is None:
            return original(module, *args, **kwargs)
        try:
            output = original(module, *args, **kwargs)
        except BaseException as error:
            shield(calls.fail, visit, error)
            raise
        shield(calls.leave, visit, output)
        return output

    replace(runtime, Module, "__call__", call)
    observe(runtime, Module, "load_state_dict", lambda *_, **__: runtime.unseen.note_load())
