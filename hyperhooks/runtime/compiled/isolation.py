"""The surroundings in which a graph can be recomputed without the run noticing."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from hyperhooks._torch.modes import (
    dispatch_modes_set_aside,
    function_modes,
    no_function_modes,
    set_function_modes,
)
from hyperhooks._torch.operators import schema_of
from hyperhooks.events.compiled import Recomputation
from hyperhooks.runtime.compiled.program import CannotRecompute
from hyperhooks.tensors.autocast import autocast_restored
from hyperhooks.tensors.random_state import random_state
from hyperhooks.tensors.sandbox import Sandbox

_RATES = ("dropout_p", "dropout")


class EarlySandbox(Sandbox):
    """For running before the real call, so that a write cannot be left out as having happened."""

    def __init__(self, recomputation: Recomputation) -> None:
        super().__init__()
        self._recomputation, self._generators = recomputation, recomputation.generators

    @contextlib.contextmanager
    def on(self) -> Iterator[None]:
        with super().on():
            self.share(probe := torch.zeros(1, device="cpu"))
            try:
                probe.zero_()
            except CannotRecompute:
                pass
            else:  # a guard has turned dispatch modes off, and the run's generator would be drawn from
                raise CannotRecompute("compiled code cannot be recomputed where dispatch modes are off")
            yield

    def generator(self, device: torch.device) -> torch.Generator:
        """It starts as a copy of the global one, and so mostly draws what eager code would."""
        if device not in self._generators:
            super().generator(device).set_state(random_state(device))
        return super().generator(device)

    def _unshared(self, value: Any, name: str) -> Any:
        if self.is_shared(value) and not name.startswith("running_"):
            raise CannotRecompute("compiled code is not seen past a write to a tensor from outside it")
        return super()._unshared(value, name)

    def _draw(self, operator: Any, name: str, arguments: dict[str, Any]) -> Any:
        # Attention counts as random even with no dropout.
        rates = [item.name for item in schema_of(operator).arguments if item.name in _RATES]
        self._recomputation.has_drawn |= not rates or bool(arguments.get(rates[0]))
        arguments.pop("generator", None)
        return super()._draw(operator, name, arguments)


def _unpack(kept: Tensor | None) -> Tensor:
    if kept is None:
        raise RuntimeError("a tensor that hyperhooks recomputed has no backward")
    return kept


@contextlib.contextmanager
def isolated(recomputation: Recomputation) -> Iterator[None]:
    """None of the user's modes is on, autograd keeps no activation, and all is put back at the end."""

    def pack(tensor: Tensor) -> Tensor | None:
        if not recomputation.saves_up_to:
            return None
        with no_function_modes(), dispatch_modes_set_aside():
            return tensor.detach() if tensor.numel() <= recomputation.saves_up_to else None

    modes = function_modes()
    set_function_modes([])
    try:
        with (
            dispatch_modes_set_aside(),
            torch.set_grad_enabled(torch.is_grad_enabled()),
            autocast_restored(),
            torch.autograd.graph.saved_tensors_hooks(pack, _unpack),
        ):
            # The cache would keep casts of the weights, and hand them to the real pass.
            torch.set_autocast_cache_enabled(False)
            yield
    finally:
        set_function_modes(modes)
