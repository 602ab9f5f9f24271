"""Questions about one tensor: whether it is bad, whether it has changed, and where its memory is."""

from __future__ import annotations

import math
import struct

from torch import Tensor

from hyperhooks.tensors.measure import measure
from hyperhooks.tensors.transfer import Fetch
from hyperhooks.tensors.unwrap import PLAIN_TYPES, local, readable, storage_of, unobserved, write_count

_COUNTS = struct.Struct("<32x2q")  # NaN and infinite values, in `records.PACKED`


def count_bad(tensor: Tensor) -> tuple[int, int]:
    """How many values are NaN, and how many infinite."""
    if not (tensor.dtype.is_floating_point or tensor.dtype.is_complex):
        return 0, 0
    packed = measure(tensor, False, False)[1]
    if packed is None:
        return 0, 0
    return _COUNTS.unpack_from(packed if isinstance(packed, bytes) else Fetch([packed]).result()[0])


def only_minus_infinity(tensor: Tensor) -> bool:
    with unobserved():
        values = readable(local(tensor))
        if values is None or values.is_sparse or values.is_complex():
            return False
        return bool(((values.float() if values.element_size() == 1 else values) < math.inf).all())


def is_unchanged(tensor: Tensor, version: int | None) -> bool:
    return write_count(tensor) == version


def address_of(tensor: Tensor) -> int:
    storage = storage_of(tensor) if type(tensor) in PLAIN_TYPES else None
    return 0 if storage is None else storage.data_ptr()
