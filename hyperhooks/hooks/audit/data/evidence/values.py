"""Reads the run's tensors without changing or keeping them."""

from __future__ import annotations

from typing import Any, TypeGuard

import numpy as np
import torch
from torch import Tensor

from hyperhooks.tensors.nested import is_tensor
from hyperhooks.tensors.unwrap import is_distributed, readable, unobserved

MOST_INTEGERS = 1 << 21
_WHOLE = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)


def is_dense(value: Any) -> TypeGuard[Tensor]:
    return is_tensor(value) and value.layout is torch.strided and not value.is_nested


def plain(value: Any) -> Tensor | None:
    """A detached tensor whose values this process holds in full."""
    if not is_dense(value) or is_distributed(value):
        return None
    with unobserved():
        return readable(value)


def integers(value: Any) -> np.ndarray | None:
    """A host copy of ids, labels or a mask."""
    tensor = plain(value)
    if tensor is None or tensor.dtype not in _WHOLE or tensor.numel() > MOST_INTEGERS:
        return None
    with unobserved():
        # `numpy()` on the run's own tensor would make its storage unresizable.
        return tensor.to("cpu", torch.int64, copy=True).numpy()


def grid(value: Any) -> np.ndarray | None:
    """A host copy of a matrix of whole numbers, or of a mask that is written with 0.0 and 1.0."""
    if not is_dense(value) or value.dim() != 2 or not 0 < value.numel() <= MOST_INTEGERS:
        return None
    if value.is_floating_point() and (tensor := plain(value)) is not None and tensor.element_size() > 1:
        with unobserved():
            return integers(tensor != 0) if ((tensor == 0) | (tensor == 1)).all() else None
    return integers(value)


def holds_probabilities(value: Any, dim: int) -> bool:
    """Whether the first rows along `dim` are non-negative, uneven, and sum to one."""
    tensor = plain(value)
    if tensor is None or not tensor.is_floating_point() or tensor.dim() < 2 or tensor.shape[dim] < 2:
        return False
    with unobserved():
        rows = tensor.movedim(dim, -1)[(slice(4),) * (tensor.dim() - 1)].float()
        slack = 1e-4 if tensor.element_size() > 2 else 2e-2
        even = (rows == rows[..., :1]).all()
        return rows.numel() > 0 and bool((rows >= 0).all() & ((rows.sum(-1) - 1).abs() < slack).all() & ~even)
