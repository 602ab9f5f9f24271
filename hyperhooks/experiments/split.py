"""Split the batch: under accumulation, a target must weigh the same in whichever micro-batch it falls."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from hyperhooks.experiments.lab.graph import Key, Op, Value
from hyperhooks.experiments.lab.laboratory import Lab, Skip
from hyperhooks.experiments.lab.narrowing import at
from hyperhooks.experiments.lab.replay import Run
from hyperhooks.experiments.lab.scores import BY_CLASS, inside_model, last_outputs
from hyperhooks.experiments.lab.tape import Tape
from hyperhooks.findings import Code, Finding, Severity

DEPENDS_ON_SPLIT = Code(
    "loss-depends-on-split",
    Severity.ERROR,
    "the targets of a short micro-batch weigh more than those of a long one, so the same batch trains "
    "another model when it is split differently.",
)
_WARNS_FROM, _ERROR_FROM = 0.05, 0.15


@dataclass
class _Term:
    """One micro-batch's part of a loss."""

    op: Op
    count: float
    weight: float
    """Of each target that counts, in what backward starts from."""
    is_mean: bool


def run(lab: Lab, tape: Tape) -> list[Finding]:
    updates = [[other for other in update if other.place == tape.place] for update in lab.updates]
    updates = [passes for passes in updates if len(passes) > 1]
    updates = [passes for passes in updates if all(other.adds_to_last for other in passes[1:])][-2:]
    if not updates:
        raise Skip("no gradients are accumulated over micro-batches")
    losses = [_losses(lab, passes) for passes in updates]
    if not all(losses):
        raise Skip("the micro-batches have no loss in common")
    # A short last batch of an epoch may spoil one update, so all must show it.
    uneven = [next(filter(_is_uneven, update), None) for update in losses]
    if all(uneven) and _weight_error(terms := max(filter(None, uneven), key=_weight_error)) >= _WARNS_FROM:
        return [_uneven_finding(terms)]
    totals = [abs(term.count * term.weight) if term.is_mean else 0 for term in losses[-1][0]]
    if lab.applies_plain_sum and all(math.isclose(total, 1, rel_tol=1e-4) for total in totals):
        return [_undivided_finding(losses[-1][0][0].op)]
    return []


def _uneven_finding(terms: list[_Term]) -> Finding:
    counts, op, error = [term.count for term in terms], terms[0].op, _weight_error(terms)
    return DEPENDS_ON_SPLIT.finding(
        f"Each micro-batch is averaged over its own targets, of which there are {min(counts):,.0f} to "
        f"{max(counts):,.0f}. So a target's weight is typically {error:.0%} off that in the whole batch.\n"
        f"The loss is reduced by {op}.",
        severity=Severity.ERROR if error >= _ERROR_FROM else Severity.WARNING,
        remediation="sum each micro-batch's loss, and divide by the number of targets in all of them.",
        **at(op, counts=counts, weight_error=error),
    )


def _undivided_finding(op: Op) -> Finding:
    return DEPENDS_ON_SPLIT.finding(
        f"The mean losses of the micro-batches are added up, and never divided by their number.\n"
        f"The mean is taken by {op}.",
        severity=Severity.WARNING,
        why_unsafe="the gradient grows with the number of micro-batches, and with it the effect of clipping "
        "and the step of SGD.",
        remediation="divide each loss by the number of micro-batches.",
        **at(op),
    )


def _losses(lab: Lab, passes: list[Tape]) -> list[list[_Term]]:
    """The terms of each loss that several micro-batches have. Tasks with heads of their own share none."""
    by_place: dict[Key, list[_Term]] = defaultdict(list)
    for tape in passes:
        graph = lab.run(tape)
        heads = tuple(value.op.module for value in last_outputs(graph) if value.op)
        for term in _terms(lab, tape, graph):
            by_place[heads, term.op.key].append(term)
    return [terms for terms in by_place.values() if len(terms) > 1]


def _is_uneven(terms: list[_Term]) -> bool:
    """Each micro-batch weighs the same in all, although their sizes differ."""
    counts, totals = [term.count for term in terms], [abs(term.count * term.weight) for term in terms]
    spread = max(counts) / min(counts) - 1
    return spread > 0 and max(totals) <= min(totals) * (1 + spread / 5)


def _terms(lab: Lab, tape: Tape, graph: Run) -> Iterator[_Term]:
    inside = inside_model(graph)
    sums = [op for op in graph.path_ops if _is_reduction(op) and op.outputs[""] not in inside]
    keep = [_summed(op).key for op in sums if op.name == "sum"]
    run = lab.run(tape, keep=keep, gradients=[op.outputs[""].key for op in sums])
    for op in [op for op in sums if op.outputs[""].key in run.gradients]:
        count, weight = _count(op, run), float(run.gradients[op.outputs[""].key])
        is_mean = op.name != "sum" and op.kwargs.get("reduction", "mean") != "sum"
        if count > 0 and weight:
            yield _Term(op, count, weight / count if is_mean else weight, is_mean)


def _summed(op: Op) -> Value:
    """What a sum of sums started from."""
    inner = op.inputs[0].op
    return _summed(inner) if inner is not None and inner.name == "sum" else op.inputs[0]


def _count(op: Op, run: Run) -> float:
    """Of the targets that it takes in. Where classes have weights, each target counts by its own."""
    if op.name == "sum":
        return int(run.kept[_summed(op).key].count_nonzero())  # a mask has set the rest to zero
    if op.name not in BY_CLASS or op.inputs[1].is_float or op.inputs[1].data is None:
        return math.prod(op.inputs[0].shape)
    targets, weights = op.inputs[1].tensor.cpu(), op.kwargs.get("weight")
    targets = targets[targets != op.kwargs.get("ignore_index", -100)]
    return (
        len(targets) if weights is None or weights.data is None else float(weights.data.cpu()[targets].sum())
    )


def _is_reduction(op: Op) -> bool:
    is_loss = op.name in ("sum", "mean") or op.name.endswith("_loss") or "cross_entropy" in op.name
    if not (is_loss and "" in op.outputs and op.outputs[""].shape == ()):
        return False
    return op.inputs[0].learned and op.inputs[0].from_batch and op.inputs[0].shape != ()


def _weight_error(terms: list[_Term]) -> float:
    """How far the targets' weights are from equal ones. So is the gradient, if targets pull independently."""
    counts = torch.tensor([term.count for term in terms], dtype=torch.float64)
    weights = torch.tensor([term.weight for term in terms], dtype=torch.float64)
    shares = counts / counts.sum()
    return float((shares * (weights / (shares * weights).sum() - 1).square()).sum().sqrt())
