"""What an attachment, a trainer's callback and a MindSpore watch tell of their run."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from hyperhooks.findings import NO_TRAINING, Check, Finding, Lapse, Verdict, verdict_of

if TYPE_CHECKING:
    from hyperhooks.collector import Collector


class Results:
    collector: Collector | Results | None = None
    """Where they come from. None while nothing is watched."""

    @property
    def findings(self) -> list[Finding]:
        return [] if self.collector is None else self.collector.findings

    @property
    def checks(self) -> list[Check]:
        return [] if self.collector is None else self.collector.checks

    @property
    def verdict(self) -> Verdict:
        """As far as the run has got."""
        return verdict_of(self.findings, self.lapses)

    @property
    def lapses(self) -> list[Lapse]:
        return [NO_TRAINING] if self.collector is None else self.collector.lapses

    @property
    def path(self) -> Path | None:
        """The run directory, once there is one."""
        return None if self.collector is None else self.collector.path
