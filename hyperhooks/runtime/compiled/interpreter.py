"""Runs a `Program` on the inputs of a real call, one step at a time, and keeps no value past its last use."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hyperhooks.events.compiled import Recomputation
from hyperhooks.events.source import first_line
from hyperhooks.findings import TrainingFault
from hyperhooks.runtime.compiled import memory
from hyperhooks.runtime.compiled.isolation import EarlySandbox
from hyperhooks.runtime.compiled.pieces import InPieces
from hyperhooks.runtime.compiled.program import (
    CannotRecompute,
    Kind,
    Program,
    Step,
    Value,
    leaves,
    name_of,
    why_not_plain,
    with_values,
)


class RecomputedFunction(torch.autograd.Function):
    """Stands in for one of the user's, whose results have a gradient though its operators have none."""

    @staticmethod
    def forward(ctx: Any, step: Step, run_body: Callable[[Step], Any], *inputs: Any) -> Any:
        result = run_body(step)
        step.mark_results(ctx, result)
        return result


class Interpreter:
    """For one run, which has to be `isolated`. Subclasses listen through the first three methods."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.state = Recomputation()
        self.sandbox = EarlySandbox(self.state)
        self._values: dict[Value, Any] = {}
        self._allowance = 0.0

    def at_module(self, step: Step) -> None:
        """A module's call begins or ends."""

    def at_result(self, step: Step, result: Tensor) -> None:
        """A step has made a tensor."""

    def call(self, step: Step, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def outputs(self, inputs: Sequence[Any], before_real_call: bool) -> Sequence[Any]:
        """Raises `CannotRecompute`."""
        program = self.program
        self._values = program.first_values(inputs)
        try:
            tensors = leaves(list(self._values.values()), Tensor)
            if reason := why_not_plain(tensors):
                raise CannotRecompute(reason)
            for tensor in tensors:
                self.sandbox.share(tensor)
                self.state.real.add(id(tensor))
            self._allowance = memory.allowance(program, inputs, before_real_call)
            written = (value for value in program.inputs if value.is_written)
            size = program.steps[0].peak_bytes
            with self.sandbox.on():
                self._run(
                    [Step(Kind.CALL, torch.clone, (item,), {}, item, peak_bytes=size) for item in written]
                )
                self._run(program.steps)
            return list(self.read(program.outputs))
        finally:
            self._values = {}

    def is_split(self, step: Step) -> bool:
        return step.peak_bytes > self._allowance

    def read(self, nested: Any) -> Any:
        return with_values(nested, self._values)

    def _run(self, steps: list[Step]) -> None:
        for step in steps:
            if (step.bytes_in_pieces or step.peak_bytes) > self._allowance:
                raise CannotRecompute(
                    f"compiled code is not seen past {_describe(step)}, "
                    "which would take more memory unfused than the run has used"
                )
            if step.result is None:
                self.at_module(step)
            else:
                self._values[step.result] = self._compute(step)
                if isinstance(self._values[step.result], Tensor):
                    self.at_result(step, self._values[step.result])
            for value in step.frees:
                self._values.pop(value, None)

    def _compute(self, step: Step) -> Any:
        try:
            if step.kind is Kind.AUTOGRAD_FUNCTION:
                return RecomputedFunction.apply(step, self._run_body, *self.read(step.args[0]))
            function, args, kwargs = step.bound(self._values)
            if self.is_split(step):
                with InPieces():
                    return self.call(step, function, args, kwargs)
            if step.kind is Kind.CALL:
                return self.call(step, function, args, kwargs)
            return function(*args, **kwargs)
        except (TrainingFault, CannotRecompute):
            raise
        except Exception as error:  # mostly the user's, which the real call is about to raise
            raise CannotRecompute(f"recomputing {_describe(step)} failed: {first_line(error)}") from None

    def _run_body(self, step: Step) -> Any:
        self._run(step.target)
        return self.read(step.args[1])


def _describe(step: Step) -> str:
    name = "an autograd.Function" if step.kind is Kind.AUTOGRAD_FUNCTION else name_of(step.target)
    return name + (f" at {step.lines.nearest}" if step.lines.nearest else "")
