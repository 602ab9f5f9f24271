"""The one torch function mode. It gives function events on request, and `TorchCall`s for the NaN tape.

Unlike a dispatch mode it changes no bit. On an ordinary step it is on only between a model's return and
backward, and so costs by the length of the loss code alone.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.overrides import TorchFunctionMode

from hyperhooks._torch.autograd import in_backward, in_function_forward, is_checkpointing
from hyperhooks._torch.modes import (
    function_modes,
    insists_on_bottom,
    require_function_modes,
    set_function_modes,
)
from hyperhooks._torch.tracing import (
    frame_callback,
    is_being_traced,
    is_compiling,
    transparent,
)
from hyperhooks.events import Detail, FunctionCall, FunctionReturn, Mode, Root
from hyperhooks.events.operators import TorchCall, TorchReturn
from hyperhooks.runtime.lens import Lens
from hyperhooks.runtime.patching import observe

if TYPE_CHECKING:
    from hyperhooks.runtime.core import Runtime

_QUERIES = frozenset({"size", "dim", "stride", "numel", "is_contiguous", "is_floating_point", "__len__"})
_QUERIES |= {"is_complex", "get_device"}  # DataParallel asks these of every weight
_MOST_TAPED_CALLS = 256
"""Outside models, in one micro-batch. More is no loss code, but a model that is not called as a module."""
_MOST_OVERRUNS = 8


class FunctionMode(TorchFunctionMode):
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.is_on = False
        self.events_for: Mode | None = None
        """The kind of pass whose function events are wanted."""
        self.tapes = False
        self.taped_calls_left = 0

    def switch(self, on: bool) -> None:
        """It goes beneath the user's modes, which pop whatever is on top when they end."""
        if on == self.is_on:
            return
        stack = function_modes()
        others: list[Any] = [mode for mode in stack if mode is not self]
        # While torch runs a function for the mode, it is off the stack; then a later call removes it.
        self.is_on = on or len(others) == len(stack)
        if on:
            others.insert(bool(others and insists_on_bottom(others[0])), self)
        set_function_modes(others)

    @transparent
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_compiling():
            return func(*args, **kwargs)
        runtime, name = self.runtime, getattr(func, "__name__", "")
        if name in _QUERIES or runtime.busy or frame_callback() is not None:
            return func(*args, **kwargs)
        # A property changes nothing, so it can be told afterwards, and only if it gave a tensor.
        told = name != "__get__" and runtime.shield(self._before, func, args, kwargs, True)
        result = func(*args, **kwargs)
        if name == "__get__" and isinstance(result, torch.Tensor):
            told = runtime.shield(self._before, func, args, kwargs, False)
        if told:
            runtime.shield(self._after, *told, result)
        return result

    def _before(
        self, func: Any, args: Any, kwargs: Any, announce: bool
    ) -> tuple[FunctionCall | None, bool] | None:
        runtime, mode = self.runtime, self.events_for
        if is_being_traced():
            return None
        root, module = runtime.calls.innermost()
        grad_enabled, call = torch.is_grad_enabled(), None
        if mode is not None and runtime.replaying == (mode is Mode.REPLAY):
            call = FunctionCall(*runtime.steps.stamp(mode), func, args, kwargs, root, module, grad_enabled)
            if announce:
                runtime.emit(call)
        if (
            not self.tapes
            or runtime.replaying
            or (root is None and self.taped_calls_left <= 0)
            or in_backward()
        ):
            return (call, False) if call else None
        self.taped_calls_left -= root is None
        in_function = False
        if not grad_enabled and in_function_forward():
            grad_enabled = is_checkpointing()
            in_function = not grad_enabled
        taped = TorchCall(*runtime.steps.stamp(), func, args, kwargs, grad_enabled, root, module, in_function)
        runtime.emit(taped)
        return call, True

    def _after(self, call: FunctionCall | None, taped: bool, result: Any) -> None:
        if call is not None:
            self.runtime.emit(FunctionReturn(call.step, call.micro, call.mode, call, result))
        if taped:
            self.runtime.emit(TorchReturn(*self.runtime.steps.stamp(), result))


