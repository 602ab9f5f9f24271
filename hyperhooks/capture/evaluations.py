"""Records how models are evaluated: a trace of the first calls in eval mode, and the mode of later ones."""

from __future__ import annotations

from collections import Counter
from weakref import WeakKeyDictionary

import torch

from hyperhooks.capture.graph import GraphBuilder
from hyperhooks.capture.models import ModelRecords
from hyperhooks.capture.reads import pass_reads
from hyperhooks.capture.tracing import TRACING, TracingHook
from hyperhooks.collector.context import Context
from hyperhooks.events import Batch, Detail, Event, Mode, Root, RootCall, RootReturn
from hyperhooks.events.source import source_line
from hyperhooks.rules.runner import Runner
from hyperhooks.tensors.nested import flatten
from hyperhooks.tensors.random_state import random_states
from hyperhooks.trace import Trace
from hyperhooks.trace.loop import Evaluation

_TRACED_CALLS, _CALLS_TO_MEET_AGAIN = 2, 16
_MOST_TRACES = 64
"""A script may evaluate a new copy of its model on every step."""
_FIRST_EVALUATIONS, _MOST_EVALUATIONS = 4, 64
"""After the first few, only those that start with a pass over a loader are recorded."""


def _has_reset_statistics(root: Root, row: Evaluation) -> bool:
    """As `update_bn` leaves them. A batch norm of the script's own may have no count of batches."""
    first = next((layer.name for layer in row.train_layers if layer.running_mean), None)
    if (norm := dict(root.named_modules()).get(first) if first else None) is None:
        return False
    return getattr(norm, "momentum", 0) is None or not getattr(norm, "num_batches_tracked", 1)


class EvaluationRecorder(TracingHook):
    def __init__(self, runner: Runner, models: ModelRecords) -> None:
        super().__init__()
        self.checks = runner.checks_of("eval_trace", "evaluation")
        self._runner, self._models = runner, models
        self._calls_to_trace = {Mode.EVAL: _TRACED_CALLS, Mode.TRAIN: 0}
        self._traced: WeakKeyDictionary[Root, Counter[str]] = WeakKeyDictionary()
        self._random_states: dict[torch.device, torch.Tensor] = {}
        self._open: dict[Root, tuple[str, Evaluation]] = {}
        self._evaluations = self._traces = 0
        self._training_data: set[int] = set()
        self._latest_data: int | None = None
        """The id of the dataset that gave a batch since the last call."""
        self._loader_started = False

    def wants(self, step: int, mode: Mode) -> Detail:
        return TRACING if self._calls_to_trace.get(mode) else Detail.NONE

    def on_loader_start(self, event: Event, context: Context) -> None:
        self._loader_started = True

    def on_batch(self, event: Batch, context: Context) -> None:
        self._latest_data = None if event.loader is None else id(event.loader.dataset)

    def on_root_call(self, event: RootCall, context: Context) -> None:
        call, data, loader_started = event.call, self._latest_data, self._loader_started
        self.graph, self._latest_data, self._loader_started = None, None, False
        asked = self._calls_to_trace[event.mode] > 0
        self._calls_to_trace[event.mode] -= asked
        if not event.module.training:
            self._begin_trace(event, asked and bool(call.detail & Detail.FUNCTIONS))
        if event.mode is Mode.TRAIN:
            if data is not None and len(self._training_data) < 1024:
                self._training_data.add(data)
            if self._open and data is None:
                # One call with no new batch since, as for pseudo-labels, was a part of this training pass.
                self._open = {root: entry for root, entry in self._open.items() if entry[1].calls > 1}
        elif call.root.trained and not call.grad_enabled:
            self._count_call(event, data, loader_started)

    def _begin_trace(self, event: RootCall, traced: bool) -> None:
        root = event.call.root
        counts = self._traced.setdefault(root, Counter())
        if counts[event.call.name] < _TRACED_CALLS and self._traces < _MOST_TRACES:
            self._traces += 1
            counts[event.call.name] += 1
            self._models.read_modes(root)
            self.graph = GraphBuilder(Trace(traced=traced), self._models)
            self._random_states = random_states({t.device for _, t in flatten((event.args, event.kwargs), 8)})

    def on_root_failure(self, event: Event, context: Context) -> None:
        self.graph, self.open_modules = None, []

    def on_root_return(self, event: RootReturn, context: Context) -> None:
        if (graph := self.graph) is None:
            return
        self.graph, trace, before = None, graph.trace, self._random_states
        trace.drew_random_numbers = not all(map(torch.equal, before.values(), random_states(before).values()))
        if trace.drew_random_numbers and not trace.traced:
            self._calls_to_trace[event.mode] = _CALLS_TO_MEET_AGAIN
        pass_reads.settle()
        self._runner.judge(context, eval_trace=trace)

    def _count_call(self, event: RootCall, data: int | None, loader_started: bool) -> None:
        root, part = event.call.root, event.call.name
        if root not in self._open and self._evaluations < (
            _MOST_EVALUATIONS if loader_started else _FIRST_EVALUATIONS
        ):
            self._evaluations += 1
            row = Evaluation(self._models.model_of(root), event.step, source_line(own_code=True))
            if event.module.training:
                # Where a `validation_step` calls the parts, the others are in the same mode.
                self._models.read_modes(root)
                row.train_layers = [layer for layer in row.model.layers.values() if layer.training]
                row.statistics_were_reset = _has_reset_statistics(root, row)
            self._open[root] = part, row
        if root in self._open and self._open[root][0] == part:
            row = self._open[root][1]
            row.calls += 1
            row.held_out_batches += data is not None and data not in self._training_data
            row.loader_passes += loader_started

    def on_backward_start(self, event: Event, context: Context) -> None:
        finished, self._open = self._open, {}
        for _, row in finished.values():
            self._runner.judge(context, evaluation=row)

    on_run_end = on_backward_start
