"""What an optimizer holds. Its tensors, unlike a module's, stay the same while FSDP runs a pass."""

from __future__ import annotations

from numbers import Real
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer

    from hyperhooks.events.run import RunState


def held_by(optimizer: Optimizer) -> list[Tensor]:
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def gradient_of(tensor: Tensor) -> Tensor | None:
    main = getattr(tensor, "main_grad", None)
    return tensor.grad if main is None and tensor.is_leaf else main


def rate_of(group: dict[str, Any], key: str = "lr") -> float | None:
    """None if a group has no rate, or one that could be read only by waiting for the device."""
    rate: Any = group.get(key)
    if isinstance(rate, (float, Real)):
        return float(rate)
    return float(rate) if getattr(rate, "is_cpu", False) and rate.numel() == 1 else None


def held_ids(run: RunState) -> set[int]:
    return {id(tensor) for optimizer in list(run.optimizers) for tensor in held_by(optimizer)}
