"""Knows each optimizer's schedulers, of which the optimizer itself knows nothing."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from hyperhooks.hooks.state.snapshots import Schedule, schedule_of


class Schedulers:
    def __init__(self) -> None:
        self._known: list[weakref.ref[Any]] = []

    def add(self, scheduler: Any) -> None:
        self._known = [*(known for known in self._known if known()), weakref.ref(scheduler)]

    def find_older(self, optimizers: Iterable[Optimizer]) -> None:
        """Search the heap, if one was made before hyperhooks was attached."""
        if any("initial_lr" in own.param_groups[0] and self.read(own) is None for own in optimizers):
            # type(), since isinstance() wakes lazy proxies.
            found = (item for item in gc.get_objects() if issubclass(type(item), LRScheduler))
            self._known = [weakref.ref(item) for item in found if "base_lrs" in vars(item)]

    def read(self, optimizer: Optimizer) -> Schedule | None:
        def steers(scheduler: Any) -> bool:
            own = vars(scheduler).get("optimizer")
            return own is optimizer or getattr(own, "optimizer", None) is optimizer  # Accelerate's wrapper

        return schedule_of(
            [scheduler for known in self._known if (scheduler := known()) and steers(scheduler)]
        )
