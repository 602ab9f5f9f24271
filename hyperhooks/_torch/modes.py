"""torch's stacks of function modes and dispatch modes, and the guards that turn them off."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from hyperhooks._torch.lookup import Name, Unavailable, function, is_available, query, require

_count_functions = query("torch._C._len_torch_function_stack")
_pop_function = function("torch._C._pop_torch_function_stack")
_push_function = function("torch._C._push_on_torch_function_stack")
_function_mode_at = function("torch._C._get_function_stack_at")
_count_dispatch = query("torch._C._len_torch_dispatch_stack")
_pop_dispatch = function("torch._C._pop_torch_dispatch_stack")
_push_dispatch = function("torch._C._push_on_torch_dispatch_stack")
_DEVICE_MODE = Name("torch.utils._device.DeviceContext")
_dispatch_mode = function("torch.utils._python_dispatch.TorchDispatchMode")

# Where torch cannot tell, a mode is taken to be on, which only costs time.
has_function_modes = _count_functions if is_available(_count_functions) else lambda: True
has_dispatch_modes = _count_dispatch if is_available(_count_dispatch) else lambda: True
function_modes_apply = query("torch._C._is_torch_function_mode_enabled", lambda: False)
"""One is on, and no guard has turned it off."""
has_any_autocast = query("torch._C._is_any_autocast_enabled", lambda: True)

# Without one of these guards, the user's modes and subclasses see our operators. No value changes.
_no_subclass_functions = function("torch._C.DisableTorchFunctionSubclass", contextlib.nullcontext)
no_function_modes = function("torch._C.DisableTorchFunction", _no_subclass_functions)
no_transforms = function("torch._C._DisableFuncTorch", contextlib.nullcontext)
no_autocast = function("torch._C._DisableAutocast", contextlib.nullcontext)
with_function_modes = function("torch._C._EnableTorchFunction", contextlib.nullcontext)
_no_dispatch = function("torch._C._DisableTorchDispatch")
dispatch_modes_set_aside = function("torch.utils._python_dispatch._disable_current_modes", _no_dispatch)
"""Unlike under `no_dispatch`, tensor subclasses still work, and new modes can be entered."""
no_dispatch = _no_dispatch if is_available(_no_dispatch) else dispatch_modes_set_aside


def require_function_modes() -> None:
    require(_count_functions, _pop_function, _push_function, _function_mode_at)


def function_modes() -> list[Any]:
    """Those that are on, from the bottom up."""
    return [_function_mode_at(index) for index in range(_count_functions())]


def set_function_modes(modes: list[Any]) -> None:
    for _ in range(_count_functions()):
        _pop_function()
    for mode in modes:
        _push_function(mode)


def insists_on_bottom(mode: Any) -> bool:
    """The mode of `torch.set_default_device` does, once it is entered."""
    try:
        return isinstance(mode, _DEVICE_MODE.get()) and hasattr(mode, "old_device")
    except Unavailable:
        return hasattr(mode, "old_device")


def require_dispatch_modes() -> None:
    require(_count_dispatch, _pop_dispatch, _push_dispatch, _dispatch_mode)


if TYPE_CHECKING:
    from torch.utils._python_dispatch import TorchDispatchMode
else:
    TorchDispatchMode = _dispatch_mode if is_available(_dispatch_mode) else object


COMPILES_UNDER_MODES = hasattr(TorchDispatchMode, "ignore_compile_internals")
"""Under a dispatch mode, torch 2.8 compiles anew on every call."""


class PassiveMode(TorchDispatchMode):
    """A dispatch mode under which compiled code is still compiled, and runs as it would have."""

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # `never_compiled` does that, without a wrapper on every call

    def switch(self, on: bool) -> None:
        """It goes beneath the user's own modes, which pop whatever is on top when they end."""
        stack = [_pop_dispatch(None) for _ in range(_count_dispatch())]
        for mode in [self] * on + [mode for mode in reversed(stack) if mode is not self]:
            _push_dispatch(mode)

    @contextlib.contextmanager
    def on(self) -> Iterator[None]:
        require_dispatch_modes()
        self.switch(True)
        try:
            yield
        finally:
            self.switch(False)
