"""Builds the graph of what runs: a function mode, with wrappers around modules and `autograd.Function`."""

from __future__ import annotations

import itertools
import sys
from collections import Counter
from collections.abc import Callable
from threading import get_ident
from types import FrameType
from typing import Any

from torch import Tensor
from torch.nn import Module, Parameter
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from hyperhooks._torch.autograd import is_custom
from hyperhooks._torch.functions import intercept_functions
from hyperhooks._torch.modes import function_modes, insists_on_bottom, set_function_modes
from hyperhooks.events.model import unwrap
from hyperhooks.events.source import frames, is_library, short_path
from hyperhooks.experiments.lab.graph import Op, Value
from hyperhooks.experiments.lab.nested import mapped, members
from hyperhooks.tensors.unwrap import write_count

_QUERIES = frozenset(
    {"size", "dim", "stride", "numel", "is_contiguous", "is_floating_point", "len", "grad_fn"}
)
_NEAR_FRAMES = 4
_numbers = itertools.count()


def name_of(function: Any) -> str:
    name = getattr(function, "__name__", type(function).__name__)
    if name in ("__get__", "__set__"):
        return ("set " if name == "__set__" else "") + getattr(function.__self__, "__name__", "property")
    return str(name[2:-2] if name.startswith("__") else name)


def writes_in_place(name: str) -> bool:
    return name.endswith("_") or name in ("setitem", "iadd", "isub", "imul", "itruediv", "iand", "ior")


