"""Counts the backward passes that add to the gradients of an optimizer which has never stepped."""

from __future__ import annotations

from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from hyperhooks._torch.tensors import version_of
from hyperhooks.capture.models import ModelRecords
from hyperhooks.events import RunState
from hyperhooks.events.optimizers import gradient_of, trained_by
from hyperhooks.sampling import spread
from hyperhooks.tensors.unwrap import local
from hyperhooks.trace import Optimizer

_MOST_TENSORS = 16


def _versions(tensors: list[Tensor]) -> list[int | None]:
    """Of their gradients. These tell that backward has added to them, with no wait for the device."""
    return [
        None if gradient is None else version_of(local(gradient)) for gradient in map(gradient_of, tensors)
    ]


class IdleOptimizers:
    def __init__(self, models: ModelRecords) -> None:
        self._models = models
        self._chosen: WeakKeyDictionary[torch.optim.Optimizer, list[Tensor]] = WeakKeyDictionary()
        self._before: list[tuple[Optimizer, list[Tensor], list[int | None]]] = []

    def before_backward(self, run: RunState, is_audited: bool) -> None:
        self._before = []
        if is_audited:
            self._chosen.clear()
        for optimizer, facts in list(run.optimizers.items()):
            if facts.updates:
                continue
            if optimizer not in self._chosen:
                trainable = [tensor for tensor in trained_by(optimizer) if tensor.requires_grad]
                self._chosen[optimizer] = spread(trainable, _MOST_TENSORS)
            tensors = self._chosen[optimizer]
            self._before.append((self._models.optimizer_of(optimizer, run), tensors, _versions(tensors)))

    def after_backward(self) -> bool:
        """True if one of them is due for a look: after 1, 2, 4, 8 and so on such passes."""
        is_due, before, self._before = False, self._before, []
        for record, tensors, versions in before:
            if _versions(tensors) != versions:
                record.idle_passes += 1
                record.cleared_passes += all(version is None for version in versions)
                is_due |= record.idle_passes.bit_count() == 1
        return is_due
