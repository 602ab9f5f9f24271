"""Findings and a few series go to the script's trackers, unless the key `trackers` is an empty list."""

from __future__ import annotations

from hyperhooks.events import Hook
from hyperhooks.wiring.features import Setup
from hyperhooks.wiring.trackers import TrackerHook


def hooks(setup: Setup) -> list[Hook]:
    collector, names = setup.collector, setup.settings.trackers
    if not setup.first:
        for listener in collector.listeners:
            if isinstance(listener, TrackerHook) and names is not None:
                listener.choose(names)
        return []
    hook = TrackerHook(collector, names)
    collector.listeners.append(hook)
    collector.series_listeners.append(hook.take_series)
    collector.closing_listeners.append(hook.close)
    return [hook]
