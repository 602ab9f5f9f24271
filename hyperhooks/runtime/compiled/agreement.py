"""Holds the real results of a graph against the recomputed ones.

A compiler may round in other places, and some graphs make much of that: a deep network at its start, a
router near a tie, a difference of equal terms. So a large gap is held against what other rounding does there.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from hyperhooks._torch.tensors import base_of
from hyperhooks.tensors.unwrap import PLAIN_TYPES, unobserved

SAMPLE_SIZE = 16_384
MARGIN = 5
"""Over the gap that other rounding makes."""
_LEAST_ROUNDING, _LEAST_LIMIT = 1e-5, 1e-4


def sample(tensor: Tensor) -> Tensor | None:
    """The same few elements of any tensor of this shape."""
    if tensor.layout is not torch.strided or tensor.is_nested or type(tensor) not in PLAIN_TYPES:
        return None
    with unobserved():
        if (count := tensor.numel()) <= SAMPLE_SIZE:
            return tensor.detach().flatten().clone()
        # A large prime spreads them over every row and column.
        places, indices = torch.arange(SAMPLE_SIZE, device=tensor.device) * 2_654_435_761 % count, []
        for size in reversed(tensor.shape):
            indices.append(places % size)
            places = places // size
        return tensor.detach()[tuple(reversed(indices))]


def gap(a: Tensor | None, b: Tensor | None) -> float | None:
    """Relative to their size, over the elements that are finite in both. None if there are none."""
    if a is None or b is None or a.shape != b.shape:
        return None
    with unobserved():
        both = torch.stack([a.cpu().double(), b.cpu().double()])
        both = both[:, both.isfinite().all(0)]
        distance, size = float((both[0] - both[1]).norm()), float(both.norm(dim=1).max())
    return None if not (both.numel() and math.isfinite(size)) else distance and distance / size


def _rounding(dtype: torch.dtype) -> float:
    if dtype is torch.float32 and _may_use_tf32():
        dtype = torch.bfloat16
    return max(torch.finfo(dtype).eps, _LEAST_ROUNDING)


def _may_use_tf32() -> bool:
    try:
        return torch.get_float32_matmul_precision() != "highest" or (
            torch.cuda.is_initialized() and torch.backends.cudnn.allow_tf32
        )
    except RuntimeError:  # the script has set it for each backend
        return True


def least_limit(dtypes: set[torch.dtype]) -> float:
    """A gap up to this is rounding in any graph that computes in these dtypes."""
    return max([_LEAST_LIMIT, *(2 * _rounding(dtype) for dtype in dtypes if dtype.is_floating_point)])


class OtherRounding:
    """Moves each result by about one rounding. Two with opposite signs fall on both sides of any near tie."""

    def __init__(self, sign: int) -> None:
        self._sign = sign
        self._generators: dict[torch.device, torch.Generator] = {}

    def apply(self, result: Tensor) -> None:
        if result.grad_fn is None or base_of(result) is not None or not result.is_floating_point():
            return
        if (generator := self._generators.get(result.device)) is None:
            generator = self._generators[result.device] = torch.Generator(result.device)
        with unobserved():
            noise = torch.empty_like(result).uniform_(-1, 1, generator=generator)
            result.data.addcmul_(result.data, noise, value=self._sign * _rounding(result.dtype))
