"""Tells which micro-batches are bad, and what becomes of each."""

from __future__ import annotations

import math

from torch import Tensor

from hyperhooks.collector.context import Context
from hyperhooks.events import (
    AfterUpdate,
    BackwardEnd,
    BackwardStart,
    BeforeUpdate,
    Detail,
    Event,
    FinalGradients,
    GradientNorms,
    Hook,
    Mode,
    RootCall,
    RootReturn,
    RunState,
    UpdateSkipped,
    Wake,
)
from hyperhooks.events.graphs import GraphCall, GraphReturn
from hyperhooks.events.operators import TorchCall, TorchReturn
from hyperhooks.hooks.nan.cases import CHECK, Cases
from hyperhooks.hooks.nan.causes import Fate
from hyperhooks.hooks.nan.entries import Segment
from hyperhooks.hooks.nan.evidence import Evidence
from hyperhooks.hooks.nan.player import why_unplayable
from hyperhooks.hooks.nan.search import Search
from hyperhooks.hooks.nan.shards import ShardedCalls
from hyperhooks.hooks.nan.updates import Updates
from hyperhooks.hooks.nan.values import count_bad
from hyperhooks.hooks.nonfinite import bad_among, left_bad_weights

_HOST_READS = frozenset({"item", "__bool__", "__float__", "tolist", "numpy"})


def _update_may_be_compiled(segment: Segment, run: RunState) -> bool:
    """A compiled `optimizer.step` fires no hook, so the end of backward is the last sight of the weights."""
    if not run.optimizers or any(facts.updates for facts in run.optimizers.values()):
        return False
    return run.steps > 0 or any(graph.root is not None and graph.module is None for graph in segment.graphs)


