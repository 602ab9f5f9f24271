"""Keeps a `Curve` for each set of optimizers, and records the series `chance_loss` and `update_ratio`."""

from __future__ import annotations

import functools
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from hyperhooks.capture.fits import Sample, Term, samples_behind
from hyperhooks.capture.models import ModelRecords
from hyperhooks.capture.passes import PassRecorder
from hyperhooks.capture.starts import read_starts
from hyperhooks.collector.context import Context
from hyperhooks.events import (
    AfterUpdate,
    BackwardEnd,
    BackwardStart,
    Hook,
    Mode,
    RootCall,
    RunEnd,
    StepEnd,
    UpdateSkipped,
)
from hyperhooks.events.trainers import TrainerLog
from hyperhooks.rules.runner import Runner
from hyperhooks.sampling import spread
from hyperhooks.tensors.readings import Readings
from hyperhooks.tensors.samples import sample
from hyperhooks.tensors.unwrap import unobserved
from hyperhooks.trace import Optimizer, Parameter
from hyperhooks.trace.curve import WINDOW, Curve, Point, UpdateSize

_MOST_CURVES, _MOST_FITS = 8, 512
_EARLY_STEPS, _LATE_JUDGE_GAP = 512, 64
_SIZE_GAP, _MOST_MATRICES, _MOST_WEIGHTS = 256, 24, 256
_UNROLLED_CALLS = 8
_WEIGHT_OF_A_VALIDATION = 0.25


@dataclass
class _Step:
    """What the present step has shown. Its curve is known only when it ends."""

    optimizers: set[Optimizer] = field(default_factory=set)
    samples: list[Sample] = field(default_factory=list)
    weights: dict[Parameter, Tensor] = field(default_factory=dict)
    idle_calls: float = 0.0


@dataclass
class _Tally:
    """A curve, with the recorder's own state about it."""

    curve: Curve = field(default_factory=Curve)
    terms: list[Term] = field(default_factory=list)
    first_losses: list[tuple[float, float]] = field(default_factory=list)
    """Each step's loss, and the sum of its known terms."""
    has_new_fits: bool = False
    was_judged: bool = False


