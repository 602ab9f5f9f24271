"""Staying out of what Dynamo, fx, TorchScript and functorch record."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from hyperhooks._torch.lookup import Name, Unavailable, declare, function, query

Function = TypeVar("Function", bound=Callable[..., Any])

_FRAMES = "torch._C._dynamo.eval_frame"
_ACTION = Name(f"{_FRAMES}._FrameAction")
_STRATEGY = Name(f"{_FRAMES}._FrameExecStrategy")
_SET_STRATEGY = Name(f"{_FRAMES}.set_code_exec_strategy")
DYNAMO = "torch._dynamo.eval_frame"
ENTER_COMPILED_CODE = Name(f"{DYNAMO}._maybe_set_eval_frame")


def skip_frames(skipped: Callable[..., Any], below: str) -> None:
    action = _ACTION.get()
    try:
        _SET_STRATEGY.get()(skipped.__code__, _STRATEGY.get()(action.SKIP, getattr(action, below)))
    except (AttributeError, TypeError):
        raise Unavailable(_SET_STRATEGY.path) from None


def _skipping(skipped: Function, below: str) -> Function:
    try:
        skip_frames(skipped, below)
    except Unavailable:
        return skipped  # the runtime then stands down before anything is compiled
    return skipped


def transparent(skipped: Function) -> Function:
    """Dynamo starts no graph at this function, and treats what it calls as if it were not there."""
    return _skipping(skipped, "DEFAULT")


def never_compiled(skipped: Function) -> Function:
    """Dynamo leaves this function and all it calls alone. Unlike `compiler.disable`, it breaks no graph."""
    return _skipping(skipped, "SKIP")


_is_compiling = torch.compiler.is_compiling


@never_compiled
def is_compiling() -> bool:
    """As `torch.compiler.is_compiling`, which makes Dynamo compile frames that it would have skipped."""
    return _is_compiling()


@never_compiled
def is_dynamo_tracing() -> bool:
    """The cheapest question, for code that every module call runs. It does not tell of `torch.export`."""
    return False


_AS_DYNAMO_SEES_IT = declare("torch._torchdynamo_inline").rpartition(".")[2]
setattr(is_compiling, _AS_DYNAMO_SEES_IT, lambda: True)
setattr(is_dynamo_tracing, _AS_DYNAMO_SEES_IT, lambda: True)

frame_callback = query(f"{_FRAMES}.get_eval_frame_callback", lambda: None)
"""Not None between the graphs of a compiled region."""

_transform_level = query("torch._C._functorch.maybe_current_level", lambda: None)
current_transform = query("torch._C._functorch.peek_interpreter_stack", _transform_level)
"""Not None inside `vmap`, `grad` and the like."""

_FX = "torch.fx._symbolic_trace"
_FX_FLAG = Name(f"{_FX}._is_fx_tracing_flag")  # all that torch 2.8 has


def _read_fx_flag() -> bool:
    try:
        return bool(_FX_FLAG.get())
    except Unavailable:
        return False  # fx takes over `Module.__call__` while it traces, so few probes are reached at all


_is_fx_tracing = query(f"{_FX}.is_fx_symbolic_tracing", _read_fx_flag)
_is_jit_tracing = query("torch.jit.is_tracing", lambda: False)  # TorchScript is on its way out of torch
is_transform_tensor = function("torch._C._functorch.is_functorch_wrapped_tensor", lambda tensor: False)


def is_being_traced() -> bool:
    """Whether torch is recording or transforming the code, so that its tensors must not be touched."""
    return bool(_is_jit_tracing() or current_transform() is not None or _is_fx_tracing() or is_capturing())


def is_capturing() -> bool:
    """Whether what runs now goes into a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
