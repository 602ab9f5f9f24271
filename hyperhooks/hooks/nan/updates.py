"""Tells when the optimizer's update is what ruined a weight.

Reading all weights costs as much as the guard does. So they are read around an update only where there
is reason to; otherwise the next step shows the bad weight, and the optimizer has to show the marks.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from hyperhooks.events import AfterUpdate, BeforeUpdate, Param, RunState
from hyperhooks.events.source import source_line
from hyperhooks.hooks.nan.causes import Cause, Origin
from hyperhooks.hooks.nan.values import count_bad
from hyperhooks.hooks.nonfinite import bad_among
from hyperhooks.tensors import tensor_stats
from hyperhooks.tensors.unwrap import dtype_name, local, unobserved

_FIRST_UPDATES = 2
_DARING = 1e4
"""Rate times gradient norm."""
_SECOND_MOMENTS = ("exp_avg_sq", "square_avg", "sum")


class Ruin(NamedTuple):
    step: int
    origin: Origin
    facts: dict[str, Any]


class Updates:
    def __init__(self, always: bool) -> None:
        self._always = always
        self.last_step: int | None = None
        self._due = _FIRST_UPDATES
        self._before: tuple[set[Param], str | None] | None = None

    def expect_new_optimizer(self) -> None:
        self._due = _FIRST_UPDATES

    def before(self, event: BeforeUpdate, gradient_norm: float) -> None:
        rates = (group.get("lr") for group in event.optimizer.param_groups)
        norm = max(gradient_norm, 1.0)
        daring = any(not abs(rate) * norm < _DARING for rate in rates if isinstance(rate, (int, float)))
        if self._always or daring or self._due > 0:
            self._due -= 1
            self._before = set(bad_among(event.parameters)), source_line()

    def after(self, event: AfterUpdate) -> Ruin | None:
        before, self._before, self.last_step = self._before, None, event.step
        if before is None or event.optimizer is None:
            return None
        ruined = next((param for param in bad_among(event.parameters) if param not in before[0]), None)
        return None if ruined is None else _ruin(event.step, event.optimizer, ruined, before[1])

    def in_hindsight(self, run: RunState) -> Ruin | None:
        """The last update, if a weight is bad and its optimizer shows why."""
        if self.last_step is None:
            return None
        for param in bad_among([param for root in run.roots for param in root.parameters]):
            for optimizer, facts in list(run.optimizers.items()):
                if _marks(optimizer, param.tensor):
                    return _ruin(self.last_step, optimizer, param, facts.source)
        return None


def _ruin(step: int, optimizer: Optimizer, param: Param, source: str | None) -> Ruin:
    origin = Origin(
        Cause.UPDATE, None, param.name, tensor_stats(param.tensor), _marks(optimizer, param.tensor)
    )
    return Ruin(step, origin, {"operator": f"{type(optimizer).__name__}.step", "source": source})


def _marks(optimizer: Optimizer, weight: Any) -> str:
    """What the optimizer's settings and state show of how it could ruin a weight; empty if nothing."""
    groups = [group for group in optimizer.param_groups if any(item is weight for item in group["params"])]
    if not groups:
        return ""
    group, dtype = groups[0], weight.dtype
    for key, value in group.items():
        if key in ("lr", "weight_decay", "eps") and value is not None and not _fits(value, dtype):
            return f"Its {key} is {float(value):g}, which is no finite {dtype_name(dtype)}."
    state = {key: item for key, item in optimizer.state.get(weight, {}).items() if isinstance(item, Tensor)}
    eps = group.get("eps")
    with unobserved():
        if isinstance(eps, (int, float)) and torch.tensor(eps, dtype=dtype, device="cpu") == 0:
            for key in _SECOND_MOMENTS:
                if key in state and bool(((local(state[key]) == 0) & ~local(weight).isfinite()).any()):
                    return f"It divides by 0: {key} has zeros, and eps = {eps:g} is 0 in {dtype_name(dtype)}."
    bad = [key for key, tensor in state.items() if any(count_bad(tensor))]
    return f"Its state {bad[0]} is non-finite too." if bad else ""


def _fits(number: Any, dtype: torch.dtype) -> bool:
    if not (isinstance(number, (int, float, Tensor)) and dtype.is_floating_point):
        return True
    return abs(float(number)) <= torch.finfo(dtype).max
