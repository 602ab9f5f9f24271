"""Raise the precision: the outputs must stay what they are, within rounding."""

from __future__ import annotations

import torch

from hyperhooks.experiments.lab.baseline import Baseline
from hyperhooks.experiments.lab.graph import Op
from hyperhooks.experiments.lab.laboratory import Blind, Conditions, Lab
from hyperhooks.experiments.lab.narrowing import at
from hyperhooks.experiments.lab.numbers import gap, sample, usual_gap
from hyperhooks.experiments.lab.replay import Run
from hyperhooks.experiments.lab.tape import Tape
from hyperhooks.findings import Code, Finding, Severity

PRECISION_TOO_LOW = Code(
    "precision-changes-output",
    Severity.WARNING,
    "rounding there wipes out much of the signal, so the model trains on noise.",
)
_ALLOWED = {torch.float32: 0.15, torch.float64: 0.03}
"""By the raised precision. A deep model in bfloat16 is a few percent off, and in TF32 a tenth of that."""
_DRAWS = ("rand", "normal", "uniform", "dropout", "bernoulli", "gumbel", "exponential")


def run(lab: Lab, tape: Tape) -> list[Finding]:
    base = Baseline.of(lab, tape)
    training = base.conditions.training
    low = lab.run(tape, Conditions(training), keep=base.keys, note=sample)
    is_narrow = any(value.dtype.is_floating_point and value.dtype.itemsize < 4 for value in low.path)
    dtype = torch.float32 if is_narrow else torch.float64
    try:
        high = lab.run(tape, Conditions(training, dtype), keep=base.keys, note=sample)
    except (RuntimeError, TypeError, ValueError):
        raise Blind(f"the pass does not run in {dtype}") from None
    error = max(
        (usual_gap(high.kept[key], low.kept[key]) for key in high.kept.keys() & low.kept), default=0.0
    )
    if error <= max(_ALLOWED[dtype], 10 * base.noise):
        return []
    if any(word in op.name and op.name != "dropout" for op in low.path_ops for word in _DRAWS):
        raise Blind("the pass draws other random numbers in another precision")
    op, jump = _largest_jump(low, high)
    if op is None or jump < 8:
        return []  # rounding adds up over many steps, or a learned choice has flipped
    return [
        PRECISION_TOO_LOW.finding(
            f"In {dtype} the outputs differ by {error:.0%}. Rounding grows {jump:,.0f} times in {op}.",
            remediation="compute that step, and what it is given, in float32 or higher, or write it so that "
            "it subtracts no two large numbers that are nearly equal.",
            **at(op, error=error),
        )
    ]


def _largest_jump(low: Run, high: Run) -> tuple[Op | None, float]:
    """The first call whose result is several percent off, and how much more that is than its inputs."""
    errors = {}
    for value in low.path:
        a, b = high.notes.get(value.key), low.notes.get(value.key)
        if a is None or b is None or value.op is None:
            continue
        errors[value] = gap(a, b)
        if errors[value] > 0.05:
            rounding = torch.finfo(value.dtype).eps / 4 if value.dtype.is_floating_point else float("inf")
            inherited = [errors.get(item, 0.0) for item in value.inputs]
            return value.op, errors[value] / max([rounding, *inherited])
    return None, 0.0
