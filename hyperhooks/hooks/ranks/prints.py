"""Fingerprints that are cheap on any device, and that can be compared within a tolerance."""

from __future__ import annotations

import base64
import math
import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hyperhooks.tensors.norms import Norms
from hyperhooks.tensors.unwrap import PLAIN_TYPES, has_memory, local, unobserved

_SAMPLED = 32
_WEIGHTS = 1 + np.sqrt(np.arange(_SAMPLED) + math.e) % 1
_SAMPLED_TYPES = {torch.float32, torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.int32}
# Rounding alone, as from atomic additions or another number of threads, stays under this.
_TOLERANCE = 2e-6


def _sample(tensor: Tensor | None) -> Tensor | None:
    values = tensor if tensor is None or type(tensor) in PLAIN_TYPES else local(tensor)
    if values is None or type(values) not in PLAIN_TYPES or values.dtype not in _SAMPLED_TYPES:
        return None
    if values.is_nested or values.layout is not torch.strided or not (size := values.numel()):
        return None
    if not (values.is_contiguous() or values.is_contiguous(memory_format=torch.channels_last)):
        values = values.contiguous()
    if not has_memory(values, size, values.element_size()):
        return None
    stride = -(-size // _SAMPLED) | 1  # odd, so as not to stay in one column
    return values.as_strided((-(-size // stride),), (stride,))


class Samples:
    """A few values of each tensor, copied in one launch for each dtype. They stay on their device."""

    def __init__(self, tensors: Sequence[Tensor | None]) -> None:
        self._count = len(tensors)
        groups: dict[Any, dict[int, Tensor]] = defaultdict(dict)
        with unobserved():
            for number, tensor in enumerate(tensors):
                if (sample := _sample(tensor)) is not None:
                    groups[sample.device, sample.dtype][number] = sample
            self._parts = [
                (list(group), [sample.numel() for sample in group.values()], torch.cat(list(group.values())))
                for group in groups.values()
            ]

    def read(self) -> np.ndarray:
        """A positive number for each tensor, which moves with any sampled value. This waits."""
        prints = np.zeros(self._count)
        for numbers, sizes, joined in self._parts:
            with unobserved():
                values = joined.cpu().double().numpy()
            starts = np.cumsum(sizes) - sizes
            weights = _WEIGHTS[np.arange(len(values)) - np.repeat(starts, sizes)]
            with np.errstate(all="ignore"):
                # No terms cancel, so a relative tolerance holds; and a sign still counts.
                prints[numbers] = np.add.reduceat(np.maximum(values, values / -2) * weights, starts)
        return prints


class Prints:
    """For each tensor its sample, and its norm, which covers the values that the sample misses."""

    def __init__(self, tensors: Sequence[Tensor | None]) -> None:
        self._samples = Samples(tensors)
        self._present = [number for number, tensor in enumerate(tensors) if tensor is not None]
        self._norms = Norms([tensor for tensor in tensors if tensor is not None])

    def read(self) -> np.ndarray:
        samples = self._samples.read()
        norms = np.zeros(len(samples))
        norms[self._present] = self._norms.result()[0]
        return np.stack([samples, norms], axis=1)

    def digest(self) -> int:
        return zlib.crc32(self.read().tobytes())


def gaps(mine: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """The relative differences that are beyond rounding, and 0 elsewhere. A NaN is another check's."""
    with np.errstate(all="ignore"):
        relative = np.abs(mine - theirs) / np.maximum(np.abs(mine), np.abs(theirs))
    return np.where(relative > _TOLERANCE, relative, 0)


def pack(numbers: Any, dtype: type = np.float32) -> list[Any]:
    """An array as compact JSON data."""
    with np.errstate(all="ignore"):
        array: np.ndarray = np.asarray(numbers).astype(dtype)
    return [array.dtype.str, array.shape, base64.b64encode(array.tobytes()).decode()]


def unpack(packed: Sequence[Any]) -> np.ndarray:
    dtype, shape, text = packed
    return np.frombuffer(base64.b64decode(text), dtype).reshape(shape)
