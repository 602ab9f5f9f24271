"""Putting `PACKED` results together."""

from __future__ import annotations

import math
from collections.abc import Sequence

from hyperhooks.records import PACKED, SKETCH_SIZE

EMPTY = PACKED.pack(math.inf, -math.inf, 0, 0, 0, 0, 0, 0, 0, *[0] * SKETCH_SIZE)
FINGERPRINT_AT = 64
"""The byte at which the checksum starts. The sketch follows it."""


def merge(parts: Sequence[bytes]) -> bytes:
    """The result for a tensor, from those for disjoint parts of it."""
    if len(parts) < 2:
        return parts[0] if parts else EMPTY
    lows, highs, *additive = zip(*map(PACKED.unpack, parts), strict=True)
    total, squares, nan, inf, zeros, saturated, checksum, *sketch = map(sum, additive)
    counts = (nan, inf, zeros, saturated)
    return PACKED.pack(min(lows), max(highs), total, squares, *counts, checksum % 2**64, *sketch)
