"""Runs a `Program` on the inputs of a real call, and gives hooks the events that eager code would."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn import Module

from hyperhooks.events import Call, Detail
from hyperhooks.events.compiled import GraphOutput, Recomputation
from hyperhooks.events.operators import LOSS_CODE, Lines, Site, called_from, calling_lines
from hyperhooks.findings import TrainingFault
from hyperhooks.runtime.compiled import memory
from hyperhooks.runtime.compiled.isolation import EarlySandbox, isolated
from hyperhooks.runtime.compiled.program import (
    CannotRecompute,
    InlinedModule,
    Kind,
    Program,
    Step,
    Value,
    leaves,
    name_of,
    substitute,
)
from hyperhooks.runtime.probes.functions import FunctionMode
from hyperhooks.runtime.probes.operators import OperatorWatcher
from hyperhooks.tensors.unwrap import PLAIN_TYPES, unobserved

if TYPE_CHECKING:
    from hyperhooks.runtime.core import Runtime
    from hyperhooks.runtime.visit import Visit

_SAMPLE = 16_384


class RecomputedFunction(torch.autograd.Function):
    """Stands in for one of the user's, whose results have a gradient though its operators have none."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], Any], without_gradient: Sequence[int], *inputs: Any) -> Any:
        result = run()
        results = result if isinstance(result, tuple) else (result,)
        ctx.mark_non_differentiable(*(results[index] for index in without_gradient))
        return result


