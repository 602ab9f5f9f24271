"""Reads the range of each model's inputs now and then. It never waits for a device: results come later."""

from __future__ import annotations

import math
from functools import partial
from typing import Any
from weakref import WeakSet

import numpy as np
from torch import Tensor

from hyperhooks.capture.models import ModelRecords
from hyperhooks.capture.values import is_dense
from hyperhooks.collector.context import Context
from hyperhooks.events import Batch, Event, Hook, Mode, Root, RootCall
from hyperhooks.events.source import source_line
from hyperhooks.records import Stats
from hyperhooks.rules.runner import Runner
from hyperhooks.tensors.nested import flatten
from hyperhooks.tensors.readings import Readings
from hyperhooks.trace import Feed, Trace
from hyperhooks.trace.data import MODALITIES
from hyperhooks.trace.feeds import FIRST_READINGS, Reading, entry_of

_SHORTEST_GAP = 8
_MOST_IN_A_PASS, _MOST_CALLS_KNOWN = 8, 32
_CALLS_OF_AN_EVALUATION = 4
_STEPWISE_CALLS = 4


def _inputs_of(event: RootCall) -> dict[str, Tensor]:
    """What comes from the data: anything with a gradient was made by another model."""
    named: dict[str, Any] = {}
    for number, (_, tensor) in enumerate(flatten(event.args, 4) if event.call.name else ()):
        named[f"{f'input {number + 1}' if number else 'the input'} of {event.call.name}"] = tensor
    named |= event.kwargs if event.call.name else event.fields
    return {
        name: value
        for name, value in named.items()
        if is_dense(value) and value.dim() and value.numel() and not value.requires_grad
    }


def _reading(step: int, stats: Stats) -> Reading | None:
    if stats.min is None or stats.max is None or stats.mean is None or stats.norm is None:
        return None
    if stats.nan or stats.inf:
        return None
    variance = max(stats.norm * stats.norm / stats.numel - stats.mean * stats.mean, 0)
    std = math.sqrt(variance) if stats.min < stats.max else 0.0
    return Reading(step, stats.shape, stats.min, stats.max, stats.mean, std) if std < 1e30 else None


