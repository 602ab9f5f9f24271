"""Records a `Trace` of each audited training pass, and hands it to the runner when its backward has ended."""

from __future__ import annotations

import functools
import math
from dataclasses import replace

from hyperhooks.capture.batches import BatchRecorder
from hyperhooks.capture.calls import read_call
from hyperhooks.capture.experts import ExpertLoads
from hyperhooks.capture.failed_lookups import failed_lookup
from hyperhooks.capture.fits import Sample
from hyperhooks.capture.graph import COMPILED, GraphBuilder
from hyperhooks.capture.models import ModelRecords
from hyperhooks.capture.reads import pass_reads
from hyperhooks.capture.special_ids import FindTokenizers, declared_ids
from hyperhooks.capture.strays import StrayFinder
from hyperhooks.capture.tracing import TRACING, TracingHook
from hyperhooks.capture.values import is_dense
from hyperhooks.capture.zeros import find_zeroing_operator
from hyperhooks.collector.context import Context
from hyperhooks.events import (
    BackwardEnd,
    BackwardStart,
    Batch,
    Detail,
    Mode,
    ModuleCall,
    Root,
    RootCall,
    RootFailure,
    RootReturn,
    RunEnd,
    Wake,
)
from hyperhooks.events.source import source_line
from hyperhooks.rules.runner import Runner
from hyperhooks.tensors.nested import flatten, is_tensor
from hyperhooks.trace import ModelCall, Op, Trace

_MOST_RECORDED_CALLS = 8
_MOST_TURNS = 5
"""A model that joins within so many steps, as a GAN's generator, belongs with the first."""
_MOST_CALLS, _MOST_CALLS_BEFORE_TRAINING = 512, 16
"""In one pass. A loop that never runs backward must not be traced for ever."""


