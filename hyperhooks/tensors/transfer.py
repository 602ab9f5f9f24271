"""Bringing results from devices to the host, in one copy per device."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from hyperhooks.tensors.operators import finish
from hyperhooks.tensors.unwrap import unobserved


class HostCopy:
    """A copy to the host that has been started. Make it under `unobserved`."""

    def __init__(self, tensor: Tensor) -> None:
        backend = getattr(torch, tensor.device.type, None)
        self._event = None
        if tensor.is_cpu or not hasattr(backend, "Event"):
            self._host = tensor.cpu()  # without events, nothing could tell when a copy has landed
            return
        self._host = tensor.to("cpu", non_blocking=True)
        self._event = backend.Event()  # type: ignore[union-attr]
        if hasattr(backend, "current_stream"):
            self._event.record(backend.current_stream(tensor.device))  # type: ignore[union-attr]
        else:
            self._event.record()

    def ready(self) -> bool:
        return self._event is None or self._event.query()

    def result(self) -> np.ndarray:
        if self._event is not None:
            self._event.synchronize()
            self._event = None
        with unobserved():
            return self._host.numpy()


class Fetch:
    """Starts to fetch what `measure` left on devices."""

    def __init__(self, pending: Sequence[Tensor]) -> None:
        self._count = len(pending)
        self._copies: list[tuple[HostCopy, int, list[tuple[int, int]]]] = []
        if not pending:
            return
        with unobserved():
            numbers_by_device = defaultdict(list)
            for number, records in enumerate(pending):
                numbers_by_device[records.device].append(number)
            for numbers in numbers_by_device.values():
                joined = torch.cat([pending[number] for number in numbers])
                sizes = [(number, pending[number].numel()) for number in numbers]
                self._copies.append((HostCopy(joined), joined.shape[1], sizes))

    def ready(self) -> bool:
        """Whether `result` would return at once."""
        return all(copy.ready() for copy, _, _ in self._copies)

    def result(self) -> list[bytes]:
        """`PACKED` bytes, in the order given."""
        results = [b""] * self._count
        for copy, record_size, sizes in self._copies:
            data, at = copy.result().tobytes(), 0
            for number, size in sizes:
                results[number] = finish(data[at : at + size], record_size)
                at += size
        return results
