"""The number formats that the kernels read."""

from __future__ import annotations

import math
from functools import cache
from typing import NamedTuple


class Format(NamedTuple):
    name: str
    width: int
    """Bytes per value."""
    limit: float | None = None
    """The largest finite magnitude, where values at it count as saturated."""

    @property
    def code(self) -> int:
        return BY_CODE.index(self)

    @property
    def tabulated(self) -> bool:
        return self.width == 1 and self.name.startswith("float")


# In the order of `Format` in native/formats.h.
BY_CODE = (
    Format("float32", 4),
    Format("bfloat16", 2),
    Format("float16", 2, 65504.0),
    Format("float8_e4m3fn", 1, 448.0),
    Format("float8_e4m3fnuz", 1, 240.0),
    Format("float8_e5m2", 1, 57344.0),
    Format("float8_e5m2fnuz", 1, 57344.0),
    Format("uint8", 1),
    Format("float8_e8m0fnu", 1, 2.0**127),
    Format("float4_e2m1fn", 1, 6.0),
    Format("int8", 1),
    Format("int16", 2),
    Format("uint16", 2),
    Format("int32", 4),
    Format("uint32", 4),
    Format("int64", 8),
    Format("uint64", 8),
    Format("float64", 8),
)
FORMATS = {item.name: item for item in BY_CODE}
FORMATS["bool"] = FORMATS["uint8"]

PACKED_FLOAT4 = "float4_e2m1fn_x2"
"""Two values in a byte, the low half first."""


@cache
def byte_values(name: str) -> tuple[float, ...]:
    """What each of the 256 bytes stands for in a float8 or float4 format."""
    return tuple(_byte_value(name, byte) for byte in range(256))


def _byte_value(name: str, byte: int) -> float:
    if name == "float8_e8m0fnu":
        return math.nan if byte == 0xFF else 2.0 ** (byte - 127)
    exponent_bits, fraction_bits = int(name[8]), int(name[10])
    sign_bit = 1 << (exponent_bits + fraction_bits)
    sign = -1.0 if byte & sign_bit else 1.0
    exponent, fraction = divmod(byte % sign_bit, 1 << fraction_bits)
    unsigned_zero = name.endswith("uz")
    if (unsigned_zero and byte == 0x80) or (name == "float8_e4m3fn" and byte % sign_bit == 0x7F):
        return math.nan
    if name == "float8_e5m2" and exponent == 31:
        return math.nan if fraction else sign * math.inf
    bias = (1 << (exponent_bits - 1)) - 1 + unsigned_zero
    significand = fraction + (1 << fraction_bits if exponent else 0)
    return sign * math.ldexp(significand, max(exponent, 1) - bias - fraction_bits)
