"""Plays a micro-batch's tape under the tracer, on stand-ins for the weights."""

from __future__ import annotations

import contextlib
import copy
import random
import sys
import warnings
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module, Parameter

from hyperhooks.collector.context import Context
from hyperhooks.events import Hook, RunState
from hyperhooks.events.operators import Operator, called_from
from hyperhooks.hooks.nan.causes import Origin, origin_of
from hyperhooks.hooks.nan.tape import Entry, Kept, Link, Segment, Tape, rebuild
from hyperhooks.hooks.nan.tracer import Taint, Tracer, storage_of
from hyperhooks.tensors.nested import flatten
from hyperhooks.tensors.unwrap import PLAIN_TYPES, unobserved

_SHARDING_WRAPPERS = {"FullyShardedDataParallel", "DeepSpeedEngine"}


class NoReplay(Exception):
    """Says why a step was not run again, or told nothing when it was."""


def why_unsafe(run: RunState) -> str | None:
    for root in run.roots:
        classes = {kind.__name__ for _, module in root.named_modules() for kind in type(module).__mro__}
        tensors = [param.tensor for param in root.parameters]
        names = {type(tensor).__name__ for tensor in tensors}
        if (
            root.wrappers & _SHARDING_WRAPPERS
            or "FSDPModule" in classes
            or {"DTensor", "FlatParameter"} & names
        ):
            return "the model is sharded, so a replay would start collectives"
        if any(t is not None and t.requires_grad and type(t) not in PLAIN_TYPES for t in tensors):
            return "the model trains tensors of a special class, which a replay might change"
    return None


def rerun(tape: Tape, segment: Segment, context: Context, most_bytes: float) -> Origin:
    if reason := why_unsafe(context.run):
        raise NoReplay(reason)
    if not segment.entries:
        raise NoReplay("the whole step is compiled, or its inputs were too large to keep")
    if any(kept.version is not None and kept.version != kept.value._version for kept in segment.kept):
        raise NoReplay("the step's inputs have since been changed in place")
    player = _Player(Tracer(most_bytes))
    try:
        with context.replay(player), player.on_stand_ins(context.run), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            needed = {kept.link.segment for kept in segment.kept if kept.link is not None}
            for earlier in (tape.previous, *tape.segments):
                if earlier is not None and earlier.number in needed:
                    player.forward(earlier)
            taint = player.play(segment)
            origin = None if taint is None else origin_of(taint, context.run)
    except Exception as error:
        raise NoReplay(f"the replay failed: {str(error).partition(chr(10))[0][:150]}") from None
    if origin is None:
        compiled = any(root.compiled for root in context.run.roots)
        raise NoReplay("it did not come again in a replay" + ", which runs uncompiled" * compiled)
    return origin


