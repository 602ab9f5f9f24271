"""Lets a hook run code beside the real pass, and puts back as much of the run's state as can be known."""

from __future__ import annotations

import contextlib
import operator
from collections import deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from hyperhooks._torch.modes import PassiveMode, with_function_modes
from hyperhooks._torch.modules import live_buffer_table
from hyperhooks._torch.operators import COLLECTIVE_NAMESPACES
from hyperhooks._torch.tracing import never_compiled
from hyperhooks.events import Detail, Hook, Mode, Root
from hyperhooks.runtime.probes.operators import watching_replay
from hyperhooks.tensors.random_state import (
    host_random_states,
    random_states,
    set_host_random_states,
    set_random_states,
)

if TYPE_CHECKING:
    from hyperhooks.runtime.core import Runtime

_CONTAINERS = frozenset({dict, list, set, deque})
_MOST_STATE_ELEMENTS = 2**22


class _NoCollectives(PassiveMode):
    """The other ranks are not replaying, so a collective would hang or pair with the wrong one."""

    @never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "namespace", None) in COLLECTIVE_NAMESPACES:
            raise RuntimeError("a replay must not start a collective")
        if any(kind.__name__ == "DTensor" for kind in types):
            return NotImplemented  # so that what it turns into comes by here as well
        return func(*args, **(kwargs or {}))


class Rerunner:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime

    @contextlib.contextmanager
    def replay(self, listener: Hook | None) -> Iterator[None]:
        roots = self._runtime.run.roots
        with contextlib.ExitStack() as stack:
            stack.enter_context(_random_state_kept(roots))
            stack.enter_context(_attributes_kept(roots))
            stack.enter_context(_buffers_kept(roots))
            stack.enter_context(_gradients_set_aside(roots))
            if any(root.compiled for root in roots):
                # One call under a mode would un-compile a model for good.
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(self.aside(listener))
            stack.enter_context(with_function_modes())
            yield

    @contextlib.contextmanager
    def aside(self, listener: Hook | None) -> Iterator[None]:
        runtime = self._runtime
        with contextlib.ExitStack() as stack:
            # The real pass must not pick up a cast whose graph was used here.
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            stack.enter_context(runtime.dispatcher.only(listener))
            stack.enter_context(runtime.calls.set_aside())
            stack.enter_context(torch.enable_grad())
            if runtime.dispatcher.ask(runtime.run.step, Mode.REPLAY) & Detail.OPERATORS:
                stack.enter_context(watching_replay(runtime))
            if runtime.run.world_size > 1:
                stack.enter_context(_NoCollectives().on())
            outer = runtime.busy, runtime.replaying
            runtime.busy, runtime.replaying = False, True
            try:
                yield
            finally:
                runtime.busy, runtime.replaying = outer[0] or runtime.stopped, outer[1]


@contextlib.contextmanager
def _attributes_kept(roots: Sequence[Root]) -> Iterator[None]:
    """What a forward may change on its module: counters, caches, lists of outputs, its own generator."""
    tables = [vars(module) for root in roots for _, module in root.named_modules()]
    values = [value for table in tables for value in table.values()]
    containers = [(item, item.copy()) for item in (*tables, *values) if type(item) in _CONTAINERS]
    generators = [(item, item.get_state()) for item in values if type(item) is torch.Generator]
    copies = {id(item): item.clone() for item in values if _is_small_state(item)}
    try:
        for table in tables if copies else ():
            table.update({key: copies[id(item)] for key, item in table.items() if id(item) in copies})
        yield
    finally:
        for container, content in containers:
            _put_back(container, content)
        for generator, state in generators:
            generator.set_state(state)


def _is_small_state(value: Any) -> bool:
    """A tensor that is no buffer only because nobody registered it. A large one is rather data."""
    return type(value) is torch.Tensor and not value.requires_grad and value.numel() <= _MOST_STATE_ELEMENTS


def _put_back(container: Any, content: Any) -> None:
    if isinstance(container, dict):
        # Never empty in between, since another thread may be using the module.
        container.update(content)
        for key in container.keys() - content.keys() if len(container) > len(content) else ():
            del container[key]
    elif len(container) != len(content) or any(map(operator.is_not, container, content)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(content)


@contextlib.contextmanager
def _random_state_kept(roots: Sequence[Root]) -> Iterator[None]:
    devices = {t.device for root in roots for param in root.parameters if (t := param.tensor) is not None}
    of_torch, of_host = random_states(devices), host_random_states()
    try:
        yield
    finally:
        set_host_random_states(of_host)
        set_random_states(of_torch)


@contextlib.contextmanager
def _buffers_kept(roots: Sequence[Root]) -> Iterator[None]:
    """The replay works on copies. Writing old values back would spoil the version that a live graph saved."""
    tables = [live_buffer_table(module) for root in roots for _, module in root.named_modules()]
    originals = [dict(table.items()) for table in tables]
    copies: dict[int, torch.Tensor] = {}
    try:
        for table, original in zip(tables, originals, strict=True):
            for name, buffer in original.items():
                if buffer is not None:
                    table[name] = copies.setdefault(id(buffer), buffer.detach().clone())
        yield
    finally:
        for table, original in zip(tables, originals, strict=True):
            for name, buffer in original.items():
                table[name] = buffer


@contextlib.contextmanager
def _gradients_set_aside(roots: Sequence[Root]) -> Iterator[None]:
    tensors = [
        t for root in roots for param in root.parameters if (t := param.tensor) is not None and t.is_leaf
    ]
    gradients = [tensor.grad for tensor in tensors]
    try:
        for tensor in tensors:
            tensor.grad = None
        yield
    finally:
        for tensor, gradient in zip(tensors, gradients, strict=True):
            tensor.grad = gradient
