"""Watches state go into models and optimizers, and schedulers being made and told of plateaus."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from numbers import Real
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.nn import Module
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from hyperhooks._torch.checkpoints import DISTRIBUTED, MAKE_OPTIMIZER_STATE
from hyperhooks.events.source import frames, source_line
from hyperhooks.events.state import OptimizerLoaded, PlateauStep, SchedulerMade, WeightsLoaded
from hyperhooks.runtime.holdings import inner_optimizer
from hyperhooks.runtime.late_patches import when_imported
from hyperhooks.runtime.patching import observe, replace

if TYPE_CHECKING:
    from hyperhooks.runtime.core import Runtime


def _is_moving_to_device() -> bool:
    """Accelerate moves a new optimizer's state to the device by loading it again."""
    caller = next(frames(), None)
    return (
        caller is not None
        and caller.f_code.co_name == "__init__"
        and "accelerate" in caller.f_code.co_filename
    )


def _hide_dry_step(runtime: Runtime, module: Any) -> None:
    """torch.distributed.checkpoint makes an optimizer's state by a step at rate 0, which is no training."""
    original = MAKE_OPTIMIZER_STATE.get()

    @functools.wraps(original)
    def unseen(*args: Any, **kwargs: Any) -> Any:
        if not runtime.listens():
            return original(*args, **kwargs)
        runtime.busy = True
        try:
            return original(*args, **kwargs)
        finally:
            runtime.busy = runtime.stopped

    replace(runtime, *MAKE_OPTIMIZER_STATE.place(), unseen)


def install(runtime: Runtime) -> None:
    stamp = runtime.steps.upcoming

    def weights_loaded(call: tuple[Module, Mapping[str, Any] | None], result: Any) -> None:
        keys = [sorted(getattr(result, name, ()), key=str) for name in ("missing_keys", "unexpected_keys")]
        runtime.emit(WeightsLoaded(*stamp(), call[0], keys[0], keys[1], call[1], source_line(own_code=True)))

    def pretrained_loaded(*_: Any, model: Any = None, loading_info: Any = None, **__: Any) -> None:
        if isinstance(model, Module) and loading_info is not None:
            weights_loaded((model, None), loading_info)

    def optimizer_loaded(optimizer: Optimizer, _: None) -> None:
        if not _is_moving_to_device():
            runtime.emit(OptimizerLoaded(*stamp(), inner_optimizer(optimizer), source_line(own_code=True)))

    def plateau_stepped(call: tuple[ReduceLROnPlateau, Any], _: None) -> None:
        scheduler, value = call
        # The scheduler has just read a tensor itself. Reading another object would run the user's code.
        if issubclass(type(value), (Real, Tensor)):
            number = value.detach().item() if isinstance(value, Tensor) else float(value)
            optimizer, line = inner_optimizer(scheduler.optimizer), source_line(own_code=True)
            runtime.emit(PlateauStep(*stamp(), optimizer, number, scheduler.mode == "min", line))

    def patch_transformers(module: Any) -> None:
        if hasattr(module, "log_state_dict_report"):  # from version 5 on
            observe(runtime, module, "log_state_dict_report", pretrained_loaded)

    def receiver(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self

    observe(
        runtime,
        Module,
        "load_state_dict",
        lambda self, state_dict, *_, **__: (self, state_dict),
        weights_loaded,
    )
    observe(runtime, Optimizer, "load_state_dict", receiver, optimizer_loaded)
    observe(
        runtime,
        LRScheduler,
        "__init__",
        receiver,
        lambda made, _: runtime.emit(SchedulerMade(*stamp(), made)),
    )
    observe(
        runtime, ReduceLROnPlateau, "step", lambda self, metrics, *_, **__: (self, metrics), plateau_stepped
    )
    when_imported(runtime, {"transformers.modeling_utils": patch_transformers}, WeightsLoaded)
    dry_step = {f"{DISTRIBUTED}.state_dict": functools.partial(_hide_dry_step, runtime)}
    when_imported(runtime, dry_step, OptimizerLoaded)
