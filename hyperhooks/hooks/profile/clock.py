"""Times work where it runs."""

from __future__ import annotations

import time
from typing import Any

import torch


class Clock:
    """On an accelerator a stamp is an event in the stream, so that taking it does not stall the device."""

    def __init__(self, device: torch.device) -> None:
        backend = None if device.type in ("cpu", "meta") else torch.get_device_module(device)
        self._event = getattr(backend, "Event", None)

    def stamp(self) -> Any:
        if self._event is None:
            return time.perf_counter()
        event = self._event(enable_timing=True)
        event.record()
        return event

    def milliseconds(self, start: Any, end: Any) -> float:
        if self._event is None:
            return (end - start) * 1000
        end.synchronize()
        return start.elapsed_time(end)
