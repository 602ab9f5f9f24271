"""Cross-entropy a few rows at a time. Whole, it takes a copy of the logits, which compiled code does not."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_ELEMENTS = 1 << 20
_SIGNATURE = inspect.signature(F.cross_entropy)


def can_split(function: Any, logits: Any) -> bool:
    return function is F.cross_entropy and isinstance(logits, Tensor) and logits.dim() > 1


class InPieces(TorchFunctionMode):
    """It goes beneath the mode that gives function events, which so tells of the one call."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is not F.cross_entropy:
            return func(*args, **kwargs or {})
        return _cross_entropy(**_SIGNATURE.bind(*args, **kwargs or {}).arguments)


class _Losses(torch.autograd.Function):
    """Nothing of a piece outlives it. Even a node would keep the allocator from reusing its memory."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, options: dict[str, Any]) -> Tensor:
        def losses_of(rows: slice) -> Tensor:
            return F.cross_entropy(logits[rows], target[rows], reduction="none", **options)

        first, count = losses_of(slice(1)), max(1, _ELEMENTS // logits[0].numel())
        losses = first.new_empty((len(logits), *first.shape[1:]))
        for start in range(0, len(logits), count):
            losses[start : start + count] = losses_of(slice(start, start + count))
        return losses


def _cross_entropy(input: Tensor, target: Tensor, reduction: str = "mean", **options: Any) -> Tensor:
    if options.get("size_average") is not None or options.get("reduce") is not None:
        raise ValueError("its reduction is given in the old way")
    losses = _Losses.apply(input, target, options)
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    if target.is_floating_point():
        return losses.mean()
    counted, weight = target != options.get("ignore_index", -100), options.get("weight")
    total = counted.sum() if weight is None else (weight[target * counted] * counted).sum()
    return (losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32)) / total).to(losses.dtype)
