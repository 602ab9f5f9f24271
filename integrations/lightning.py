"""Lightning: `Trainer(callbacks=[HyperhooksCallback()])`."""

from __future__ import annotations

import sys
import weakref
from typing import TYPE_CHECKING, Any

from torch.nn import Module

from hyperhooks.events import TrainerFacts
from hyperhooks.events.trainers import Logging

from .callback import AttachingCallback

# Lightning has two names, and its trainer takes only callbacks of the one that it was imported by.
if TYPE_CHECKING or "lightning" in sys.modules or "pytorch_lightning" not in sys.modules:
    from lightning.pytorch import Callback
else:
    from pytorch_lightning import Callback

__all__ = ["HyperhooksCallback"]

_PROCESSOR_NAMES = ("tokenizer", "processor", "image_processor", "feature_extractor")


def describe_trainer(candidate: Any) -> TrainerFacts | None:
    packages = filter(None, map(sys.modules.get, ("lightning.pytorch", "pytorch_lightning")))
    if not issubclass(type(candidate), tuple(package.Trainer for package in packages)):
        return None
    reference = weakref.ref(candidate)
    holders = [candidate.lightning_module, getattr(candidate, "datamodule", None)]
    found = [getattr(holder, name, None) for holder in holders for name in _PROCESSOR_NAMES]
    shifts = [getattr(holder, "labels_are_shifted", None) for holder in reversed(holders)]
    dataset = getattr(candidate.train_dataloader, "dataset", None)

    def step() -> int | None:
        trainer = reference()
        return trainer.global_step if trainer is not None and trainer.state.status == "running" else None

    return TrainerFacts(
        "lightning",
        reference,
        step,
        accumulation=candidate.accumulate_grad_batches,
        # A `feature_extractor` is often a part of the model.
        processors=[processor for processor in found if not isinstance(processor, Module | None)],
        labels_are_shifted=next((shift for shift in shifts if isinstance(shift, bool)), None),
        source_type=None if dataset is None else type(dataset).__name__,
        logging=Logging(
            type(candidate._logger_connector), "log_metrics", lambda _, metrics=None, *args, **kwargs: metrics
        ),
    )


class HyperhooksCallback(AttachingCallback, Callback):
    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin(pl_module, trainer.optimizers, describe_trainer(trainer))

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._end()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end(exception)
