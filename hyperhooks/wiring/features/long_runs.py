"""What the default mode keeps up for the whole life of a run: the spike ring, and statistics on request."""

from __future__ import annotations

from hyperhooks.events import Hook
from hyperhooks.hooks.on_request import OnRequestHook
from hyperhooks.hooks.spikes.hook import SpikeHook
from hyperhooks.store.requests import Request, read_request
from hyperhooks.wiring.features import Setup


def hooks(setup: Setup) -> list[Hook]:
    def latest_request() -> Request | None:
        path = setup.collector.path
        return None if path is None else read_request(path)

    chosen: list[Hook] = [SpikeHook()] if setup.defaults else []
    return [*chosen, OnRequestHook(latest_request)] if setup.first else chosen
