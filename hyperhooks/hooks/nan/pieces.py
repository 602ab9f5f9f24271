"""Checkpoints each piece of a compiled graph. Unfused, all its activations might not fit at once."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from hyperhooks.events.graphs import Values
from hyperhooks.hooks.nan.fused import FusingSandbox
from hyperhooks.tensors.autocast import autocast_as, autocast_restored, autocast_state


class Piece:
    """Runs some steps with nothing saved, and once more when backward first needs what they would save."""

    def __init__(
        self,
        steps: Callable[[Values], Values],
        sandbox: FusingSandbox,
        hold: Callable[[Tensor], Tensor],
        copy: Callable[[Tensor], Tensor],
    ) -> None:
        self._steps, self._sandbox, self._hold, self._copy = steps, sandbox, hold, copy
        self._start = sandbox.state(), torch.is_grad_enabled(), autocast_state()
        self._given: Values = {}
        self._saved: list[Tensor] = []

    def run(self, given: Values) -> Values:
        self._given = {key: self._as_now(item) for key, item in given.items()}
        numbers = itertools.count()
        with saved_tensors_hooks(lambda tensor: next(numbers), self._unpack):
            return self._steps(given)

    def _as_now(self, item: Any) -> Any:
        """The steps may write to it, unless it is the run's own."""
        if not isinstance(item, Tensor):
            return item
        values = item.detach() if self._sandbox.is_shared(item) else self._hold(self._copy(item.detach()))
        return values.requires_grad_(item.requires_grad)

    def _unpack(self, number: int) -> Tensor:
        if not self._saved:
            self._run_again()
        return self._saved[number]

    def _run_again(self) -> None:
        (random_state, grad_enabled, autocast), saved, hold = self._start, self._saved, self._hold
        with autocast_restored(), self._sandbox.back_at(random_state), torch.enable_grad():
            given = {key: self._writable(item) for key, item in self._given.items()}
            self._given = {}
            saving = saved_tensors_hooks(lambda tensor: saved.append(hold(tensor)), lambda nothing: nothing)
            with torch.set_grad_enabled(grad_enabled), autocast_as(autocast), saving:
                self._steps(given)

    def _writable(self, item: Any) -> Any:
        """Autograd lets nothing write to a leaf."""
        is_own_leaf = isinstance(item, Tensor) and item.requires_grad and not self._sandbox.is_shared(item)
        return self._copy(item) if is_own_leaf else item
