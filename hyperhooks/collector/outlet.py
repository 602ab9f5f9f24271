"""The way to the run directory, which is made only once a process has shown that it trains."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from hyperhooks.config import Settings
from hyperhooks.findings import Check, Finding
from hyperhooks.records import Cells
from hyperhooks.store.writer import RawTensor, RunWriter

_MOST_WAITING_BATCHES = 8


class RunPlace(NamedTuple):
    name: str
    rank: int = 0
    world_size: int = 1


class Outlet:
    def __init__(
        self, settings: Settings, locate: Callable[[], RunPlace], on_failure: Callable[[str], None]
    ) -> None:
        self.opened = False
        self.notes: dict[str, Any] = {}
        self.folder = settings.dir
        self._budget = int(settings.disk_budget_mb * 2**20)
        self._locate = locate
        self._on_failure = on_failure
        self._writer: RunWriter | None = None
        self._waiting: deque[Cells] = deque(maxlen=_MOST_WAITING_BATCHES)

    @property
    def path(self) -> Path | None:
        return None if self._writer is None else self._writer.path

    def open(self) -> None:
        if self.opened:
            return
        self.opened = True
        name, rank, world_size = self._locate()
        try:
            writer = RunWriter(self.folder, name, rank, world_size, on_failure=self._on_failure)
        except OSError as error:
            self._on_failure(f"{error.filename or self.folder}: {error.strerror or error}")
            return
        writer.artifact_budget = self._budget
        self._writer = writer
        for note, value in self.notes.items():
            writer.set_note(note, value)
        while self._waiting:
            writer.add_rows(self._waiting.popleft())

    def add_rows(self, rows: Cells) -> None:
        if self._writer is not None:
            self._writer.add_rows(rows)
        elif not self.opened:
            self._waiting.append(rows)

    def set_note(self, name: str, value: Any) -> None:
        self.notes[name] = value
        if self._writer is not None:
            self._writer.set_note(name, value)

    def add_finding(self, finding: Finding) -> None:
        self.open()
        if self._writer is not None:
            self._writer.add_finding(finding)

    def add_artifact(
        self, name: str, tensors: dict[str, RawTensor], metadata: dict[str, str], required: bool
    ) -> bool:
        self.open()
        return self._writer is not None and self._writer.add_artifact(name, tensors, metadata, required)

    def add_series(self, step: int, name: str, value: float) -> None:
        if self._writer is not None:
            self._writer.add_series(step, name, value)

    def set_checks(self, checks: list[Check]) -> None:
        if self._writer is not None:
            self._writer.set_checks(checks)

    def set_progress(self, step: int, phase: str, steps: int) -> None:
        if self._writer is not None:
            self._writer.set_progress(step, phase, steps)

    def flush(self) -> None:
        if self._writer is not None:
            self._writer.flush()

    def close(self, status: str) -> None:
        if self._writer is not None:
            self._writer.close(status)