class _Player(Hook):
    operator_lines = operator_inputs = True

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._made: dict[Link | Kept, Tensor] = {}
        self._stand_ins: dict[int, Parameter] = {}
        self._own: weakref.WeakSet[Any] = weakref.WeakSet()
        self._undo: list[tuple[Tensor, Tensor]] = []
        self._reaches_real_graph = False
        self._outputs: list[Tensor] = []
        self._in_gradients: list[Taint] = []

    def on_operator(self, event: Operator, context: Context) -> None:
        self._tracer.see(event)
        for tensor, earlier in event.overwritten:
            if earlier is not None and storage_of(tensor) not in self._own:
                self._undo.append((tensor.data, earlier))
        if not (event.node or event.overwritten):
            weights = (tensor if tensor._base is None else tensor._base for _, tensor in flatten(event.args))
            self._reaches_real_graph |= any(map(self._is_real, weights))
        if not event.overwritten:
            self._own.update(filter(_exists, (storage_of(tensor) for _, tensor in flatten(event.result))))

    def _is_real(self, tensor: Tensor) -> bool:
        """Whether backward would reach something of the user's through it, such as an unregistered weight."""
        is_stand_in = hasattr(tensor, "_hyperhooks_stand_in")
        return tensor.requires_grad and not is_stand_in and storage_of(tensor) not in self._own

    @contextlib.contextmanager
    def on_stand_ins(self, run: RunState) -> Iterator[None]:
        """New leaves over the same memory carry none of the hooks that step optimizers or wake DDP."""
        tables = [module._parameters for root in run.roots for _, module in root.named_modules()]
        real = [(table, key, item) for table in tables for key, item in table.items() if item is not None]
        try:
            for table, key, item in real:
                table[key] = self._stand_in(item)
            yield
        finally:
            for table, key, item in real:
                table[key] = item
            with unobserved():
                for tensor, earlier in reversed(self._undo):
                    tensor.copy_(earlier)

    def _stand_in(self, weight: Any) -> Any:
        if not (weight.requires_grad and weight.is_leaf) or hasattr(weight, "_hyperhooks_stand_in"):
            return weight
        if id(weight) not in self._stand_ins:
            with unobserved():
                stand_in = self._stand_ins[id(weight)] = Parameter(weight.data)
            vars(stand_in).update(vars(weight), _hyperhooks_stand_in=True)
            stand_in.register_post_accumulate_grad_hook(self._take_gradient)
        return self._stand_ins[id(weight)]

    def _take_gradient(self, stand_in: Tensor) -> None:
        if stand_in.grad is not None and (taint := self._tracer.taint_of(stand_in.grad)) is not None:
            self._in_gradients.append(taint)
        stand_in.grad = None  # so that a replay needs no room for a second set

    def play(self, segment: Segment) -> Taint | None:
        self.forward(segment)
        seeds = [self._made[seed] for seed in segment.seeds if seed is not None and seed in self._made]
        in_loss = next(filter(None, map(self._tracer.taint_of, seeds)), None)
        whole = bool(seeds) and not any(kept.computed and kept not in self._linked for kept in segment.kept)
        if segment.bad_loss:
            if whole or (in_loss is not None and not (in_loss.kept and in_loss.kept.computed)):
                return in_loss
            # The tape has a gap, such as compiled loss code. What the models returned still tells.
            taints = filter(None, map(self._tracer.taint_of, self._outputs))
            return next((taint for taint in taints if not taint.may_be_mask), None)
        if in_loss is not None:
            return None
        if not (whole and all(seed.requires_grad for seed in seeds)):
            # With any gradient in place of the true one, a pole is still a pole.
            seeds += [output for output in self._outputs if self._tracer.taint_of(output) is None]
        self._backward([seed for seed in seeds if seed.requires_grad])
        return min(self._in_gradients, key=lambda taint: taint.birth.order, default=None)

    @property
    def _linked(self) -> set[Kept]:
        return {key for key in self._made if isinstance(key, Kept) and key.link in self._made}

    def _backward(self, seeds: list[Tensor]) -> None:
        with unobserved():
            gradients = [torch.ones_like(seed) for seed in seeds]
        if seeds:
            only = list(self._stand_ins.values()) if self._reaches_real_graph else None
            torch.autograd.backward(seeds, gradients, inputs=only)

    def forward(self, segment: Segment) -> None:
        if segment.host_random_states is not None:
            random.setstate(segment.host_random_states[0])
            np.random.set_state(segment.host_random_states[1])
        for index, entry in enumerate(segment.entries):
            try:
                result = self._call(entry)
            except Exception:
                if entry.module is not None:
                    raise
                continue  # it may be mere logging; if not, the loss will be missing
            for slot, tensor in flatten(result):
                self._made[Link(segment.number, index, slot)] = tensor
                if entry.module is not None:
                    self._outputs.append(tensor)

    def _call(self, entry: Entry) -> Any:
        function: Any = entry.function if entry.module is None else entry.module()
        args, kwargs = [rebuild(item, self._value) for item in entry.args], rebuild(entry.kwargs, self._value)
        for device, state in entry.random_states.items():
            if device.type == "cpu":
                torch.set_rng_state(state)
            else:
                torch.get_device_module(device).set_rng_state(state, device)
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(entry.grad_enabled))
            stack.enter_context(called_from(sys._getframe(), entry.lines))
            for kind, dtype in {"cpu": None, **dict(entry.autocast)}.items():
                stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
            return function(*args, **kwargs)

    def _value(self, item: Any, path: str) -> Any:
        if isinstance(item, Link):
            return self._made[item]
        if isinstance(item, Kept):
            if item not in self._made:
                self._made[item] = self._made[item.link] if item.link in self._made else self._copy(item)
            return self._made[item]
        if isinstance(item, Tensor):
            return self._stand_in(item)
        if isinstance(item, Module) or callable(item):
            return item
        with torch._C._DisableTorchDispatch():
            return copy.deepcopy(item)  # the model may change it, as it does a cache

    def _copy(self, kept: Kept) -> Tensor:
        with torch._C._DisableTorchDispatch():
            tensor = kept.value.clone().requires_grad_(kept.requires_grad)
            tensor = tensor.clone() if kept.computed else tensor  # no leaf, so it may be changed in place
        self._own.update(filter(_exists, [storage_of(tensor)]))
        self._tracer.label(tensor, kept)
        return tensor


def _exists(storage: Any) -> bool:
    return storage is not None
