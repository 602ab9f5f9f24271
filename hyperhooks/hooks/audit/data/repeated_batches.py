"""Does training get new batches?"""

from __future__ import annotations

import dis
import inspect
import weakref
from dataclasses import dataclass, field
from typing import Any

from torch.utils.data import DataLoader

from hyperhooks.collector.context import Context
from hyperhooks.events import BackwardStart, Batch, Hook, Mode, RootCall
from hyperhooks.events.source import frames, is_library, source_line
from hyperhooks.findings import Code, Severity
from hyperhooks.hooks.audit.data.evidence import repeats
from hyperhooks.hooks.audit.data.evidence.repeats import Drawn, Print
from hyperhooks.hooks.audit.data.evidence.values import is_dense
from hyperhooks.tensors.nested import flatten

REPEATED = Code(
    "repeated-batches",
    Severity.ERROR,
    "the model sees far less data than the step count suggests, and overfits to it.",
    explains=("repeated-batches",),
)
_WINDOW = 12
_MOST_LOADERS = 16
_MOST_CALLS = 4
_MOST_REOPENINGS = 2


def _fingerprint(value: Any, context: Context) -> Print:
    """Leaves out what is constant, and what a model has computed. A reshaped copy gives the same marks."""
    tensors = (tensor for _, tensor in flatten(value, 8) if is_dense(tensor) and tensor.grad_fn is None)
    measured = (stats for stats in map(context.measure, tensors) if stats.min != stats.max)
    return frozenset((stats.numel, stats.checksum, stats.sketch) for stats in measured)


def _asked_by_next() -> bool:
    """Whether the user's code, or a generator of theirs, took the batch with a call and not in a loop."""
    for frame in frames():
        code = frame.f_code
        if not is_library(code.co_filename) and code.co_code[frame.f_lasti] != dis.opmap["FOR_ITER"]:
            return True
        if not code.co_flags & inspect.CO_GENERATOR:
            break
    return False


@dataclass
class History:
    left: int
    """How many more of the loader's batches are fingerprinted."""
    batches: list[Drawn] = field(default_factory=list)
    last_index: int = -1
    reopenings: int = 0


class RepeatedBatches(Hook):
    """Fingerprints a loader's first batches, and later ones only when its passes start to break off."""

    checks = ("distinct-batches",)
    modes = (Mode.TRAIN, Mode.EVAL)

    def __init__(self) -> None:
        self._histories: weakref.WeakKeyDictionary[Any, History] = weakref.WeakKeyDictionary()
        self._loaders = 0
        self._fresh: weakref.WeakSet[DataLoader[Any]] = weakref.WeakSet()
        """The loaders with a fingerprinted batch since the last backward."""
        self._newest: tuple[int, History] | None = None
        """The id of the newest loader's dataset, and that loader's history."""
        self._short_lived: DataLoader[Any] | None = None
        """A loader that was made for one batch, and would be gone before backward."""
        self._latest: Drawn | None = None
        self._given: list[Print] = []
        self._inputs: list[Print] = []
        """What the models were given in each of the latest passes."""
        self._evaluates = False

    def _left_behind_for(self, loader: DataLoader[Any]) -> History | None:
        """The history of the loader before, if that gave one batch of the same dataset and is gone."""
        if self._newest is None:
            return None
        dataset, history = self._newest
        is_gone = all(history is not other for other in self._histories.values())
        return history if is_gone and dataset == id(loader.dataset) and history.last_index == 0 else None

    def _history_of_new(self, loader: DataLoader[Any]) -> History:
        """A loader that is made anew for every step carries on the history of the one before."""
        if (history := self._left_behind_for(loader)) is not None:
            self._short_lived = loader if history.left and not loader.persistent_workers else None
            return history
        self._loaders += 1
        window = max(_WINDOW, (repeats.ROUNDS + 1) * loader.num_workers)
        history = History(window if self._loaders <= _MOST_LOADERS else 0)
        self._newest = (id(loader.dataset), history)
        return history

    def on_batch(self, event: Batch, context: Context) -> None:
        loader = event.loader
        if loader is None:
            return
        if (history := self._histories.get(loader)) is None:
            history = self._histories[loader] = self._history_of_new(loader)
        broke_off = event.index == 0 and 0 <= history.last_index <= 1
        if broke_off and not history.left and history.reopenings < _MOST_REOPENINGS:
            history.reopenings += 1
            history.batches, history.left = [], _WINDOW
        history.last_index = event.index
        if history.left:
            history.left -= 1
            marks = _fingerprint(event.batch, context)
            self._latest = Drawn(event.index, marks, source_line(own_code=True), _asked_by_next())
            history.batches.append(self._latest)
            self._fresh.add(loader)

    def on_root_call(self, event: RootCall, context: Context) -> None:
        if self._latest is None:
            return
        learns = any(param.trainable for param in event.call.root.parameters[-4:])
        if learns and (event.mode is Mode.EVAL or event.call.doubtful):
            self._evaluates = True
            self._latest.evaluated |= not self._given
        if event.mode is Mode.TRAIN and len(self._given) < _MOST_CALLS:
            self._given.append(_fingerprint((event.args, event.kwargs), context))

    def on_backward_start(self, event: BackwardStart, context: Context) -> None:
        if self._latest is None:
            if not self._loaders and context.run.backwards == 0:
                context.skip("the batches do not come from a DataLoader")
            return
        self._inputs = [*self._inputs[-_WINDOW:], frozenset().union(*self._given)]
        for loader in list(self._fresh):
            self._judge(loader, self._histories[loader].batches, context)
        self._fresh.clear()
        self._latest, self._given, self._short_lived = None, [], None

    def _is_trained_on(self, batches: list[Drawn]) -> bool:
        """A fixed validation batch repeats too. The loop may change a batch before the model gets it."""
        if any(drawn.marks & given for drawn in batches for given in self._inputs):
            return True
        if any(drawn.evaluated for drawn in batches[-repeats.REPEATS :]):
            return False
        recent = self._inputs[-repeats.REPEATS :]
        return (all(recent) and len(set(recent)) < len(recent)) or (
            self._loaders == 1 and not self._evaluates
        )

    def _judge(self, loader: DataLoader[Any], batches: list[Drawn], context: Context) -> None:
        if not all(drawn.marks for drawn in batches):
            context.skip("the batches hold no tensors whose values vary")
        elif len(batches) < repeats.REPEATS or not self._is_trained_on(batches):
            context.skip("too few batches from a DataLoader were trained on")
        elif fault := (
            repeats.workers_repeat(loader, batches)
            or repeats.restarts(loader, batches)
            or repeats.stands_still(loader, batches)
            or repeats.goes_stale(batches, self._inputs)
        ):
            source, dataset = batches[-1].source, type(loader.dataset).__name__
            finding = REPEATED.finding(
                f"{fault.message}\nThe DataLoader over {dataset} is read at {source}.",
                severity=fault.severity,
                phase="data",
                owner_fqn=dataset,
                facts={"num_workers": loader.num_workers, "source": source},
                remediation=fault.fix,
            )
            context.report(finding)
        else:
            context.passed()
