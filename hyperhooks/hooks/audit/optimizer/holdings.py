"""The names and gradients of an optimizer and of the tensors that it holds."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from hyperhooks.events import Param, RunState
from hyperhooks.tensors.norms import Norms


def parameters_among(tensors: Iterable[Tensor], run: RunState) -> list[Param]:
    wanted = set(map(id, tensors))
    return [param for root in run.roots for param in root.parameters if id(param.tensor) in wanted]


def gradient_of(tensor: Tensor) -> Tensor | None:
    main = getattr(tensor, "main_grad", None)
    return tensor.grad if main is None and tensor.is_leaf else main


def gradient_norms(tensors: Sequence[Tensor]) -> np.ndarray:
    """As they are now, with 0 for no gradient. It waits for the device, unless there is none at all."""
    gradients = {i: found for i, tensor in enumerate(tensors) if (found := gradient_of(tensor)) is not None}
    norms = np.zeros(len(tensors))
    if gradients:
        norms[list(gradients)] = Norms(list(gradients.values())).result()[0]
    return norms


def rate_of(group: dict[str, object], key: str = "lr") -> float | None:
    """None if a group has no rate, or one that could be read only by waiting for the device."""
    rate = group.get(key)
    if isinstance(rate, Tensor):
        return float(rate) if rate.is_cpu and rate.numel() == 1 else None
    return float(rate) if isinstance(rate, (int, float, np.floating)) else None


def source_of(optimizer: Optimizer, run: RunState) -> str | None:
    facts = run.optimizers.get(optimizer)
    return None if facts is None else facts.source


def name_of(optimizer: Optimizer, run: RunState) -> str:
    source = source_of(optimizer, run)
    return type(optimizer).__name__ + (f" (made at {source})" if source else "")
