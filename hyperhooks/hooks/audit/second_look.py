"""Runs a call once more, for a look inside where the real one allows none, as under `torch.compile`."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hyperhooks.collector.context import Context
from hyperhooks.events import Hook, RootCall, RunState
from hyperhooks.events.model import unwrap


class CannotRepeatError(Exception):
    """Says why, in words fit for a skipped check."""


def copied(value: Any, depth: int = 3) -> Any:
    """A copy for the second call to change as it likes. Other objects, such as a cache, cannot be shared."""
    if type(value) is Tensor:
        return value.detach().clone().requires_grad_(value.requires_grad)
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if depth and type(value) in (tuple, list):
        return type(value)(copied(item, depth - 1) for item in value)
    if depth and isinstance(value, Mapping):
        items = {key: copied(item, depth - 1) for key, item in value.items()}
        with contextlib.suppress(Exception):  # not every mapping can be made from a dict
            return type(value)(items)  # type: ignore[call-arg]
    raise CannotRepeatError(f"a call with a {type(value).__name__} cannot be repeated safely")


def require_one_rank(run: RunState) -> None:
    if run.world_size > 1:
        raise CannotRepeatError("a call that one rank repeats could start a collective")


def repeat(event: RootCall, args: Any, kwargs: Any, listener: Hook, context: Context) -> Any:
    """The output of an eager call that leaves no trace. The arguments have to be `copied`."""
    require_one_rank(context.run)
    with context.replay(listener), torch.set_grad_enabled(event.call.grad_enabled):
        try:
            return unwrap(event.module)(*args, **kwargs)
        except Exception as error:
            raise CannotRepeatError(f"repeating the call raised {type(error).__name__}") from None
