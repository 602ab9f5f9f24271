"""Watches GradScaler, whose skipped updates reach no optimizer hook."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from torch.amp import GradScaler
from torch.optim import Optimizer

from hyperhooks._torch.training import loss_scale_of
from hyperhooks.runtime.holdings import inner_optimizer
from hyperhooks.runtime.patching import observe

if TYPE_CHECKING:
    from hyperhooks.runtime.core import Runtime


def install(runtime: Runtime) -> None:
    updates = runtime.updates

    def scaled(scaler: GradScaler, _: Any) -> None:
        updates.next_scale = loss_scale_of(scaler)

    def concerned(scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Optimizer | None:
        optimizer = inner_optimizer(optimizer)
        return optimizer if scaler.is_enabled() and updates.concerns_us(optimizer) else None

    def before_step(scaler: GradScaler, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        found = concerned(scaler, optimizer)
        return None if found is None else (found, updates.register(found).updates)

    def after_step(token: tuple[Optimizer, int], _: Any) -> None:
        optimizer, count = token
        if updates.register(optimizer).updates == count:
            updates.skip_update(optimizer)

    observe(
        runtime, GradScaler, "scale", lambda scaler, outputs: scaler if scaler.is_enabled() else None, scaled
    )
    observe(runtime, GradScaler, "unscale_", concerned, lambda optimizer, _: updates.unscale(optimizer))
    observe(runtime, GradScaler, "step", before_step, after_step)
