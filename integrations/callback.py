"""What the trainers' callbacks have in common."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import hyperhooks
from hyperhooks.events import Hook, TrainerFacts
from hyperhooks.wiring.results import Results

if TYPE_CHECKING:
    from hyperhooks.wiring.attach import Attachment


class AttachingCallback(Results):
    """`hooks` and `options` are those of `hyperhooks.attach`."""

    def __init__(self, hooks: Iterable[Hook] | None = None, **options: Any) -> None:
        self.hooks = None if hooks is None else list(hooks)
        self.options = options
        self.collector: Attachment | None = None

    def _begin(self, model: Any, optimizers: Any, trainer: TrainerFacts | None) -> None:
        if self.collector is not None:  # transformers tells no callback that training has raised
            self.collector.make_way()
        self.collector = hyperhooks.attach(model, optimizers, self.hooks, **self.options)
        self.collector.follow(trainer)

    def _end(self, error: BaseException | None = None) -> None:
        if self.collector is not None:
            self.collector.close(error)

    def __getstate__(self) -> dict[str, Any]:
        # A trainer is pickled to start its workers, and sometimes along with its model. Hooks that have
        # run hold parts of this process's run.
        return {**vars(self), "collector": None, "hooks": self.hooks if self.collector is None else None}
