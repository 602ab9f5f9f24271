"""A queue of values that are wanted from a device. They are asked for early, and read late and together."""

from __future__ import annotations

import math
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hyperhooks.records import Stats
from hyperhooks.tensors.measure import measure
from hyperhooks.tensors.norms import Norms
from hyperhooks.tensors.transfer import Fetch, HostCopy, Pending, to_device
from hyperhooks.tensors.unwrap import unobserved

_MOST_WAITING = 4096
"""A loop that never reads must not pile up copies."""


class _Request(NamedTuple):
    is_ready: Callable[[], bool]
    get: Callable[[], Any]
    use: Callable[[Any], object]


class Readings:
    """Each request has a `use`, which is given the value on the host.

    `collect` and `settle` call them in the order of asking. One that needs no wait is called at once.
    """

    def __init__(self) -> None:
        self._samples: list[tuple[Sequence[Tensor], Callable[..., object]]] = []
        self._measured: list[Pending] = []
        self._waiting: deque[_Request] = deque()
        self._lock = threading.RLock()

    def values(self, tensor: Tensor, use: Callable[[np.ndarray], object]) -> None:
        """A copy of the tensor as it is now, in its own dtype."""
        with unobserved():
            copy = HostCopy(tensor)
        self._add(_Request(copy.ready, copy.result, use), tensor.is_cpu)

    def samples(self, tensors: Sequence[Tensor], use: Callable[..., object]) -> None:
        """A float64 array for each of these small copies of ours. They join the queue only at `send`."""
        self._samples.append((tensors, use))
        if len(self._samples) > _MOST_WAITING:
            self.send()

    def norms(self, tensors: Sequence[Tensor], use: Callable[[np.ndarray], object]) -> None:
        norms = Norms(tensors)
        self._add(_Request(lambda: norms.on_host, lambda: norms.result()[0], use), norms.on_host)

    def stats(self, tensor: Tensor, use: Callable[[Stats], object], fingerprint: bool = True) -> None:
        info, result = measure(tensor, fingerprint=fingerprint)
        if isinstance(result, Pending):
            self._measured.append(result)
            self._add(_Request(result.ready, lambda: Stats.unpack(info, result.result()), use), False)
        else:
            self.then(lambda: use(Stats.unpack(info, result)))

    def then(self, act: Callable[[], object]) -> None:
        """Once all that is in the queue has been read."""
        self._add(_Request(lambda: True, lambda: None, lambda _: act()), True)

    def _add(self, request: _Request, on_host: bool) -> None:
        with self._lock:
            if on_host and not self._waiting:
                request.use(request.get())
                return
            self._waiting.append(request)
            if len(self._waiting) > _MOST_WAITING:
                self.settle()

    def send(self) -> Fetch:
        """Starts the copies of all samples, one for each device, and of all statistics."""
        with self._lock:
            samples, self._samples = self._samples, []
            parts: dict[torch.device, list[Tensor]] = defaultdict(list)
            users: dict[torch.device, list[Any]] = defaultdict(list)
            for tensors, use in samples:
                device = next((tensor.device for tensor in tensors if not tensor.is_cpu), tensors[0].device)
                parts[device] += tensors
                users[device].append((use, [tensor.shape for tensor in tensors]))
            for device, own in parts.items():
                with unobserved():
                    joined = torch.cat([_on(device, tensor).float().reshape(-1) for tensor in own])
                self.values(joined, partial(_hand_out, users[device]))
            measured, self._measured = self._measured, []
            return Fetch(measured)

    def collect(self) -> None:
        """Uses what has arrived. It waits for nothing."""
        while self._waiting and self._waiting[0].is_ready():
            request = self._waiting.popleft()
            request.use(request.get())

    def settle(self) -> None:
        """Sends the rest, and uses everything."""
        if not (self._waiting or self._samples):
            return
        with self._lock:
            self.send().result()
            waiting, self._waiting = self._waiting, deque()
            # One wait for the latest covers the earlier ones.
            values = [request.get() for request in reversed(waiting)]
            for request, value in zip(waiting, reversed(values), strict=True):
                request.use(value)


def _on(device: torch.device, tensor: Tensor) -> Tensor:
    """A model may be spread over several devices, and its labels may be on the host."""
    return to_device(tensor, device) if tensor.is_cpu and device.type != "cpu" else tensor.to(device)


def _hand_out(users: list[tuple[Callable[..., object], list[torch.Size]]], joined: np.ndarray) -> None:
    with np.errstate(all="ignore"):
        rest = joined.astype(np.float64)
        for use, shapes in users:
            arrays = []
            for shape in shapes:
                size = math.prod(shape)
                arrays.append(rest[:size].reshape(shape))
                rest = rest[size:]
            use(*arrays)
