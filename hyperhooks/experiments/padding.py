"""Change the padding: what stands at masked positions must not change any real output."""

from __future__ import annotations

import torch
from torch import Tensor

from hyperhooks.experiments.lab.baseline import Baseline
from hyperhooks.experiments.lab.graph import Op, Value
from hyperhooks.experiments.lab.laboratory import Blind, Lab, Skip
from hyperhooks.experiments.lab.masks import Padding, paddings_of, real_places
from hyperhooks.experiments.lab.narrowing import Crossing, at, crossing
from hyperhooks.experiments.lab.numbers import changed_at
from hyperhooks.experiments.lab.replay import Changes
from hyperhooks.experiments.lab.tape import Tape
from hyperhooks.experiments.lab.trimming import where_length_counts
from hyperhooks.findings import Code, Finding, Severity

PADDING_MATTERS = Code(
    "padding-changes-output",
    Severity.ERROR,
    "a sample's result depends on how long the others in its batch are, and differs from its result alone.",
)
_IGNORE_ZEROS = frozenset({"sum", "cumsum", "matmul", "bmm", "einsum", "conv1d", "conv2d"})
_NEED_A_MASK = ("mean", "sum", "attention", "softmax", "matmul", "lstm", "gru", "rnn", "getitem")
_MOST_CONTENTS, _MOST_CONVOLUTIONS = 3, 3


def run(lab: Lab, tape: Tape) -> list[Finding]:
    base = Baseline.of(lab, tape)
    paddings = paddings_of(base)[:_MOST_CONTENTS]
    if not paddings:
        raise Skip("the batch has no padding")
    for padding in paddings:
        # Only the most padded row is changed, so that the padded positions are known in any layout.
        row = int(padding.padded.sum(1).argmax())
        if found := _entry_of_values(base, padding, row):
            return [_finding(padding, found.op, "Changing only", found.is_routed)]
        if op := where_length_counts(base, padding, row):
            return [_finding(padding, op, "Cutting off", False)]
    return []


def _finding(padding: Padding, op: Op, change: str, is_routed: bool) -> Finding:
    # Without any mask, a convolution or a flat layer may be meant to take rows of one fixed length.
    is_meant = not padding.is_marked and not any(part in op.name for part in _NEED_A_MASK)
    severity = Severity.ERROR if padding.is_marked else Severity.WARNING
    return PADDING_MATTERS.finding(
        f"{change} the padded positions of a row changes its real outputs.\n"
        f"The padding gets in through {op}.",
        severity=Severity.INFO if is_meant or is_routed or op.name == "batch_norm" else severity,
        remediation="give that step the mask: hide padded keys from attention, pack the input of an RNN, and "
        "pool over the real positions only.",
        **at(op),
    )


def _entry_of_values(base: Baseline, padding: Padding, row: int) -> Crossing | None:
    flags = padding.padded & (torch.arange(len(padding.padded)) == row)[:, None]
    content = padding.source.tensor
    real = content[~padding.spread(padding.padded).to(content.device).expand_as(content)]
    changes: Changes = {padding.key: changed_at(padding.spread(flags), real)}
    for _ in range(_MOST_CONVOLUTIONS):
        if (output := _moved_output(base, changes, padding.padded)) is None:
            break
        found = crossing(base, changes, output, flags[row])
        if (zeros := _zeros_at_padding(base, found.op, int(padding.padded.sum()))) is None:
            return found
        # Zeros add nothing to a sum. But a convolution leaves other values there for the next step.
        result = found.op.outputs[""]
        if found.op.name != "conv1d" or result.shape[2:] != zeros.shape[2:]:
            break
        changes = {result.key: changed_at(zeros & flags[:, None])}
    return None


def _moved_output(base: Baseline, changes: Changes, padded: Tensor) -> Value | None:
    places = {output: real_places(output.shape, padded) for output in base.outputs}
    # Outputs of another length may still belong to padded positions, so only the trained ones count.
    others = [score for score in base.counted if places[score.prediction] is None and not padded[:, 0].any()]
    others = others if all(real is None for real in places.values()) else []
    if not others and all(real is None for real in places.values()):
        raise Blind("the outputs' layout does not show which of them are at padded positions")
    run = base.run(changes)
    for output, real in places.items():
        if real is not None and (moved := base.moved(run, output)) is not None and (moved.cpu() & real).any():
            return output
    for score in others:
        moved = base.moved(run, score.prediction)
        if moved is not None and (score.by_target(moved) & base.counted[score]).any():
            return score.prediction
    return None


def _zeros_at_padding(base: Baseline, op: Op, count: int) -> Tensor | None:
    """Where its input is zero throughout the features, if that holds for all padding and so does no harm."""
    if op.name not in _IGNORE_ZEROS:
        return None
    inputs = [value for value in op.inputs if value.from_batch and value.is_float and len(value.shape) > 2]
    kept = base.lab.run(base.tape, base.conditions, keep=[value.key for value in inputs]).kept
    for tensor in kept.values():
        zeros = (tensor == 0).all(1 if op.name.startswith("conv") else -1, keepdim=True).cpu()
        if zeros.sum() >= count:
            return zeros
    return None
