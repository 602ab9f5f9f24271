"""Where elements lie in memory, and which index each has in the whole tensor."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from hyperhooks.tensors.formats import Format


class Place(NamedTuple):
    """The element at position p of a block has the row-major index `start + sum(p * steps)`."""

    start: int
    steps: tuple[int, ...]
    period: int
    """Elements per sample of the whole tensor, or 0 if it has no samples."""

    @classmethod
    def whole(cls, shape: Sequence[int]) -> Place:
        steps = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        return cls(0, steps, steps[0] if len(shape) > 1 else 0)

    def paired(self) -> Place:
        """The place of the same block once each element is split in two along a new last dimension."""
        return Place(2 * self.start, (*(2 * step for step in self.steps), 1), 2 * self.period)


def reach(shape: Sequence[int], steps: Sequence[int]) -> int:
    """The distance from a block's first element to just past its last."""
    return 0 if 0 in shape else 1 + sum((size - 1) * step for size, step in zip(shape, steps, strict=True))


def plan(form: Format, shape: Sequence[int], byte_strides: Sequence[int], place: Place) -> bytes:
    """What a kernel needs beside an address, as 64-bit words.

    The format's code, start, period, and the numbers of memory axes and of index axes are followed by
    a size and a step for each of these axes, innermost first.
    """
    memory, index = _axes(shape, byte_strides, form.width), _axes(shape, place.steps, 1)
    head = [form.code, place.start, place.period, len(memory) // 2, len(index) // 2]
    return array("q", head + memory + index).tobytes()


def _axes(shape: Sequence[int], steps: Sequence[int], unit: int) -> list[int]:
    """As few axes as give the same walk."""
    if 0 in shape:
        return [0, unit]
    words: list[int] = []
    for size, step in zip(reversed(shape), reversed(steps), strict=True):
        if words and step == words[-2] * words[-1]:
            words[-2] *= size
        elif size > 1:
            words += [size, step]
    return words or [1, unit]
