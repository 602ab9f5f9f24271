"""Runs a tape again, with some tensors changed, and gives the graph of all that ran."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import CheckpointFunction

from hyperhooks._torch.modes import no_autocast
from hyperhooks.events.model import unwrap
from hyperhooks.experiments.lab.graph import Key, Op, Value, ancestors
from hyperhooks.experiments.lab.nested import mapped, members
from hyperhooks.experiments.lab.tape import Tape
from hyperhooks.experiments.lab.tracer import Tracer, in_sharding_code, name_of, writes_in_place
from hyperhooks.tensors.autocast import autocast_as

Changes = Mapping[Key, Callable[[Tensor], Tensor]]
"""By a value's key; or by an operator's key and a value's, to change it for that operator alone."""
_LARGEST_KEPT_DATA = 2**22
_CASTS = ("float", "half", "bfloat16")


@dataclass(eq=False)
class Run:
    loss: Tensor
    end: Value | None = None
    ops: list[Op] = field(default_factory=list)
    returned: dict[tuple[int, str], Tensor] = field(default_factory=dict)
    """What the models returned, by the place on the tape and the path. Only an untraced run has it."""
    kept: dict[Key, Tensor] = field(default_factory=dict)
    gradients: dict[Key, Tensor] = field(default_factory=dict)
    notes: dict[Key, Any] = field(default_factory=dict)

    @cached_property
    def path(self) -> list[Value]:
        """All that the loss was computed from, in order."""
        return ancestors([self.end] if self.end else [])

    @cached_property
    def path_ops(self) -> list[Op]:
        return list(dict.fromkeys(value.op for value in self.path if value.op and value.is_from_replay))


def widened(tensor: Any, dtype: torch.dtype | None) -> Any:
    is_narrower = dtype is not None and tensor.is_floating_point() and tensor.dtype.itemsize < dtype.itemsize
    return tensor.to(dtype) if is_narrower else tensor


class Replay(Tracer):
    """With `dtype`, each call computes in at least that precision. The weights stay as they are."""

    def __init__(
        self,
        name_module: Callable[[Module], str],
        dtype: torch.dtype | None = None,
        changes: Changes | None = None,
        keep: Collection[Key] = (),
        note: Callable[[Tensor], Any] | None = None,
    ) -> None:
        super().__init__(name_module)
        self._dtype, self._changes, self._keep, self._note = dtype, changes or {}, keep, note
        self._changed: dict[Key, Tensor] = {}
        self._escaping: dict[Key, Value] = {}
        self._tensors: dict[Value, Tensor] = {}
        self.run = Run(torch.zeros(()))
        self.edges: dict[Key, GradientEdge] = {}
        """For each kept tensor that a gradient can be taken for."""

    def play(self, tape: Tape, traced: bool = True) -> Run:
        self._tensors = {value: self._constant(value) for value in tape.constants}
        places = {entry: index for index, entry in enumerate(tape.entries)}
        for value in tape.stored:
            if (op := value.op) is not None and op.within is not None:
                self._escaping[(places[op.within], op.module, op.name, op.count), value.slot] = value
        self.boundary = sys._getframe()
        if traced:
            self.start()
        try:
            for entry, place in places.items():
                self.entry, self.outer_line = place, entry.line
                self.counts.clear()
                for path, tensor in members(self._play_entry(entry)):
                    if path in entry.outputs:
                        self._tensors[entry.outputs[path]] = tensor
                    if isinstance(entry.function, Module) and not traced:
                        self.run.returned[place, path] = tensor.detach()
        finally:
            self.stop()
            self.boundary = None
        self.run.loss = self._tensors[tape.loss]
        self.run.end = self.find(self.run.loss)
        self._tensors, self._changed = {}, {}
        return self.run

    def _constant(self, value: Value) -> Tensor:
        tensor = value.tensor.to(value.device, copy=True)
        tensor = widened(self._changes.get(value.key, lambda same: same)(tensor), self._dtype)
        self._changed[value.key] = tensor
        self.remember(tensor.requires_grad_(value.needs_grad), value)
        self._look_at(value, tensor)
        return tensor

    def _play_entry(self, entry: Op) -> Any:
        def tensor_of(value: Value, path: str) -> Tensor:
            return value.tensor if value.is_weight else self._tensors[value]

        function = entry.function
        args, kwargs = mapped((entry.args, entry.kwargs), tensor_of, objects=isinstance(function, Module))
        if isinstance(function, DistributedDataParallel):
            function = function.module
        if entry.forward is not None:
            vars(unwrap(function))["forward"] = entry.forward
        with autocast_as(entry.autocast):
            result = function(*args, **kwargs)
        return args[0] if entry.name == "setitem" else result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._dtype is not None and not self.busy and name_of(func) == "dtype" and not in_sharding_code():
            # Code that compares an input's dtype with a weight's must find them alike.
            return self._wide_type(func(*args))
        return super().__torch_function__(func, types, args, kwargs)

    def _wide_type(self, item: Any) -> Any:
        is_float_type = isinstance(item, torch.dtype) and item.is_floating_point
        return self._dtype if is_float_type and self._dtype and item.itemsize < self._dtype.itemsize else item

    def call_function(self, function: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if function is CheckpointFunction:  # it would hide its insides, and it refuses `autograd.grad`
            return args[0](*args[2:])
        return super().call_function(function, run, args, kwargs)

    def execute(self, op: Op, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.run.ops.append(op)
        values = iter(op.inputs)
        # These calls are about the very tensor that they are given, or only read its properties.
        is_about_itself = writes_in_place(op.name) or op.name in ("data", "register_hook", "set data")
        is_property = getattr(op.function, "__name__", "") == "__get__"

        def operand(tensor: Tensor, path: str) -> Tensor:
            value = next(values)
            for key in (value.key, (op.key, value.key)):
                if key in self._changes:
                    if key not in self._changed:
                        self._changed[key] = self._changes[key](tensor)
                    tensor = self._changed[key]
            keeps_type = is_property or (is_about_itself and path.startswith("0.0"))
            return tensor if keeps_type else widened(tensor, self._dtype)

        if self._changes or self._dtype is not None:
            args, kwargs = mapped((tuple(args), kwargs), operand)
        if self._dtype is not None and op.name != "view":
            run = partial(Tensor.to, dtype=self._dtype) if op.name in _CASTS else run
            args = map(self._wide_type, args)
            kwargs = {key: self._wide_type(item) for key, item in kwargs.items()}
        with contextlib.nullcontext() if self._dtype is None else no_autocast():
            result = run(*args, **kwargs)
        is_fresh = isinstance(result, Tensor) and not (is_about_itself or is_property)
        return widened(result, self._dtype) if is_fresh else result

    def made(self, value: Value, tensor: Tensor) -> None:
        if value.key in self._escaping:
            self._tensors[self._escaping[value.key]] = tensor
        self.met(value, tensor)
        self._look_at(value, tensor)

    def met(self, value: Value, tensor: Tensor) -> None:
        if not value.learned and not tensor.is_meta and tensor.numel() <= _LARGEST_KEPT_DATA:
            is_mask_or_batch = value.from_batch or not value.is_float or value.op is None
            value.data = tensor.detach().clone() if is_mask_or_batch and value.op else tensor.detach()

    def _look_at(self, value: Value, tensor: Tensor) -> None:
        if value.key in self._keep:
            self.run.kept[value.key] = tensor.detach().clone()
            if tensor.requires_grad:
                self.edges[value.key] = get_gradient_edge(tensor)
        if self._note is not None and tensor.layout is torch.strided and not tensor.is_nested:
            self.run.notes[value.key] = self._note(tensor.detach())
