"""The vital signs in words, each as a title and a text."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from hyperhooks.phrases import counted
from hyperhooks.report.wording import figure, title_of

if TYPE_CHECKING:
    from hyperhooks.analysis.vitals import Sign, Vitals

_DIRECTIONS = {"falling": "falling", "rising": "rising", "unclear": "no clear trend"}
_SAME_CHANCE = 0.25
"""Chance depends on the batch. It is given twice only if it has changed by more than this share."""


def vital_signs(vitals: Vitals) -> list[tuple[str, str]]:
    if not (vitals.loss or vitals.grad_norm or vitals.update_ratio):
        return [("Vital signs", "none were recorded")]
    return [
        ("Loss" if vitals.rank is None else f"Loss on rank {vitals.rank}", _loss(vitals)),
        (title_of("grad_norm"), course(vitals.grad_norm)),
        (title_of("update_ratio"), course(vitals.update_ratio)),
    ]


def course(sign: Sign | None) -> str:
    return "not recorded" if sign is None else ", then ".join(filter(None, [_ends(sign), _break(sign)]))


def _ends(sign: Sign) -> str:
    if sign.first is None or sign.last is None:
        return ""
    last = figure(sign.last)
    return last if sign.first == sign.last else f"from {figure(sign.first)} to {last}"


def _break(sign: Sign) -> str:
    return "" if sign.non_finite_from is None else f"NaN or inf from step {sign.non_finite_from:,}"


def _loss(vitals: Vitals) -> str:
    loss, trend = vitals.loss, vitals.trend
    if loss is None or loss.last is None:
        return course(loss)
    if loss.non_finite_from is not None:
        ending = f"then {_break(loss)}"
    elif trend is None:
        ending = "too few steps for a trend"
    else:
        ending = f"{_DIRECTIONS[trend.direction]} over the last {counted(trend.steps, 'step')}"
    return f"{_ends(loss)} (chance {_chance(vitals.chance_loss)}), {ending}"


def _chance(sign: Sign | None) -> str:
    if sign is None or sign.first is None or sign.last is None:
        return "is not known"
    is_steady = math.isclose(sign.first, sign.last, rel_tol=_SAME_CHANCE)
    return f"is {figure(sign.last)}" if is_steady else f"went {_ends(sign)}"