class FeedRecorder(Hook):
    modes = (Mode.TRAIN, Mode.EVAL)
    optional = ("on_batch",)

    def __init__(self, runner: Runner, models: ModelRecords) -> None:
        self.checks = runner.checks_of("feed")
        self._runner, self._models = runner, models
        self._feeds: dict[tuple[Root, str], dict[str, Feed]] = {}
        self._readings = Readings()
        self._fresh: dict[Feed, None] = {}
        """Those with readings that no rule has seen."""
        self._next_pass = self._read_in_pass = self._evaluations = 0
        self._evaluation_calls: dict[tuple[Root, str], int] = {}
        self._has_new_batch = False
        self._trained_in_train_mode: WeakSet[Root] = WeakSet()

    def on_batch(self, event: Batch, context: Context) -> None:
        self._has_new_batch = True

    def on_root_call(self, event: RootCall, context: Context) -> None:
        call, from_loader = event.call, self._has_new_batch
        self._has_new_batch = False
        feeds = self._feeds.get((call.root, call.name))
        # A model that has trained in train mode, and now runs in eval mode with grad on, is being validated.
        if event.mode is not Mode.TRAIN or (call.doubtful and call.root in self._trained_in_train_mode):
            if feeds and (from_loader or not event.module.training):
                self._read_evaluation(event, feeds, from_loader)
        elif call.count == _STEPWISE_CALLS:
            for feed in feeds.values() if feeds else ():
                feed.stepwise = True
        elif not call.count and context.run.backwards >= self._next_pass:
            self._read_training(event, context)

    def _read_training(self, event: RootCall, context: Context) -> None:
        if self._read_in_pass >= _MOST_IN_A_PASS:
            return
        key = (event.call.root, event.call.name)
        if key not in self._feeds:
            alive = [item for item in self._feeds.items() if item[0][0] in context.run.roots]
            self._feeds = dict(alive[1 - _MOST_CALLS_KNOWN :])
        feeds = self._feeds.setdefault(key, {})
        if not event.call.doubtful:
            self._trained_in_train_mode.add(event.call.root)
        for name, tensor in list(_inputs_of(event).items())[:_MOST_IN_A_PASS]:
            if name not in feeds:
                model, others = self._models.model_of(event.call.root), list(feeds.values())
                feeds[name] = Feed(name, model, tensor.is_floating_point(), source_line(own_code=True))
                feeds[name].others, feeds[name].is_first = others, not others
                for other in others:
                    other.others.append(feeds[name])
            self._read_in_pass += 1
            self._measure(tensor, event.step, feeds[name], None)

    def _read_evaluation(self, event: RootCall, feeds: dict[str, Feed], from_loader: bool) -> None:
        key = (event.call.root, event.call.name)
        self._evaluations += not self._evaluation_calls
        count = self._evaluation_calls[key] = self._evaluation_calls.get(key, 0) + 1
        # The first eight are read, and then four for each doubling of their number.
        spacing = 1 << max(self._evaluations.bit_length() - 3, 0)
        if count > _CALLS_OF_AN_EVALUATION or self._evaluations % spacing:
            return
        for name, tensor in _inputs_of(event).items():
            if (feed := feeds.get(name)) is not None and feed.is_features:
                if count == 1:
                    feed.evaluated, feed.evaluated_from_loader = [], from_loader
                    feed.evaluation_source = source_line(own_code=True)
                self._measure(tensor, event.step, feed, feed.evaluated)

    def _measure(self, tensor: Tensor, step: int, feed: Feed, evaluated: list[Reading] | None) -> None:
        self._readings.stats(tensor, partial(self._add, step, feed, evaluated), fingerprint=False)

    def _add(self, step: int, feed: Feed, evaluated: list[Reading] | None, stats: Stats) -> None:
        if (reading := _reading(step, stats)) is None:
            return
        self._fresh[feed] = None
        (feed.latest if evaluated is None else evaluated).append(reading)
        if evaluated is None and len(feed.first) < FIRST_READINGS:
            feed.first.append(reading)

    def on_backward_end(self, event: Event, context: Context) -> None:
        was_read = self._read_in_pass
        if was_read or self._evaluation_calls:
            self._read_in_pass, self._evaluation_calls = 0, {}
            self._readings.send()
        self._readings.collect()
        if not (was_read or self._fresh):
            return
        self._judge_fresh(context)
        passes = context.run.backwards
        is_awaited = any(isinstance(about, Feed) for _, about in self._runner.questions)
        if is_awaited or (was_read and passes < FIRST_READINGS):
            self._next_pass = passes + 1
        elif was_read:
            self._next_pass = passes + max(_SHORTEST_GAP, math.isqrt(passes) // 4)

    def on_run_end(self, event: Event, context: Context) -> None:
        self._readings.settle()
        self._judge_fresh(context)
        if not any(self._feeds.values()):
            context.skip("no model was seen to be called with a tensor of data")

    def _judge_fresh(self, context: Context) -> None:
        fresh, self._fresh = self._fresh, {}
        for feed in fresh:
            if len(feed.first) < _SHORTEST_GAP:
                _describe(feed, self._runner.traces)
            self._runner.judge(context, feed, feed=feed)


def _describe(feed: Feed, traces: list[Trace]) -> None:
    for trace in [trace for trace in traces if trace.traced][-1:]:
        feed.entry = feed.entry or entry_of(trace, feed)
    feed.is_transformers = any(call.is_transformers for trace in traces for call in trace.calls)
    if traces and (marks := [i for role in MODALITIES for i in traces[-1].special(role)]):
        ids = (trace.transformers_argument("input_ids") for trace in traces)
        feed.is_placeholder = not any(np.isin(marks, item).any() for item in ids if item is not None)