class CurveRecorder(Hook):
    modes = (Mode.TRAIN, Mode.EVAL)
    optional = ("on_update_skipped", "on_trainer_log")

    def __init__(self, runner: Runner, models: ModelRecords, passes: PassRecorder) -> None:
        self.checks = runner.checks_of("curve", "start")
        self._runner, self._log, self._models, self._passes = runner, runner.log, models, passes
        self._readings, self._step = Readings(), _Step()
        self._tallies: dict[frozenset[Optimizer], _Tally] = {}
        self._latest = _Tally()

    def on_root_call(self, event: RootCall, context: Context) -> None:
        call = event.call
        self._log.model_calls += 1
        if not call.grad_enabled:
            may_validate = call.root.trained and not event.module.training
            self._step.idle_calls += _WEIGHT_OF_A_VALIDATION if may_validate else 1
        elif call.count == _UNROLLED_CALLS:  # an episode is played with grad on
            self._step.idle_calls += 1

    def on_backward_start(self, event: BackwardStart, context: Context) -> None:
        is_due = context.run.steps % _fit_gap(self._latest.curve) == 0
        if not event.micro and event.loss is not None and (is_due or self._runner.schedule.plan.passes):
            with unobserved():
                self._step.samples = samples_behind(event.loss)

    def on_backward_end(self, event: BackwardEnd, context: Context) -> None:
        step, steps = self._step, self._latest.curve.steps
        step.idle_calls += any(not call.reached for call in event.calls)
        step.samples = step.samples or self._passes.take_samples()
        if event.micro:
            return
        is_new = self._runner.schedule.plan.passes and read_starts(self._log.parameters, self._models)
        if is_new or (steps.bit_count() == 1 and steps != 2) or (steps and steps % _SIZE_GAP == 0):
            fed = filter(None, map(self._models.parameters.get, event.norms.parameters))
            trained = list(fed) or [p for p in self._log.parameters if p.trainable and p.in_optimizer]
            step.weights = self._sample_weights([p for p in trained if p.is_matrix] or trained)

    def _sample_weights(self, parameters: Sequence[Parameter]) -> dict[Parameter, Tensor]:
        samples = {
            p: sample(self._models.values_of(p), _MOST_WEIGHTS) for p in spread(parameters, _MOST_MATRICES)
        }
        return {
            p: values for p, values in samples.items() if values is not None and values.is_floating_point()
        }

    def on_after_update(self, event: AfterUpdate | UpdateSkipped, context: Context) -> None:
        if event.optimizer is not None:
            self._step.optimizers.add(self._models.optimizer_of(event.optimizer, context.run))

    on_update_skipped = on_after_update

    def on_trainer_log(self, event: TrainerLog, context: Context) -> None:
        for role, value in event.by_role.items():
            self._log.logged.setdefault(role, deque(maxlen=256)).append((event.step, value))

    def on_step_end(self, event: StepEnd, context: Context) -> None:
        step, self._step = self._step, _Step()
        tally = self._tally_of(frozenset(step.optimizers), context)
        curve = tally.curve
        curve.steps += 1
        curve.idle_calls += step.idle_calls
        if curve.steps == 1:
            curve.trained = [p for optimizer in step.optimizers for p in optimizer.parameters if p.trainable]
            curve.trained = curve.trained or self._log.fed
        rate = curve.planned_rate = 0.0
        for optimizer in step.optimizers:
            curve.planned_rate = max([curve.planned_rate, *optimizer.planned_rates])
            rate = max(rate, optimizer.updates[-1].rate) if optimizer.updates else rate
        if event.loss is not None and math.isfinite(event.loss):
            curve.add(Point(event.step, event.loss, rate))
            if step.samples:
                self._add_fits(tally, step.samples, event.step, event.loss)
        if step.weights:
            self._add_update_size(curve, step.weights, event.step, context)
        if step.weights or curve.steps % WINDOW == 0:
            self._readings.send()
        self._readings.collect()
        if tally.has_new_fits:
            _record_chance(tally, event.step, context)
        if curve.steps % (WINDOW if curve.steps < _EARLY_STEPS else _LATE_JUDGE_GAP) == 0:
            self._judge(tally, context, final=False)

    def _judge(self, tally: _Tally, context: Context, final: bool) -> None:
        if not tally.was_judged:
            tally.was_judged = True
            self._runner.judge(context, tally.curve, start=tally.curve)
        self._runner.judge(context, tally.curve, curve=tally.curve, final=final)
        self._runner.replan(context)

    def _tally_of(self, optimizers: frozenset[Optimizer], context: Context) -> _Tally:
        if (tally := self._tallies.get(optimizers)) is None:
            tally = self._tallies[optimizers] = _Tally()
            if len(self._tallies) > _MOST_CURVES:
                self._judge(self._tallies.pop(next(iter(self._tallies))), context, final=True)
            self._log.curves = [item.curve for item in self._tallies.values()]
        elif tally is not self._latest:
            tally.curve.takes_turns = self._latest.curve.takes_turns = True
        self._latest = tally
        return tally

    def _add_fits(self, tally: _Tally, samples: list[Sample], step: int, loss: float) -> None:
        reader = functools.partial(
            _note_fits, tally, [item._replace(values=(None, None)) for item in samples], step, loss
        )
        values = [part for item in samples for part in item.values]
        if isinstance(values[0], Tensor):
            self._readings.samples(values, reader)
        else:  # from a trace, and so on the host already
            with np.errstate(all="ignore"):
                reader(*values)

    def _add_update_size(
        self, curve: Curve, before: dict[Parameter, Tensor], step: int, context: Context
    ) -> None:
        after = self._sample_weights(list(before))
        parameters = [p for p, values in after.items() if values.shape == before[p].shape]

        def note(*values: np.ndarray) -> None:
            old, new = values[: len(parameters)], values[len(parameters) :]
            weights = np.array([np.square(part).mean() for part in old])
            changes = np.array([np.square(b - a).mean() for a, b in zip(old, new, strict=True)])
            sizes = np.array([p.size for p in parameters])
            ratio = float(np.sqrt((changes @ sizes) / (weights @ sizes)))
            # No change at all is a skipped update, a rate of zero, or an update that came inside backward.
            if 0 < ratio < math.inf:
                ratios = zip(parameters, np.sqrt(changes / weights).tolist(), strict=True)
                curve.update_sizes.append(UpdateSize(step, ratio, {p: r for p, r in ratios if r < math.inf}))
                context.series("update_ratio", ratio, step)

        if parameters:
            self._readings.samples([side[p] for side in (before, after) for p in parameters], note)

    def on_run_end(self, event: RunEnd, context: Context) -> None:
        if (recent := self._latest.curve.recent) and self._tallies:
            self._readings.settle()
            if self._latest.has_new_fits:
                _record_chance(self._latest, recent[-1].step, context)
        for tally in self._tallies.values():
            self._judge(tally, context, final=True)


def _record_chance(tally: _Tally, step: int, context: Context) -> None:
    chance, tally.has_new_fits = None if tally.curve.takes_turns else tally.curve.chance, False
    if chance and chance > 1e-9:  # or the targets never vary, as a GAN's do not
        context.series("chance_loss", chance, step)


def _fit_gap(curve: Curve) -> int:
    """Steps between samples of the loss. A faint signal needs all. A prime meets each curve of a GAN."""
    if curve.steps < WINDOW:
        return 1
    if curve.steps >= _EARLY_STEPS or not curve.fits:
        return 7
    fit = curve.fits[0][-1]
    if fit.loss < fit.chance / 2:
        return 7
    return 3 if fit.has_many_classes and fit.pairs >= 32 else 1


def _note_fits(tally: _Tally, samples: list[Sample], step: int, loss: float, *values: np.ndarray) -> None:
    curve = tally.curve
    # Classes may come and go with the batch's size, as in a contrastive loss, so the first kinds stand.
    tally.terms = tally.terms or [Term(item) for item in samples]
    if [(term.name, term.classes) for term in tally.terms] != [(item.name, item.classes) for item in samples]:
        return
    read = [term.fit(step, *values[2 * index : 2 * index + 2]) for index, term in enumerate(tally.terms)]
    if len(fits := [fit for fit in read if fit]) < len(read):
        return
    if not curve.fits:
        curve.fits = [deque(maxlen=_MOST_FITS) for _ in fits]
        curve.first_fits = fits if curve.first and curve.first.step == step else []
    for earlier, fit in zip(curve.fits, fits, strict=True):
        earlier.append(fit)
    tally.has_new_fits = True
    if len(tally.first_losses) < WINDOW:
        tally.first_losses.append((loss, sum(fit.loss for fit in fits)))
        whole, known = np.sum(tally.first_losses, axis=0)
        # A sample's loss is a little off that of its batch.
        curve.scale = None if min(whole, known) <= 0 else 1.0 if 0.8 < whole / known < 1.25 else whole / known
