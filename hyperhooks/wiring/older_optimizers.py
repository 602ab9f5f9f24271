"""Finds the optimizers that were made before an `attach` that names none."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from torch.optim import Optimizer

from hyperhooks.config import Rule
from hyperhooks.objects import attributes
from hyperhooks.runtime.holdings import inner_optimizer
from hyperhooks.runtime.patching import observe
from hyperhooks.runtime.variables import instances_in_scope

if TYPE_CHECKING:
    from hyperhooks.runtime.core import Runtime

_NEEDS_EVERY_OPTIMIZER = "param-not-in-optimizer"
_REASON = (
    "an optimizer that was made before `attach` is out of sight of the script's variables, and so may "
    "others be. Pass them all to `attach`"
)


class OlderOptimizers:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._expected: WeakSet[Optimizer] = WeakSet(runtime.run.optimizers)
        self._missed_one = False
        observe(runtime, Optimizer, "__init__", lambda made, /, *_, **__: self._expected.add(made))
        # A loop clears an optimizer's gradients long before a late or rare step.
        observe(runtime, Optimizer, "zero_grad", self._clearing)
        runtime.steps.before_first_step.append(self._look_for_surprises)

    def find(self) -> list[Optimizer]:
        """Those in reach of the running code's variables that hold watched parameters."""
        made = [item for item in instances_in_scope((Optimizer,)) if "param_groups" in attributes(item)]
        found = list(map(inner_optimizer, made))
        self._expected.update(found)
        return list(filter(self._runtime.updates.concerns_us, found))

    def _clearing(self, optimizer: Optimizer, /, *_: Any, **__: Any) -> None:
        updates, optimizer = self._runtime.updates, inner_optimizer(optimizer)
        if optimizer not in self._runtime.run.optimizers and updates.concerns_us(optimizer):
            updates.register(optimizer)

    def _look_for_surprises(self) -> None:
        """If the search has missed one, a parameter that seems to be in no optimizer may be in another."""
        runtime, collector = self._runtime, self._runtime.collector
        surprises = (
            optimizer not in self._expected
            and id(optimizer) not in runtime.given_optimizers
            and not facts.inner
            for optimizer, facts in list(runtime.run.optimizers.items())
        )
        has_check = any(check.name == _NEEDS_EVERY_OPTIMIZER for check in collector.checks)
        if has_check and not self._missed_one and any(surprises):
            self._missed_one = True
            collector.triage.rules.insert(0, Rule(code=_NEEDS_EVERY_OPTIMIZER, severity="info"))
            collector.ledger.abandon(_NEEDS_EVERY_OPTIMIZER, _REASON)
