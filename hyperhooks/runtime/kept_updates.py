"""An update that a library such as DeepSpeed makes, or skips, with the gradients that it keeps."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from hyperhooks.events import GradientNorms
from hyperhooks.events.keepers import Keeper
from hyperhooks.runtime.updates import Updates
from hyperhooks.tensors.norms import Norms


def _as_norms(total: Tensor | float) -> GradientNorms:
    if not isinstance(total, Tensor):
        return GradientNorms((), lambda: (np.array([total], float), None, None), on_host=True)
    copy = Norms([], [total])
    return GradientNorms((), lambda: (np.array(copy.result()[1]), None, None), on_host=copy.on_host)


class KeptUpdate(NamedTuple):
    keeper: Keeper
    optimizer: Optimizer
    norms: GradientNorms
    announced: bool


def before_kept_update(updates: Updates, keepers: Sequence[Keeper]) -> list[KeptUpdate]:
    """A library is about to unscale and clip the gradients that it keeps, and to apply or skip them."""
    found = ((keeper, keeper.optimizer()) for keeper in keepers)
    pairs = [(keeper, item) for keeper, item in found if item is not None and updates.concerns_us(item)]
    pending = []
    with contextlib.ExitStack() as stack:
        for keeper, _ in pairs:
            stack.enter_context(keeper.final_gradients())
        if pairs and updates.norms is not None:
            updates.measure_all()
        for keeper, optimizer in pairs:
            norms = updates.prepare(optimizer)
            overflows = norms.readable and not norms.finite and norms.loss_scale is not None
            if not overflows:
                updates.announce(optimizer, applies_gradients=False)
            pending.append(KeptUpdate(keeper, optimizer, norms, not overflows))
    updates.in_library |= bool(pending)
    return pending


def after_kept_update(updates: Updates, pending: list[KeptUpdate], result: Any) -> None:
    updates.in_library = False
    for keeper, optimizer, norms, announced in pending:
        applied, overall = keeper.outcome(result)
        if not applied:
            overall = math.inf if norms.finite else None  # another rank has the bad gradient
        if overall is not None:
            norms.overall = _as_norms(overall)
        if not applied:
            updates.skipped(optimizer, norms)
            continue
        if not announced:
            updates.announce(optimizer, applies_gradients=False)
        updates.after_update(optimizer)
