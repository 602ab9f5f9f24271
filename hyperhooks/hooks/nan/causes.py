"""Why a value went bad."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum

import torch
from torch import Tensor

from hyperhooks.analysis.operator_call import NotRunnable
from hyperhooks.events import Param, RunState
from hyperhooks.hooks.nan.tape import Segment
from hyperhooks.hooks.nan.tracer import Birth, Taint, count_bad, storage_of
from hyperhooks.records import Stats
from hyperhooks.tensors import tensor_stats
from hyperhooks.tensors.norms import Norms

_POLES = "div reciprocal rsqrt log log2 log10 log1p logit atanh xlogy lgamma digamma erfinv addcdiv"


class Cause(str, Enum):
    DATA = "data"
    WEIGHT = "weight"
    OVERFLOW = "overflow"
    DOMAIN = "domain"
    MASK = "mask"
    CONSTANT = "constant"
    UPDATE = "update"
    UNTRACED = "untraced"
    """An argument was bad that is neither data nor a weight, and that no traced operator made."""
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class Origin:
    cause: Cause
    taint: Taint | None = None
    tensor: str = ""
    """The name of the input, weight or buffer that was bad; for a mask, of the one that holds it."""
    stats: Stats | None = None
    detail: str = ""


def origin_of(taint: Taint, run: RunState) -> Origin:
    birth = taint.birth
    if taint.mask is not None:
        return Origin(Cause.MASK, taint, origin_of(taint.mask, run).tensor)
    if taint.address is None:
        return Origin(Cause.CONSTANT if birth.numbers else _of_arithmetic(birth), taint)
    for name, tensor in _weights_and_buffers(run):
        if (storage := storage_of(tensor)) is not None and storage._cdata == taint.address:
            stats = tensor_stats(tensor)
            if stats.nan or stats.inf:  # weights may share one storage
                return Origin(Cause.WEIGHT, taint, name, stats)
    kept, seen = taint.kept, birth.inputs.get(taint.argument)
    one_number = seen is not None and seen.numel == 1
    if kept is not None and not kept.computed and not (one_number and kept.module is None):
        return Origin(Cause.DATA, taint, kept.name, tensor_stats(kept.value))
    is_constant = one_number and not (kept is not None and kept.computed)
    return Origin(Cause.CONSTANT if is_constant else Cause.UNTRACED, taint)


def _of_arithmetic(birth: Birth) -> Cause:
    """Finite inputs gave a non-finite result."""
    nan = bool(birth.output.nan)
    if birth.call is not None:
        try:
            with torch._C._DisableTorchDispatch():
                counts = [count_bad(result) for result in birth.call.in_float64().run()]
        except NotRunnable:
            pass
        else:
            if not any(map(any, counts)):
                return Cause.OVERFLOW
            nan = any(count for count, _ in counts)
    operator = birth.place.operator.rstrip("_")
    power_of_zero = operator == "pow" and any(stats.zeros for stats in birth.inputs.values())
    return Cause.DOMAIN if nan or power_of_zero or operator in _POLES.split() else Cause.OVERFLOW


def _weights_and_buffers(run: RunState) -> Iterator[tuple[str, Tensor]]:
    for root in run.roots:
        for name, module in root.named_modules():
            for key, tensor in (*module._parameters.items(), *module._buffers.items()):
                if tensor is not None:
                    yield f"{name}.{key}".lstrip("."), tensor


def bad_among(parameters: Sequence[Param], gradients: bool = False) -> list[Param]:
    pairs = [(param, param.gradient if gradients else param.tensor) for param in parameters]
    present = [(param, tensor) for param, tensor in pairs if tensor is not None]
    norms = Norms([tensor for _, tensor in present]).result()[0]
    return [param for (param, _), norm in zip(present, norms, strict=True) if not math.isfinite(norm)]


def origin_at_sight(segment: Segment | None, run: RunState, why_no_more: str) -> Origin:
    """What shows with no trace: NaN in an input or a weight. An infinity there may be a mask."""
    for kept in segment.kept if segment is not None else ():
        if kept.module is not None and not kept.computed and count_bad(kept.value)[0]:
            return Origin(Cause.DATA, None, kept.name, tensor_stats(kept.value))
    for param in bad_among([param for root in run.roots for param in root.parameters]):
        stats = tensor_stats(param.tensor)
        if stats.nan or param.trainable:
            return Origin(Cause.WEIGHT, None, param.name, stats)
    return Origin(Cause.UNKNOWN, detail=why_no_more)
