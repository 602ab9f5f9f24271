"""Fingerprints the run at each save, and gathers what `resumption.py` needs to judge each resume."""

from __future__ import annotations

import math
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

from torch.optim import Optimizer

from hyperhooks.collector.context import Context
from hyperhooks.events import Batch, BeforeUpdate, Event, Hook, RootCall, RunState, StepEnd, StepStart
from hyperhooks.events.optimizers import held_by
from hyperhooks.events.source import script_name
from hyperhooks.events.state import (
    OptimizerLoaded,
    SchedulerMade,
    Search,
    StateRead,
    StateSaved,
    WeightsLoaded,
)
from hyperhooks.hooks.state import restored
from hyperhooks.hooks.state.loads import Loads, OptimizerLoad
from hyperhooks.hooks.state.position import DataPosition, batch_checksum
from hyperhooks.hooks.state.resumption import CHECK, JUMP_STEPS, Resumed, Resumption
from hyperhooks.hooks.state.saves import Earlier, Saves
from hyperhooks.hooks.state.schedulers import Schedulers
from hyperhooks.hooks.state.slots import Slot, slots_in
from hyperhooks.hooks.state.snapshots import OptimizerState, Snapshot, moments_of, rates_of, read_optimizer
from hyperhooks.tensors.unwrap import is_distributed

_MOST_RESUMES = 16
_LONGEST_WAIT = 8
"""Steps that a verdict waits for an optimizer that steps only now and then."""


