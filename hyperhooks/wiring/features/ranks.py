"""Adds the checks of several ranks once there is a process group, which mostly starts after hyperhooks."""

from __future__ import annotations

from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

from hyperhooks.collector.context import Context
from hyperhooks.events import Hook, LoaderStart, Wake
from hyperhooks.runtime import attempts
from hyperhooks.runtime.probes.wrappers import Wrappers
from hyperhooks.wiring import place
from hyperhooks.wiring.features import Setup

if TYPE_CHECKING:
    from hyperhooks.wiring.job import Job


class GroupWatcher(Hook):
    def __init__(self, setup: Setup) -> None:
        self.defaults = False
        self._setup = setup
        self._wrappers = Wrappers(setup.runtime)
        self._job: Job | None = None
        attempts.install(setup.runtime)

    def look(self) -> None:
        if self._job is None and (place.has_process_group() or place.rank_and_world_size()[1] > 1):
            from hyperhooks.wiring.job import Job

            self._job = Job(self._setup, self._wrappers)
        if self._job is not None:
            self._job.join(self.defaults)

    def on_loader_start(self, event: LoaderStart, context: Context) -> None:
        self.look()

    def on_wake(self, event: Wake, context: Context) -> None:
        self.look()
        if self._job is not None and event.reasons != {"evaluation"}:
            self._job.forget_spreads()


_watchers: WeakValueDictionary[int, GroupWatcher] = WeakValueDictionary()


def hooks(setup: Setup) -> list[Hook]:
    # A later `attach` may add the default hooks to a run that has its watcher already.
    watcher = _watchers[id(setup.runtime)] = _watchers.get(id(setup.runtime)) or GroupWatcher(setup)
    watcher.defaults |= setup.defaults
    return [watcher] if setup.first else []
