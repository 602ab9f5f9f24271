"""Fingerprints a loader's first batches, and later ones when its passes break off or a spot audit comes."""

from __future__ import annotations

import inspect
import weakref
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, TensorDataset

from hyperhooks.capture.values import is_dense
from hyperhooks.collector.context import Context
from hyperhooks.events import BackwardStart, Batch, Hook, LoaderStart, Mode, RootCall
from hyperhooks.events.source import frames, is_library, source_line
from hyperhooks.rules.runner import Runner
from hyperhooks.samplers import samplers_of
from hyperhooks.tensors.fingerprints import fingerprints_of
from hyperhooks.tensors.nested import flatten
from hyperhooks.trace import Loader
from hyperhooks.trace.data import Draw, Fingerprint

_WINDOW, _MOST_LOADERS, _MOST_CALLS, _MOST_REOPENINGS = 12, 16, 4, 2
_STOCK_SAMPLERS = ("torch.", "accelerate.", "lightning.", "transformers.")


def _fingerprint(value: Any) -> Fingerprint:
    """Leaves out what is constant, and what a model has computed. A reshaped copy gives the same."""
    tensors = (tensor for _, tensor in flatten(value, 8) if is_dense(tensor) and tensor.grad_fn is None)
    varied = (item for item in fingerprints_of(tensors) if item and item.constant is None and item.norm)
    return frozenset((item.numel, item.checksum, item.sketch) for item in varied)


def _is_asked_by_script() -> bool:
    """Whether the user's code takes the batch, perhaps through a library's generator, and not a trainer."""
    callers = (frame.f_code for frame in frames())
    code = next(
        (c for c in callers if not (is_library(c.co_filename) and c.co_flags & inspect.CO_GENERATOR)), None
    )
    return code is not None and not is_library(code.co_filename)


def _describe(loader: DataLoader[Any]) -> Loader:
    dataset = loader.dataset
    record = Loader(
        type(dataset).__name__, workers=loader.num_workers, batches_itself=loader.batch_sampler is not None
    )
    record.may_repeat = isinstance(dataset, (list, tuple, Tensor, TensorDataset, Subset, ConcatDataset))
    record.may_repeat |= type(dataset).__module__ == "datasets.arrow_dataset"
    record.may_repeat |= not all(
        type(item).__module__.startswith(_STOCK_SAMPLERS) for item in samplers_of(loader)
    )
    return record


def _length(loader: DataLoader[Any]) -> float:
    """In batches. This runs the dataset's `__len__`, so it is read only once a first batch has repeated."""
    if isinstance(loader.dataset, IterableDataset):
        return 1 if loader.batch_size is None else 2
    try:
        return len(loader)
    except TypeError:
        return float("inf")


@dataclass
class _Watch:
    record: Loader
    batches_left: int
    dataset_id: int
    last_position: int = -1
    reopenings: int = 0
    iterator: weakref.ref[Any] | None = None
    is_spot_check: bool = False


class LoaderRecorder(Hook):
    modes = (Mode.TRAIN, Mode.EVAL)

    def __init__(self, runner: Runner) -> None:
        self.checks = runner.checks_of("loader")
        self._runner = runner
        self._watches: weakref.WeakKeyDictionary[Any, _Watch] = weakref.WeakKeyDictionary()
        self._newest: _Watch | None = None
        self._fresh: list[_Watch] = []
        """Those with a fingerprinted batch since the last backward, the latest last."""
        self._given: list[Fingerprint] = []
        self._model_inputs: list[Fingerprint] = []
        self._loaders, self._evaluates = 0, False

    def _watch_of(self, loader: DataLoader[Any]) -> _Watch:
        watch = self._watches.get(loader)
        if watch is None and (newest := self._newest) and newest.dataset_id == id(loader.dataset):
            # A loader that is made anew for every step carries on where the one before left off.
            is_gone = all(newest is not other for other in self._watches.values())
            watch = newest if is_gone and newest.last_position == 0 else None
        if watch is None:
            self._loaders += 1
            window = max(_WINDOW, 4 * loader.num_workers) if self._loaders <= _MOST_LOADERS else 0
            watch = self._newest = _Watch(_describe(loader), window, id(loader.dataset))
        self._watches[loader] = watch
        return watch

    def on_loader_start(self, event: LoaderStart, context: Context) -> None:
        # A `for` loop drops its iterator when it ends. One that is still there was kept in a variable.
        watch = self._watches.get(event.loader)
        if watch and watch.iterator and watch.iterator() is not None and not event.loader.persistent_workers:
            watch.record.draws[-1].one_off = True

    def on_batch(self, event: Batch, context: Context) -> None:
        if (loader := event.loader) is None:
            return
        watch, schedule = self._watch_of(loader), self._runner.schedule
        broke_off = event.index == 0 and 0 <= watch.last_position <= 1
        watch.last_position, watch.iterator = event.index, None
        if not watch.batches_left and broke_off and watch.reopenings < _MOST_REOPENINGS:
            watch.reopenings += 1
            watch.record.draws, watch.batches_left = [], _WINDOW
        elif (
            not watch.batches_left
            and schedule.is_spot_audit
            and schedule.plan.passes
            and watch not in self._fresh
        ):
            watch.record.draws, watch.batches_left, watch.is_spot_check = [], 2, True
        if watch.batches_left:
            watch.batches_left -= 1
            draw = Draw(
                event.index, _fingerprint(event.batch), source_line(own_code=True), _is_asked_by_script()
            )
            draws = watch.record.draws
            if draws and draws[-1].fingerprint == draw.fingerprint and watch.is_spot_check:
                watch.batches_left, watch.is_spot_check = _WINDOW, False
            if broke_off and any(old.fingerprint == draw.fingerprint for old in draws):
                watch.record.length = _length(loader)
            draws.append(draw)
            watch.iterator = weakref.ref(event.iterator)
            self._fresh = [*(other for other in self._fresh[-_MOST_LOADERS:] if other is not watch), watch]

    def on_root_call(self, event: RootCall, context: Context) -> None:
        if not self._fresh:
            return
        learns = any(param.trainable for param in event.call.root.parameters[-4:])
        if learns and (event.mode is Mode.EVAL or event.call.doubtful):
            self._evaluates = True
            self._fresh[-1].record.draws[-1].evaluated |= not self._given
        if event.mode is Mode.TRAIN and len(self._given) < _MOST_CALLS:
            self._given.append(_fingerprint((event.args, event.kwargs)))

    def on_backward_start(self, event: BackwardStart, context: Context) -> None:
        if not self._fresh:
            if not (self._loaders or context.run.backwards):
                context.skip("the batches do not come from a DataLoader")
            return
        self._model_inputs = [*self._model_inputs[-_WINDOW:], frozenset().union(*self._given)]
        fresh, self._fresh, self._given = self._fresh, [], []
        for watch in fresh:
            record = watch.record
            record.draws[-1].one_off |= watch.iterator is not None and watch.iterator() is None
            record.model_inputs = self._model_inputs
            record.is_only_source = self._loaders == 1 and not self._evaluates
            self._runner.judge(context, loader=record)
