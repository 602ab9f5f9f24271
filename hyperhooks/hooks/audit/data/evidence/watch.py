"""Gathers the evidence of the first training passes, and hands each pass to the checks."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from hyperhooks._torch.autograd import is_custom
from hyperhooks.collector.context import Context
from hyperhooks.events import (
    BackwardEnd,
    BackwardStart,
    Batch,
    Detail,
    FunctionCall,
    Hook,
    Mode,
    RootCall,
    RootReturn,
    RunEnd,
    Wake,
)
from hyperhooks.events.examples import Examples
from hyperhooks.events.source import source_line
from hyperhooks.hooks.audit.data.evidence import graph
from hyperhooks.hooks.audit.data.evidence.calls import read_call
from hyperhooks.hooks.audit.data.evidence.feed import Feed
from hyperhooks.hooks.audit.data.evidence.functions import read_function
from hyperhooks.hooks.audit.data.evidence.record import Given, Pass
from hyperhooks.hooks.audit.data.evidence.targets import read_targets
from hyperhooks.hooks.audit.data.evidence.tokens import SpecialIds, declared_ids
from hyperhooks.hooks.audit.data.evidence.values import holds_probabilities, is_dense
from hyperhooks.hooks.audit.deep_check import PASSED_OVER
from hyperhooks.tensors.nested import flatten

FIRST_PASSES, PASSES_AFTER_WAKING = 8, 2
_FIRST_CLOSE_LOOKS = 2
_MOST_EXTRA_LOOKS = 2
_MOST_CALLS = 8
_MOST_EVENTS = 512
"""Calls and batches in one pass. A loop that never runs backward must not keep the audit awake."""
_MOST_FUNCTIONS = 50_000

COMPILED = "the model is compiled; run its first steps with TORCHDYNAMO_DISABLE=1 to check this"


class Watch(Hook):
    """List it before its checks, and its `Release` after them."""

    modes = (Mode.TRAIN, Mode.EVAL)

    def __init__(self, processors: Callable[[], Iterable[Any]] = list) -> None:
        self.feed = Feed()
        self.special = SpecialIds()
        self.finished: Pass | None = None
        self.passes_left = FIRST_PASSES
        self.argument_shapes: set[tuple[int, ...]] = set()
        """Of the tensors that any model was given, less their first axis."""
        self._processors = processors
        self._pass = Pass()
        self._close_looks = _FIRST_CLOSE_LOOKS
        self._extra_looks = self._events = self._functions = 0
        self._knows_ids = False

    def wants(self, step: int, mode: Mode) -> Detail:
        looking = mode is Mode.TRAIN and self._close_looks > 0 and self._functions < _MOST_FUNCTIONS
        return Detail.FUNCTIONS if looking else Detail.NONE

    def look_inside(self, seen: Pass) -> bool:
        """Whether this pass's functions were seen. If not, it asks to see those of the next pass."""
        if not (seen.watched or seen.compiled or self._close_looks) and self._extra_looks < _MOST_EXTRA_LOOKS:
            self._extra_looks += 1
            self._close_looks = 1
        return seen.watched

    def on_wake(self, event: Wake, context: Context) -> None:
        self._knows_ids &= "model" not in event.reasons
        if not event.routine:
            self.passes_left = max(self.passes_left, PASSES_AFTER_WAKING)
            self._close_looks = max(self._close_looks, 1)
            self._events = 0
        elif self.passes_left <= 0:
            if "model" in event.reasons:
                context.withdraw(PASSED_OVER)
            context.sleep()

    def on_examples(self, event: Examples, context: Context) -> None:
        self.feed.example_names |= event.names
        self.feed.collated = event.count

    def on_batch(self, event: Batch, context: Context) -> None:
        if self._has_patience():
            self.feed.add(event)

    def on_root_call(self, event: RootCall, context: Context) -> None:
        if not self._has_patience():
            self._pass, self._close_looks = Pass(), 0
            return
        arguments = [(slot, item) for slot, item in flatten((event.args, event.kwargs), 32) if is_dense(item)]
        self.argument_shapes.update(tuple(tensor.shape[1:]) for _, tensor in arguments)
        call, seen = event.call, self._pass
        if event.mode is not Mode.TRAIN:
            return
        if (
            not call.doubtful
            and seen.calls
            and all(old.doubtful and old.root is call.root for old in seen.calls)
        ):
            seen = self._pass = Pass()  # those calls were a validation
        if len(seen.calls) >= _MOST_CALLS:
            return
        given = read_call(event)
        given.watched &= self._close_looks > 0
        if given.watched and given.whole and not seen.calls:
            inputs = ((name, value) for name, value in given.fields.items() if name != "labels")
            seen.unused = {name: value for name, value in inputs if is_dense(value)}
        seen.calls.append(given)

    def on_function_call(self, event: FunctionCall, context: Context) -> None:
        self._functions += 1
        if self._functions <= _MOST_FUNCTIONS:
            read_function(self._pass, event)
        else:
            self._pass.unused = {}

    def on_root_return(self, event: RootReturn, context: Context) -> None:
        seen = self._pass
        if event.mode is not Mode.TRAIN or not seen.calls or self._events > _MOST_EVENTS:
            return
        outputs = [tensor for _, tensor in flatten(event.output, 4) if is_dense(tensor) and tensor.dim()]
        seen.output_shapes.update(tuple(tensor.shape) for tensor in outputs)
        seen.last_output = tuple(outputs[0].shape) if outputs else ()
        for tensor in outputs:
            opaque = tensor.grad_fn is not None and is_custom(tensor.grad_fn)
            if opaque and any(holds_probabilities(tensor, dim) for dim in (1, -1)):
                seen.probabilities.append((tensor.grad_fn, tensor.output_nr))

    def on_backward_start(self, event: BackwardStart, context: Context) -> None:
        seen = self._pass
        seen.source = source_line(own_code=True)
        roots = [root for root in context.run.roots if any(param.trainable for param in root.parameters)]
        if not (seen.calls or event.calls) and event.micro == 0 and roots:
            seen.calls.append(Given(roots[0], {}, dict(self.feed.grids), seen.source))
        if not self._knows_ids:
            trainer = context.run.trainer
            processors = [*(trainer.processors if trainer else ())] or self._processors()
            self.special, self._knows_ids = declared_ids(roots, processors), True
        seen.nodes = graph.loss_nodes(event.outputs)
        seen.targets = read_targets(seen, seen.nodes)
        self.finished = seen
        self._pass = Pass()

    def on_backward_end(self, event: BackwardEnd, context: Context) -> None:
        for targets in self.finished.targets if self.finished else ():
            targets.settle()
        self.passes_left -= 1
        self._close_looks = max(self._close_looks - 1, 0)
        self._events = self._functions = 0
        if self.passes_left <= 0:
            self.feed.grids = {}
            context.sleep()

    def _has_patience(self) -> bool:
        self._events += 1
        return self._events <= _MOST_EVENTS


