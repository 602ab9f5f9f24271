"""Writes one rank's part of a run. Once it has started, nothing here raises."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hyperhooks import __version__
from hyperhooks.findings import Check, Finding
from hyperhooks.records import ROW_WIDTH, Cells
from hyperhooks.store import artifacts, paths, worker
from hyperhooks.store.artifacts import RawTensor
from hyperhooks.store.rank_files import RankFiles, json_line

if TYPE_CHECKING:
    from hyperhooks.store.journal import Journal

__all__ = ["RawTensor", "RunWriter", "new_run_name"]

FLUSH_SECONDS = 0.4
HEARTBEAT_SECONDS = 5.0
BATCH_ROWS = 8192
MAX_WAITING_ROWS = 65_536
_WIDTHS = {"stats": ROW_WIDTH, "series": 3}
_PROGRESS_BYTES = 512
_SEAL_WEIGHT = worker.QUEUE_BYTES // 8  # so that segments cannot pile up unsealed


def new_run_name() -> str:
    """Such as `20260114-093015-123456-9f3a1c`: the time in UTC, and a random part."""
    seconds, microseconds = divmod(time.time_ns() // 1000, 10**6)
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime(seconds))}-{microseconds:06d}-{os.urandom(3).hex()}"


def _warn(message: str) -> None:
    print(f"hyperhooks: {message}", file=sys.stderr)


class RunWriter:
    """Ranks of one launch pass the same `name`. If this rank already has files under that name, as after
    a restart, `path` is a new attempt: `name.2`, `name.3` and so on.

    `on_failure` is called at most once, from any thread. From then on, after `close`, and in a forked
    child, the writer does nothing.
    """

    def __init__(
        self,
        folder: Path,
        name: str,
        rank: int = 0,
        world_size: int = 1,
        on_failure: Callable[[str], None] = _warn,
    ) -> None:
        self._home = _claim(Path(folder).absolute(), name, rank)
        self.path = self._home.parent
        self._files = RankFiles(self._home)
        self.artifact_budget: float = 10 * 2**30
        self._rank, self._world_size = rank, max(world_size, rank + 1)
        self._alarms = [on_failure]
        self._pid = os.getpid()
        self._accepting = True
        self._waiting: dict[str, Cells] = {table: [] for table in _WIDTHS}
        self._journals: dict[str, Journal] = {}
        self._documents: dict[str, bytes] = {}
        self._checks: list[Check] = []
        self._artifact_bytes = 0
        self._progress = self._written_progress = (0, "start", 0)
        self._written_lengths: dict[str, int] = {}
        self._status = "running"
        self._moved = self._beat = time.time()
        self._progress_lock = threading.RLock()
        self._flushing = threading.RLock()  # reentrant, since a signal handler may close
        self._stop = threading.Event()
        self._worker = worker.Worker()
        self._start()

    @property
    def active(self) -> bool:
        """Whether what is added now will be written."""
        return self._accepting and self._pid == os.getpid()

    def add_rows(self, rows: Cells) -> None:
        self._add("stats", rows)

    def add_series(self, step: int, name: str, value: float) -> None:
        self._add("series", (step, name, value))

    def add_finding(self, finding: Finding) -> None:
        """On disk before this returns."""
        if self.active:
            self._attempt(lambda: self._files.append(paths.FINDINGS, json_line(finding), durable=True))
            # Its length is vouched for at once. The step is not, since its rows are still waiting.
            self._attempt(self._write_progress, self._written_progress)

    def set_checks(self, checks: Sequence[Check]) -> None:
        if self.active and checks != self._checks:
            self._checks = list(checks)
            self._attempt(self._set_document, paths.CHECKS, checks)

    def set_note(self, name: str, value: Any) -> None:
        if self.active:
            self._attempt(self._set_document, paths.note_file(name), value)

    def set_progress(self, step: int, phase: str, steps: int) -> None:
        """`steps` counts the steps that this launch has completed."""
        self._progress = (step, phase, steps)

    def add_artifact(
        self, name: str, tensors: Mapping[str, RawTensor], metadata: Mapping[str, str], required: bool = False
    ) -> bool:
        """Save tensors in the background. False if they are over the budget, or the name is taken.

        A `required` artifact is exempt from the budget, and on disk before this returns.
        """
        return self.active and bool(self._attempt(self._save, name, tensors, metadata, required))

    def flush(self) -> None:
        """Wait until everything that was added is on disk."""
        if self.active:
            self._attempt(self._flush)
            self._attempt(self._worker.drain)
            self._attempt(self._flush)  # the progress now counts the worker's files too

    def close(self, status: str = "finished") -> None:
        """Write out and seal everything. `status` is "finished", "failed" or "interrupted"."""
        if self.active:
            self._accepting = False
            self._stop.set()
            self._attempt(self._finish, status)

    def _start(self) -> None:
        header = {
            "format": paths.FORMAT,
            "rank": self._rank,
            "world_size": self._world_size,
            "started": self._moved,
            "hyperhooks": __version__,
        }
        paths.publish(self._home / paths.HEADER, [json_line(header)])
        self._write_progress()
        try:
            threading.Thread(target=self._keep_flushing, name="hyperhooks-journal", daemon=True).start()
        except RuntimeError as error:
            raise OSError(str(error)) from error

    def _attempt(self, action: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return action(*arguments) if self._alarms else None
        except Exception as error:
            self._give_up(error)
            return None

    def _give_up(self, error: Exception) -> None:
        self._accepting = False
        self._stop.set()
        for cells in self._waiting.values():
            cells.clear()
        cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        with contextlib.suppress(Exception):  # the list is empty if another thread failed first
            self._alarms.pop()(f"cannot write to {self.path}: {cause}. Nothing more is recorded.")
        if not isinstance(error, TimeoutError):
            with contextlib.suppress(Exception):  # in place, so this works on a full disk
                self._write_progress()

    def _add(self, table: str, cells: Sequence[Any]) -> None:
        if not self.active:
            return
        if not self._journals:
            self._attempt(self._open_journals)
        waiting = self._waiting[table]
        waiting.extend(cells)
        if len(waiting) > MAX_WAITING_ROWS * _WIDTHS[table]:  # the disk is slower than training
            self._attempt(self._flush)

    def _open_journals(self) -> None:
        # On the caller's thread: an import in the background could meet the script's own, or a fork.
        from hyperhooks.store.journal import Journal

        self._journals = {
            name: Journal(self._files, name, self._rank, self._world_size) for name in self._waiting
        }

    def _set_document(self, name: str, value: Any) -> None:
        self._documents[name] = json_line(value)

    def _save(
        self, name: str, tensors: Mapping[str, RawTensor], notes: Mapping[str, str], required: bool
    ) -> bool:
        parts = artifacts.encode(tensors, notes)
        size = sum(map(len, parts))
        file = paths.artifact_file(name)
        if not required and self._artifact_bytes + size > self.artifact_budget:
            return False
        if not paths.reserve(self._home / file):
            return False
        if required:
            self._files.write_once(file, parts)
        else:
            self._artifact_bytes += size
            self._worker.submit(partial(self._attempt, self._files.write_once, file, parts), size)
        return True

    def _keep_flushing(self) -> None:
        pause = FLUSH_SECONDS
        while not self._stop.wait(pause):
            began = time.monotonic()
            self._attempt(self._flush)
            pause = max(0.05, FLUSH_SECONDS - (time.monotonic() - began))

    def _flush(self) -> None:
        with _held(self._flushing):
            if not self._stop.is_set():
                self._write_waiting()
                news = (
                    self._progress != self._written_progress or self._files.lengths != self._written_lengths
                )
                if news or time.time() - self._beat > HEARTBEAT_SECONDS:
                    self._write_progress()

    def _finish(self, status: str) -> None:
        with _held(self._flushing):
            self._write_waiting()
            self._status = status
            self._write_progress()  # first, since a launcher may not wait for the rest
            for journal in self._journals.values():
                journal.end_segment()()
        self._worker.drain()
        self._write_progress()

    def _write_waiting(self) -> None:
        while self._documents:
            self._files.replace(*self._documents.popitem())
        for table, journal in self._journals.items():
            waiting, most = self._waiting[table], BATCH_ROWS * _WIDTHS[table]
            for _ in range(0, len(waiting), most):
                batch = waiting[:most]
                del waiting[: len(batch)]
                journal.append(batch)
                if journal.is_full:
                    self._worker.submit(partial(self._attempt, journal.end_segment()), _SEAL_WEIGHT)

    def _write_progress(self, progress: tuple[int, str, int] | None = None) -> None:
        with _held(self._progress_lock):
            progress, self._beat = progress or self._progress, time.time()
            if progress != self._written_progress:
                self._written_progress, self._moved = progress, self._beat
            self._written_lengths = self._files.lengths
            state = {
                **dict(zip(("step", "phase", "steps"), progress, strict=True)),
                "status": self._status if self._alarms else "abandoned",
                "moved": round(self._moved, 3),
                "alive": round(self._beat, 3),
                "lengths": self._written_lengths,
            }
            paths.rewrite(self._home / paths.PROGRESS, json_line(state, _PROGRESS_BYTES))


@contextlib.contextmanager
def _held(lock: threading.RLock) -> Iterator[None]:
    if not lock.acquire(timeout=worker.PATIENCE):
        raise worker.stalled()
    try:
        yield
    finally:
        lock.release()


def _claim(folder: Path, name: str, rank: int) -> Path:
    """Make this rank's folder. Making a directory is atomic, so no two writers ever get the same."""
    attempts = count(2)
    run = folder / name
    while True:
        run.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(FileExistsError):
            (run / paths.rank_folder(rank)).mkdir()
            return run / paths.rank_folder(rank)
        run = folder / f"{name}.{next(attempts)}"
