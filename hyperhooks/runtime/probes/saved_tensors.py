"""Follows saved-tensor hooks, on a torch whose saved tensors do not say whether they have one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch.autograd.graph import saved_tensors_hooks

from hyperhooks._torch import autograd
from hyperhooks._torch.lookup import is_available
from hyperhooks.runtime.patching import observe

if TYPE_CHECKING:
    from hyperhooks.runtime.core import Runtime


def install(runtime: Runtime) -> None:
    if autograd.SHOWS_UNPACK_HOOKS or not is_available(autograd.next_node_number):
        return
    hooked = autograd.HOOKED_NODES

    def enter(*_: Any) -> None:
        hooked.depth += not autograd.in_backward()

    def leave(*_: Any) -> None:
        if not autograd.in_backward():
            hooked.depth, hooked.end = max(hooked.depth - 1, 0), autograd.next_node_number()

    observe(runtime, saved_tensors_hooks, "__enter__", enter)
    observe(runtime, saved_tensors_hooks, "__exit__", leave)
    hooked.followed, hooked.depth = True, 0
    runtime.on_stop(lambda: setattr(hooked, "followed", False))
