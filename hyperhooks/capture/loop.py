"""Fills the `LoopLog`, and hands each update to the runner."""

from __future__ import annotations

import inspect
import sys

import torch

from hyperhooks.capture.forwards import ForwardModes
from hyperhooks.capture.gradients import (
    await_gradient,
    count_zero_gradients,
    gradient_norms,
    norms_by_optimizer,
    note_norms,
    read_clipping,
    scale_by_hand,
)
from hyperhooks.capture.idle import IdleOptimizers
from hyperhooks.capture.models import ModelRecords
from hyperhooks.capture.reads import loop_reads
from hyperhooks.capture.ties import read_ties
from hyperhooks.capture.weights import WeightReader
from hyperhooks.collector.context import Context
from hyperhooks.events import (
    AfterUpdate,
    BackwardEnd,
    BackwardStart,
    BeforeUpdate,
    Clip,
    Event,
    FinalGradients,
    GradientNorms,
    GradientsReduced,
    Hook,
    RootCall,
    RunEnd,
    RunState,
    UpdateSkipped,
    Wake,
)
from hyperhooks.events.compilations import Compilation
from hyperhooks.events.ending import ending_error, is_failure
from hyperhooks.events.keepers import KEEPERS
from hyperhooks.events.optimizers import has_gradient, rate_of, trained_by, trained_groups
from hyperhooks.events.replicas import TensorsMoved
from hyperhooks.events.source import frames, source_line
from hyperhooks.rules.runner import Runner
from hyperhooks.trace import Backward, Optimizer, Update
from hyperhooks.trace.loop import Mark

_COMPILED_STEP = "the optimizer's step is compiled; run the first steps with it uncompiled to check this"


