"""Shows hooks the torch calls between a model's return and backward, and on request those inside it too.

It is a function mode, so unlike a dispatch mode it changes no bit. On an ordinary step it is off inside
models, and costs by the length of the loss code alone.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from hyperhooks._torch import Unavailable
from hyperhooks._torch.autograd import in_backward, in_function_forward, running_function
from hyperhooks._torch.modes import COMPILES_UNDER_MODES, require_function_modes
from hyperhooks._torch.tracing import (
    DYNAMO,
    ENTER_COMPILED_CODE,
    frame_callback,
    is_being_traced,
    is_compiling,
    transparent,
)
from hyperhooks.events import Detail, Mode, Root
from hyperhooks.events.operators import TorchCall, TorchReturn
from hyperhooks.runtime.lens import Lens, OwnFunctionMode, allows_function_modes
from hyperhooks.runtime.patching import observe

if TYPE_CHECKING:
    from hyperhooks.runtime.core import Runtime

_QUERIES = frozenset({"size", "dim", "stride", "numel", "is_contiguous", "is_floating_point", "__len__"})
_MOST_CALLS = 256
"""Outside models, in one micro-batch. More is no loss code, but a model that is not called as a module."""
_MOST_OVERRUNS = 8


def _is_checkpointing() -> bool:
    """Whether the running `autograd.Function` only runs ordinary code now, and again in backward."""
    frame = running_function()
    return frame is not None and "checkpoint" in str(frame.f_globals.get("__name__"))


class _Watcher(OwnFunctionMode):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__()
        self.runtime = runtime
        self.calls_left = 0

    @transparent
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_compiling():
            return func(*args, **kwargs)
        runtime, name = self.runtime, getattr(func, "__name__", "")
        if name in _QUERIES or runtime.busy or runtime.replaying or frame_callback() is not None:
            return func(*args, **kwargs)
        # A property changes nothing, so it can be told afterwards, and only if it gave a tensor.
        told = name != "__get__" and runtime.shield(self._before, func, args, kwargs)
        result = func(*args, **kwargs)
        if name == "__get__" and isinstance(result, torch.Tensor):
            told = runtime.shield(self._before, func, args, kwargs)
        if told:
            runtime.shield(runtime.emit, TorchReturn(*runtime.steps.stamp(), result))
        return result

    def _before(self, func: Callable[..., Any], args: Any, kwargs: Any) -> bool:
        runtime = self.runtime
        root, module = runtime.calls.innermost()
        if (root is None and self.calls_left <= 0) or in_backward() or is_being_traced():
            return False
        self.calls_left -= root is None
        grad_enabled, in_function = torch.is_grad_enabled(), False
        if not grad_enabled and in_function_forward():
            grad_enabled = _is_checkpointing()
            in_function = not grad_enabled
        step, micro, mode = runtime.steps.stamp()
        event = TorchCall(step, micro, mode, func, args, kwargs, grad_enabled, root, module, in_function)
        runtime.emit(event)  # type: ignore[arg-type]
        return True


class TapeLens(Lens):
    detail = Detail.TAPE

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._watcher = _Watcher(runtime)
        self._watches_dynamo = False
        self._open = False
        """A training call has returned, and backward is still to come."""
        self._overruns = 0

    def allows(self, root: Root) -> bool:
        return allows_function_modes(root)

    def enter(self, mode: Mode, wanted: bool) -> None:
        if mode is not Mode.REPLAY:
            self._switch(wanted and mode is Mode.TRAIN)

    def leave(self, mode: Mode, failed: bool) -> None:
        if mode is Mode.REPLAY:
            return
        if mode is Mode.TRAIN and not self._open:
            self._open, self._watcher.calls_left = True, _MOST_CALLS
        heard = self._runtime.dispatcher.subscribers(TorchCall.handler, Mode.TRAIN)
        has_room = self._watcher.calls_left > 0 and self._overruns < _MOST_OVERRUNS
        self._switch(bool(self._open and heard and has_room and not failed))

    def _switch(self, on: bool) -> None:
        if on and not self._watches_dynamo and DYNAMO in sys.modules:
            self._watches_dynamo = True
            with contextlib.suppress(Unavailable):  # that costs one more compilation, and changes no result
                observe(self._runtime, *ENTER_COMPILED_CODE.place(), self._before_compiled_code)
        self._watcher.switch(on, beneath=True)

    def _before_compiled_code(self, callback: Any) -> None:
        """Dynamo guards on the function modes that are on, so the code would be compiled twice."""
        calls = self._runtime.calls
        if callback is not None and not in_backward():
            for lens in [self] if calls.stack else calls.lenses:
                if lens.detail is not Detail.OPERATORS or not COMPILES_UNDER_MODES:
                    lens.close()

    def before_backward(self) -> None:
        if self._open:
            self._overruns = self._overruns + 1 if self._watcher.calls_left <= 0 else 0
        self._open, self._watcher.calls_left = False, 0

    def close(self) -> None:
        if not self._runtime.replaying:
            self._switch(False)


def install(runtime: Runtime) -> None:
    if any(isinstance(lens, TapeLens) for lens in runtime.calls.lenses):
        return
    with runtime.needed_for(TorchCall, TorchReturn):
        require_function_modes()
        lens = TapeLens(runtime)
        runtime.calls.lenses.append(lens)
        runtime.on_stop(lens.close)
        # Run as a function of the mode, backward would leave it on for all that precedes the update.
        observe(runtime, torch.Tensor, "backward", lambda *args, **kwargs: lens.close())
