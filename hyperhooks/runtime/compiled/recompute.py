"""Recomputes one call of a graph with the events that eager code would give, and pairs up the results."""

from __future__ import annotations

import contextlib
import math
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module

from hyperhooks.events import Call, Detail, FunctionCall, FunctionReturn
from hyperhooks.events.compiled import GraphOutput
from hyperhooks.events.operators import LOSS_CODE, Lines, Operator, Site, called_from, calling_lines
from hyperhooks.runtime.compiled import agreement
from hyperhooks.runtime.compiled.interpreter import Interpreter
from hyperhooks.runtime.compiled.isolation import isolated
from hyperhooks.runtime.compiled.program import CannotRecompute, InlinedModule, Kind, Program, Step, Value
from hyperhooks.runtime.probes.functions import FunctionMode
from hyperhooks.runtime.probes.operators import OperatorWatcher
from hyperhooks.tensors.unwrap import unobserved

if TYPE_CHECKING:
    from hyperhooks.runtime.core import Runtime
    from hyperhooks.runtime.visit import Visit


class Recomputer(Interpreter):
    def __init__(
        self, runtime: Runtime, program: Program, find_module: Callable[[InlinedModule], Module | None]
    ) -> None:
        super().__init__(program)
        self.hidden = program.hidden
        self.unchecked: str | None = None
        self.root_calls: list[Call] = []
        """The calls of models that lie inside the graph."""
        self._runtime, self._find_module = runtime, find_module
        self._functions, self._operators = FunctionMode(runtime), OperatorWatcher(runtime)
        self._caller = calling_lines()
        self._visits: list[Visit | None] = []
        self._dtypes: set[torch.dtype] = set()
        self._makers: dict[Value | None, tuple[str | None, Lines]] = {}
        self._outputs: dict[int, Tensor] = {}
        self._samples: dict[int, Tensor | None] = {}

    def run(self, inputs: Sequence[Any]) -> None:
        calls = self._runtime.calls
        if not self.program.steps:  # it could not be read, or starts with what must not run again
            return
        with calls.recomputing(self.state), isolated(self.state):
            try:
                self._keep(self.outputs(inputs, before_real_call=True))
            except CannotRecompute as reason:
                self.hidden = str(reason)
            finally:
                for visit in filter(None, reversed(self._visits)):
                    calls.leave(visit, None)

    def at_module(self, step: Step) -> None:
        calls, visit = self._runtime.calls, None
        if step.kind is Kind.LEAVE_MODULE:
            if visit := self._visits.pop():
                calls.leave(visit, self.read(step.args))
            return
        if not calls.blind and (module := self._find_module(step.target)) is not None:
            with called_from(sys._getframe(), self._site(step)):
                visit = calls.enter(module, self.read(step.args), self.read(step.kwargs), True)
        self._visits.append(visit)
        if visit is not None and visit.call is not None:
            self.root_calls.append(visit.call)

    def _site(self, step: Step) -> Site:
        root: Any = self._runtime.calls.current_pass()[2]
        return Site(root, LOSS_CODE, "", step.lines_in(self._caller))

    def call(self, step: Step, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        runtime = self._runtime
        mode, detail, _ = runtime.calls.current_pass()
        if mode is None or not detail & (Detail.FUNCTIONS | Detail.OPERATORS):
            return function(*args, **kwargs)
        listeners = runtime.dispatcher.subscribers
        with contextlib.ExitStack() as stack:
            stack.enter_context(called_from(sys._getframe(), self._site(step)))
            if listeners[FunctionCall.handler, mode] or listeners[FunctionReturn.handler, mode]:
                self._functions.events_for = mode
                stack.enter_context(self._functions)
            if listeners[Operator.handler, mode] and not self.is_split(step):  # those would be ours
                self._operators.listen(mode)
                stack.enter_context(self._operators)
            runtime.busy = runtime.stopped  # the modes tell nothing while our own code runs
            try:
                return function(*args, **kwargs)
            finally:
                runtime.busy = True

    def at_result(self, step: Step, result: Tensor) -> None:
        self._dtypes.add(result.dtype)
        self._makers[step.result] = self._runtime.calls.innermost()[1], step.lines_in(self._caller)

    def _keep(self, outputs: Sequence[Any]) -> None:
        made = (index for index, value in enumerate(self.program.outputs) if value in self._makers)
        self._outputs = {index: outputs[index] for index in made if id(outputs[index]) not in self.state.real}
        if self.state.has_drawn:
            self.unchecked = "a compiled graph draws random numbers, so its results cannot be recomputed"
        else:
            trained = (item for item in self._outputs.items() if item[1].requires_grad)
            self._samples = {i: agreement.sample(item) for i, item in trained if item.is_floating_point()}
        with unobserved():  # logits must not be held twice during the real call
            for tensor in self._outputs.values():
                if tensor.layout is torch.strided and tensor.numel() > agreement.SAMPLE_SIZE:
                    tensor.data = tensor.new_zeros(()).expand(tensor.shape)

    def paired_with(self, inputs: Sequence[Any], result: Sequence[Any]) -> list[GraphOutput]:
        gaps = {i: agreement.gap(ours, agreement.sample(result[i])) for i, ours in self._samples.items()}
        least, limits = agreement.least_limit(self._dtypes), self.program.limits
        if any((gap or 0) > max(least, limits.get(index, 0)) for index, gap in gaps.items()):
            try:
                limits.update(self._measure_limits(inputs))
            except CannotRecompute as reason:
                self.unchecked, gaps = str(reason), {}
        return [
            GraphOutput(
                result[index],
                tensor,
                *self._makers[self.program.outputs[index]],
                gaps.get(index),
                max(least, limits.get(index, 0)),
            )
            for index, tensor in self._outputs.items()
        ]

    def _measure_limits(self, inputs: Sequence[Any]) -> dict[int, float]:
        up, down = (_RoundedOtherwise(self.program, sign).samples(inputs) for sign in (1, -1))
        gaps = {index: agreement.gap(up[index], down[index]) for index in self._samples}
        return {index: math.inf if gap is None else agreement.MARGIN * gap for index, gap in gaps.items()}


class _RoundedOtherwise(Interpreter):
    def __init__(self, program: Program, sign: int) -> None:
        super().__init__(program)
        self._rounding = agreement.OtherRounding(sign)

    def at_result(self, step: Step, result: Tensor) -> None:
        if not self.sandbox.is_shared(result):
            self._rounding.apply(result)

    def samples(self, inputs: Sequence[Any]) -> list[Tensor | None]:
        with isolated(self.state):
            outputs = self.outputs(inputs, before_real_call=False)
        return [agreement.sample(item) if isinstance(item, Tensor) else None for item in outputs]