class LoopRecorder(Hook):
    optional = ("on_unscale", "on_state_saved", "on_weights_loaded", "on_compilation", "on_gradients_reduced")

    def __init__(self, runner: Runner, models: ModelRecords) -> None:
        self.checks = runner.checks_of("update", "model", "log")
        self._runner, self._log, self._models = runner, runner.log, models
        self._weights = WeightReader(models)
        self._by_hand = Optimizer("")
        self._backward, self._update = Backward(), Update(self._by_hand)
        self._forwards, self._idle = ForwardModes(models), IdleOptimizers(models)
        self._has_gradients = self._has_changed = self._in_eval_mode = False
        self._audited_step = self._weights_step = -1

    def on_wake(self, event: Wake, context: Context) -> None:
        self._forwards.forget()
        self._models.drop_old(context.run)
        if event.reasons != {"evaluation"}:
            self._models.forget_structure()
            self._has_changed = True

    def on_root_call(self, event: RootCall, context: Context) -> None:
        if self._runner.schedule.plan.models or not event.module.training:
            self._forwards.note_call(event)

    def on_tensors_moved(self, event: TensorsMoved, context: Context) -> None:
        for copy, sources in event.moves:
            if len(sources) == 1 and (parameter := self._models.parameter_with(sources[0], None)):
                await_gradient(parameter, copy)

    def _takes_norms(self) -> bool:
        return self._runner.schedule.plan.norms and not (
            self._log.hidden_gradients or self._log.gradient_keeper
        )

    def on_backward_start(self, event: BackwardStart, context: Context) -> None:
        row = self._backward = Backward(event.step)
        is_audited = self._runner.schedule.plan.models
        self._idle.before_backward(context.run, is_audited)
        if not is_audited:
            return
        row.source = source_line(own_code=True)
        row.stack = hash(tuple((frame.f_code, frame.f_lasti) for frame in frames()))
        if self._takes_norms():
            row.before = norms_by_optimizer(self._models.live_optimizers(context.run))
            row.scale_by_hand = None if event.scaled else scale_by_hand(event.loss)

    def on_backward_end(self, event: BackwardEnd, context: Context) -> None:
        run, row, plan = context.run, self._backward, self._runner.schedule.plan
        self._has_gradients = bool(event.norms.parameters)
        self._log.rows.append(row)
        row.forwards = self._forwards.reached_by(event, plan.models)
        for forward in row.forwards:
            self._in_eval_mode |= "" in forward.eval_layers
        if plan.passes:
            self._audited_step = event.step
        is_due = self._idle.after_backward() or (plan.models and not run.steps and not event.micro)
        if plan.models or is_due:
            self._read_gradients(run, event.norms)
            self._read_ties(run, event.micro)
        if is_due or (plan.passes and self._has_changed):
            loop_reads.settle()
            self._runner.judge(context, log=self._log)
            self._runner.replan(context)
        self._has_changed = False
        if is_due or self._weights_step != event.step:
            self._weights_step = event.step
            self._weights.read(self._runner.schedule.plan.weights)

    def on_gradients_reduced(self, event: GradientsReduced, context: Context) -> None:
        if self._runner.schedule.plan.models:
            self._read_gradients(context.run, event.norms)

    def _read_gradients(self, run: RunState, norms: GradientNorms) -> None:
        self._refresh(run)
        for parameter in filter(None, map(self._models.parameters.get, norms.parameters)):
            if parameter.first_gradient is None and not parameter.zero_filled:
                parameter.first_gradient = run.step
        if self._takes_norms() and norms.readable:
            note_norms(self._backward, norms, self._models.parameters, self._models.live_optimizers(run))

    def _read_ties(self, run: RunState, micro: int) -> None:
        """Ties are read after backward, since right after an update the loop may copy one to the other."""
        for root in run.roots if not micro else ():
            model = self._models.model_of(root)
            if root.trained and (
                self._has_changed or any(tie.equal and not tie.shared for tie in model.ties)
            ):
                model.ties = read_ties(root)

    def _refresh(self, run: RunState) -> None:
        log = self._log
        self._models.refresh(run, between_passes=True)
        log.steps, log.first_step = run.steps, run.first_step
        log.accumulation = run.trainer.accumulation if run.trainer else None
        log.hidden_gradients = next(filter(None, (root.hidden_gradients for root in run.roots)), None)
        keepers = (KEEPERS.get(id(optimizer)) for optimizer in list(run.optimizers))
        log.gradient_keeper = next((k.library for k in keepers if k and not k.shows_gradients), None)
        log.engine_averages = any("DeepSpeedEngine" in root.wrappers for root in run.roots)
        log.flat_shards = any("FullyShardedDataParallel" in root.wrappers for root in run.roots)

    def on_final_gradients(self, event: FinalGradients, context: Context) -> None:
        if event.norms.readable and self._log.gradient_keeper:
            self._backward.scale = event.norms.loss_scale
        if self._runner.schedule.plan.models:
            count_zero_gradients(event, self._models.parameters)

    def on_clip(self, event: Clip, context: Context) -> None:
        if self._takes_norms():
            self._log.rows.append(read_clipping(event, self._models.live_optimizers(context.run)))

    def on_compilation(self, event: Compilation, context: Context) -> None:
        """Dynamo may trace an optimizer's hooks along with its step, so that they are never called."""
        if event.code.co_filename == inspect.getfile(torch.optim.Optimizer):
            self._log.hidden_updates = _COMPILED_STEP

    def on_unscale(self, event: Event, context: Context) -> None:
        # This comes on every step, and finding the line walks the stack.
        source = source_line(own_code=True) if self._runner.schedule.plan.models else None
        self._log.rows.append(Mark("unscale", event.step, source))

    def on_state_saved(self, event: Event, context: Context) -> None:
        self._log.rows.append(Mark("save", event.step, source_line(own_code=True)))

    def on_weights_loaded(self, event: Event, context: Context) -> None:
        self._log.rows.append(Mark("load", event.step, source_line(own_code=True)))

    def on_before_update(self, event: BeforeUpdate | UpdateSkipped, context: Context) -> None:
        optimizer, plan, run = event.optimizer, self._runner.schedule.plan, context.run
        record = self._models.optimizer_of(optimizer, run)
        row = self._update = Update(record, event.step, rates=_rates(optimizer))
        row.has_gradients = self._has_gradients or any(has_gradient(t) for t in trained_by(optimizer))
        if not plan.models:
            return
        self._refresh(run)
        for parameter in (*self._log.parameters, *(p for p in record.parameters if p.model is None)):
            tensor = self._models.tensor_of(parameter)
            parameter.has_gradient = tensor is not None and has_gradient(tensor) and not parameter.zero_filled
            if parameter.has_gradient and parameter.first_gradient is None:
                parameter.first_gradient = event.step
        row.source, row.in_backward = source_line(own_code=True), getattr(event, "in_backward", False)
        row.unscales_itself = getattr(optimizer, "grad_scale", None) is not None
        if self._takes_norms():
            row.before = gradient_norms(trained_by(optimizer))
        if plan.samples and isinstance(event, BeforeUpdate):
            wanted = set(plan.samples)
            self._weights.sample_before_update([p for p in record.parameters if p in wanted])

    def on_update_skipped(self, event: UpdateSkipped, context: Context) -> None:
        self.on_before_update(event, context)
        self._update.skipped, self._update.scale, self._update.after = True, event.scale, self._update.before
        self._judge(self._update, context)

    def on_after_update(self, event: AfterUpdate, context: Context) -> None:
        row, optimizer = self._update, event.optimizer
        if optimizer is None:
            row = Update(self._by_hand, event.step)
            if self._runner.schedule.plan.models or not self._by_hand.groups:
                self._by_hand.groups = [
                    list(filter(None, map(self._models.parameters.get, event.parameters)))
                ]
        else:
            self._log.hidden_updates = None
            if 0 in row.rates:  # an optimizer may set its own rate inside `step`
                row.rates = tuple(old or new for old, new in zip(row.rates, _rates(optimizer), strict=False))
            row.after = None if row.before is None else gradient_norms(trained_by(optimizer))
            row.scale = self._backward.scale
            self._weights.sample_after_update(row.optimizer.samples.append)
        if self._runner.schedule.plan.models:
            for parameter in self._log.parameters if optimizer is None else row.optimizer.parameters:
                parameter.starved_updates += parameter.trainable and parameter.first_gradient is None
        self._judge(row, context)

    def _judge(self, row: Update, context: Context) -> None:
        runner, run = self._runner, context.run
        loop_reads.settle()
        self._log.add_update(row)
        is_unusual = self._in_eval_mode or row.skipped or not row.has_gradients or 0 in row.rates
        self._in_eval_mode = False
        is_due = runner.schedule.count_update(is_unusual) or row.step == self._audited_step
        is_due |= runner.schedule.in_first_steps(run.steps - 1, run.backwards)
        if not (is_due or runner.questions):
            return
        if is_due and not runner.schedule.plan.models:
            self._refresh(run)
        self._log.steps = run.steps
        if runner.schedule.plan.models or is_due:
            self._forwards.forget()
            self._read_models(run)
        runner.judge(context, row.optimizer, only_open=not is_due, update=row)
        self._judge_run(context, only_open=not is_due)

    def _read_models(self, run: RunState) -> None:
        for root in run.roots:
            model = self._models.model_of(root)
            if not model.called or self._update.step == self._audited_step:
                self._models.read_modes(root)

    def _judge_run(self, context: Context, only_open: bool = False) -> None:
        for model in self._log.models:
            self._runner.judge(context, model, only_open or model.gone, model=model)
        self._runner.judge(context, None, only_open, log=self._log)
        self._runner.replan(context)

    def on_run_end(self, event: RunEnd, context: Context) -> None:
        log = self._log
        # In a notebook too, an error may have come between backward and the step.
        log.ended, log.crashed = True, is_failure(ending_error() or getattr(sys, "last_value", None))
        log.steps = context.run.steps
        for rule in self._runner.rules if log.hidden_updates else ():
            if rule.phase == "update" or rule.needs == "norms":
                context.blind(_COMPILED_STEP, rule.check)
        if log.rows:
            self._weights.read(self._runner.schedule.plan.weights)
            loop_reads.settle()
            for record in [record for record in log.optimizers if record.updates]:
                self._runner.judge(context, record, update=record.updates[-1])
            self._judge_run(context)


def _rates(optimizer: torch.optim.Optimizer) -> tuple[float | None, ...]:
    groups = zip(optimizer.param_groups, trained_groups(optimizer), strict=False)
    return tuple([rate_of(group) if tensors else None for group, tensors in groups])
