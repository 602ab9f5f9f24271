"""What the trainers' callbacks have in common."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import hyperhooks
from hyperhooks.events import Hook, TrainerFacts
from hyperhooks.findings import NO_TRAINING, Check, Finding, Lapse, Verdict, verdict_of

if TYPE_CHECKING:
    from hyperhooks.wiring.attach import Attachment


class AttachingCallback:
    """`hooks` and `options` are those of `hyperhooks.attach`."""

    def __init__(self, hooks: Iterable[Hook] | None = None, **options: Any) -> None:
        self.hooks = None if hooks is None else list(hooks)
        self.options = options
        self.collector: Attachment | None = None

    @property
    def findings(self) -> list[Finding]:
        return [] if self.collector is None else self.collector.findings

    @property
    def checks(self) -> list[Check]:
        return [] if self.collector is None else self.collector.checks

    @property
    def lapses(self) -> list[Lapse]:
        return [NO_TRAINING] if self.collector is None else self.collector.lapses

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.findings, self.lapses)

    @property
    def path(self) -> Path | None:
        return None if self.collector is None else self.collector.path

    def _begin(self, model: Any, optimizers: Any, trainer: TrainerFacts | None) -> None:
        self._end()
        self.collector = hyperhooks.attach(model, optimizers, self.hooks, **self.options)
        self.collector.follow(trainer)

    def _end(self, error: BaseException | None = None) -> None:
        if self.collector is not None:
            self.collector.close(error)

    def __getstate__(self) -> dict[str, Any]:
        # A trainer is pickled to start its workers, and sometimes along with its model. Hooks that have
        # run hold parts of this process's run.
        return {**vars(self), "collector": None, "hooks": self.hooks if self.collector is None else None}
