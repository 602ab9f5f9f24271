"""Carries series and findings to one tracker, on a thread that nobody waits long for."""

from __future__ import annotations

import re
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from hyperhooks.findings import Finding

_BATCH_SECONDS = 1.0
_MOST_WAITING_POINTS = 10_000
_MOST_FAILURES_IN_A_ROW = 5
_LONGEST_TEXT = 4_000  # an MLflow tag holds 5,000 characters


class Point(NamedTuple):
    step: int
    values: dict[str, float]


class Text(NamedTuple):
    """Takes the place of any earlier text under its key."""

    key: str
    step: int
    text: str


class Tracker(Protocol):
    """What an integration's `find` returns. Its methods are called from the courier's thread alone."""

    identity: object
    """Equal for trackers that write to the same place."""

    def log_points(self, points: Sequence[Point]) -> None: ...

    def log_findings(self, key: str, step: int, newest: str, so_far: str) -> None:
        """`key` stands for a severity and code. `so_far` has the first findings of it, for a field."""

    def flush(self) -> None: ...


class Courier:
    def __init__(self, tracker: Tracker, on_failure: Callable[[Exception], None]) -> None:
        self.tracker = tracker
        self.is_stalled = False
        """It has once been waited for in vain."""
        self._on_failure = on_failure
        self._points: deque[Point] = deque(maxlen=_MOST_WAITING_POINTS)
        self._findings: deque[Finding | Text] = deque()
        self._flushes: deque[threading.Event] = deque()
        self._texts: dict[str, str] = {}
        self._urgent = threading.Event()
        self._retired = False
        self._thread: threading.Thread | None = None
        self._failures = 0
        self._lock = threading.Lock()  # for `_thread`; never held while the tracker is called

    def add_point(self, point: Point) -> None:
        self._points.append(point)
        self._start()

    def add_finding(self, finding: Finding | Text) -> None:
        self._findings.append(finding)
        self._urgent.set()
        self._start()

    def flush(self) -> threading.Event:
        """An event that is set once all that was added so far has been dealt with."""
        done = threading.Event()
        self._flushes.append(done)
        self._urgent.set()
        self._start()
        return done

    def _start(self) -> None:
        with self._lock:
            if self._thread is None:
                self._thread = threading.Thread(target=self._work, name="hyperhooks-tracker", daemon=True)
                self._thread.start()

    def retire(self) -> None:
        """Let the thread end once it has nothing left to do."""
        self._retired = True
        self._urgent.set()

    def _work(self) -> None:
        while True:
            self._urgent.wait(0 if self._retired else _BATCH_SECONDS)
            self._urgent.clear()
            flushes = [self._flushes.popleft() for _ in range(len(self._flushes))]
            self._deliver(flush=bool(flushes))
            for done in flushes:
                done.set()
            with self._lock:
                if self._retired and not (self._points or self._findings or self._flushes):
                    self._thread = None
                    return

    def _deliver(self, flush: bool) -> None:
        findings = [self._findings.popleft() for _ in range(len(self._findings))]
        points = [self._points.popleft() for _ in range(len(self._points))]
        for finding in findings:
            self._attempt(self._log_finding, finding)
        if points:
            self._attempt(self.tracker.log_points, points)
        if flush or findings:
            self._attempt(self.tracker.flush, proves_health=False)

    def _log_finding(self, finding: Finding | Text) -> None:
        if isinstance(finding, Text):
            return self.tracker.log_findings(*finding, finding.text)
        code = re.sub(r"[^A-Za-z0-9_-]", "_", finding.code)[:100]
        key = f"hyperhooks/{finding.severity}/{code}"
        text = str(finding)[:_LONGEST_TEXT]
        self._texts[key] = f"{self._texts[key]}\n\n{text}"[:_LONGEST_TEXT] if key in self._texts else text
        self.tracker.log_findings(key, finding.step or 0, text, self._texts[key])

    def _attempt(self, action: Callable[..., None], *arguments: object, proves_health: bool = True) -> None:
        if self._failures >= _MOST_FAILURES_IN_A_ROW:
            return
        try:
            action(*arguments)
            self._failures = 0 if proves_health else self._failures
        except Exception as error:
            self._failures += 1
            self._on_failure(error)


def wait_for(couriers: Sequence[Courier], deadline: float) -> list[Courier]:
    """Flush these couriers, and return those that are not done by `deadline`, on the monotonic clock."""
    flushes = [(courier, courier.flush()) for courier in couriers]
    return [courier for courier, done in flushes if not done.wait(max(0.0, deadline - time.monotonic()))]
