"""Check the gradient: backward must agree with finite differences of forward.

Each hand-written backward is tried by itself, on its real inputs. Then the whole pass is.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from hyperhooks.experiments.lab.derivatives import Outcome, try_backward
from hyperhooks.experiments.lab.graph import Op, Value, ancestors
from hyperhooks.experiments.lab.laboratory import Blind, Conditions, Lab, Skip
from hyperhooks.experiments.lab.narrowing import at
from hyperhooks.experiments.lab.numbers import typical_size
from hyperhooks.experiments.lab.replay import Run
from hyperhooks.experiments.lab.tape import Tape
from hyperhooks.findings import Code, Finding, Severity

WRONG_BACKWARD = Code(
    "wrong-backward",
    Severity.ERROR,
    "every weight before it follows a gradient that is not the loss's, so training is slow or goes astray.",
)
ESTIMATED = Code("gradient-estimated", Severity.INFO)
_ALLOWED = 0.02
_LEAVE_AUTOGRAD = frozenset({"register_hook", "BackwardHookFunction", "item", "tolist", "numpy", "float"})


def run(lab: Lab, tape: Tape) -> list[Finding]:
    graph = lab.run(tape, gradients=[])
    custom = [op for op in graph.path_ops if op.custom and any(it.needs_grad for it in op.outputs.values())]
    firsts = list({(op.name, op.line): op for op in reversed(custom)}.values())[::-1]
    outcomes = {op: _try(lab, tape, op) for op in firsts}
    findings = [finding for op, outcome in outcomes.items() if (finding := _finding(op, *outcome))]
    untried = [op for op, (outcome, _) in outcomes.items() if outcome is Outcome.UNKNOWN]
    return findings or _judge_pass(lab, tape, graph, untried)


def _try(lab: Lab, tape: Tape, op: Op) -> tuple[Outcome, float]:
    results = [value.key for value in op.outputs.values()]
    real = lab.run(tape, keep=[value.key for value in op.inputs], gradients=results)
    return try_backward(op, real, lab.rewind)


def _finding(op: Op, outcome: Outcome, error: float) -> Finding | None:
    if outcome is Outcome.WRONG:
        function_class = getattr(op.function, "__self__", None)
        backward = getattr(getattr(function_class, "backward", None), "__code__", None)
        written = f" Its backward starts at line {backward.co_firstlineno}." if backward else ""
        return WRONG_BACKWARD.finding(
            f"The backward of {op} is {error:.0%} off the finite differences of its forward.{written}",
            remediation="derive that backward again, and test it with `torch.autograd.gradcheck`.",
            **at(op, error=error),
        )
    if outcome in (Outcome.RIGHT, Outcome.UNKNOWN):
        return None
    return ESTIMATED.finding(f"The gradient of {op} is not its derivative: {outcome.value}.", **at(op))


def _judge_pass(lab: Lab, tape: Tape, graph: Run, untried: list[Op]) -> list[Finding]:
    reached = ancestors(graph.path[-1:], by_gradient=True)
    starts = [it for it in reached if it.op and it.learned and it.from_batch and it.dtype.is_floating_point]
    if not starts:
        raise Skip("no gradient flows through what is computed from the batch")
    is_narrow = any(value.dtype.itemsize < 4 for value in starts)
    # Dropout may draw other masks in float64, and then only eval mode compares.
    for training in (True, False):
        trained = (
            Conditions(training, torch.float32) if is_narrow or not _on_host(lab) else Conditions(training)
        )
        if (error := _error_at(lab, tape, starts[0], trained)) is not None:
            break
    else:
        raise Blind("the pass does not run smoothly in float64")
    if error <= _ALLOWED:
        return []
    if cut := _first_cut(graph):
        message = f"The gradient is {error:.0%} off finite differences, as it is stopped or changed by {cut}."
        return [ESTIMATED.finding(message, **at(cut))]
    if untried:
        raise Blind(f"{untried[0]} runs in no precision that finite differences need")
    if any(op.custom for op in graph.path_ops):
        return []  # each has been tried by itself, and may round to float32 inside
    # Everything before the fault has a wrong gradient, so the last such value is where it enters.
    low, high = 0, len(starts) - 1
    while low < high:
        middle = (low + high + 1) // 2
        is_wrong = (_error_at(lab, tape, starts[middle], trained) or 0) > _ALLOWED
        low, high = (middle, high) if is_wrong else (low, middle - 1)
    op = next((op for op in graph.path_ops if starts[low] in op.inputs), graph.path_ops[-1])
    return [
        WRONG_BACKWARD.finding(
            f"The gradient is {error:.0%} off finite differences. The difference enters near {op}.",
            severity=Severity.WARNING,
            remediation="look there for a write through `.data`, or a checkpoint that does not repeat.",
            **at(op, error=error),
        )
    ]


def _on_host(lab: Lab) -> bool:
    return all(device.type == "cpu" for device in lab.devices)


def _error_at(lab: Lab, tape: Tape, value: Value, trained: Conditions) -> float | None:
    """Along the gradient of one value. None if finite differences cannot be had."""
    point = lab.run(tape, trained, keep=[value.key]).kept.get(value.key)
    if point is None:
        return None
    moved = partial(_moved, size=typical_size(point))
    try:
        real = lab.run(tape, trained, gradients=[value.key], changes={value.key: moved})
    except RuntimeError:  # activation checkpointing recomputes in the model's own precision
        return None
    if value.key not in real.gradients or not (slope := float(real.gradients[value.key].double().norm())):
        return None
    size = max(float(point.double().norm()), 1e-2)

    def measured(dtype: torch.dtype, share: float) -> float | None:
        step = (real.gradients[value.key].double() * (share * size / slope)).to(dtype)
        moves = ({value.key: partial(moved, step=sign * step)} for sign in (1, -1))
        try:
            up, down = (float(lab.run(tape, replace(trained, dtype=dtype), changes=it).loss) for it in moves)
        except (RuntimeError, TypeError, ValueError):  # a kernel refuses the dtype
            return None
        is_same_pass = abs(up - float(real.loss)) <= 1e-4 * abs(up) + 2 * slope * share * size
        return (up - down) / (2 * share * size * slope) if is_same_pass else None

    fine = measured(torch.float64, 1e-6)
    if fine is not None and abs(fine - 1) <= _ALLOWED:
        return abs(fine - 1)
    wider = measured(torch.float32, 3e-3) if fine is None else measured(torch.float64, 1e-4)
    if wider is None:
        return None
    # A difference counts only if two steps agree on it. Otherwise rounding may have made it.
    is_sound = fine is not None and abs(wider - fine) < abs(fine - 1) / 10
    return abs(wider - 1) if is_sound or abs(wider - 1) <= _ALLOWED else None


def _moved(tensor: Tensor, size: float, step: Tensor | float = 0.0) -> Tensor:
    """A little noise breaks ties, as of a maximum over repeated tokens, where there is no derivative."""
    noise = torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return tensor + noise.to(tensor) * (size / 100) + step


def _first_cut(run: Run) -> Op | None:
    """Where the code itself takes a value out of autograd, or has a say in backward."""
    on_path = set(run.path_ops)
    for op in run.ops:
        floats = [value for value in op.outputs.values() if value.is_float]
        is_stopped = op in on_path and floats and not any(value.needs_grad for value in floats)
        leaves = op.name in _LEAVE_AUTOGRAD and (op.name != "float" or not op.outputs)
        if (is_stopped or leaves) and not op.takes_only_shape and any(v.needs_grad for v in op.inputs):
            return op
    return None
