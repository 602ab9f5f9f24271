"""The one watched run of a process, whichever way it was started."""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing.util
import os
from typing import Any
from weakref import WeakSet

from hyperhooks.collector import Collector, RunPlace, tell
from hyperhooks.config import Settings, switch
from hyperhooks.events import Hook, RunState
from hyperhooks.events.ending import ending_error, follow_worker, status_after
from hyperhooks.events.source import describe_failure
from hyperhooks.files import nearest
from hyperhooks.findings import TrainingFault
from hyperhooks.report.summary import Summary
from hyperhooks.runtime.core import Runtime
from hyperhooks.runtime.install import install_probes
from hyperhooks.runtime.replay import Rerunner
from hyperhooks.wiring import place
from hyperhooks.wiring.exit_status import exit_with_failure, keep_interrupted
from hyperhooks.wiring.features import Setup, hooks_for
from hyperhooks.wiring.older_optimizers import OlderOptimizers
from hyperhooks.wiring.settings import load_settings
from hyperhooks.wiring.trainers import find_trainer

_current: Session | None = None
used_before: WeakSet[Any] = WeakSet()
"""The optimizers that stepped in runs which are now closed."""


def current() -> Session | None:
    return _current


class Session:
    def __init__(self, settings: Settings, from_variable: bool = False) -> None:
        self.settings = settings
        self.from_variable = from_variable
        self.run = RunState(discovers=from_variable)
        self.collector = Collector(settings, self.run, self._locate)
        self.runtime = Runtime(self.collector, Rerunner, settings.first_step)
        self.has_defaults = False
        self.closed = False
        self.older_optimizers: OlderOptimizers | None = None
        self._finalizer: multiprocessing.util.Finalize[Any] | None = None
        self.runtime.steps.before_first_step.append(self._learn_surroundings)

    def start(self, defaults: bool) -> None:
        global _current
        install_probes(self.runtime)
        try:
            self.add_features(self.settings, defaults, first=True)
        except BaseException:
            self.runtime.stop()
            raise
        _current = self
        atexit.register(self._close_at_exit)

    def add_features(self, settings: Settings, defaults: bool, first: bool = False) -> list[Hook]:
        _point_out_unknown_codes(settings)
        defaults = defaults and not self.has_defaults
        self.has_defaults |= defaults
        hooks = hooks_for(Setup(settings, self.runtime, self.collector, defaults, first))
        self.add_hooks(hooks)
        return hooks

    def join(self, settings: Settings, defaults: bool) -> list[Hook]:
        """Add what an `attach` asks for to this run. Returns the hooks that it adds."""
        collector = self.collector
        if collector.stops_on != "warning":  # joining never makes a run less strict
            collector.stops_on = settings.stops_on or collector.stops_on
        collector.triage.rules += settings.findings
        if settings.dir != load_settings(None).dir:
            collector.outlet.folder = settings.dir  # it counts until the record is opened
        had_defaults = self.has_defaults
        # A preset that is already on would record everything twice.
        presets = [preset for preset in settings.presets if preset not in self.settings.presets]
        hooks = self.add_features(settings.model_copy(update={"presets": presets}), defaults)
        return hooks if self.has_defaults == had_defaults else []

    def leave(self, hooks: list[Hook], may_raise: bool) -> None:
        """End an `attach` that joined this run. Under `strict`, it raises what `close` would."""
        self.runtime.shield(self.runtime.unseen.finish)
        self.runtime.finish(hooks)
        self.collector.release(may_stop=False)
        self.runtime.shield(self.collector.flush)
        if may_raise and self.collector.outlet.opened:
            self.collector.raise_unless_clean()

    def add_hooks(self, hooks: list[Hook]) -> None:
        for hook in hooks:
            self.runtime.dispatcher.add(hook)
        self.runtime.steps.wake_reasons.add("start")

    def _learn_surroundings(self) -> None:
        self.run.rank, self.run.world_size = place.rank_and_world_size()
        try:
            found = find_trainer()
        except Exception as error:
            self.collector.own_failure(
                "trainer", f"the trainer could not be read ({describe_failure(error)})"
            )
            return
        known = self.run.trainer
        # The same trainer keeps its facts, by which its steps are numbered.
        if found is not None and (known is None or known.trainer() is not found.trainer()):
            self.run.trainer = found

    def _locate(self) -> RunPlace:
        # A forked worker of multiprocessing leaves without running atexit.
        self._finalizer = multiprocessing.util.Finalize(None, self._close_at_exit, exitpriority=0)
        follow_worker()
        return place.locate(self.run, self.collector.outlet.folder)

    def close(self, status: str = "finished") -> None:
        """End the run. Under `strict`, an error or an incomplete verdict is raised at the very end."""
        global _current
        if self.closed:
            return
        self.closed = True
        _current = None
        atexit.unregister(self._close_at_exit)
        for optimizer, facts in list(self.run.optimizers.items()):
            if facts.updates:
                used_before.add(optimizer)
        self.run.exiting |= status != "finished"
        collector = self.collector
        try:
            self.runtime.shield(self.runtime.unseen.finish)
            if not self.from_variable:
                self.runtime.shield(collector.outlet.open)  # whoever attaches expects a record
            if collector.outlet.opened or collector.has_held_findings:
                self.runtime.finish()
            self.runtime.stop()
            collector.release(may_stop=False)
        finally:
            self.runtime.stop()
            self._seal(status)
            if self._finalizer is not None:
                self._finalizer.cancel()  # or each run of a sweep would stay in memory
        if status == "finished" and collector.outlet.opened:
            collector.raise_unless_clean()

    def _seal(self, status: str) -> None:
        collector = self.collector
        try:
            collector.close(status)
            if collector.outlet.opened and self.run.rank == 0:
                tell(Summary.of_collector(collector, status).closing_lines())
        except Exception as error:
            collector.own_failure("record", f"the record could not be closed ({describe_failure(error)})")

    def _close_at_exit(self) -> None:
        self.run.exiting = True
        error = ending_error()
        try:
            self.close(status_after(error))
        except TrainingFault:
            exit_with_failure()
        if type(error) is KeyboardInterrupt:
            keep_interrupted()


def _point_out_unknown_codes(settings: Settings) -> None:
    """Only a note, since a rule may be for a code of the user's own hook."""
    if not settings.findings:
        return
    from hyperhooks.report.explanations import explanations

    known = explanations()
    for code in {rule.code.replace("_", "-") for rule in settings.findings} - known.keys():
        if "*" not in code and (similar := nearest(code, known)):
            tell(f"hyperhooks: the config has a rule for '{code}'. Did you mean '{similar[0]}'?")


def start_from_variable() -> Session:
    if _current is not None:
        return _current
    session = Session(load_settings(switch()), from_variable=True)
    session.start(defaults=True)
    return session


def _after_fork() -> None:
    """The parent's run is not the child's. A child that trains gets a run of its own."""
    global _current
    parent, _current = _current, None
    if parent is None:
        return
    parent.closed = True
    parent.runtime.stop()
    if parent.from_variable and not parent.runtime.forking_loader_workers:
        with contextlib.suppress(Exception):
            child = Session(parent.settings, from_variable=True)
            child.start(defaults=True)
            for optimizer, facts in list(parent.run.optimizers.items()):
                child.runtime.updates.register(optimizer, facts.source)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
