"""Shows hooks the torch functions between a model's return and backward, on every step.

It is a function mode that is off inside models, so it costs by the length of the loss code alone.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext

from hyperhooks.events import Detail, Mode
from hyperhooks.events.operators import LossCodeCall, LossCodeReturn
from hyperhooks.runtime.lens import Lens
from hyperhooks.runtime.patching import in_backward, is_being_traced, observe, transparent

if TYPE_CHECKING:
    from hyperhooks.runtime.core import Runtime

_QUERIES = frozenset({"size", "dim", "stride", "numel", "is_contiguous", "__len__", "item", "__bool__"})
_MOST_CALLS = 256
"""In one micro-batch. More is no loss code, but a model that is not called as a module."""
_MOST_OVERRUNS = 8


class _Watcher(TorchFunctionMode):
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.calls_left = 0

    @transparent
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_compiling():
            return func(*args, **kwargs)
        runtime = self.runtime
        if runtime.busy or runtime.replaying or self.calls_left <= 0 or get_eval_frame_callback() is not None:
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name in _QUERIES:
            return func(*args, **kwargs)
        # A property changes nothing, so it can be told afterwards, and only if it gave a tensor.
        told = name != "__get__" and runtime.shield(self._before, func, args, kwargs)
        result = func(*args, **kwargs)
        if name == "__get__" and isinstance(result, torch.Tensor):
            told = runtime.shield(self._before, func, args, kwargs)
        if told:
            runtime.shield(runtime.emit, LossCodeReturn(*runtime.steps.stamp(), result))
        return result

    def _before(self, func: Callable[..., Any], args: Any, kwargs: Any) -> bool:
        if in_backward() or is_being_traced():
            return False
        self.calls_left -= 1
        runtime = self.runtime
        runtime.emit(LossCodeCall(*runtime.steps.stamp(), func, args, kwargs, torch.is_grad_enabled()))  # type: ignore[arg-type]
        return True


class LossCodeLens(Lens):
    detail = Detail.NONE

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._watcher = _Watcher(runtime)
        self._pushed = self._watches_dynamo = False
        self._open = False
        """A training call has returned, and backward is still to come."""
        self._overruns = 0

    def enter(self, mode: Mode, wanted: bool) -> None:
        if mode is not Mode.REPLAY:
            self._switch(False)

    def leave(self, mode: Mode, failed: bool) -> None:
        if mode is Mode.REPLAY:
            return
        if mode is Mode.TRAIN and not self._open:
            self._open, self._watcher.calls_left = True, _MOST_CALLS
        heard = self._runtime.dispatcher.subscribers(LossCodeCall.handler, Mode.TRAIN)
        if self._open and heard and not failed and self._overruns < _MOST_OVERRUNS:
            self._avoid_compiled_code()
            self._switch(self._watcher.calls_left > 0)

    def _avoid_compiled_code(self) -> None:
        """Dynamo guards on the function modes that are on, so a compiled loss would be compiled twice."""
        dynamo = sys.modules.get("torch._dynamo.eval_frame")
        if not self._watches_dynamo and hasattr(dynamo, "_maybe_set_eval_frame"):
            self._watches_dynamo = True
            observe(self._runtime, dynamo, "_maybe_set_eval_frame", self._before_compiled_code)

    def _before_compiled_code(self, callback: Any) -> None:
        calls = self._runtime.calls
        if callback is not None and not (calls.stack or in_backward()):
            for lens in calls.lenses:
                if lens.detail is not Detail.OPERATORS:
                    lens.close()

    def before_backward(self) -> None:
        if self._open:
            self._overruns = self._overruns + 1 if self._watcher.calls_left <= 0 else 0
        self._open, self._watcher.calls_left = False, 0

    def close(self) -> None:
        if not self._runtime.replaying:
            self._switch(False)

    def _switch(self, on: bool) -> None:
        if on == self._pushed:
            return
        stack = [torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())]
        others = [mode for mode in reversed(stack) if mode is not self._watcher]
        # While torch runs a function for the mode, it is off the stack; then a later call removes it.
        self._pushed = on or len(others) == len(stack)
        if on:
            # Beneath the user's modes, which pop blindly. Only `set_default_device` insists on the bottom.
            keeps_bottom = (
                others and isinstance(others[0], DeviceContext) and hasattr(others[0], "old_device")
            )
            others.insert(1 if keeps_bottom else 0, self._watcher)
        for mode in others:
            torch._C._push_on_torch_function_stack(mode)


def install(runtime: Runtime) -> None:
    if any(isinstance(lens, LossCodeLens) for lens in runtime.calls.lenses):
        return
    lens = LossCodeLens(runtime)
    runtime.calls.lenses.append(lens)
    runtime.on_stop(lens.close)
    # Run as a function of the mode, backward would leave it on for clipping and all else before the update.
    observe(runtime, torch.Tensor, "backward", lambda *args, **kwargs: lens.close())
