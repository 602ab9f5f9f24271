"""Judges one resume: whether the script means to go on, and what it has lost if so."""

from __future__ import annotations

import os
import weakref
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from itertools import islice

from torch.optim import Optimizer

from hyperhooks.events import Root
from hyperhooks.events.source import script_name
from hyperhooks.findings import Code, Finding, Severity
from hyperhooks.hooks.naming import common_owner, listed, root_fact
from hyperhooks.hooks.state import restored
from hyperhooks.hooks.state.loads import Loads, OptimizerLoad
from hyperhooks.hooks.state.restored import BACK, CHANGED, LOST, UNKNOWN, Outcome
from hyperhooks.hooks.state.snapshots import OptimizerState, Origin, Position
from hyperhooks.trace.parts import at

CHECK = "resume-mismatch"
MISMATCH = Code(
    CHECK,
    Severity.WARNING,
    "the run does not go on from where it stopped, and its loss will part from an unbroken run's.",
    explains=(CHECK, "resumed"),
)
RESUMED = Code("resumed", Severity.INFO)
_FIXES = {
    "weights": "load the model's weights too",
    "moments": "build the optimizer over the same parameters in the same order, then load its state",
    "schedule": "save and load the scheduler's state_dict too",
    "data": "skip the batches that were trained on, or use a loader that saves its position",
    "loss": "save all else that the loss depends on, such as buffers, frozen weights, the vocabulary and the "
    "statistics that normalise the data",
}
_FIX_STALE = "save the trained weights as they are at that moment, not a copy from earlier"
_FAULTS_OF_A_SAVE = ("trained-but-not-saved", "untrained-weights-used")
JUMP_STEPS = 3
"""How many losses must be high after a load, since a single one may be a hard batch."""
_ORDER = (BACK, UNKNOWN, CHANGED, LOST)


@dataclass
class Resumed:
    """An optimizer as it stood before its first step after the loads."""

    optimizer: weakref.ref[Optimizer]
    state: OptimizerState
    holdings: OptimizerLoad
    saved: OptimizerState | None = None
    had_stepped: bool = False
    """Whether it had made updates in this launch before the loads."""
    updated: bool = False
    keeps_moments: bool = False
    never_loaded: Collection[str] = ()
    copied_in: Collection[str] = ()
    """Those of `never_loaded` that may have a file's values all the same."""
    roots: Collection[Root] = ()
    """The models that it trains."""
    has_unseen_scheduler: bool = False
    scheduler_moved: bool = False
    caught_up: bool = False
    """Whether its scheduler has since jumped to its place, as with `scheduler.step(epoch)`."""


