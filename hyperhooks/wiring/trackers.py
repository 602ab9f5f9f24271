"""Forwards findings and a few series to the trackers that the script has set up."""

from __future__ import annotations

import atexit
import functools
import os
import sys
import time
from collections.abc import Sequence

from hyperhooks.collector import Collector
from hyperhooks.collector.context import Context
from hyperhooks.events import Event, Hook
from hyperhooks.events.source import describe_failure
from hyperhooks.files import InputError, suggestion
from hyperhooks.findings import Finding, Severity, Verdict
from hyperhooks.wiring.courier import Courier, Point, Text, Tracker, wait_for
from hyperhooks.wiring.installed import installed

SERIES = ("loss", "grad_norm", "lr", "loss_scale")
EVERY = 10
PATIENCE_SECONDS = 2.0
_MOMENT_SECONDS = 0.3
_LOOK_SECONDS = 5.0


class TrackerHook(Hook):
    """`names` is the config key `trackers`."""

    def __init__(self, collector: Collector, names: Sequence[str] | None) -> None:
        self._collector = collector
        self._pid = os.getpid()
        self._couriers: dict[str, Courier] = {}
        self._findings: list[Finding] = []
        self._values: dict[str, float] = {}
        self._verdicts: dict[Courier, Verdict] = {}
        self._unsent: Point | None = None
        self._is_due = True
        self._next_look = 0.0
        self._patience = PATIENCE_SECONDS
        self._ended = self._exiting = False
        self.choose(names)

    def choose(self, names: Sequence[str] | None) -> None:
        known = installed("trackers")
        for name in set(names or ()) - known.keys():
            raise InputError(f"trackers: unknown tracker '{name}'. {suggestion(name, known)}")
        self._named = names is not None
        self._names = list(known if names is None else names)
        for name in self._couriers.keys() - set(self._names):
            self._couriers.pop(name).retire()

    def __call__(self, finding: Finding) -> None:
        """Take a new finding, and with it the numbers of its step."""
        self._look()
        self._findings.append(finding)
        for courier in self._couriers.values():
            courier.add_finding(finding)
        if self._ended:
            self._unsent = Point(self._collector.run.step, {})  # the counts alone
            self._send()
            self._wait()
        elif self._unsent is not None and self._unsent.step == finding.step:
            self._send()
        else:
            self._is_due = True

    def take_series(self, step: int, name: str, value: float) -> None:
        if name in SERIES:
            self._values[f"hyperhooks/{name}"] = value

    def on_wake(self, event: Event, context: Context) -> None:
        self._next_look = 0.0

    def on_step_end(self, event: Event, context: Context) -> None:
        self._unsent, self._values = Point(event.step, self._values), {}
        if time.monotonic() >= self._next_look:
            self._look()
        if self._is_due or event.step % EVERY == 0:
            self._send()

    def on_run_end(self, event: Event, context: Context) -> None:
        self._ended = True
        atexit.unregister(self._before_exit)
        if self._values:  # of a step that was stopped before its update
            self.on_step_end(event, context)
        self._send()
        self._wait()
        if self._named and context.run.rank == 0 and context.run.steps:
            for name in set(self._names) - self._couriers.keys():
                self._warn(
                    name, "is in the config, but the script had no run of it, and hyperhooks starts none"
                )

    def _send(self) -> None:
        self._is_due = False
        self._send_verdict()
        if self._unsent is None or not self._couriers:
            return
        severities = [finding.severity for finding in self._findings]
        counts = {
            f"hyperhooks/{kind}s": severities.count(kind) for kind in (Severity.ERROR, Severity.WARNING)
        }
        for courier in self._couriers.values():
            courier.add_point(Point(self._unsent.step, {**self._unsent.values, **counts}))
        self._unsent = None

    def _send_verdict(self) -> bool:
        """On each change, since the script may finish its tracker's run before we end. True if it did."""
        if not self._couriers:
            return False
        collector = self._collector
        verdict = collector.verdict
        late = [courier for courier in self._couriers.values() if self._verdicts.get(courier) is not verdict]
        for courier in late:
            self._verdicts[courier] = verdict
            courier.add_finding(Text("hyperhooks/verdict", collector.run.step, str(verdict)))
        return bool(late)

    def close(self) -> None:
        if self._send_verdict():
            self._wait()

    def _before_exit(self) -> None:
        """Runs before the trackers' own exit handlers, after which their failures are no news."""
        if os.getpid() == self._pid:
            self._send()
            self._wait()
            self._exiting = True

    def _wait(self) -> None:
        """All waits share PATIENCE_SECONDS. When one tracker has used that up, the others get a moment."""
        deadline = time.monotonic() + max(self._patience, _MOMENT_SECONDS)
        late = wait_for([courier for courier in self._couriers.values() if not courier.is_stalled], deadline)
        self._patience = deadline - time.monotonic()
        for name, courier in self._couriers.items():
            courier.retire()
            if courier in late:
                courier.is_stalled = True
                self._warn(name, f"did not answer in {PATIENCE_SECONDS:.0f} s, and may lack the last entries")

    def _look(self) -> None:
        """On the training thread, since its stack and thread-local state show the script's trackers."""
        self._next_look = time.monotonic() + _LOOK_SECONDS
        for name in self._names if self._collector.run.rank == 0 else ():
            tracker, former = self._find(name), self._couriers.get(name)
            if tracker is None or (former is not None and former.tracker.identity == tracker.identity):
                continue
            courier = self._couriers[name] = Courier(tracker, functools.partial(self._failed, name))
            if not self._ended:
                atexit.unregister(self._before_exit)
                atexit.register(self._before_exit)
            if former is not None:  # as in a sweep, where earlier findings belong to the earlier run
                former.flush()
                former.retire()
            for finding in self._findings if former is None else ():
                courier.add_finding(finding)

    def _find(self, name: str) -> Tracker | None:
        if not self._named and name not in sys.modules:
            return None
        trainer = self._collector.run.trainer
        try:
            integration = installed("trackers")[name].load()
            tracker: Tracker | None = integration.find(trainer.trainer() if trainer else None)
            may_start = self._named and name not in self._couriers and hasattr(integration, "start")
            if tracker is None and may_start and self._collector.path is not None:
                tracker = integration.start(self._collector.path / name)
        except Exception as error:
            self._failed(name, error)
            return None
        return tracker

    def _failed(self, name: str, error: Exception) -> None:
        if not self._exiting:
            self._warn(name, f"failed ({describe_failure(error)})")

    def _warn(self, name: str, text: str) -> None:
        self._collector.tell_once(
            f"tracker {name}", f"hyperhooks: the tracker {name} {text}. Training goes on."
        )