def in_sharding_code() -> bool:
    """Whether weights are being gathered. That resizes memory by hand, so its tensors must be left alone."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        home = str(frame.f_globals.get("__name__"))
        if home.startswith(("torch.distributed.fsdp", "deepspeed")):
            return True
        if home == "torch.nn.modules.module" or not home.startswith(("torch.", "hyperhooks.")):
            break
        frame = frame.f_back
    return False


class Tracer(TorchFunctionMode):
    """A subclass says what to keep of each call, and may change its operands."""

    def __init__(self, name_module: Callable[[Module], str]) -> None:
        self.name_module = name_module
        self.busy = False
        """A call is running, whose insides are not traced."""
        self.running: list[Module] = []
        self.within: Op | None = None
        self.entry: int | None = None
        self.counts: Counter[tuple[str, str]] = Counter()
        self.boundary: FrameType | None = None
        self.outer_line = "an unknown line"
        self.known = WeakIdKeyDictionary()
        self._weights: dict[int, Value] = {}
        self._undo: list[Callable[[], None]] = []
        self._thread = get_ident()

    def start(self) -> None:
        original, self._thread = Module.__call__, get_ident()

        def call(module: Module, /, *args: Any, **kwargs: Any) -> Any:
            if not (self._undo and get_ident() == self._thread and self.listens()):
                return original(module, *args, **kwargs)
            return self.call_module(module, original, args, kwargs)

        def apply(function: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
            if not (get_ident() == self._thread and self.listens()):
                return run(*args, **kwargs)
            return self.call_function(function, run, args, kwargs)

        def restore() -> None:
            if Module.__call__ is call:
                Module.__call__ = original  # type: ignore[method-assign]

        self._undo = [intercept_functions(apply), restore]
        Module.__call__ = call  # type: ignore[method-assign]
        # Beneath the user's modes, which pop whatever is on top when they end.
        modes = function_modes()
        modes.insert(bool(modes and insists_on_bottom(modes[0])), self)
        set_function_modes(modes)

    def stop(self) -> None:
        set_function_modes([mode for mode in function_modes() if mode is not self])
        while self._undo:
            self._undo.pop()()

    def listens(self) -> bool:
        return not self.busy

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(func)
        if name in _QUERIES or not (self._undo and self.listens()):
            return func(*args, **(kwargs or {}))
        return self.call(name, func, func, args, kwargs or {})

    def call_function(self, function: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return self.call(function.__name__, function.apply, run, args, kwargs)

    def call_module(self, module: Module, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.running.append(unwrap(module))
        try:
            result = run(module, *args, **kwargs)
            self.busy = True
            # What TorchScript or an extension has computed, no mode has seen.
            if any(self.find(tensor) is None for _, tensor in members(result)):
                op = self.new_op("forward", None, (args, list(module.parameters())), kwargs)
                self.note_results(op, [item for item in members(result) if self.find(item[1]) is None])
            return result
        finally:
            self.busy = False
            self.running.pop()

    def call(self, name: str, function: Any, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.busy = True
        try:
            is_sharding = in_sharding_code()
            if is_sharding and not any((it := self.find(t)) and it.from_batch for _, t in members(args)):
                return run(*args, **kwargs)
            op = self.new_op(name, function, args, kwargs)
            is_left_alone = is_sharding and name != "to"  # but not its casts of a model's inputs
            result = run(*args, **kwargs) if is_left_alone else self.execute(op, run, args, kwargs)
            self.note_results(op, list(members(args[0] if name == "setitem" else result)))
            return result
        finally:
            self.busy = False

    def execute(self, op: Op, run: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return run(*args, **kwargs)

    def new_op(self, name: str, function: Any, args: Any, kwargs: Any, objects: bool = False) -> Op:
        module = self.running[-1] if self.running else None
        place = ("", "") if module is None else (self.name_module(module), type(module).__name__)
        op = Op(name, function, next(_numbers), *place, self._line(), within=self.within, entry=self.entry)
        op.count = self.counts[op.module, name]
        self.counts[op.module, name] += 1

        def stand_in(tensor: Tensor, path: str) -> Value:
            op.inputs.append(self.value_of(tensor))
            return op.inputs[-1]

        op.args, op.kwargs = mapped((tuple(args), kwargs), stand_in, objects=objects)
        return op

    def _line(self) -> str:
        """The user's own line if it is near, as behind a helper such as einops. Otherwise a library's."""
        nearest = list(itertools.islice(frames(self.boundary), _NEAR_FRAMES))
        own = (frame for frame in nearest if not is_library(frame.f_code.co_filename))
        chosen = next(own, nearest[0] if nearest else None)
        return f"{short_path(chosen.f_code.co_filename)}:{chosen.f_lineno}" if chosen else self.outer_line

    def note_results(self, op: Op, results: list[tuple[str, Tensor]]) -> None:
        owner = getattr(op.function, "__self__", None)
        is_function = isinstance(owner, type)
        is_torch = is_function and owner.__module__.startswith("torch.")
        for slot, tensor in results:
            if isinstance(tensor, Parameter):
                continue
            earlier = self.find(tensor)
            if earlier is not None and not (writes_in_place(op.name) or self.was_written(tensor)):
                continue  # it was only handed on, as by `to` with nothing to do
            value = op.outputs[slot] = self.describe(tensor, op, slot)
            value.learned = any(item.learned for item in op.inputs)
            value.from_batch = any(item.from_batch for item in op.inputs)
            op.custom |= not is_torch if is_function else earlier is None and is_custom(tensor.grad_fn)
            self.remember(tensor, value)
            self.made(value, tensor)

    def made(self, value: Value, tensor: Tensor) -> None:
        raise NotImplementedError

    def met(self, value: Value, tensor: Tensor) -> None:
        """A tensor is used that no traced call has made."""
        raise NotImplementedError

    def describe(self, tensor: Tensor, op: Op | None = None, slot: str = "") -> Value:
        shape = () if tensor.is_nested else tuple(tensor.shape)
        return Value(op, slot, shape, tensor.dtype, tensor.device, tensor.requires_grad)

    def remember(self, tensor: Tensor, value: Value) -> None:
        self.known[tensor] = value, write_count(tensor)

    def find(self, tensor: Tensor) -> Value | None:
        value: Value | None = self.known.get(tensor, (None,))[0]
        return value

    def was_written(self, tensor: Tensor) -> bool:
        """Since it was last seen, and so through a view or by a call that was not traced."""
        return bool(self.known[tensor][1] != write_count(tensor))

    def value_of(self, tensor: Tensor) -> Value:
        value = self._weights.get(id(tensor)) if isinstance(tensor, Parameter) else self.find(tensor)
        return value or self.new_leaf(tensor)

    def new_leaf(self, tensor: Tensor) -> Value:
        value = self.describe(tensor)
        value.learned = isinstance(tensor, Parameter) or tensor.requires_grad
        value.is_weight = value.learned and tensor.is_leaf
        if value.is_weight:
            value.data, self._weights[id(tensor)] = tensor, value
        else:
            self.met(value, tensor)
        if not isinstance(tensor, Parameter):  # a weak reference would make `swap_tensors` raise
            self.remember(tensor, value)
        return value
