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


def _cross_entropy(input: Tensor, target: Tensor, reduction: str = "mean", **options: Any) -> Tensor:
    if options.get("size_average") is not None or options.get("reduce") is not None:
        raise ValueError("its reduction is given in the old way")
    rows = max(1, _ELEMENTS // input[0].numel())
    pieces = zip(input.split(rows), target.split(rows), strict=True)
    losses = torch.cat([F.cross_entropy(*piece, reduction="none", **options) for piece in pieces])
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    if target.is_floating_point():
        return losses.mean()
    counted, weight = target != options.get("ignore_index", -100), options.get("weight")
    total = counted.sum() if weight is None else (weight[target * counted] * counted).sum()
    return (losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32)) / total).to(losses.dtype)
