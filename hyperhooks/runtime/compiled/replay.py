"""Plays a `Program` after its real call, with autograd, so that its backward can be played too.

Unlike an `Interpreter`, it keeps what backward needs, gives no events, and leaves isolation to its caller.
"""

from __future__ import annotations

import functools
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from hyperhooks.events.graphs import InPiece, Values
from hyperhooks.events.model import Node
from hyperhooks.events.operators import Site, called_from
from hyperhooks.runtime.compiled.program import (
    CannotRecompute,
    Kind,
    Program,
    Step,
    Value,
    in_order,
    leaves,
    name_of,
    with_values,
)

_LEAST_PIECE = 128
"""In steps. A layer of a transformer has about 70."""


def play(
    program: Program,
    modules: Mapping[str, Node],
    inputs: Sequence[Any],
    site: Site,
    in_piece: InPiece | None = None,
) -> Sequence[Any]:
    """`modules` has the place of each inlined module, by its source. `site` is that of the graph's call."""
    if program.hidden is not None:
        raise CannotRecompute(program.hidden)
    sites = _sites(program, modules, site)
    values = program.first_values(inputs)
    size = _piece_size(len(program.steps))
    for start in range(0, len(program.steps), size):
        steps = program.steps[start : start + size]
        arguments = [(step.args, step.kwargs) for step in in_order(steps) if step.result is not None]
        read = {value: values[value] for value in leaves(arguments, Value) if value in values}
        run = functools.partial(_run_on_own, steps, sites)
        values.update(run(read) if in_piece is None else in_piece(run, read))
        for value in (value for step in in_order(steps) for value in step.frees):
            values.pop(value, None)
    outputs: Sequence[Any] = with_values(program.outputs, values)
    return outputs


def _piece_size(steps: int) -> int:
    """Backward holds the values between all pieces, and the activations of one."""
    return max(_LEAST_PIECE, 3 * math.isqrt(steps))


def _sites(program: Program, modules: Mapping[str, Node], call: Site) -> dict[Value, Site]:
    sites, running = {}, [(call.root, call.module)]
    for step in in_order(program.steps):
        if step.kind is Kind.ENTER_MODULE:
            node = modules.get(step.target.source)
            running.append(running[-1] if node is None else (node.root, node.name))
        elif step.kind is Kind.LEAVE_MODULE:
            running = running[:-1] or running
        elif step.result is not None:
            sites[step.result] = Site(*running[-1], name_of(step.target), step.lines_in(call.lines))
    return sites


def _run_on_own(steps: list[Step], sites: dict[Value, Site], given: Values) -> Values:
    values = dict(given)
    _run(steps, sites, values)
    return values


def _run(steps: list[Step], sites: dict[Value, Site], values: Values) -> None:
    for step in steps:
        if step.result is not None:
            with called_from(sys._getframe(), sites[step.result]):
                values[step.result] = _compute(step, sites, values)
        for value in step.frees:
            values.pop(value, None)


def _compute(step: Step, sites: dict[Value, Site], values: Values) -> Any:
    if step.kind is Kind.AUTOGRAD_FUNCTION:
        return AutogradFunction.apply(step, sites, values, *with_values(step.args[0], values))
    function, args, kwargs = step.bound(values)
    return function(*args, **kwargs)


class AutogradFunction(torch.autograd.Function):
    """Stands in for one of the user's. Dynamo has traced both of its methods, but not kept its name."""

    @staticmethod
    def forward(ctx: Any, step: Step, sites: dict[Value, Site], values: Values, *inputs: Any) -> Any:
        _run(step.target, sites, values)
        result, saved = with_values((step.args[1], step.kwargs["saved"]), values)
        step.mark_results(ctx, result)
        ctx.save_for_backward(*leaves(saved, torch.Tensor))
        ctx.others = [None if isinstance(item, torch.Tensor) else item for item in saved]
        ctx.program, ctx.site, ctx.input_count = step.backward, sites[step.result], len(inputs)  # type: ignore[index]
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        tensors = iter(ctx.saved_tensors)
        given = [*gradients, *(next(tensors) if item is None else item for item in ctx.others)]
        padding = [None] * (len(ctx.program.inputs) - len(given))  # torch 2.8 passes a context first
        result = play(ctx.program, {}, [*padding, *given], ctx.site)
        results = list(result) if isinstance(result, (tuple, list)) else [result]
        return None, None, None, *results, *[None] * (ctx.input_count - len(results))
