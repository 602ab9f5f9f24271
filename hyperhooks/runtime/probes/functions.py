"""Shows hooks the torch functions that a pass calls, through a torch function mode."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from hyperhooks._torch.modes import function_modes, require_function_modes
from hyperhooks._torch.tracing import frame_callback, is_being_traced, is_compiling, transparent
from hyperhooks.events import Detail, FunctionCall, FunctionReturn, Mode, Root
from hyperhooks.runtime.lens import Lens, OwnFunctionMode, allows_function_modes

if TYPE_CHECKING:
    from hyperhooks.runtime.core import Runtime

_QUERIES = frozenset(
    {"__get__", "size", "dim", "stride", "numel", "is_contiguous", "is_floating_point", "__len__"}
)


class _Watcher(OwnFunctionMode):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__()
        self.runtime = runtime
        self.mode: Mode | None = None

    @transparent
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        runtime = self.runtime
        if is_compiling() or self.mode is None or runtime.busy or frame_callback() is not None:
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
        self._outer: list[Mode | None] = []

    def allows(self, root: Root) -> bool:
        return allows_function_modes(root)

    def enter(self, mode: Mode, wanted: bool) -> None:
        self._outer.append(self._watcher.mode)
        self._switch(mode if wanted else None)

    def leave(self, mode: Mode, failed: bool) -> None:
        outer = self._outer.pop() if self._outer else None
        # A mode of the user's own is popped blindly, so ours may outlast the call only if it is alone.
        lasting = self._watcher.mode if mode is Mode.TRAIN else outer
        alone = lasting is None or all(isinstance(other, OwnFunctionMode) for other in function_modes())
        self._switch(lasting if (alone and not failed) or mode is Mode.REPLAY else None)

    def close(self) -> None:
        self._switch(None)

    def before_backward(self) -> None:
        self._watcher.mode = None

    def _switch(self, mode: Mode | None) -> None:
        self._watcher.mode = mode
        self._watcher.switch(mode is not None)


def install(runtime: Runtime) -> None:
    with runtime.needed_for(FunctionCall, FunctionReturn):
        require_function_modes()
        lens = FunctionLens(runtime)
        runtime.calls.lenses.append(lens)
        runtime.on_stop(lens.close)