class NanHook(Hook):
    checks = (CHECK,)
    optional = ("on_torch_call", "on_torch_return")

    def __init__(self, evidence: Evidence, search: Search | None = None) -> None:
        self._search = search or Search()
        self._tape = self._search.tape
        self._updates = Updates(always=self._search.traces_every_step)
        self._cases = Cases(self._search, self._updates, evidence)
        self._norms: GradientNorms | None = None
        """Those of the coming update, if they or the loss are bad."""
        self._reads: Tensor | None = None
        self._saw_doubtful_call = False
        self._bad_loss_step = -2
        self._sharded_calls = ShardedCalls()
        self._is_sharded: bool | None = None
        """None until a compiled graph runs."""

    def wants(self, step: int, mode: Mode) -> Detail:
        return Detail.TAPE if self._cases.follow_up.covers(step) and not self._is_sharded else Detail.NONE

    def on_wake(self, event: Wake, context: Context) -> None:
        self._is_sharded = None
        if "optimizer" in event.reasons:
            self._updates.expect_new_optimizer()
        self._cases.sleep_if_done(context)

    def on_root_call(self, event: RootCall, context: Context) -> None:
        if event.mode is Mode.TRAIN:
            if self._tape.current.bad_loss:
                self._cases.examine(self._tape.current, None, Fate.DROPPED, context)
                self._tape.abandon()
            self._saw_doubtful_call = event.call.doubtful
            self._tape.call_model(event)

    def on_root_return(self, event: RootReturn, context: Context) -> None:
        if event.mode is Mode.TRAIN:
            self._tape.model_returned(event.output)
            self._sharded_calls.model_returned(event.output, self._tape.current)

    def on_graph_call(self, event: GraphCall, context: Context) -> None:
        if self._is_sharded is None:
            self._is_sharded = why_unplayable(context.run) is not None
        if (site := self._tape.begin_graph(event.graph)) is None:
            return
        if self._is_sharded:
            may_sync = self._search.traces_every_step or self._cases.follow_up.covers(event.step)
            self._sharded_calls.call_graph(event, site, self._tape.current, may_sync)
        else:
            self._tape.call_graph(event, site)

    def on_graph_return(self, event: GraphReturn, context: Context) -> None:
        self._tape.graph_returned(event.result)
        self._sharded_calls.graph_returned(event, self._tape.current)

    def on_torch_call(self, event: TorchCall, context: Context) -> None:
        self._tape.call_function(event)
        if event.root is None and getattr(event.function, "__name__", "") in _HOST_READS:
            self._reads = event.args[0]

    def on_torch_return(self, event: TorchReturn, context: Context) -> None:
        self._tape.function_returned(event.result)
        if self._reads is not None:
            # The script may skip this batch, with no backward. It has just waited for the device itself.
            device, self._reads = self._reads.device, None
            self._read_newest_loss(context, device)

    def _read_newest_loss(self, context: Context, device: object = None) -> None:
        segment = self._tape.current
        link = segment.newest_loss
        loss = None if link is None or device not in (None, link.device) else link.tensor()
        # Megatron frees a loss by giving it other memory, of another shape.
        if loss is not None and link is not None and loss.shape == link.shape and not self._saw_doubtful_call:
            segment.newest_loss = None
            if self._see_loss(loss, context):
                segment.seeds, segment.micro = [link], context.run.micro

    def _see_loss(self, loss: Tensor, context: Context) -> bool:
        segment, (nan, inf) = self._tape.current, count_bad(loss)
        segment.own_loss = math.nan if nan else math.inf if inf else None
        if not segment.bad_loss:
            segment.clue = None
        elif segment.clue is None:
            self._cases.see_loss(segment, loss, context)
        return segment.bad_loss

    def on_backward_start(self, event: BackwardStart, context: Context) -> None:
        if event.mode is not Mode.TRAIN:
            return
        self._norms = None
        if self._tape.segments:
            self._notice_dropped_gradients(context)
        self._tape.start_backward(event.outputs, event.micro)
        if event.loss is not None and (event.loss.is_cpu or self._search.traces_every_step):
            self._see_loss(event.loss, context)

    def _notice_dropped_gradients(self, context: Context) -> None:
        norms = self._tape.segments[-1].norms
        if (
            norms is None
            or not norms.parameters
            or not (norms.at_hand or norms.parameters[0].gradient is None)
        ):
            return
        if norms.readable and not norms.finite and not bad_among(norms.parameters, gradients=True):
            if not self._cases.settle(Fate.DROPPED, context) and norms.loss_scale is None:
                self._cases.examine(self._tape.first_bad(), norms, Fate.DROPPED, context)
            for segment in self._tape.segments:
                segment.dropped = True

    def on_backward_end(self, event: BackwardEnd, context: Context) -> None:
        if event.mode is not Mode.TRAIN:
            return
        segment = self._tape.current
        self._tape.end_backward(event.norms)
        if event.norms.at_hand and not event.norms.finite and segment is self._tape.first_bad():
            self._cases.see_gradients(segment, context)
        if event.norms.readable and _update_may_be_compiled(segment, context.run):
            self._judge(event.norms, context, update_is_announced=False)

    def on_final_gradients(self, event: FinalGradients, context: Context) -> None:
        if event.norms.readable and event.mode is Mode.TRAIN:
            self._cases.history.append((event.step, event.norms.total))
            self._tape.see_final(event.norms)
            self._judge(event.norms, context, update_is_announced=event.optimizer is not None)

    def _judge(self, norms: GradientNorms, context: Context, update_is_announced: bool) -> None:
        if norms.finite and math.isfinite(norms.loss or 0.0):
            context.passed()
            return
        self._sharded_calls.note_bad_step()
        if update_is_announced:
            self._norms = norms
        elif norms.loss_scale is None:
            fate = Fate.TRAINED_ON if norms.finite else Fate.OPEN
            self._cases.examine(self._tape.first_bad(), norms, fate, context)

    def on_before_update(self, event: BeforeUpdate, context: Context) -> None:
        norms, self._norms = self._norms, None
        if norms is None:
            if not self._cases.is_lost:
                self._updates.before(event, self._cases.history[-1][1] if self._cases.history else 0.0)
            return
        segment = self._tape.first_bad()
        if not norms.finite and bad_among(event.parameters, gradients=True):
            fate = Fate.LOST if event.applies_gradients or event.in_backward else Fate.OPEN
            unsafe = "an optimizer steps inside backward" if event.in_backward else ""
            self._cases.examine(segment, norms, fate, context, unsafe)
        elif event.in_backward or (segment and segment.norms and bad_among(segment.norms.parameters, True)):
            return  # another optimizer's update will tell
        elif math.isfinite(norms.loss or 0.0):
            self._cases.examine(segment, norms, Fate.DROPPED, context)
        else:
            # The update is sound. Of several micro-batches, the loop may have dropped the bad one.
            earlier, self._bad_loss_step = self._bad_loss_step, event.step
            if event.micro <= 1 or earlier == event.step - 1:
                self._cases.examine(segment, norms, Fate.TRAINED_ON, context)

    def on_update_skipped(self, event: UpdateSkipped, context: Context) -> None:
        norms, self._norms = self._norms, None
        if not self._cases.settle(Fate.SKIPPED, context) and norms is not None:
            self._cases.examine(self._tape.first_bad(), norms, Fate.SKIPPED, context)

    def on_after_update(self, event: AfterUpdate, context: Context) -> None:
        if self._cases.is_open:
            self._cases.settle(Fate.LOST if left_bad_weights(event) else Fate.DROPPED, context)
        self._cases.report_ruin(self._updates.after(event), context)
        if len(context.run.optimizers) < 2:
            self._end_step(carry=False)

    def on_step_end(self, event: Event, context: Context) -> None:
        self._end_step(carry=len(context.run.optimizers) > 1)

    def _end_step(self, carry: bool) -> None:
        self._norms = None
        self._search.end_step(carry)

    def on_run_end(self, event: Event, context: Context) -> None:
        if not self._cases.is_lost:  # no later step will show what the last update did
            self._cases.report_ruin(self._updates.in_hindsight(context.run), context)
        if not self._cases.is_lost:
            self._examine_unfinished(context)
        self._end_step(carry=False)

    def _examine_unfinished(self, context: Context) -> None:
        """A script that checks for NaN itself stops before the update, or even before backward."""
        segment = self._tape.first_bad()
        if segment is None or segment.norms is None:
            self._read_newest_loss(context)
            if self._tape.current.bad_loss:
                fate = Fate.DROPPED if self._cases.loop_skips else Fate.STOPPED
                self._cases.examine(self._tape.current, None, fate, context)
        elif segment.norms.loss_scale is None:
            fate = Fate.STOPPED if bad_among(segment.norms.parameters, gradients=True) else Fate.DROPPED
            if not self._cases.settle(fate, context):
                self._cases.examine(segment, segment.norms, fate, context)