class FunctionLens(Lens):
    detail = Detail.FUNCTIONS | Detail.TAPE | Detail.AFTER_BACKWARD

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._mode = FunctionMode(runtime)
        self._outer: list[Mode | None] = []
        self._awaits_backward = self._goes_on_after_backward = False
        self._overruns = 0
        self._has_torch_function = torch.overrides.has_torch_function
        self._hides_itself = False

    def grants(self, root: Root, wanted: Detail) -> Detail:
        may_be_on = not root.compiled or self._runtime.calls.can_avoid_dynamo
        return wanted & self.detail if may_be_on else Detail.NONE

    def enter(self, mode: Mode, granted: Detail) -> None:
        self._outer.append(self._mode.events_for)
        self._mode.events_for = mode if Detail.FUNCTIONS in granted else None
        if mode is not Mode.REPLAY:
            self._mode.tapes = mode is Mode.TRAIN and Detail.TAPE in granted
            self._goes_on_after_backward |= Detail.AFTER_BACKWARD in granted
        self._switch()
        self._hide(self._mode.is_on)

    def leave(self, mode: Mode, failed: bool) -> None:
        self._hide(False)
        outer = self._outer.pop() if self._outer else None
        if mode is not Mode.TRAIN:
            self._mode.events_for = outer
        elif not self._awaits_backward:
            self._awaits_backward, self._mode.taped_calls_left = True, _MOST_TAPED_CALLS
        if mode is not Mode.REPLAY:
            has_room = self._mode.taped_calls_left > 0 and self._overruns < _MOST_OVERRUNS
            is_heard = bool(self._runtime.dispatcher.subscribers[TorchCall.handler, Mode.TRAIN])
            self._mode.tapes = self._awaits_backward and is_heard and has_room
        self.close() if failed and mode is not Mode.REPLAY else self._switch()

    def _switch(self) -> None:
        # Dynamo guards on the function modes that are on, so ours is off from the entry to the exit.
        is_wanted = self._mode.events_for is not None or self._mode.tapes
        self._mode.switch(is_wanted and not self._runtime.calls.in_compiled_code)

    def _hide(self, hide: bool) -> None:
        """Under any mode, attention in eval mode leaves its fused path, which gives other last bits."""
        if hide != self._hides_itself:
            self._hides_itself = hide
            check: Any = self._has_other_overrides if hide else self._has_torch_function
            torch.overrides.has_torch_function = check

    @transparent
    def _has_other_overrides(self, arguments: Any) -> bool:
        stack = function_modes()
        set_function_modes([mode for mode in stack if mode is not self._mode])
        try:
            return self._has_torch_function(arguments)
        finally:
            set_function_modes(stack)

    def at_edge(self) -> None:
        self._switch()
        self._hide(self._mode.is_on and bool(self._outer))

    @contextlib.contextmanager
    def on_this_thread(self) -> Iterator[None]:
        set_function_modes([self._mode] * self._mode.is_on + function_modes())
        try:
            yield
        finally:
            set_function_modes([mode for mode in function_modes() if mode is not self._mode])

    def before_backward(self) -> None:
        if self._awaits_backward:
            self._overruns = self._overruns + 1 if self._mode.taped_calls_left <= 0 else 0
        self._awaits_backward, self._mode.taped_calls_left, self._mode.events_for = False, 0, None

    def after_backward(self) -> None:
        self._mode.events_for = Mode.TRAIN if self._goes_on_after_backward else None
        self._mode.tapes = self._goes_on_after_backward = False
        self._switch()

    def close(self) -> None:
        self._mode.events_for = None
        self._mode.tapes &= self._runtime.replaying
        self._hide(False)
        self._switch()


def install(runtime: Runtime) -> None:
    with runtime.needed_for(FunctionCall, FunctionReturn, TorchCall, TorchReturn):
        require_function_modes()
        lens = FunctionLens(runtime)
        runtime.calls.lenses.append(lens)
        runtime.on_stop(lens.close)
        # Run as a function of the mode, backward would leave it on for all that precedes the update.
        observe(runtime, torch.Tensor, "backward", lambda *args, **kwargs: lens.close())