class PassCheck(Hook):
    """A check that judges each watched pass when its backward has ended, and sleeps with the watch."""

    def __init__(self, watch: Watch) -> None:
        self.watch = watch

    def judge(self, seen: Pass, event: BackwardEnd, context: Context) -> None:
        """Decide on one pass, or gather for `conclude`."""

    def conclude(self, context: Context) -> None:
        """No more passes will come for now."""

    def on_wake(self, event: Wake, context: Context) -> None:
        if self.watch.passes_left <= 0:
            context.sleep()

    def on_backward_end(self, event: BackwardEnd, context: Context) -> None:
        if self.watch.finished is not None:
            self.judge(self.watch.finished, event, context)
        if self.watch.passes_left <= 0:
            self.conclude(context)
            context.sleep()

    def on_run_end(self, event: RunEnd, context: Context) -> None:
        if not context.asleep:
            self.conclude(context)


class Release(PassCheck):
    """Lets go of the pass's tensors once every check has had it."""

    def judge(self, seen: Pass, event: BackwardEnd, context: Context) -> None:
        self.watch.finished = None


def with_watch(kinds: Sequence[type[PassCheck]], watch: Watch) -> list[Hook]:
    checks = [kind(watch) for kind in kinds]
    # If the watch fails, none of them has looked.
    watch.checks = tuple(name for check in checks for name in check.checks)
    return [watch, *checks, Release(watch)]
