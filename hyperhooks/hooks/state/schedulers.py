"""Knows each optimizer's schedulers, of which the optimizer itself knows nothing."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from hyperhooks.events.state import Search
from hyperhooks.hooks.state.snapshots import Schedule, schedule_of


class Schedulers:
    def __init__(self, search: Search) -> None:
        self.out_of_sight: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        """The optimizers that show signs of a scheduler which could not be found."""
        self._search = search
        self._known: list[weakref.ref[Any]] = []

    def add(self, scheduler: Any) -> None:
        self._known = [*(known for known in self._known if known()), weakref.ref(scheduler)]

    def find_older(self, optimizers: Sequence[Optimizer]) -> None:
        """Search the script's variables, if one was made before hyperhooks was attached."""
        if any(map(self._lacks_one, optimizers)):
            known = {id(reference()) for reference in self._known}
            for found in self._search((LRScheduler,)):
                if id(found) not in known and "base_lrs" in vars(found):
                    self.add(found)
            self.out_of_sight.update(filter(self._lacks_one, optimizers))

    def _lacks_one(self, optimizer: Optimizer) -> bool:
        # Every scheduler of torch's leaves this key in the optimizer's groups.
        return "initial_lr" in optimizer.param_groups[0] and self.read(optimizer) is None

    def read(self, optimizer: Optimizer) -> Schedule | None:
        def steers(scheduler: Any) -> bool:
            own = vars(scheduler).get("optimizer")
            return own is optimizer or getattr(own, "optimizer", None) is optimizer  # Accelerate's wrapper

        return schedule_of(
            [scheduler for known in self._known if (scheduler := known()) and steers(scheduler)]
        )