class Recomputer:
    """For one call."""

    def __init__(
        self, runtime: Runtime, program: Program, find_module: Callable[[InlinedModule], Module | None]
    ) -> None:
        self.hidden = program.hidden
        self.root_calls: list[Call] = []
        """The calls of models that lie inside the graph."""
        self._runtime, self._program, self._find_module = runtime, program, find_module
        self._state = Recomputation()
        self._sandbox = EarlySandbox(self._state)
        self._functions = FunctionMode(runtime)
        self._operators = OperatorWatcher(runtime)
        self._values: dict[Value, Any] = dict(program.constants)
        self._visits: list[Visit | None] = []
        self._dtypes: set[torch.dtype] = set()
        self._makers: dict[Value, tuple[str | None, Lines, bool]] = {}
        self._outputs: dict[int, tuple[Tensor, Tensor | None, str | None, Lines]] = {}
        self._caller, self._allowance = Lines(), 0.0

    @property
    def least_precise(self) -> torch.dtype | None:
        floating = (dtype for dtype in self._dtypes if dtype.is_floating_point)
        return max(floating, key=lambda dtype: torch.finfo(dtype).eps, default=None)

    def run(self, inputs: Sequence[Any]) -> None:
        calls = self._runtime.calls
        self._caller = calling_lines()
        try:
            with calls.recomputing(self._state), isolated(self._state):
                try:
                    self._take(inputs)
                    with self._sandbox.on():
                        self._clone_written()
                        self._run(self._program.steps)
                    self._keep_outputs()
                finally:
                    for visit in filter(None, reversed(self._visits)):
                        calls.leave(visit, None)
        except CannotRecompute as reason:
            self.hidden = str(reason)
        finally:
            self._values.clear()

    def _take(self, inputs: Sequence[Any]) -> None:
        self._values.update(zip(self._program.inputs, inputs, strict=True))
        for tensor in leaves(list(self._values.values()), Tensor):
            if type(tensor) not in PLAIN_TYPES:  # its operators are somebody's Python, or collectives
                raise CannotRecompute(f"compiled code that is given a {type(tensor).__name__} is not seen")
            self._sandbox.share(tensor)
            self._state.real.add(id(tensor))
            self._dtypes.add(tensor.dtype)
        self._allowance = memory.allowance(self._program, inputs)

    def _clone_written(self) -> None:
        written = (value for value in self._program.inputs if value.is_written)
        self._run([Step(Kind.CALL, torch.clone, (value,), {}, value) for value in written])

    def _read(self, nested: Any) -> Any:
        return substitute(nested, lambda leaf: self._values.get(leaf) if type(leaf) is Value else leaf)

    def _run(self, steps: list[Step]) -> None:
        for step in steps:
            if step.peak_bytes > self._allowance:
                raise CannotRecompute(
                    f"compiled code is not seen past {_describe(step)}, "
                    "which would take more memory unfused than the run has used"
                )
            if step.kind is Kind.ENTER_MODULE:
                self._enter_module(step)
            elif step.kind is Kind.LEAVE_MODULE:
                if self._visits and (visit := self._visits.pop()):
                    self._runtime.calls.leave(visit, self._read(step.args))
            elif step.result is not None:
                self._values[step.result] = self._compute(step)
                self._note_result(step, step.result)
            for value in step.frees:
                self._values.pop(value, None)

    def _enter_module(self, step: Step) -> None:
        calls, visit = self._runtime.calls, None
        if not calls.blind and (module := self._find_module(step.target)) is not None:
            visit = calls.enter(module, self._read(step.args), self._read(step.kwargs), True)
        self._visits.append(visit)
        if visit is not None and visit.call is not None:
            self.root_calls.append(visit.call)

    def _compute(self, step: Step) -> Any:
        if step.kind is Kind.AUTOGRAD_FUNCTION:
            inputs, outputs = step.args

            def run_body() -> Any:
                self._run(step.target)
                return self._read(outputs)

            without_gradient = step.kwargs.get("non_differentiable_idx", ())
            return RecomputedFunction.apply(run_body, without_gradient, *self._read(inputs))
        args, kwargs = self._read((step.args, step.kwargs))
        function = step.target
        if isinstance(function, str):
            function, args = getattr(args[0], function), args[1:]
        try:
            if step.kind is Kind.CALL:
                return self._call_watched(function, args, kwargs, step.lines)
            result = function(*args, **kwargs)
            torch.set_autocast_cache_enabled(False)
            return result
        except (TrainingFault, CannotRecompute):
            raise
        except Exception as error:  # mostly the user's, which the real call is about to raise
            text = str(error).partition("\n")[0][:200]
            raise CannotRecompute(f"recomputing {_describe(step)} failed: {text}") from None

    def _call_watched(self, function: Callable[..., Any], args: Any, kwargs: Any, lines: Lines) -> Any:
        runtime = self._runtime
        mode, detail, root = runtime.calls.current_pass()
        if mode is None or root is None:
            return function(*args, **kwargs)
        lines = Lines(lines.nearest or self._caller.nearest, lines.own or self._caller.own)
        with contextlib.ExitStack() as stack:
            stack.enter_context(called_from(sys._getframe(), Site(root, LOSS_CODE, "", lines)))
            if Detail.FUNCTIONS in detail and runtime.dispatcher.subscribers("on_function_call", mode) + (
                runtime.dispatcher.subscribers("on_function_return", mode)
            ):
                self._functions.events_for = mode
                stack.enter_context(self._functions)
            if Detail.OPERATORS in detail and runtime.dispatcher.subscribers("on_operator", mode):
                self._operators.listen(mode)
                stack.enter_context(self._operators)
            runtime.busy = runtime.stopped  # the modes tell nothing of our own calls
            try:
                return function(*args, **kwargs)
            finally:
                runtime.busy = True

    def _note_result(self, step: Step, value: Value) -> None:
        result = self._values[value]
        if isinstance(result, Tensor):
            self._dtypes.add(result.dtype)
            self._makers[value] = self._runtime.calls.innermost()[1], step.lines, self._state.has_drawn

    def _keep_outputs(self) -> None:
        for index, value in enumerate(self._program.outputs):
            if value not in self._makers:
                continue
            tensor, (module, lines, is_random) = self._values[value], self._makers[value]
            # A later random operator may have written to it.
            is_random |= self._state.has_drawn and tensor.dim() > 0
            self._outputs[index] = tensor, None if is_random else _sample(tensor), module, lines
        for tensor, *_ in self._outputs.values():
            if (
                tensor.layout is torch.strided
                and tensor.numel() > _SAMPLE
                and id(tensor) not in self._state.real
            ):
                with unobserved():  # logits must not be held twice
                    tensor.data = tensor.new_zeros(()).expand(tensor.shape)

    def paired_with(self, result: Sequence[Any]) -> list[GraphOutput]:
        outputs = []
        for index, (tensor, sample, module, lines) in self._outputs.items():
            if isinstance(real := result[index], Tensor):
                real_sample = None if sample is None or real.shape != tensor.shape else _sample(real)
                samples = None if sample is None or real_sample is None else (real_sample, sample)
                outputs.append(GraphOutput(real, tensor, samples, module, lines))
        return outputs


def _sample(tensor: Tensor) -> Tensor | None:
    if tensor.layout is not torch.strided or tensor.is_nested or type(tensor) not in PLAIN_TYPES:
        return None
    with unobserved():
        if (count := tensor.numel()) <= _SAMPLE:
            return tensor.detach().flatten().clone()
        # A large prime spreads them over every row and column.
        places = torch.arange(_SAMPLE, device=tensor.device) * 2_654_435_761 % count
        return tensor.detach()[torch.unravel_index(places, tensor.shape)]


def _describe(step: Step) -> str:
    return name_of(step.target) + (f" at {step.lines.nearest}" if step.lines.nearest else "")
