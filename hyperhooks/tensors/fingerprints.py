"""Exact fingerprints, by which a tensor is known again under another name, dtype or launch."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyperhooks.records import PACKED
from hyperhooks.tensors.measure import measure
from hyperhooks.tensors.transfer import Fetch, Pending
from hyperhooks.tensors.unwrap import PLAIN_TYPES, is_lazy, readable, unobserved

# A cast to bfloat16 moves a value by at most 0.4%.
_ROUNDING = 0.01
_SAMPLE_SIZE = 16


class Fingerprint(NamedTuple):
    """Made from every value of a tensor, or of this rank's shard of it."""

    checksum: int
    numel: int
    dtype: str
    norm: float
    total: float
    constant: float | None
    """Its value, if all elements have the same."""
    sketch: tuple[float, ...]

    @property
    def identity(self) -> tuple[int, int]:
        return self.checksum, self.numel

    def resembles(self, other: Fingerprint) -> bool:
        """Whether the values are the same, but for a cast or a transposition."""
        if self.numel != other.numel:
            return False
        if self.dtype != other.dtype:
            return (
                math.dist(self.sketch, other.sketch) <= _ROUNDING * self.norm >= abs(self.norm - other.norm)
            )
        return self.checksum == other.checksum or (
            max(abs(self.norm - other.norm), abs(self.total - other.total) / 10) < 1e-7 * self.norm
        )


def fingerprints_of(tensors: Iterable[Tensor | None]) -> list[Fingerprint | None]:
    """None for a tensor that has no values. It waits for each device once."""
    measured: list[Any] = [
        (None, None) if tensor is None or is_lazy(tensor) else measure(tensor, later=True)
        for tensor in tensors
    ]
    fetched = iter(Fetch([packed for _, packed in measured if isinstance(packed, Pending)]).result())
    fingerprints: list[Fingerprint | None] = []
    for info, packed in measured:
        if packed is None or not info.numel:
            fingerprints.append(None)
            continue
        fields = PACKED.unpack(next(fetched) if isinstance(packed, Pending) else packed)
        low, high, total, squares, nan, inf, _, _, checksum, *sketch = fields
        constant = low if low == high and not nan + inf else None
        fingerprints.append(
            Fingerprint(checksum, info.numel, info.dtype, math.sqrt(squares), total, constant, tuple(sketch))
        )
    return fingerprints


def _sample(tensor: Tensor | None) -> Tensor | None:
    """Not `samples.sample`, whose places depend on the layout: a file's may differ from the model's."""
    values = readable(tensor) if tensor is not None and type(tensor) in PLAIN_TYPES else None
    if values is None or values.is_sparse or not values.is_floating_point() or values.element_size() < 2:
        return None
    return values.reshape(-1)[:: values.numel() // _SAMPLE_SIZE + 1].to(torch.float32, copy=True)


def sample_checksums(tensors: Iterable[Tensor | None]) -> list[int | None]:
    """Of a few values each, the same after a cast to a wider dtype. Most of a mapped file stays unread."""
    with unobserved():
        samples = list(map(_sample, tensors))
    return [item and item.checksum for item in fingerprints_of(samples)]


def joint_checksum(fingerprints: Iterable[Fingerprint | None]) -> int:
    """One checksum for several tensors; 0 if there are none, or if they hold nothing but zeros."""
    result = 0
    for item in fingerprints:
        if item is not None and item.constant != 0:
            result = (result * 0x9E3779B97F4A7C15 + item.checksum) % 2**64
    return result