class ResumeHook(Hook):
    checks = (CHECK,)

    def __init__(
        self, run: RunState, earlier: Earlier, flush: Callable[[], None], search: Search, came_late: bool
    ) -> None:
        """`came_late` if the script may have loaded its state before hyperhooks was attached."""
        self._run = run
        self._came_late = came_late
        self._saves = Saves(earlier, flush)
        self._schedulers = Schedulers(search)
        self._data = DataPosition()
        self._loads = Loads()
        self._loaded: set[Slot] = set()
        self._first_rates: weakref.WeakKeyDictionary[Optimizer, list[float]] = weakref.WeakKeyDictionary()
        self._last_saved: weakref.WeakKeyDictionary[Optimizer, OptimizerState] = weakref.WeakKeyDictionary()
        self._saved_at: tuple[int, int] | None = None
        self._resumption: Resumption | None = None
        self._resumes = 0
        self._trainer: Any = None
        self._wants_input = True
        self._after_save = False
        self._first_loss: float | None = None
        self._losses: deque[float] = deque(maxlen=32)

    def _read(self, optimizers: list[Optimizer]) -> list[OptimizerState]:
        names = {id(param.tensor): param.name for root in self._run.roots for param in root.parameters}
        return [read_optimizer(own, self._schedulers.read(own), names) for own in optimizers]

    def on_scheduler_made(self, event: SchedulerMade, context: Context) -> None:
        self._schedulers.add(event.scheduler)

    def on_state_saved(self, event: StateSaved, context: Context) -> None:
        run, contents = self._run, event.contents()
        optimizers = [optimizer for optimizer, facts in list(run.optimizers.items()) if facts.updates]
        tensors = [tensor for optimizer in optimizers for tensor in held_by(optimizer)]
        shapes = {entry.shape for entry in contents.weights + contents.moments if entry.key}
        if event.kind == "other" or shapes.isdisjoint(tuple(tensor.shape) for tensor in tensors):
            return
        snapshot = self._saves.last
        if snapshot is None or self._saved_at != (run.steps, run.backwards):
            self._saved_at = run.steps, run.backwards
            snapshot = Snapshot(event.step, script_name(), self._read(optimizers), self._data.read())
            snapshot.on_every_rank = event.kind == "distributed" or not any(map(is_distributed, tensors))
            snapshot.first_loss, snapshot.losses = self._first_loss, list(self._losses)
            self._last_saved = weakref.WeakKeyDictionary(zip(optimizers, snapshot.optimizers, strict=True))
            self._saves.add(snapshot)
        # A scheduler may step between two files of one checkpoint.
        for optimizer, state in self._last_saved.items():
            state.rates, state.schedule = rates_of(optimizer), self._schedulers.read(optimizer)
            state.first_rates = self._first_rates.get(optimizer, [])
        snapshot.holds_moments |= bool(contents.moments)
        self._saves.store_last(context, at_once=True)
        self._wants_input = self._after_save = True

    def on_state_read(self, event: StateRead, context: Context) -> None:
        contents = event.contents()
        self._loads.note_file(event.path, contents, event.in_place)
        for module in contents.modules:
            self._loaded.update(slot for _, slot, _ in slots_in(module))

    def on_weights_loaded(self, event: WeightsLoaded, context: Context) -> None:
        self._loads.read |= event.given is None
        if self._loads.read:  # and not for a target network's copy on every step
            missing = set(event.missing)
            self._loaded = {slot for slot in self._loaded if slot.owner() is not None}
            self._loaded.update(slot for key, slot, _ in slots_in(event.module) if key not in missing)

    def on_optimizer_loaded(self, event: OptimizerLoaded, context: Context) -> None:
        if self._resumes < _MOST_RESUMES:
            self._loads.optimizers.append(OptimizerLoad.of(event.optimizer, event.source))

    def next_step(self, counted: int) -> int:
        """The number of a resumed loop's first step. `counted` is the count in its optimizers' state."""
        self._notice_resume()
        return counted if self._resumption is None else self._resumption.next_step(counted)

    def _new_trainers_step(self) -> int:
        facts, known = self._run.trainer, self._trainer
        self._trainer = facts.trainer if facts else None
        return (facts.step() or 0) if facts and facts.trainer != known else 0

    def _notice_resume(self) -> None:
        """Fingerprint the optimizers that are new or have been loaded, before anything changes them."""
        loads, late, trainer_step = self._loads, self._came_late, self._new_trainers_step()
        if not (loads.read or loads.optimizers or late):
            return
        self._loads, self._came_late = Loads(), False
        known = list(self._run.optimizers.items())
        fresh = [optimizer for optimizer, facts in known if not facts.updates or loads.of(optimizer)]
        if late:
            self._schedulers.find_older(fresh)
        has_run = (len(own.state) + getattr(self._schedulers.read(own), "position", 0) for own in fresh)
        may_resume = loads.read or loads.optimizers or trainer_step or any(has_run)
        if not (fresh and may_resume) or self._resumption is not None or self._resumes >= _MOST_RESUMES:
            return
        self._resumes += 1
        states = self._read(fresh)
        origin = self._saves.find(states)
        saved = origin.snapshot.optimizers if origin else []
        optimizers = [
            Resumed(
                weakref.ref(own),
                state,
                OptimizerLoad.of(own),
                restored.counterpart(state, saved),
                had_stepped=bool(self._run.optimizers[own].updates),
            )
            for own, state in zip(fresh, states, strict=True)
        ]
        self._resumption = Resumption(loads, origin, optimizers, trainer_step if loads.read or origin else 0)
        self._wants_input = True

    def on_batch(self, event: Batch, context: Context) -> None:
        self._data.note_batch(event)

    def on_step_start(self, event: StepStart, context: Context) -> None:
        self._data.note_training()
        if self._loads.optimizers:
            self._conclude(context)
        if event.step == self._run.first_step:
            context.skip("the run did not resume from a checkpoint")
        self._notice_resume()
        if self._resumption is not None and self._resumption.step < 0:
            self._resumption.step, self._resumption.position = event.step, self._data.read()

    def on_backward_start(self, event: Event, context: Context) -> None:
        self._data.note_training()

    def on_root_call(self, event: RootCall, context: Context) -> None:
        if not self._wants_input:
            return
        self._wants_input = False
        checksum, last = batch_checksum((event.args, event.kwargs)), self._saves.last
        self._data.note_first_input(checksum)
        if self._resumption is not None and self._resumption.step == event.step:
            self._resumption.position.next_input = checksum
        if self._after_save and last is not None and last.step == event.step:
            last.position.next_input, last.position.next_index = checksum, self._data.read().index

    def on_before_update(self, event: BeforeUpdate, context: Context) -> None:
        optimizer = event.optimizer
        if optimizer not in self._first_rates:
            self._first_rates[optimizer] = rates_of(optimizer)
        if self._after_save:
            self._after_save = False
            if (state := self._last_saved.get(optimizer)) is not None:
                state.next_rates = rates_of(optimizer)
            self._saves.store_last(context, at_once=False)
        if self._resumption is not None:
            for own in self._resumption.optimizers:
                if own.optimizer() is optimizer and not own.updated:
                    self._complete(own, event, self._resumption.loads)

    def _complete(self, own: Resumed, event: BeforeUpdate, loads: Loads) -> None:
        """Only at its first update are an optimizer's rate and all of its models known."""
        own.updated, own.state.rates = True, rates_of(event.optimizer)
        own.has_unseen_scheduler = event.optimizer in self._schedulers.out_of_sight
        own.roots = {param.root for param in event.parameters}
        names = {id(param.tensor): param.name for param in event.parameters}
        tensors = [tensor for tensor in held_by(event.optimizer) if tensor.requires_grad]
        for parameter, tensor in zip(own.state.parameters, tensors, strict=False):
            parameter.name = names.get(id(tensor), parameter.name)
        if loads.read and not loads.optimizer_in_place:
            missed = {
                param.name: param.tensor
                for param in event.parameters
                if (owner := param.owner()) is not None and Slot.of(owner, param.key) not in self._loaded
            }
            own.never_loaded, own.copied_in = set(missed), loads.may_be_copies(missed)

    def on_after_update(self, event: Event, context: Context) -> None:
        for own in self._resumption.optimizers if self._resumption else ():
            if not own.keeps_moments and (optimizer := own.optimizer()) is not None:
                facts = self._run.optimizers[optimizer]
                own.updated |= facts.inner  # it steps inside another, and has no events of its own
                own.keeps_moments = own.updated and any(moments_of(optimizer, t) for t in held_by(optimizer))

    def on_step_end(self, event: StepEnd, context: Context) -> None:
        resumption = self._resumption
        if event.loss is not None and math.isfinite(event.loss):
            self._first_loss = event.loss if self._first_loss is None else self._first_loss
            self._losses.append(event.loss)
            if resumption is not None and resumption.step >= 0 and len(resumption.losses) < JUMP_STEPS:
                resumption.losses.append(event.loss)
        if resumption is None:
            return
        if len(resumption.losses) < JUMP_STEPS and resumption.loss().status == restored.LOST:
            return
        waiting = [own for own in resumption.optimizers if not own.updated and own.optimizer() is not None]
        catching_up = [own for own in resumption.optimizers if self._may_catch_up(own, resumption.loads)]
        if not catching_up and (not waiting or event.step - resumption.step >= _LONGEST_WAIT):
            self._conclude(context)

    def _may_catch_up(self, own: Resumed, loads: Loads) -> bool:
        """A scheduler that is told the epoch finds its place at its first step, and needs no state."""
        optimizer, before = own.optimizer(), own.state.schedule
        target = own.saved.schedule.position if own.saved and own.saved.schedule else loads.schedule
        if optimizer is None or before is None or before.position >= target or own.scheduler_moved:
            return False
        now = self._schedulers.read(optimizer)
        if now is None or now.position != before.position:
            own.scheduler_moved, own.caught_up = True, now is not None and now.position > target
            return False
        return own.updated and (own.saved is None or restored.rate_is_back(own.state, own.saved))

    def _conclude(self, context: Context) -> None:
        resumption, self._resumption = self._resumption, None
        finding = resumption.verdict() if resumption else None
        if finding is None or resumption is None:
            return
        if finding.is_alarm or resumption.origin or resumption.loads.read:
            context.report(finding)
        if any(own.has_unseen_scheduler for own in resumption.optimizers):
            context.blind(
                "a scheduler that was made before `attach` was not found, so its place is unchecked"
            )
        elif resumption.origin is not None:
            context.passed()
        else:
            context.blind("no record of the save was found, so only what was loaded could be checked")

    def on_run_end(self, event: Event, context: Context) -> None:
        self._conclude(context)
