"""Shows hooks the torch functions that a pass calls, through a torch function mode."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch.compiler import is_compiling
from torch.overrides import TorchFunctionMode

from hyperhooks.events import Detail, FunctionCall, FunctionReturn, Mode, Root
from hyperhooks.runtime.lens import Lens
from hyperhooks.runtime.patching import is_being_traced, transparent

if TYPE_CHECKING:
    from hyperhooks.runtime.core import Runtime

_QUERIES = frozenset(
    {"__get__", "size", "dim", "stride", "numel", "is_contiguous", "is_floating_point", "__len__"}
)


class _Watcher(TorchFunctionMode):
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.mode: Mode | None = None

    @transparent
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        runtime = self.runtime
        if is_compiling() or self.mode is None or runtime.busy or get_eval_frame_callback() is not None:
            return func(*args, **kwargs)
        if getattr(func, "__name__", "") in _QUERIES:
            return func(*args, **kwargs)
        event = runtime.shield(self._before, self.mode, func, args, kwargs)
        result = func(*args, **kwargs)
        if event is not None:
            runtime.shield(runtime.emit, FunctionReturn(event.step, event.micro, event.mode, event, result))
        return result

    def _before(self, mode: Mode, func: Callable[..., Any], args: Any, kwargs: Any) -> FunctionCall | None:
        runtime = self.runtime
        if runtime.replaying != (mode is Mode.REPLAY) or is_being_traced():
            return None
        root, name = runtime.calls.innermost()
        event = FunctionCall(
            *runtime.steps.stamp(mode), func, args, kwargs, root, name, torch.is_grad_enabled()
        )
        runtime.emit(event)
        return event if runtime.dispatcher.subscribers(FunctionReturn.handler, mode) else None


class FunctionLens(Lens):
    """On from a training call until backward, so that the loss code is seen too."""

    detail = Detail.FUNCTIONS

    def __init__(self, runtime: Runtime) -> None:
        self._watcher = _Watcher(runtime)
        self._pushed = False
        self._outer: list[Mode | None] = []

    def allows(self, root: Root) -> bool:
        # Any function mode turns off attention's fused path for evaluation, which gives other last bits.
        attention = (
            module for _, module in root.named_modules() if isinstance(module, torch.nn.MultiheadAttention)
        )
        return not root.compiled and all(module.training for module in attention)

    def enter(self, mode: Mode, wanted: bool) -> None:
        self._outer.append(self._watcher.mode)
        self._switch(mode if wanted else None)

    def leave(self, mode: Mode, failed: bool) -> None:
        outer = self._outer.pop() if self._outer else None
        # A mode of the user's own is popped blindly, so ours may outlast the call only if it is alone.
        alone = torch._C._len_torch_function_stack() == self._pushed
        lasting = self._watcher.mode if mode is Mode.TRAIN else outer
        self._switch(lasting if (alone and not failed) or mode is Mode.REPLAY else None)

    def close(self) -> None:
        self._switch(None)

    def before_backward(self) -> None:
        self._watcher.mode = None

    def _switch(self, mode: Mode | None) -> None:
        self._watcher.mode = mode
        if mode is not None and not self._pushed:
            torch._C._push_on_torch_function_stack(self._watcher)
            self._pushed = True
        elif mode is None and self._pushed:
            # While torch runs a function for the mode, it is off the stack; then a later call removes it.
            stack = [
                torch._C._pop_torch_function_stack() for _ in range(torch._C._len_torch_function_stack())
            ]
            for other in reversed(stack):
                if other is self._watcher:
                    self._pushed = False
                else:
                    torch._C._push_on_torch_function_stack(other)


def install(runtime: Runtime) -> None:
    lens = FunctionLens(runtime)
    runtime.calls.lenses.append(lens)
    runtime.on_stop(lens.close)
