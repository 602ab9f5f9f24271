"""Tells the updates that a loss scaler skips in healthy float16 training from those that show a fault."""

from __future__ import annotations

import torch

from hyperhooks.events import GradientNorms
from hyperhooks.events.operators import LOSS_CODE
from hyperhooks.hooks.nan.causes import Case, Cause, Origin
from hyperhooks.hooks.nan.entries import Segment

_FORWARD_OVERFLOWS_ALLOWED = 2
_HOPELESS_SCALE = 1


class Skips:
    def __init__(self) -> None:
        self.forward_overflows = 0
        """Those that have been reported as mere infos."""
        self.has_named_bad_gradients = False

    def is_news(self, case: Case) -> bool:
        """False where a smaller scale may be all that is needed."""
        if case.bad_loss:
            return not _is_loss_scaling(case.origin)
        scale = case.norms.loss_scale if case.norms is not None else None
        in_float16 = case.segment is None or uses_float16(case.segment)
        could_be_scale = case.origin.cause is Cause.OVERFLOW or (in_float16 and not case.origin.is_exact)
        if could_be_scale and (scale or 0.0) >= _HOPELESS_SCALE:
            return False
        self.has_named_bad_gradients = case.origin.is_exact
        return True

    def is_alarm(self, case: Case) -> bool:
        if case.norms is not None and case.norms.loss_scale is None:
            return True  # only under a loss scale are some skips expected
        # No smaller scale cures a bad loss, but a rare overflow in forward costs only its batch.
        may_be_overflow = case.origin.cause is Cause.OVERFLOW or case.origin.is_guess
        is_rare_overflow = may_be_overflow and self.forward_overflows < _FORWARD_OVERFLOWS_ALLOWED
        return case.bad_loss and not is_rare_overflow


def scale_may_be_too_high(segment: Segment, norms: GradientNorms) -> bool:
    return uses_float16(segment) and (norms.loss_scale or 0.0) >= 4 * _HOPELESS_SCALE


def uses_float16(segment: Segment) -> bool:
    cast = (dtype for entry in segment.entries for _, dtype in entry.autocast)
    weights = (param.tensor for call in segment.calls for param in call.root.parameters)
    stored = (weight.dtype for weight in weights if weight is not None)
    if any(graph.may_use_float16 for graph in segment.graphs):
        return True
    return not segment.entries or torch.float16 in cast or torch.float16 in stored


def _is_loss_scaling(origin: Origin) -> bool:
    """Whether the loss overflowed only as GradScaler multiplied it."""
    if origin.cause is not Cause.OVERFLOW or origin.taint is None:
        return False
    birth = origin.taint.birth
    site = birth.place.site
    return site is not None and (site.module, site.operator, birth.output.numel) == (LOSS_CODE, "mul", 1)
