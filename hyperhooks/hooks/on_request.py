"""Records full statistics of the steps that someone asks a live job for."""

from __future__ import annotations

import time
from collections.abc import Callable

from hyperhooks.collector.context import Context
from hyperhooks.events import RunEnd
from hyperhooks.hooks.stats import KINDS, StatsHook
from hyperhooks.store.requests import POLL_SECONDS, Request


class OnRequestHook(StatsHook):
    def __init__(self, read_request: Callable[[], Request | None]) -> None:
        super().__init__(kinds=set(KINDS) - {"input"})
        self.model_inputs = True
        self._read_request = read_request
        self._next_look = 0.0
        self._request: Request | None = None
        self._wanted = range(0)

    def is_due(self, step: int, context: Context) -> bool:
        if time.monotonic() >= self._next_look:
            self._next_look = time.monotonic() + POLL_SECONDS
            request = self._read_request()
            if request is not None and request != self._request:
                self._request = request
                first = max(step, request.first_step or 0)
                self._wanted = range(first, first + request.steps)
        return step in self._wanted

    def on_run_end(self, event: RunEnd, context: Context) -> None:
        """Most runs get no request, and that is no skipped check."""
