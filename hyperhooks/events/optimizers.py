"""What an optimizer holds. Its tensors, unlike a module's, stay the same while FSDP runs a pass."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import chain
from numbers import Real
from typing import TYPE_CHECKING, Any, Protocol

from hyperhooks.events.keepers import KEEPERS, share_of_gradient

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import Optimizer


class _Run(Protocol):
    @property
    def optimizers(self) -> Iterable[Optimizer]: ...


def held_by(optimizer: Optimizer) -> list[Tensor]:
    return list(chain.from_iterable(group["params"] for group in optimizer.param_groups))


def trained_groups(optimizer: Optimizer) -> Sequence[Sequence[Tensor]]:
    """Its groups, but with the model's parameters where a library has put copies or flat pieces."""
    keeper = KEEPERS.get(id(optimizer))
    return [group["params"] for group in optimizer.param_groups] if keeper is None else keeper.groups()


def trained_by(optimizer: Optimizer) -> list[Tensor]:
    return list(chain.from_iterable(trained_groups(optimizer)))


def own_gradients(tensors: Iterable[Tensor | None]) -> list[Tensor | None]:
    return [
        tensor.grad
        if (main := getattr(tensor, "main_grad", None)) is None and tensor is not None and tensor.is_leaf
        else main
        for tensor in tensors
    ]


def own_gradient(tensor: Tensor) -> Tensor | None:
    return own_gradients((tensor,))[0]


def gradient_of(tensor: Tensor) -> Tensor | None:
    """As much of it as this rank can read now."""
    keeper = KEEPERS.get(id(tensor))
    if keeper is None or id(tensor) not in keeper.trained:
        return own_gradient(tensor)
    if keeper.final is not None:
        share = share_of_gradient(tensor)
        return None if share is None else share.values
    return own_gradient(tensor) if keeper.shows_gradients and id(tensor) in keeper.reached else None


def has_gradient(tensor: Tensor) -> bool:
    """Also where a library keeps it out of sight, or on another rank."""
    keeper = KEEPERS.get(id(tensor))
    if keeper is None or id(tensor) not in keeper.trained:
        return own_gradient(tensor) is not None
    return id(tensor) in keeper.reached and tensor.requires_grad


def rate_of(group: dict[str, Any], key: str = "lr") -> float | None:
    """None if a group has no rate, or one that could be read only by waiting for the device."""
    rate: Any = group.get(key)
    if isinstance(rate, (float, Real)):
        return float(rate)
    return float(rate) if getattr(rate, "is_cpu", False) and rate.numel() == 1 else None


def held_ids(run: _Run) -> set[int]:
    return {id(tensor) for optimizer in list(run.optimizers) for tensor in trained_by(optimizer)}
