"""Decides where steps and micro-batches begin and end, and which passes are training."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol
from weakref import WeakSet

from torch.optim import Optimizer

from hyperhooks.events import AfterUpdate, Call, Detail, Mode, Root, StepEnd, StepStart, Wake
from hyperhooks.runtime.hand_updates import WeightWitness
from hyperhooks.runtime.host import Host
from hyperhooks.runtime.numbering import Numbering
from hyperhooks.runtime.rebuilds import Rebuilds

_MOST_OPEN_CALLS = 4096
_SETTLING_STEPS, _REFRESH_STEPS = 32, 16


@dataclass
class Doubt:
    """What a doubtful call left behind, to be taken back if it was only a validation."""

    call: Call
    call_counts: Counter[tuple[Root, str]]
    first_order: int
    last_order: int = 0


class StepCalls(Protocol):
    """What the turn of a step needs of the module calls."""

    training_detail: Detail

    def start_step(self) -> None: ...


class StepUpdates(Protocol):
    """What the turn of a step needs of the gradients and updates."""

    gradients_changed: bool

    def start_step(self) -> None: ...

    def optimizers_in_use(self) -> list[Optimizer]: ...

    def loss(self) -> float | None: ...

    def deliver_leftovers(self) -> None: ...


class Steps:
    def __init__(self, runtime: Host, first_step: int | None) -> None:
        self._runtime = runtime
        self._run = runtime.run
        self.numbering = Numbering(runtime.run, first_step)
        self.started = False
        self.updated = False
        """This step has had an update, so the next training forward starts another."""
        self.saw_call = False
        self.saw_grad_in_eval = False
        """A call that was taken for a validation has a graph, and so may yet be trained on."""
        self.repeating = False
        """An optimizer is calling its closure again, as in a line search."""
        self.calls: list[Call] = []
        self.call_counts: Counter[tuple[Root, str]] = Counter()
        self.doubts: list[Doubt] = []
        self.validates_with_grad: WeakSet[Root] = WeakSet()
        self.witness: WeightWitness | None = None
        self.wake_reasons = {"start"}
        self.before_first_step: list[Callable[[], None]] = []
        """Run when training starts, and again when a new model or optimizer joins."""
        self._rebuilds = Rebuilds()
        self._has_work = False
        self._evaluated = False
        self._evaluations = 0

    def connect(self, calls: StepCalls, updates: StepUpdates) -> None:
        """These two report to the steps, and so are made after them."""
        self._module_calls, self._updates = calls, updates

    def stamp(self, mode: Mode = Mode.TRAIN) -> tuple[int, int, Mode]:
        """The fields that every event starts with."""
        return self._run.step, self._run.micro, mode

    def upcoming(self) -> tuple[int, int, Mode]:
        """The stamp for what prepares the next forward, such as loading a batch."""
        return (self._run.step + 1, 0, Mode.TRAIN) if self.updated else self.stamp()

    def show_phase(self, phase: str) -> None:
        step = self.upcoming()[0] if phase == "data" else self._run.step
        self._runtime.collector.outlet.set_progress(step, phase, self._run.steps)

    def note_training_root(self, root: Root) -> None:
        if not root.has_name:
            _ = root.name
            self.wake_reasons.add("model")

    def note_evaluation(self) -> None:
        self._evaluated = True
        self.show_phase("evaluation")

    def begin_pass(self) -> None:
        """A training forward is about to run."""
        self._notice_hand_update()
        if self.wake_reasons - {"evaluation", "unfreeze"}:
            for prepare in self.before_first_step:
                prepare()
        if self.updated or not self.started:
            self.start_step()
        else:
            self._wake()
        self._runtime.collector.release_if_overdue()
        self._runtime.collector.rows.flush_if_full()

    def start_step(self) -> None:
        runtime, run = self._runtime, self._run
        if self.started:
            self._end_step()
            run.step = self.numbering.after(run.step)
        else:
            run.step = run.first_step = self.numbering.first(self._updates.optimizers_in_use())
        self.started, self.updated, self.saw_call, self._has_work = True, False, False, False
        run.micro = runtime.collector.rows.order = 0
        runtime.collector.rows.batches = None
        self.call_counts.clear()
        self.calls, self.doubts = [], []
        # Going through every module takes a millisecond, so a settled run does it only now and then.
        settled = run.steps > _SETTLING_STEPS and run.steps % _REFRESH_STEPS and not self.wake_reasons
        unsettled = self._evaluated or self._module_calls.training_detail or self._updates.gradients_changed
        self.wake_reasons |= runtime.models.refresh(thoroughly=bool(unsettled or not settled))
        self._updates.start_step()
        self._module_calls.start_step()
        if self._evaluated:
            self._evaluated = False
            self._evaluations += 1
            # A loop that validates after every step must not keep the deep checks awake.
            if self._evaluations <= 4 or self._evaluations.bit_count() == 1:
                self.wake_reasons.add("evaluation")
        self._wake()
        runtime.emit(StepStart(*self.stamp()))

    def _wake(self) -> None:
        if self.wake_reasons:
            reasons, self.wake_reasons = frozenset(self.wake_reasons), set()
            routine = self._rebuilds.is_routine(reasons, self._run.backwards)
            self._runtime.dispatcher.wake(Wake(*self.stamp(), reasons, routine))
        elif overdue := self._rebuilds.take_overdue(self._run.backwards):
            self._runtime.dispatcher.wake(Wake(*self.stamp(), overdue))

    def add_call(self, call: Call) -> None:
        self.saw_call, self.saw_grad_in_eval = True, False
        # The model is now called in train mode, and its doubtful calls have had no gradient.
        self._retract(lambda old: old.root is call.root and not call.doubtful, proven=True)
        if len(self.doubts) > 16:
            self._retract(lambda old: True, proven=False)
        if call.doubtful:
            self.doubts.append(Doubt(call, self.call_counts.copy(), self._runtime.collector.rows.order))
        else:
            self._has_work = True
        if len(self.calls) < _MOST_OPEN_CALLS:
            self.calls.append(call)
        self.show_phase("forward")

    def end_call(self, call: Call) -> None:
        if self.doubts and self.doubts[-1].call is call:
            self.doubts[-1].last_order = self._runtime.collector.rows.order

    def _retract(self, applies: Callable[[Call], bool], proven: bool) -> None:
        for doubt in reversed(
            [doubt for doubt in self.doubts if applies(doubt.call) and not doubt.call.reached]
        ):
            root = doubt.call.root
            self.doubts.remove(doubt)
            self._runtime.collector.rows.retract(doubt.first_order, doubt.last_order)
            for key in [key for key in self.call_counts if key[0] is root]:
                self.call_counts[key] = doubt.call_counts[key]
            if doubt.call in self.calls:
                self.calls.remove(doubt.call)
            if proven:
                self.validates_with_grad.add(root)
                self._evaluated = True

    def confirm(self, call: Call) -> None:
        """A gradient has come back to a call's output."""
        call.reached = call.root.trained = True
        if call.doubtful:
            self.validates_with_grad.discard(call.root)

    def begin_backward(self) -> None:
        # With a forward that cannot be seen, as inside a compiled function, backward has to start the step.
        if not self.saw_call or (self.updated and self.saw_grad_in_eval):
            self.begin_pass()
        self._has_work = True
        self._runtime.open_record()
        self.show_phase("backward")

    def end_backward(self) -> None:
        # A frozen model gets no gradient even when it is part of the training pass.
        self._retract(lambda call: any(param.trainable for param in call.root.parameters), proven=False)
        self.calls, self.doubts, self.saw_grad_in_eval = [], [], False
        self.call_counts.clear()
        self._run.micro += 1
        self._run.backwards += 1
        collector = self._runtime.collector
        collector.rows.flush()
        collector.store_checks()
        collector.release_if_overdue()

    def count_update(self) -> None:
        self.witness = None
        self._has_work = True
        if not self.updated:
            self.updated = True
            self._run.steps += 1
        self.show_phase("between")

    def _notice_hand_update(self) -> None:
        witness, self.witness = self.witness, None
        if witness is not None and not self.updated and witness.moved():
            self._runtime.open_record()  # a loop that only calls `autograd.grad` has not opened it
            self.count_update()
            self._runtime.emit(AfterUpdate(*self.stamp(), None, witness.parameters))

    def _end_step(self) -> None:
        collector = self._runtime.collector
        self._runtime.emit(StepEnd(*self.stamp(), self._updates.loss()))
        collector.rows.flush(everything=True)
        collector.store_checks()
        if not self._runtime.stopping:
            collector.release()

    def finish(self) -> None:
        self._notice_hand_update()
        if self.updated:
            self._end_step()
        elif self._run.micro:
            self._updates.deliver_leftovers()
        elif not self._has_work and self._run.steps:
            self._runtime.collector.rows.clear()  # a last validation with grad on opened this step
