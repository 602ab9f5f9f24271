"""Follows values through a forward pass: what did each tensor come from, and where was its graph cut?

Each thing that is followed has one bit. Tensors are known by their storage, which views and `.data` share.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from hyperhooks._torch.autograd import in_function_forward
from hyperhooks._torch.modules import child_table
from hyperhooks.events import FunctionCall, FunctionReturn, ModuleCall, ModuleReturn, Param
from hyperhooks.events.source import source_line
from hyperhooks.tensors.nested import flatten
from hyperhooks.tensors.unwrap import is_distributed, storage_of

UNSEEN = ".data or detach"
"""A cut that is noticed only where its result is used."""
_READS_ONLY_FIRST = frozenset({"to", "type_as", "expand_as", "view_as", "reshape_as"})
_LEAVES_TORCH = frozenset({"numpy", "tolist", "__array__"})
_TAKES_TARGET = ("_loss", "kl_div", "cross_entropy", "cross_entropy_with_logits", "sub", "sub__")


@dataclass(frozen=True)
class Cut:
    how: str
    source: str | None
    """The nearest line, in a library or not."""
    own_source: str | None
    is_discrete: bool = False
    """By an operator that has no derivative."""
    is_target: bool = False
    """From there on the values served only as the target of a loss."""

    @classmethod
    def here(cls, how: str, is_discrete: bool = False) -> Cut:
        return cls(how, source_line(), source_line(own_code=True), is_discrete)


@dataclass
class Origin:
    attached: int = 0
    """The bits that a gradient could still reach."""
    severed: dict[Cut, int] = field(default_factory=dict)
    inputs: int = 0
    detached_by: Cut | None = None

    def sever(self, cut: Cut, bits: int) -> None:
        if bits:
            self.severed[cut] = self.severed.get(cut, 0) | bits

    def add(self, other: Origin) -> None:
        self.attached |= other.attached
        self.inputs |= other.inputs
        for cut, bits in other.severed.items():
            self.sever(cut, bits)


def _without_grad() -> Cut:
    if not in_function_forward():
        return Cut.here("no_grad")
    stack = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
    return Cut.here(
        "reentrant checkpointing" if "torch.utils.checkpoint" in stack else "an autograd.Function"
    )


class Trace:
    def __init__(self, parameters: Sequence[Param]) -> None:
        self.parameters = list(parameters)
        self.ran = 0
        """The bits of the parameters that were used."""
        self.escaped = Origin()
        """What a model took out of torch, and may have brought back."""
        self.input_names: list[str] = []
        self._origins: WeakKeyDictionary[Any, Origin] = WeakKeyDictionary()
        self._numbers: dict[float, Origin] = {}
        self._owned: dict[int, int] = {}
        self._seeds: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        self._grad_off: tuple[int, Cut] | None = None
        for index, param in enumerate(self.parameters):
            owner, bit = id(param.owner()), 1 << index
            self._owned[owner] = self._owned.get(owner, 0) | bit
            tensor = param.tensor
            # FSDP lends a module other tensors than these, so there the module's output is marked.
            if (
                tensor is not None
                and not is_distributed(tensor)
                and (storage := storage_of(tensor)) is not None
            ):
                self._seeds[storage] = self._seeds.get(storage, 0) | bit
                self.mark(tensor, Origin(attached=bit))

    def members(self, bits: int) -> list[Param]:
        return [param for index, param in enumerate(self.parameters) if bits >> index & 1]

    def mark(self, tensor: Tensor, origin: Origin) -> None:
        if (storage := storage_of(tensor)) is not None:
            self._origins.setdefault(storage, Origin()).add(origin)

    def mark_input(self, name: str, value: Any) -> None:
        for _, tensor in flatten(value):
            if name not in self.input_names:
                self.input_names.append(name)
            self.mark(tensor, Origin(inputs=1 << self.input_names.index(name)))

    def find(self, tensor: Tensor) -> Origin | None:
        storage = storage_of(tensor)
        return None if storage is None else self._origins.get(storage)

    def origin_of(self, tensors: Iterable[Tensor], cut: Cut | None = None) -> Origin:
        """Of a result that is made of these. With `cut`, it has no graph."""
        total = Origin()
        for tensor in tensors:
            if (origin := self.find(tensor)) is not None:
                total.add(replace(origin, attached=0))
                if origin.detached_by is not None and tensor.grad_fn is None and not _is_parameter(tensor):
                    total.sever(origin.detached_by, origin.attached)
                elif origin.attached and not tensor.requires_grad:
                    total.sever(Cut.here(UNSEEN), origin.attached)
                elif cut is not None:
                    total.sever(cut, origin.attached)
                else:
                    total.attached |= origin.attached
        return total

    def on_module_call(self, event: ModuleCall) -> None:
        if not event.grad_enabled and self._grad_off is None:
            self._grad_off = id(event.module), _without_grad()
        if isinstance(event.module, getattr(torch.jit, "ScriptModule", ())) or not child_table(event.module):
            # Its operators may be out of sight, as those of an extension are.
            arguments = (tensor for _, tensor in flatten((event.args, event.kwargs)))
            self.escaped.inputs |= self.origin_of(arguments).inputs if self.input_names else 0

    def on_module_return(self, event: ModuleReturn) -> None:
        bits = self._owned.get(id(event.module), 0) & ~self.ran
        if bits and not child_table(event.module):
            self.ran |= bits
            for _, tensor in flatten(event.output):
                origin = Origin(attached=bits)
                if not tensor.requires_grad:
                    origin = Origin(
                        severed={self._grad_off[1] if self._grad_off else Cut.here("detach"): bits}
                    )
                self.mark(tensor, origin)
        if self._grad_off is not None and self._grad_off[0] == id(event.module):
            self._grad_off = None

    def on_function_return(self, event: FunctionReturn) -> None:
        call = event.call
        name = getattr(call.function, "__name__", "")
        if name.endswith("_like") or name.startswith("new_"):
            return
        given = (call.args[:1], None) if name in _READS_ONLY_FIRST else (call.args, call.kwargs)
        tensors = [tensor for _, tensor in flatten(given) if self.find(tensor) is not None]
        numbers = [self._numbers[n] for n in call.args if type(n) is float and n in self._numbers]
        if not (tensors or numbers):
            return
        for tensor in tensors:
            self.ran |= self._seeds.get(storage_of(tensor), 0)
        if name in ("detach", "detach_"):
            self.find(tensors[0]).detached_by = Cut.here("detach")  # type: ignore[union-attr]
        elif name in ("item", "__float__") and type(event.result) is float and event.result % 1:
            self._numbers[event.result] = self.origin_of(tensors, Cut.here(name, is_discrete=True))
        elif name in _LEAVES_TORCH and call.name is not None:
            self.escaped.add(self.origin_of(tensors, Cut.here(name, is_discrete=True)))
        else:
            for _, result in flatten(call.args[0] if name == "__setitem__" else event.result):
                self._pass_on(call, name, tensors, numbers, result)

    def _pass_on(
        self, call: FunctionCall, name: str, tensors: list[Tensor], numbers: list[Origin], result: Tensor
    ) -> None:
        known = self.find(result)
        sources = [tensor for tensor in tensors if self.find(tensor) is not known]
        origin = self.origin_of(sources)
        if origin.attached and not call.grad_enabled:
            origin = self.origin_of(sources, self._grad_off[1] if self._grad_off else _without_grad())
        elif origin.attached and (not result.requires_grad or name == "tensor"):
            origin = self.origin_of(sources, Cut.here(name, is_discrete=not result.is_floating_point()))
        for number in numbers:
            origin.add(number)
        if (
            name.endswith(_TAKES_TARGET)
            and result.requires_grad
            and not any(t.requires_grad for t in sources)
        ):
            origin.severed = {replace(cut, is_target=True): bits for cut, bits in origin.severed.items()}
        self.mark(result, origin)


def _is_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter)
