"""A lens is a torch mode that is on only for the passes in which a hook wants to see through it."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from hyperhooks._torch.modes import function_modes, insists_on_bottom, set_function_modes
from hyperhooks.events import Detail, Mode, Root


class OwnFunctionMode(TorchFunctionMode):
    def __init__(self) -> None:
        self.is_on = False

    def switch(self, on: bool, beneath: bool = False) -> None:
        """`beneath` puts it under the user's modes, which pop whatever is on top when they end."""
        if on == self.is_on:
            return
        stack = function_modes()
        others: list[Any] = [mode for mode in stack if mode is not self]
        # While torch runs a function for the mode, it is off the stack; then a later call removes it.
        self.is_on = on or len(others) == len(stack)
        if on:
            others.insert(bool(others and insists_on_bottom(others[0])) if beneath else len(others), self)
        set_function_modes(others)


def allows_function_modes(root: Root) -> bool:
    """Any function mode turns off attention's fused path for evaluation, which gives other last bits."""
    attention = (part for _, part in root.named_modules() if isinstance(part, torch.nn.MultiheadAttention))
    return not root.compiled and all(module.training for module in attention)


class Lens:
    detail: Detail

    def allows(self, root: Root) -> bool:
        """Whether it can be on during a call of this model without changing the result."""
        return True

    def enter(self, mode: Mode, wanted: bool) -> None:
        """The loop calls a model."""

    def leave(self, mode: Mode, failed: bool) -> None:
        """That call is over."""

    def before_backward(self) -> None:
        """The autograd engine is about to take over the modes that are on now."""

    def after_backward(self) -> None:
        self.close()

    def close(self) -> None:
        """Come off: the pass is over, or code is about to run that must not be seen through a mode."""
