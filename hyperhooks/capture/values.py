"""Reads the run's tensors without changing or keeping them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor

from hyperhooks._torch.autograd import Node, saved_setting
from hyperhooks.capture.reads import pass_reads
from hyperhooks.tensors import tensor_stats
from hyperhooks.tensors.nested import is_tensor
from hyperhooks.tensors.unwrap import is_distributed, readable, unobserved
from hyperhooks.trace import Field, Op

_MOST_INTEGERS = 1 << 21
_MOST_ROWS, _MOST_COLUMNS = 256, 64
_WHOLE = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)


def is_dense(value: Any) -> TypeGuard[Tensor]:
    return is_tensor(value) and value.layout is torch.strided and not value.is_nested


def shape_of(tensor: Tensor) -> tuple[int, ...]:
    """Empty for one that has none: a nested tensor, or a lazy module's parameter."""
    try:
        return tuple(tensor.shape)
    except RuntimeError:
        return ()


def is_ids(value: Any) -> TypeGuard[Tensor]:
    return is_dense(value) and value.dtype in (torch.int64, torch.int32) and value.numel() > 0


def plain(value: Any) -> Tensor | None:
    """A detached tensor whose values this process holds in full."""
    if not is_dense(value) or is_distributed(value):
        return None
    with unobserved():
        return readable(value)


def saved_integer(node: Node, name: str) -> int:
    """An autograd node gives a negative one without its sign."""
    number: int = saved_setting(node, name) or 0
    return number - (1 << 64) if number >= 1 << 63 else number


def spaced_slices(shape: Sequence[int], rows: int, others: int) -> tuple[slice, ...]:
    """They keep at most so many evenly spaced places of the first axis, and of each other one."""
    return tuple(slice(None, None, -(-size // (others if axis else rows))) for axis, size in enumerate(shape))


def grid(value: Any) -> Tensor | None:
    """A copy of a few rows, with a few columns from all other axes. Equal shapes are read at equal places."""
    tensor = plain(value)
    if tensor is None or not tensor.dim() or not tensor.numel():
        return None
    if not tensor.is_floating_point() and tensor.dtype not in (torch.int64, torch.uint8):  # labels and masks
        return None
    few = tensor[
        spaced_slices(tensor.shape, _MOST_ROWS, int(_MOST_COLUMNS ** (1 / max(tensor.dim() - 1, 1))))
    ]
    return few.to(torch.float32, copy=True, memory_format=torch.contiguous_format).view(len(few), -1)


def checksum(tensor: Tensor | None) -> int | None:
    """Of the local shard. Versions would not do: fused optimizers and `.data` bump none."""
    return None if tensor is None else tensor_stats(tensor).checksum


def read_integers(value: Any, use: Callable[[np.ndarray], object]) -> bool:
    """Whether these are ids, labels or a mask. If so, `use` gets a host copy, at the latest by `settle`."""
    if not is_dense(value) or value.dtype not in _WHOLE or value.numel() > _MOST_INTEGERS:
        return False
    if (tensor := plain(value)) is not None:
        pass_reads.values(tensor, lambda values: use(values.astype(np.int64, copy=False)))
    return tensor is not None


def extremes(value: Any) -> tuple[int, int] | None:
    tensor = None if not is_ids(value) else value if type(value) is Tensor and value.is_cpu else plain(value)
    if tensor is None:
        return None
    low, high = torch.aminmax(tensor)
    return int(low), int(high)


def read_field(name: str, value: Any) -> Field:
    if not is_dense(value):
        return Field(name)
    field = Field(name, tuple(value.shape), value.is_floating_point(), contiguous=value.is_contiguous())

    def keep(values: np.ndarray) -> None:
        if not field.floating or values.min() >= 0:
            field.values = values

    if not field.floating and value.dim() <= 2 and value.numel():
        read_integers(value, keep)
    elif value.dim() == 2 and 0 < value.numel() <= _MOST_INTEGERS and value.element_size() > 1:
        _read_mask(plain(value), keep)
    return field


def _read_mask(floats: Tensor | None, use: Callable[[np.ndarray], None]) -> None:
    """Floats are kept only if they are a mask of 0 and 1. Any other value becomes -1."""
    if floats is not None:
        read_integers((floats == 1).to(torch.int8) * 2 + (floats == 0) - 1, use)


def read_probabilities(op: Op, value: Any, dim: int) -> None:
    """Notes whether the first rows along `dim` are non-negative, uneven, and sum to one."""
    tensor = plain(value)
    if tensor is None or not tensor.is_floating_point() or tensor.dim() < 2 or tensor.shape[dim] < 2:
        return
    with unobserved():
        rows = tensor.movedim(dim, -1)[(slice(4),) * (tensor.dim() - 1)].float()
    slack = 1e-4 if tensor.element_size() > 2 else 2e-2

    def judge(rows: np.ndarray) -> None:
        is_even = (rows == rows[..., :1]).all()
        with np.errstate(all="ignore"):
            op.takes_probabilities = not is_even and bool(
                (rows >= 0).all() and (abs(rows.sum(-1) - 1) < slack).all()
            )

    pass_reads.values(rows, judge)
