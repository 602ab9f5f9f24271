"""Records each pass of a training loop as a `Tape`."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from hyperhooks.events.model import unwrap
from hyperhooks.events.source import frames, is_library
from hyperhooks.experiments.lab.graph import Op, Value
from hyperhooks.experiments.lab.nested import members
from hyperhooks.experiments.lab.state import State
from hyperhooks.experiments.lab.tape import Tape
from hyperhooks.experiments.lab.tracer import Tracer, writes_in_place
from hyperhooks.tensors import tensor_stats
from hyperhooks.tensors.autocast import autocast_state

_COPIED_AT_ONCE = 2**18
"""In elements. A larger tensor may be the whole data set, and is copied only if a replay needs it."""


class Recorder(Tracer):
    def __init__(self, name_module: Callable[[Module], str], is_paused: Callable[[], bool] = bool) -> None:
        super().__init__(name_module)
        self._is_paused = is_paused
        self._age = 0
        self._before = State()
        self._models: list[Module] = []
        self._differentiates = False

    def cut(self, loss: Tensor) -> Tape | None:
        """End the pass, which led to `loss`. None if no recorded call has made that."""
        was_busy, self.busy = self.busy, True
        try:
            value = self.find(loss)
            own = (frame for frame in frames() if not is_library(frame.f_code.co_filename))
            place = tuple((frame.f_code.co_filename, frame.f_lineno) for frame in own)
            if value is None or not value.replayed:
                return None
            stats, after = tensor_stats(loss), State(*self._models)
            return Tape(value, self._before, after, place, self._differentiates, not (stats.nan or stats.inf))
        finally:
            self._age, self._before, self._models, self._differentiates = self._age + 1, State(), [], False
            self.busy = was_busy

    def listens(self) -> bool:
        # What the loop does without grad is an update, a validation or a teacher. Its results are constants.
        return not (self.busy or self._is_paused()) and (self.within is not None or torch.is_grad_enabled())

    def call_module(self, module: Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if self.within is not None:
            return super().call_module(module, run, args, kwargs)
        self.busy = True
        try:
            entry = self.new_op("forward", module, args, kwargs, objects=True)
            entry.module, entry.kind = self.name_module(unwrap(module)), type(unwrap(module)).__name__
            entry.forward = vars(unwrap(module)).get("forward")
            self._keep_constants(entry)
            self._before.add(module)
            self._models.append(module)
        finally:
            self.busy = False
        self.within = entry
        self.counts.clear()
        try:
            result = super().call_module(module, run, args, kwargs)
        finally:
            self.within = None
        found = ((path, self.find(tensor)) for path, tensor in members(result))
        entry.outputs = {path: value for path, value in found if value is not None}
        return result

    def execute(self, op: Op, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._differentiates |= op.function is torch.autograd.grad
        if self.within is None and (_is_replayed(op) or writes_in_place(op.name)):
            self._keep_constants(op)
        return run(*args, **kwargs)

    def _keep_constants(self, entry: Op) -> None:
        entry.autocast = autocast_state()
        for value in entry.inputs:
            if not (value.replayed or value.is_weight) and value.tensor.numel() > _COPIED_AT_ONCE:
                value.data = value.tensor.to("cpu", copy=True)

    def value_of(self, tensor: Tensor) -> Value:
        value = super().value_of(tensor)
        if self.within is not None or value.is_weight:
            return value
        is_left_over = value.replayed and value.age < self._age and not tensor.requires_grad
        is_outdated = not value.replayed and (value.data is None or self.was_written(tensor))
        if not (is_left_over or is_outdated):
            return value
        leaf = self.new_leaf(tensor)
        leaf.carried_from = _model_behind(value) if value.learned else None
        return leaf

    def made(self, value: Value, tensor: Tensor) -> None:
        op = value.op
        assert op is not None
        value.age = self._age
        value.replayed = self.within is not None or _is_replayed(op)
        if self.within is None and op.name in ("detach", "detach_", "data") and op.inputs[0].replayed:
            value.age = op.inputs[0].age  # so the state of an earlier pass becomes a constant
        if not value.replayed:
            self.met(value, tensor)

    def met(self, value: Value, tensor: Tensor) -> None:
        if self.within is None:
            value.learned, value.from_batch, value.original = False, True, weakref.ref(tensor)
            is_small = tensor.numel() <= _COPIED_AT_ONCE and not tensor.is_meta
            value.data = tensor.detach().to("cpu", copy=True) if is_small else tensor.detach()


def _is_replayed(op: Op) -> bool:
    return any(value.replayed or value.needs_grad or value.is_weight for value in op.inputs)


def _model_behind(value: Value) -> Module | None:
    while value.op is not None and value.op.within is None and value.inputs:
        value = value.inputs[0]
    return value.op.within.function if value.op is not None and value.op.within is not None else None
