"""Change the future: where targets are later inputs, a prediction must not depend on its target or beyond."""

from __future__ import annotations

import torch
from torch import Tensor

from hyperhooks.experiments.lab.baseline import Baseline
from hyperhooks.experiments.lab.laboratory import Blind, Lab, Skip
from hyperhooks.experiments.lab.narrowing import at, crossing
from hyperhooks.experiments.lab.numbers import changed_at
from hyperhooks.experiments.lab.replay import Changes
from hyperhooks.experiments.lab.sequences import Shift, shifts_of
from hyperhooks.experiments.lab.tape import Tape
from hyperhooks.findings import Code, Finding, Severity

SEES_THE_FUTURE = Code(
    "sees-the-future",
    Severity.ERROR,
    "the model can read the answer, so its loss falls in training and it fails when it has to generate.",
)
_FEWEST_CUTS = 8


def run(lab: Lab, tape: Tape) -> list[Finding]:
    base = Baseline.of(lab, tape)
    shifts = shifts_of(base)
    if not shifts:
        raise Skip("the targets are not later inputs")
    findings = []
    for score in dict.fromkeys(shift.score for shift in shifts):
        leaks = []
        for shift in [shift for shift in shifts if shift.score is score]:
            if (cut := _leaking_cut(base, shift)) is None:
                break  # the decoder's own input is safe. An encoder may read the whole text, as in a VAE.
            leaks.append((shift, cut))
        else:
            findings.append(_finding(base, *leaks[0]))
    return findings[:1]


def _changes(shift: Shift, cuts: Tensor) -> Changes:
    """Other inputs from each row's cut on. Only trained ids change, as others may stand for images."""
    inputs = shift.by_row
    later = torch.arange(inputs.shape[1]) >= cuts[:, None]
    if shift.source.is_float:
        return {shift.source.key: changed_at(shift.spread(later))}
    return {shift.source.key: changed_at(shift.spread(later & shift.trained), inputs[shift.trained])}


def _leaking_cut(base: Baseline, shift: Shift) -> int | None:
    """Each row is cut at another place, since a leak may stay within a block or a window."""
    inputs, judged = shift.by_row, shift.targets_in_source
    if not shift.source.is_float:
        # A position in left padding has nothing to attend to, and some kernels then give it everything.
        padding = (inputs == inputs[:, :1]).reshape(*inputs.shape[:2], -1).all(2).long().cumprod(1).bool()
        judged &= ~padding[shift.rows, (shift.positions - 1).clamp(0, inputs.shape[1] - 1)]
    choices = [shift.positions[judged & (shift.rows == row)].unique() for row in range(len(inputs))]
    generator, has_effect = torch.Generator().manual_seed(0), False
    for _ in range(min(3, -(-_FEWEST_CUTS // len(inputs)))):
        picks = (own[torch.randperm(len(own), generator=generator)[:1]].tolist() for own in choices)
        cuts = torch.tensor([pick[0] if pick else inputs.shape[1] for pick in picks])
        moved = base.moved(base.run(_changes(shift, cuts)), shift.score.prediction)
        if moved is None:
            continue
        has_effect |= bool(moved.any())
        leaked = shift.score.by_target(moved) & judged & (shift.positions <= cuts[shift.rows])
        leaked &= cuts[shift.rows] < inputs.shape[1]
        if leaked.any():
            return int(cuts[shift.rows[leaked]].median())
    if not has_effect:
        raise Blind("changing later inputs changed no prediction at all")
    return None


def _finding(base: Baseline, shift: Shift, cut: int) -> Finding:
    rows, length = shift.by_row.shape[:2]
    changes = _changes(shift, torch.full((rows,), cut))
    found = crossing(base, changes, shift.score.prediction, torch.arange(length) >= cut)
    if found.is_routed:
        message = f"Later positions reach earlier ones through a learned choice, by {found.op}."
        return SEES_THE_FUTURE.finding(message, severity=Severity.INFO, **at(found.op))
    return SEES_THE_FUTURE.finding(
        f"The targets are later inputs, and changing the inputs from position {cut} on changes predictions "
        f"that come before it.\nThe future first reaches the past through {found.op}.",
        remediation="make that step causal: mask later positions in attention, pad a convolution on the left "
        "only, run an RNN in one direction, and take no statistics over time.",
        **at(found.op),
    )
