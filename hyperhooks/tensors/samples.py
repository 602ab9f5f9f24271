"""A few evenly spaced values of a tensor, for where reading all of it would cost too much."""

from __future__ import annotations

import math
import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hyperhooks.tensors.norms import Norms
from hyperhooks.tensors.unwrap import local, readable, unobserved

_NUMBER_TYPES = {
    *(torch.float64, torch.float32, torch.bfloat16, torch.float16),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint16, torch.uint8, torch.bool),
}
# Rounding alone, as from atomic additions or another number of threads, stays under this.
_TOLERANCE = 2e-6


def _spaced_view(tensor: Tensor | None, most: int) -> Tensor | None:
    if tensor is None or tensor.layout is not torch.strided:
        return None
    values = readable(local(tensor))
    if type(values) is not Tensor or not values.numel():
        return None
    while values.numel() > most and values.dim() > 1 and not values.is_contiguous():
        values = values[0]  # flattening it would copy it whole
    stride = -(-values.numel() // most) | 1  # odd, so as not to stay in one column
    return values.reshape(-1)[::stride]


def sample(tensor: Tensor | None, most: int) -> Tensor | None:
    """A copy of at most `most` local values, on their device. None if the tensor has none to read.

    Tensors of one shape and layout are read at the same places.
    """
    with unobserved():
        view = _spaced_view(tensor, most)
        return None if view is None else view.clone()


class Samples:
    """`sample` for many tensors, in one launch for each device and dtype. Only reading them waits."""

    def __init__(self, tensors: Sequence[Tensor | None], most: int = 32) -> None:
        self._count = len(tensors)
        groups: dict[Any, dict[int, Tensor]] = defaultdict(dict)
        with unobserved():
            for number, tensor in enumerate(tensors):
                if (view := _spaced_view(tensor, most)) is not None and view.dtype in _NUMBER_TYPES:
                    groups[view.device, view.dtype][number] = view
            self._groups = [
                ({number: view.numel() for number, view in group.items()}, torch.cat(list(group.values())))
                for group in groups.values()
            ]

    def values(self) -> list[np.ndarray]:
        """Each tensor's sample in float64. It is empty for a tensor that has no real numbers to read."""
        found = [np.empty(0)] * self._count
        for sizes, joined in self._groups:
            with unobserved():
                rest = joined.cpu().double().numpy()
            for number, size in sizes.items():
                found[number], rest = rest[:size], rest[size:]
        return found

    def sums(self) -> np.ndarray:
        """One number for each tensor, which moves with any sampled value."""
        samples = self.values()
        weights = 1 + np.sqrt(np.arange(max(map(len, samples), default=0)) + math.e) % 1
        with np.errstate(all="ignore"):
            # No terms cancel, so a relative tolerance holds; and a sign still counts.
            return np.array([(np.maximum(own, own / -2) * weights[: len(own)]).sum() for own in samples])


class SampledFingerprints:
    """Cheap on any device, and comparable within a tolerance. `fingerprints.py` has the exact kind."""

    def __init__(self, tensors: Sequence[Tensor | None]) -> None:
        self._samples = Samples(tensors)
        self._present = [number for number, tensor in enumerate(tensors) if tensor is not None]
        self._norms = Norms([tensor for tensor in tensors if tensor is not None])

    def read(self) -> np.ndarray:
        """A row for each tensor: its sample's sum, and its norm, which covers what the sample misses."""
        sums = self._samples.sums()
        norms = np.zeros(len(sums))
        norms[self._present] = self._norms.result()[0]
        return np.stack([sums, norms], axis=1)

    def checksum(self) -> int:
        return zlib.crc32(self.read().tobytes())


def differ(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Where two sampled fingerprints differ by more than rounding. A NaN counts as no difference."""
    with np.errstate(all="ignore"):
        return np.asarray(np.abs(first - second) > _TOLERANCE * np.maximum(np.abs(first), np.abs(second)))
