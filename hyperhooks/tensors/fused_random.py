"""The random numbers of inductor's CPU kernels, made from a generator of one's own.

Inductor draws one seed for each random operator, in the graph's order. Each element is then Philox of that
seed and of the element's place in memory. So with the generator's state from before a compiled call, these
are that call's very dropout masks.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

_ROUNDS = 10
_MULTIPLIERS = np.uint64(0xD2511F53), np.uint64(0xCD9E8D57)
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_WORD, _SHIFT = np.uint64(0xFFFFFFFF), np.uint64(32)
_TO_UNIT_RANGE = np.float32(4.6566127342e-10)
_AT_ONCE = 2**16
"""Philox takes some 100 bytes of scratch space for each element."""


def _philox(seed: int, places: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first two of its four words, for each place."""
    zeros = np.zeros_like(places)
    words = places, zeros, zeros, zeros
    for done in range(_ROUNDS):
        first_key = np.uint64((seed + done * _KEY_STEPS[0]) % 2**32)
        second_key = np.uint64(done * _KEY_STEPS[1] % 2**32)
        left, right = words[0] * _MULTIPLIERS[0], words[2] * _MULTIPLIERS[1]
        words = (
            (right >> _SHIFT) ^ words[1] ^ first_key,
            right & _WORD,
            (left >> _SHIFT) ^ words[3] ^ second_key,
            left & _WORD,
        )
    return words[0], words[1]


def _words(count: int, generator: torch.Generator) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    seed = int(torch.randint(-(2**63), 2**63 - 1, (), generator=generator, device="cpu"))
    for start in range(0, max(count, 1), _AT_ONCE):
        yield _philox(seed, np.arange(start, min(start + _AT_ONCE, count), dtype=np.uint64))


def _unit(word: np.ndarray) -> np.ndarray:
    return (word & np.uint64(0x7FFFFFFF)).astype(np.float32) * _TO_UNIT_RANGE


def _laid_out(parts: list[np.ndarray], like: Tensor) -> Tensor:
    return torch.from_numpy(np.concatenate(parts)).as_strided(like.shape, like.stride())


def uniform(like: Tensor, generator: torch.Generator) -> Tensor:
    """In float32, with the shape and strides of `like`, which is dense."""
    return _laid_out([_unit(word) for word, _ in _words(like.numel(), generator)], like)


def normal(like: Tensor, generator: torch.Generator) -> Tensor:
    parts = [
        np.sqrt(-2 * np.log(1 - _unit(radius))) * np.cos(2 * math.pi * (1 - _unit(angle)))
        for radius, angle in _words(like.numel(), generator)
    ]
    return _laid_out(parts, like)


def integers(like: Tensor, low: int, high: int, generator: torch.Generator) -> Tensor:
    words = _words(like.numel(), generator)
    parts = [((first | second << _SHIFT) % np.uint64(high - low)).astype(np.int64) for first, second in words]
    return _laid_out(parts, like) + low