@dataclass
class Resumption:
    loads: Loads
    origin: Origin | None
    optimizers: list[Resumed]
    trainer_step: int = 0
    step: int = -1
    """Its first step, once that has a number."""
    position: Position = field(default_factory=Position)
    losses: list[float] = field(default_factory=list)
    """Those of its first steps."""

    def loss(self) -> Outcome:
        return restored.loss(self.losses, self.origin.snapshot) if self.origin else Outcome(UNKNOWN)

    def _has_same_data(self) -> bool:
        now, saved = self.position, self.origin.snapshot.position if self.origin else Position()
        known = {saved.opening, saved.first_opening, saved.first_input} - {0}
        return not known.isdisjoint((now.opening, now.next_input))

    def _is_same_training(self, own: Resumed) -> bool:
        """Whether the same script trains the same parameters in the same way as an earlier launch."""
        origin, saved, now = self.origin, own.saved, own.state
        if origin is None or origin.run is None or saved is None:
            return False
        schedules = {state.schedule.recipe if state.schedule else None for state in (saved, now)}
        return self._same_recipe(own) and len(schedules) == 1 and origin.snapshot.script == script_name()

    def _unused_load(self, own: Resumed) -> OptimizerLoad | None:
        """State that went into another optimizer of the same parameters, which does not step."""
        stepping = [other.optimizer() for other in self.optimizers if other.updated]
        for load in self.loads.optimizers if not own.state.has_moments else ():
            idle = load.optimizer() is None or load.optimizer() not in stepping
            alike = load.kind == own.state.kind and load.shapes == own.holdings.shapes
            if idle and alike and load.has_moments and (load.tensors & own.holdings.tensors or own.saved):
                return load
        return None

    def _was_restored(self, own: Resumed) -> bool:
        """Whether the script has brought back more of it than the weights."""
        optimizer, saved, now = own.optimizer(), own.saved, own.state
        if self.loads.optimizer_in_place or (optimizer is not None and self.loads.of(optimizer)):
            return True
        position = saved.schedule.position if saved and saved.schedule else self.loads.schedule
        scheduled = position and now.schedule and now.schedule.position in (position, position + 1)
        return bool(scheduled or now.has_moments or self.trainer_step or self._unused_load(own))

    def goes_on(self, own: Resumed) -> bool:
        """Whether the script means to resume, and not to begin a new phase from saved weights."""
        saved = own.saved
        if saved is not None and saved.kind != own.state.kind:
            return False
        # One optimizer of a save that has come back speaks for the others, if it still steps.
        fellows = (other for other in self.optimizers if saved and other.saved and other.updated)
        if self._was_restored(own) or any(map(self._was_restored, islice(fellows, 8))):
            return True
        if self.origin is None or saved is None or not self._is_same_training(own):
            return False
        snapshot = self.origin.snapshot
        mid_pass = restored.is_mid_pass(snapshot.position)
        if mid_pass and restored.data(self.position, snapshot.position).status == BACK:
            return True
        return (snapshot.holds_moments or not saved.has_moments) and not self.origin.finished

    def _continues_count(self, own: Resumed) -> bool:
        """With no moments to load, the step in the file is a hint. It numbers steps, and grades nothing."""
        saved = own.saved
        if self.origin is None or saved is None or saved.has_moments or not self._is_same_training(own):
            return False
        return saved.kind == own.state.kind and abs(self.loads.step - self.origin.snapshot.step) <= 1

    def next_step(self, counted: int) -> int:
        """`counted` is the count in the optimizers' state, which lacks skipped steps."""
        if not any(self.goes_on(own) or self._continues_count(own) for own in self.optimizers):
            return counted
        if self.origin is not None and self.origin.snapshot.on_every_rank:
            return self.origin.snapshot.step
        stated = self.loads.stated_step
        skipped_some = self.loads.scaler and counted < stated <= counted * 1.05 + 32
        return stated if skipped_some or not counted else counted

    def _was_reset(self, own: Resumed) -> bool:
        """Whether a running optimizer was handed an empty state, as after a search for the learning rate."""
        from_checkpoint = self.loads.moments or (self.loads.read and self.origin is not None)
        return own.had_stepped and own.keeps_moments and not (own.state.has_moments or from_checkpoint)

    def _moments(self, own: Resumed, names: list[str]) -> Outcome:
        if own.keeps_moments and (unused := self._unused_load(own)):
            text = (
                f"The optimizer that loaded its state{at(unused.source)} never steps. Another {unused.kind} "
                f"does, and its moments of {listed(names)} start from zero."
            )
            return Outcome(LOST, text, names)
        if self._was_reset(own):
            return Outcome(
                CHANGED, f"The script has reset the optimizer's moments of {listed(names)}.", names
            )
        if own.saved is not None and self.origin is not None:
            outcome = restored.moments(
                restored.pair_up(own.state, own.saved), self.origin.snapshot.optimizers
            )
            if outcome.status == LOST and not (own.state.has_moments or self.origin.snapshot.holds_moments):
                return replace(outcome, text=f"{outcome.text} The checkpoint does not hold them.")
            return outcome
        if own.state.has_moments or not own.keeps_moments:
            return Outcome(UNKNOWN)
        # Another optimizer may have got the file's moments, while this one had not stepped before the save.
        others = any(other.state.has_moments for other in self.optimizers)
        has_run = (
            self.loads.moments or self.trainer_step or (own.state.schedule and own.state.schedule.position)
        )
        text = f"The optimizer's moments of {listed(names)} start from zero."
        return Outcome(LOST if has_run and not others else CHANGED, text, names)

    def _schedule(self, own: Resumed) -> Outcome:
        if own.caught_up or own.has_unseen_scheduler:
            return Outcome(BACK if own.caught_up else UNKNOWN)
        if own.saved is not None:
            return restored.schedule(own.state, own.saved)
        schedule, position = own.state.schedule, self.loads.schedule
        if schedule is not None and schedule.position == 0 < position:
            text = f"The learning-rate schedule is at 0, and the checkpoint has it at {position:,}."
            return Outcome(CHANGED if schedule.restartable or len(self.optimizers) > 1 else LOST, text)
        return Outcome(UNKNOWN)

    def _data(self) -> Outcome:
        if self.origin is None or not self.origin.same_rank:
            return Outcome(UNKNOWN)
        outcome = restored.data(self.position, self.origin.snapshot.position)
        # Within a launch, a load goes back to a good state and then on with the data at hand.
        return replace(outcome, status=CHANGED) if outcome.status == LOST and not self.origin.run else outcome

    def _step(self) -> Outcome:
        if self.origin is None:
            return Outcome(UNKNOWN)
        saved = self.origin.snapshot.step
        if self.step == saved or not self.origin.run:
            return Outcome(BACK if self.step == saved else UNKNOWN)
        return Outcome(CHANGED, f"The count of steps is {self.step:,}, and was {saved:,}.")

    def outcomes(self, own: Resumed) -> dict[str, Outcome]:
        pairs = restored.pair_up(own.state, own.saved) if own.saved else []
        # Where this launch saved only some of the weights, that is the fault, and it has its own finding.
        partial = self.origin and not self.origin.run and len(own.never_loaded) < len(pairs)
        left_out = () if partial else set(own.never_loaded).difference(own.copied_in)
        found = {
            "weights": restored.weights(pairs, left_out),
            "moments": self._moments(own, [parameter.name for parameter in own.state.parameters]),
            "schedule": self._schedule(own),
            "data": self._data(),
            "step": self._step(),
        }
        if not self.goes_on(own):
            found = {part: replace(o, status=CHANGED) if o.status == LOST else o for part, o in found.items()}
        if (jump := self.loss()).status == LOST:
            # A new phase may have another task.
            is_meant = not self.goes_on(own) and not (self._has_same_data() and self._same_recipe(own))
            found["loss"] = (
                replace(jump, status=CHANGED) if is_meant or len(self.losses) < JUMP_STEPS else jump
            )
        return found

    def _same_recipe(self, own: Resumed) -> bool:
        saved, now = own.saved, own.state
        if saved is None:
            return False
        return saved.recipe == now.recipe and len(saved.parameters) == len(now.parameters)

    def verdict(self) -> Finding | None:
        """None if there is no sign of a resume, and no known save behind the weights."""
        judged = [own for own in self.optimizers if own.updated and (own.saved or self.goes_on(own))]
        if not judged:
            return None
        worst: dict[str, Outcome] = {}
        roots: list[Root] = []
        for own in judged:
            for part, outcome in self.outcomes(own).items():
                worst[part] = max(worst.get(part, outcome), outcome, key=lambda o: _ORDER.index(o.status))
                roots += own.roots if outcome.status == LOST and outcome.names else ()
        return self._describe(worst, any(map(self.goes_on, judged)), judged[0].state.kind, roots)

    def _describe(
        self, outcomes: Mapping[str, Outcome], goes_on: bool, kind: str, roots: list[Root]
    ) -> Finding:
        origin = self.origin
        lost = {part: outcome for part, outcome in outcomes.items() if outcome.status == LOST}
        fixes = [_FIXES[part] for part in lost]
        # The loss jumps because the file has other weights than training had.
        is_stale = list(lost) == ["loss"] and outcomes["weights"].status == CHANGED
        if is_stale:
            lost, fixes = {"weights": outcomes["weights"], **lost}, [_FIX_STALE, *fixes]
        lines = [outcome.text for outcome in (lost or outcomes).values() if outcome.text]
        if origin is None:
            lines.append("No record of the save was found, so only what was loaded could be checked.")
        else:
            launch = f"run {origin.run}" if origin.run else "this run"
            back = (
                ", ".join(part for part, outcome in outcomes.items() if outcome.status == BACK) or "nothing"
            )
            start = "It resumes" if goes_on else "A new phase starts"
            lines.append(
                f"{start} from the save of {launch} before step {origin.snapshot.step:,}. Back: {back}."
            )
        names = next((outcome.names for outcome in lost.values() if outcome.names), ())
        facts = {part: outcome.status for part, outcome in outcomes.items()} | {
            "optimizer": kind,
            "parameters": list(names[:40]),
            "files": [os.path.basename(path) for path in self.loads.paths],
            "saved_by": origin and origin.run,
            "saved_step": origin and origin.snapshot.step,
        }
        if not lost:
            return RESUMED.finding(
                "\n".join(lines), step=self.step, phase="resume", facts={**facts, "recurs": True}
            )
        finding = MISMATCH.finding(
            "\n".join(lines),
            step=self.step,
            phase="resume",
            owner_fqn=common_owner(names)
            or {"schedule": "scheduler", "data": "data loader"}.get(next(iter(lost)), kind),
            facts={**facts, **(root_fact(roots) if common_owner(names) else {})},
            remediation="; ".join(fixes) + ".",
        )
        if is_stale and origin is not None and origin.run is None:
            # This launch's checks of its saves see the same fault, and whichever comes first tells of it.
            return replace(finding, explains=(*finding.explains, *_FAULTS_OF_A_SAVE), gives_way=True)
        return finding
