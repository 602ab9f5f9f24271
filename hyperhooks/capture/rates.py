"""Keeps each optimizer's `Rates`, and hands them to the runner ever more rarely."""

from __future__ import annotations

from weakref import WeakKeyDictionary

from torch.optim import Optimizer

from hyperhooks.capture.models import ModelRecords
from hyperhooks.collector.context import Context
from hyperhooks.events import AfterUpdate, Event, Hook, StepEnd
from hyperhooks.events.optimizers import rate_of
from hyperhooks.events.state import PlateauStep
from hyperhooks.rules.runner import Runner
from hyperhooks.trace.rates import Plateau, Rates, Watched

_SHORTEST_GAP, _MOST_WATCHED = 32, 64


class RateRecorder(Hook):
    optional = ("on_plateau_step",)

    def __init__(self, runner: Runner, models: ModelRecords) -> None:
        self.checks = runner.checks_of("rates")
        self._runner, self._models = runner, models
        self._rates: WeakKeyDictionary[Optimizer, Rates] = WeakKeyDictionary()
        self._latest: dict[Rates, None] = {}
        """The last few to have begun. Their optimizers may be gone when the run ends."""
        self._stepped: set[Rates] = set()
        """A step's loss is only theirs. An earlier optimizer may have trained another model."""

    def on_after_update(self, event: AfterUpdate, context: Context) -> None:
        if (optimizer := event.optimizer) is None:
            return
        if (rates := self._rates.get(optimizer)) is None:
            rates = self._rates[optimizer] = Rates(self._models.optimizer_of(optimizer, context.run))
            self._latest = dict.fromkeys([*self._latest, rates][-4:])
        updates = rates.optimizer.updates
        if known := [rate for rate in (updates[-1].rates if updates else ()) if rate is not None]:
            rates.add(event.step, max(known))
            self._stepped.add(rates)
            if not rates.updates % (_SHORTEST_GAP * rates.spacing):
                self._runner.judge(context, rates, rates=rates)

    def on_step_end(self, event: StepEnd, context: Context) -> None:
        while self._stepped:
            rates = self._stepped.pop()
            if event.loss is not None:
                rates.add_loss(event.loss)

    def on_plateau_step(self, event: PlateauStep, context: Context) -> None:
        if (rates := self._rates.get(event.optimizer)) is None:
            return
        plateau = rates.plateau = rates.plateau or Plateau(event.wants_lower, event.source)
        if len(plateau.calls) < _MOST_WATCHED:
            rate = max(rate_of(group) or 0.0 for group in event.optimizer.param_groups)
            plateau.calls.append(Watched(context.run.step, event.value, rate))
            if rate < plateau.calls[0].rate:
                self._runner.judge(context, rates, rates=rates)

    def on_run_end(self, event: Event, context: Context) -> None:
        context.skip("no optimizer was seen to step at a rate that can be read")
        for rates in self._latest:
            if rates.values:
                self._runner.judge(context, rates, rates=rates)