class PassRecorder(TracingHook):
    optional = (*TracingHook.optional, "on_batch")

    def __init__(
        self, runner: Runner, models: ModelRecords, batches: BatchRecorder, find_tokenizers: FindTokenizers
    ) -> None:
        super().__init__()
        self.checks = runner.checks_of("trace", "lookup")
        self._runner, self._models, self._batches = runner, models, batches
        self._find_tokenizers = find_tokenizers
        self._strays = StrayFinder(models)
        self._special_ids: dict[str, list[int]] | None = None
        self._latest: GraphBuilder | None = None
        """That of the latest backward. Another may follow from the same forward."""
        self._call: RootCall | None = None
        self._calls = 0
        self._only_doubtful: Root | None = None
        self._samples: list[Sample] = []
        self._expert_loads = ExpertLoads()

    def take_samples(self) -> list[Sample]:
        """Those of the terms of the latest loss, if its pass was traced."""
        samples, self._samples = self._samples, []
        return samples

    def _traces(self, mode: Mode) -> bool:
        is_training = mode is Mode.TRAIN or (self.graph is not None and bool(self.graph.trace.calls))
        return self._runner.schedule.plan.trace and self._calls < (
            _MOST_CALLS if is_training else _MOST_CALLS_BEFORE_TRAINING
        )

    def wants(self, step: int, mode: Mode) -> Detail:
        return TRACING if self._runner.schedule.plan.trace and self._traces(mode) else Detail.NONE

    def on_wake(self, event: Wake, context: Context) -> None:
        if event.reasons != {"evaluation"}:
            self._special_ids, self._strays = None, StrayFinder(self._models)
        if "model" in event.reasons and context.run.steps > _MOST_TURNS:
            self._runner.log.first_trace = None

    def on_batch(self, event: Batch, context: Context) -> None:
        if self.graph is not None and not self.graph.trace.calls:
            self.graph = None  # the calls so far were about another batch

    def _new_graph(self, context: Context) -> GraphBuilder:
        self._models.refresh(context.run)
        return GraphBuilder(Trace(), self._models, functools.partial(self._judge_lookup, context))

    def _judge_lookup(self, context: Context, op: Op, trace: Trace | None = None) -> None:
        trace = trace or (self.graph.trace if self.graph else Trace())
        if op.lookup is not None and op.targets is None:
            self._batches.table_sizes.add(op.lookup.rows)
        trace.batch = self._batches.for_trace(context)

        def judge() -> None:
            # A trace keeps the answers to its queries, and this one is not finished.
            if self._runner.judge(context, lookup=op, trace=replace(trace)):
                context.announce()  # the operator is about to crash

        pass_reads.then(judge)
        # Where every first pass is traced, only the very first is worth a wait before each lookup.
        if self._runner.schedule.is_spot_audit or not self._runner.schedule.traces_every_pass:
            pass_reads.settle()

    def on_root_call(self, event: RootCall, context: Context) -> None:
        self._call, call = event, event.call
        if not self._runner.schedule.plan.passes:
            return
        traced = self._traces(event.mode) and bool(call.detail & Detail.FUNCTIONS)
        if event.mode is not Mode.TRAIN:
            # A tower in train mode that runs under `no_grad` may be part of the coming training pass.
            self._calls += 1
            if self.graph is None or not self.graph.trace.calls:
                self.graph = (
                    (self.graph or self._new_graph(context)) if traced and event.module.training else None
                )
            if self.graph is not None:
                for _, tensor in flatten((event.args, event.kwargs), 32):
                    self.graph.note_known(tensor)
            return
        if self.graph is None or (self._only_doubtful is call.root and not call.doubtful):
            self.graph = self._new_graph(context)  # in the second case, the calls so far were a validation
        trace = self.graph.trace
        self._calls = self._calls + 1 if trace.calls else 1
        self._only_doubtful = (
            call.root if call.doubtful and (not trace.calls or self._only_doubtful) else None
        )
        trace.traced &= traced
        if len(trace.calls) < _MOST_RECORDED_CALLS:
            trace.calls.append(read_call(event, self._models.model_of(call.root, called=True), self.graph))
        self.graph.unexplained = []

    def on_module_call(self, event: ModuleCall, context: Context) -> None:
        super().on_module_call(event, context)
        if event.name.endswith(">"):
            self._strays.note_call(event)

    def on_root_return(self, event: RootReturn, context: Context) -> None:
        self._call = None
        if self.graph is None:
            return
        outputs = [tensor for _, tensor in flatten(event.output, 4) if is_dense(tensor)]
        calls = self.graph.trace.calls
        if not calls:
            # The code up to the first training call is not traced.
            self.graph.unexplained += map(self.graph.op_of, outputs)
        elif event.mode is Mode.TRAIN:
            calls[-1].output_shapes = [tuple(tensor.shape) for tensor in outputs if tensor.dim()]

    def on_root_failure(self, event: RootFailure, context: Context) -> None:
        call, self._call, self.graph = self._call, None, None
        self.open_modules.clear()
        if call is not None and isinstance(event.error, (IndexError, RuntimeError)):
            model = self._models.model_of(event.call.root)
            if (op := failed_lookup(call, event.error, model)) is not None:
                graph = GraphBuilder(Trace(), self._models)
                graph.trace.calls.append(read_call(call, model, graph))
                self._judge_lookup(context, op, graph.trace)

    def on_backward_start(self, event: BackwardStart, context: Context) -> None:
        self._samples = []
        graph, earlier, self.graph, self._latest, self._calls = self.graph, self._latest, None, None, 0
        if not self._runner.schedule.plan.passes:
            return
        roots = [root for root in context.run.roots if any(param.trainable for param in root.parameters)]
        if graph is None and earlier is not None and earlier.trace.step == event.step and not event.calls:
            graph = earlier
            graph.trace = replace(graph.trace, ops=list(graph.trace.ops))
        elif graph is None or not graph.trace.calls:
            graph = self._new_graph(context)
            graph.trace.traced = False
            if roots and not event.calls:
                model, fields = self._models.model_of(roots[0], called=True), self._batches.batch.fields
                stand_in = ModelCall(
                    model, fields, source_line(own_code=True), False, is_transformers=bool(model.model_type)
                )
                graph.trace.calls, graph.trace.hidden = [stand_in], COMPILED
        if self._special_ids is None:
            trainer = context.run.trainer
            self._special_ids = declared_ids(
                roots, (trainer and trainer.processors) or self._find_tokenizers()
            )
        trace, self._latest = graph.trace, graph
        trace.step, trace.source = event.step, source_line(own_code=True)
        trace.batch, trace.special_ids = self._batches.for_trace(context), self._special_ids
        graph.end_forward([output for output in event.outputs if is_tensor(output)])
        pass_reads.send()
        if (zeros := self._runner.schedule.plan.zeros) and event.loss is not None:
            find_zeroing_operator(event.loss, self._models.tensors_of(zeros), graph)

    def on_run_end(self, event: RunEnd, context: Context) -> None:
        pass_reads.settle()

    def on_backward_end(self, event: BackwardEnd, context: Context) -> None:
        if (graph := self._latest) is None:
            return
        self.open_modules.clear()
        trace = graph.trace
        if event.norms.readable:
            _ = event.norms.values  # the step's one wait, by which all earlier reads have landed
        pass_reads.settle()
        graph.loss_weights.apply(trace)
        self._samples = graph.facts.signals.finish(trace)
        self._expert_loads.record(trace, context)
        if trace.traced:
            self._runner.log.first_trace = self._runner.log.first_trace or trace
        self._runner.schedule.traces_every_pass |= trace.recomputed
        trace.strays = self._strays.find(context.run)
        if not trace.has_counted_labels and event.norms.readable:
            trace.loss_is_nan = math.isnan(event.norms.loss or 0)
            trace.has_gradient = event.norms.total > 0 or bool(self._runner.log.gradient_keeper)
        self._runner.judge(context, trace=trace)
        for check in self._runner.checks_of("lookup"):
            if trace.hidden:
                context.blind(trace.hidden, check)
            else:
                context.skip("no lookup in a table was seen", check)
