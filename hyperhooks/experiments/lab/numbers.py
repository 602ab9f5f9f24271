"""Samples of tensors, how far two tensors are apart, and other values to put into one."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor


def sample(tensor: Tensor, count: int = 4096) -> Tensor:
    """About `count` elements from all over it, on the host. Its strides do not change which."""
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return tensor.detach().flatten()[:: tensor.numel() // count | 1].cpu().double()


def typical_size(tensor: Tensor) -> float:
    """The median magnitude. A mean would be spoilt by the huge numbers that masks put among the others."""
    sizes = sample(tensor).abs()
    sizes = sizes[sizes.isfinite() & (sizes > 0)]
    return float(sizes.median()) if len(sizes) else 1.0


def relative_change(before: Tensor, after: Tensor) -> Tensor:
    """For each element. It is 0 where either is not finite."""
    before, after = before.float(), after.float()
    return (after - before).abs_().div_(before.abs() + typical_size(before)).nan_to_num_(0.0, 0.0)


def gap(reference: Tensor, other: Tensor) -> float:
    """The size of the difference as a share of the reference's, over the elements of ordinary size."""
    if reference.shape != other.shape:
        return float("inf")
    reference, other = reference.double().flatten(), other.double().flatten()
    if not len(reference):
        return 0.0
    ordinary = reference.abs() < 1e4 * reference.abs().nan_to_num().median().clamp(min=1)
    difference = (other - reference)[ordinary].nan_to_num(float("inf")).norm()
    return float(difference / reference[ordinary].norm().clamp(min=1e-300)) if difference else 0.0


def usual_gap(reference: Tensor, other: Tensor) -> float:
    """As `gap`, but for the median element, since rounding may send a few rows to another expert."""
    if reference.shape != other.shape:
        return float("inf")
    a, b = sample(reference), sample(other)
    differences = (b - a)[a.isfinite() & (a != 0)].abs().nan_to_num(float("inf"))
    return float(differences.median()) / typical_size(reference) if len(differences) else 0.0


def other_values(tensor: Tensor, where: Tensor, pool: Tensor | None = None) -> Tensor:
    """`tensor` with other values at `where`: with noise, or each id replaced by another from `pool`."""
    where = where.to(tensor.device)
    if tensor.is_floating_point():
        noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0), device="cpu")
        return torch.where(where, tensor + (noise * typical_size(tensor)).to(tensor), tensor)
    ids = (tensor if pool is None else pool.to(tensor.device)).long().unique()
    after = torch.searchsorted(ids, tensor.long().contiguous(), right=True) % len(ids)
    return torch.where(where, ids[after].to(tensor.dtype), tensor)


def changed_at(where: Tensor, pool: Tensor | None = None) -> Callable[[Tensor], Tensor]:
    return partial(other_values, where=where, pool=pool)
