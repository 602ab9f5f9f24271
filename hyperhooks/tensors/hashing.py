"""The pseudo-random numbers behind the checksum and the sketch, for NumPy and torch alike.

Words are int64, which wraps as uint64 does; torch has no arithmetic on the latter.
"""

from __future__ import annotations

from typing import Any

from hyperhooks.records import SKETCH_SIZE

Words = Any
ROW = 1024
"""Index i is in row i // ROW and column i % ROW. Each row has a hash, each column a weight."""


def _shift(words: Words, bits: int) -> Words:
    return (words >> bits) & ((1 << (64 - bits)) - 1)


def mix(words: Words) -> Words:
    """The outputs of splitmix64 from seed 0 that have these numbers."""
    words = (words + 1) * (0x9E3779B97F4A7C15 - 2**64)
    words = (words ^ _shift(words, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    words = (words ^ _shift(words, 27)) * (0x94D049BB133111EB - 2**64)
    return words ^ _shift(words, 31)


def sign(words: Words) -> Words:
    return (words >> 63) | 1


def column_weights(columns: Words) -> Words:
    return _shift(mix(columns + 2**62), 32) | 1


def column_signs(shifted_columns: Words) -> Words:
    return sign(mix(shifted_columns + -(2**63)))


def column_shift(row_hashes: Words) -> Words:
    return (row_hashes >> 32) & (ROW - 1)


def sketch_bins(row_hashes: Words, columns: Words) -> Words:
    return (columns + (row_hashes >> 48)) & (SKETCH_SIZE - 1)


def unsigned(words: Words, width: int) -> Words:
    """What the checksum takes for values of `width` bytes, given their sign-extended bits."""
    # Left as they are, the sign bits of two 64-bit values would cancel each other.
    return words ^ _shift(words, 32) if width == 8 else words & ((1 << 8 * width) - 1)
