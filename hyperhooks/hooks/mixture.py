"""Counts the tasks that a run really draws, and reports a mixture that is off its plan."""

from __future__ import annotations

import os
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from hyperhooks.collector.context import Context
from hyperhooks.events import BackwardEnd, Batch, Call, Event, Hook, LoaderStart, Mode, RootCall
from hyperhooks.findings import Code, Finding, Severity
from hyperhooks.plan.mixture import MixturePlan, plan_mixture
from hyperhooks.plan.mixture.tally import Tally

OFF_PLAN = Code("mixture-off-plan", Severity.WARNING, "the tasks get other epochs than were planned.")

_UNPLANNED = "(not in the plan)"  # their names are training data, and stay out of the record
_FIRST_LOOK = 100
_FEWEST_STEPS = 20
_MOST_WAITING = 1024


class MixtureHook(Hook):
    """A batch's task comes from `count`, or else from `field` in the model's inputs or the loader's batch.

    It is a task's name or its index in the plan, for the whole batch or for each sample.
    """

    checks = (OFF_PLAN.slug,)
    modes = (Mode.TRAIN, Mode.EVAL)

    def __init__(
        self, plan: MixturePlan | str | os.PathLike[str] | Mapping[str, Any], field: str = "task"
    ) -> None:
        self.plan = plan if isinstance(plan, MixturePlan) else plan_mixture(plan)
        self.field = field
        self._tally = Tally({name: float(task.probability) for name, task in self.plan.tasks.items()})
        self._names: dict[Any, str] = {
            **dict(enumerate(self.plan.tasks)),
            **{name: name for name in self.plan.tasks},
        }
        self._told: deque[Any] = deque(maxlen=_MOST_WAITING)
        self._inputs: deque[tuple[Call, Any]] = deque(maxlen=_MOST_WAITING)
        self._loaded: deque[tuple[int, int, Any]] = deque(maxlen=_MOST_WAITING)
        self._modes: set[Mode] = set()  # of the calls since the last batch
        self._unread: dict[int, list[Any]] = defaultdict(list)  # each step's labels
        self._uncertain = 0
        self._unreadable = False
        self._next_look = _FIRST_LOOK
        self._reported = False

    @property
    def counts(self) -> dict[str, float]:
        """The steps that each task got. It lags by up to 100 steps until the run ends."""
        return dict(self._tally.counts)

    def count(self, task: Any) -> None:
        """Say which task the coming training batch belongs to."""
        self._told.append(_kept(task))

    def on_loader_start(self, event: LoaderStart, context: Context) -> None:
        untrained = [entry for entry in self._loaded if entry[0] == id(event.loader)]
        if len(untrained) > 1:  # a pass that only looked at the data
            self._loaded.clear()

    def on_batch(self, event: Batch, context: Context) -> None:
        if self._modes == {Mode.EVAL}:
            self._loaded.clear()
        self._modes.clear()
        batch = event.batch
        label = batch.get(self.field) if isinstance(batch, Mapping) else getattr(batch, self.field, None)
        if label is not None:
            self._loaded.append((id(event.loader), event.index, _kept(label)))

    def on_root_call(self, event: RootCall, context: Context) -> None:
        self._modes.add(Mode.EVAL if event.call.doubtful else event.mode)
        if (
            event.mode is Mode.TRAIN
            and not self._told
            and (label := event.fields.get(self.field)) is not None
        ):
            self._inputs.append((event.call, _kept(label)))

    def on_backward_end(self, event: BackwardEnd, context: Context) -> None:
        if event.mode is not Mode.TRAIN:
            return
        if event.step not in self._unread and len(self._unread) >= _FIRST_LOOK:
            self._read_labels()
            if self._tally.steps >= self._next_look:
                self._next_look = self._tally.steps * 5 // 4
                self._look(context)
        inputs = [label for call, label in self._inputs if call.reached or not call.doubtful]
        if labels := list(self._told) or inputs or self._loaded_labels(event.calls):
            self._unread[event.step] += labels[: _MOST_WAITING - len(self._unread[event.step])]
        for waiting in (self._told, self._inputs, self._loaded, self._modes):
            waiting.clear()

    def on_run_end(self, event: Event, context: Context) -> None:
        self._read_labels()
        self._look(context)

    def _loaded_labels(self, calls: Sequence[Call]) -> list[Any]:
        """A loop may take a batch from each of several loaders, and train on only one."""
        # Batches that follow each other in one pass have consecutive indices.
        passes = {(loader, index - position) for position, (loader, index, _) in enumerate(self._loaded)}
        if len(passes) > 1 and len(self._loaded) > 1 + max((call.count for call in calls), default=0):
            self._uncertain += 1
            return []
        return [label for _, _, label in self._loaded]

    def _read_labels(self) -> None:
        """Labels on a device wait here, so that it is synced once in many steps."""
        for labels in self._unread.values():
            shares: dict[str, float] = defaultdict(float)
            for label in labels:
                samples = _samples(label)
                for value, count in samples.items():
                    self._unreadable |= value not in self._names and not isinstance(value, str)
                    shares[self._names.get(value, _UNPLANNED)] += count / samples.total() / len(labels)
            self._tally.add(shares)
        self._unread.clear()

    def _obstacle(self) -> str | None:
        tally = self._tally
        if self._uncertain > tally.steps / 10:
            return "batches of several loaders meet in a step; pass the field to the model, or call count()"
        if not tally.steps:
            return f"no training batch had the field '{self.field}', and count() was not called"
        if self._unreadable or not any(tally.counts[name] for name in tally.planned):
            return "the batches' labels are neither the plan's task names nor their indices from 0"
        return f"only {tally.steps} steps were counted" if tally.steps < _FEWEST_STEPS else None

    def _look(self, context: Context) -> None:
        tally = self._tally
        context.note("mixture", {"steps": tally.steps, "planned": tally.planned, "drawn": self.counts})
        if obstacle := self._obstacle():
            context.blind(obstacle)
        elif not (tasks := tally.off_plan(self._uncertain)):
            context.passed()
        elif not self._reported:
            self._reported = True
            context.report(_finding(tally, tasks))


def _kept(label: Any) -> Any:
    """A copy that the loop cannot change later."""
    if isinstance(label, torch.Tensor):
        return label.detach().clone()
    if isinstance(label, (list, tuple)):
        return list(label)
    return label.tolist() if hasattr(label, "tolist") else label


def _samples(label: Any) -> Counter[Any]:
    """How often each value stands in a batch's label. None stands for a value that can be no task."""
    if isinstance(label, torch.Tensor):
        return Counter(label.flatten().tolist())
    if isinstance(label, list):
        return Counter(value for item in label for value in _samples(_kept(item)).elements())
    return Counter([label if isinstance(label, (str, int, float)) else None])


def _finding(tally: Tally, tasks: list[str]) -> Finding:
    drawn = {name: count / tally.steps for name, count in tally.counts.items()}
    gaps = [f"{name} got {drawn[name]:.1%}, planned {tally.planned.get(name, 0):.1%}" for name in tasks[:4]]
    return OFF_PLAN.finding(
        f"In {tally.steps:,} steps, {'; '.join(gaps)}. Chance does not explain that.",
        owner_fqn=tasks[0],
        facts={"steps": tally.steps, "planned": tally.planned, "drawn": drawn, "off_plan": tasks},
        remediation="check the order of the sampler's weights, and whether a source ran dry or is filtered.",
        related_config=("mixture",),
    )
