"""The guard that runs on every step: the L2 norms of many tensors at once."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from operator import add, attrgetter, gt, le, mul
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hyperhooks._torch.tensors import foreach_norm
from hyperhooks.tensors import kernel
from hyperhooks.tensors.gpu import launch as gpu
from hyperhooks.tensors.operators import as_numbers
from hyperhooks.tensors.transfer import HostCopy
from hyperhooks.tensors.unwrap import (
    PLAIN_TYPES,
    TORCH_FORMATS,
    is_being_captured,
    local,
    readable,
    unobserved,
)

_host_norms = kernel.load().norms
_CODES = {dtype: form.code for dtype, form in TORCH_FORMATS.items()}
_FOREACH_WIDTHS = {torch.float32: 4, torch.bfloat16: 2, torch.float16: 2, torch.float64: 8}
_dtype, _is_cpu, _is_nested = map(attrgetter, ("dtype", "is_cpu", "is_nested"))
NO_FLOAT64 = {"mps"}

Buffers = tuple[list[int], list[int], list[int]]
"""Addresses, counts of elements and format codes."""


class Norms:
    """Starts to compute each tensor's norm and to read each one-element scalar. It keeps none of them.

    A norm is NaN or infinite only if its tensor holds such a value. For a DTensor it is the local shard's.
    """

    def __init__(self, tensors: Sequence[Tensor], scalars: Sequence[Tensor] = ()) -> None:
        self.readable = True
        """False if any tensor or scalar had no values, as on the meta device. Those read as 0."""
        self._batches: list[DeviceBatch] = []
        with unobserved():
            batches: dict[torch.device, DeviceBatch] = defaultdict(DeviceBatch)
            self._norms = self._start_norms(tensors, batches)
            self._scalars = [self._start_scalar(number, item, batches) for number, item in enumerate(scalars)]
            for device, batch in batches.items():
                if is_being_captured(device):
                    self.readable = False
                else:
                    batch.start(device)
                    self._batches.append(batch)

    @property
    def on_host(self) -> bool:
        """Whether `result` has no device to wait for."""
        return not self._batches

    def result(self) -> tuple[np.ndarray, list[float]]:
        """The float64 norms and the scalars. The first call waits for each device once."""
        while self._batches:
            self._batches.pop().finish(self._norms, self._scalars)
        return self._norms, self._scalars

    def _start_norms(self, tensors: Sequence[Tensor], batches: dict[torch.device, DeviceBatch]) -> np.ndarray:
        # The kernel reads by address, so this list also keeps our copies alive.
        dense: list[Any] = list(
            tensors if PLAIN_TYPES.issuperset(map(type, tensors)) else map(local, tensors)
        )
        buffers = _buffers_of(dense)
        if buffers is None:
            dense = list(map(self._dense, dense))
        if buffers is None or not all(map(_is_cpu, dense)):
            buffers = [0] * len(dense), [0] * len(dense), [0] * len(dense)
            addresses, counts, codes = buffers
            for number, values in enumerate(dense):
                if values is not None and values.is_cpu:
                    addresses[number], counts[number] = values.data_ptr(), values.numel()
                    codes[number] = _CODES[values.dtype]
                elif values is not None:
                    batches[values.device].add_tensor(number, values)
        return np.frombuffer(bytearray(_host_norms(*buffers, torch.get_num_threads())))

    def _start_scalar(self, number: int, scalar: Tensor, batches: dict[torch.device, DeviceBatch]) -> float:
        values = self._dense(scalar)
        if values is None:
            return 0.0
        if values.is_cpu:
            return float(values.item())
        batches[values.device].add_scalar(number, values)
        return 0.0

    def _dense(self, tensor: Tensor) -> Tensor | None:
        """Contiguous real values with the same norm, or None if there are none."""
        if _buffers_of([tensor]):
            return tensor
        values = readable(local(tensor))
        if values is None:
            self.readable = False
            return None
        if values.numel() == 0:
            return None
        if values.is_sparse:
            values = values.values()
        if values.is_complex():
            values = torch.view_as_real(values)
        if values.dtype not in (_CODES if values.is_cpu else _FOREACH_WIDTHS):
            values = as_numbers(values, torch.float32)
        if values.is_contiguous():
            return values
        # The order does not matter, so channels-last and transposed tensors need no copy.
        return values.permute(sorted(range(values.dim()), key=values.stride, reverse=True)).contiguous()


def _buffers_of(tensors: list[Tensor]) -> Buffers | None:
    """None unless all can be read as they are. They mostly can, so no Python code runs for each one."""
    if not PLAIN_TYPES.issuperset(map(type, tensors)):
        return None
    try:
        dtypes = list(map(_dtype, tensors))
        widths, addresses = (
            list(map(_FOREACH_WIDTHS.__getitem__, dtypes)),
            list(map(Tensor.data_ptr, tensors)),
        )
        counts, offsets = list(map(Tensor.numel, tensors)), list(map(Tensor.storage_offset, tensors))
        sizes = map(torch.UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors))
        ends = map(mul, map(add, offsets, counts), widths)
        have_memory = all(map(gt, addresses, map(mul, offsets, widths))) and all(map(le, ends, sizes))
        are_dense = all(map(Tensor.is_contiguous, tensors)) and not any(map(_is_nested, tensors))
    except (KeyError, RuntimeError):  # another dtype; sparse, or inside a function transform
        return None
    return (addresses, counts, list(map(_CODES.__getitem__, dtypes))) if have_memory and are_dense else None


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type in NO_FLOAT64 else torch.float64


class DeviceBatch:
    """One device's share: a launch of our kernel or a foreach call for each dtype, and one wait."""

    def __init__(self) -> None:
        self._tensors: dict[int, Tensor] = {}
        self._scalars: dict[int, Tensor] = {}
        self._sections: list[tuple[str, list[int]]] = []
        self._copy: HostCopy | None = None
        self._measured: tuple[HostCopy, list[int], list[int]] | None = None

    def add_tensor(self, number: int, values: Tensor) -> None:
        if values.numel():  # an empty one would take a foreach call off its fast path
            self._tensors[number] = values

    def add_scalar(self, number: int, value: Tensor) -> None:
        self._scalars[number] = value.reshape(())

    def start(self, device: torch.device) -> None:
        if self._tensors and gpu.serves(device):
            batch = gpu.Batch(gpu.lane_of(device))
            rows = batch.launch(list(map(gpu.flat_task_for, self._tensors.values())))
            self._measured, self._tensors = (batch.close(), rows, list(self._tensors)), {}
        if self._tensors or self._scalars:
            self._copy = HostCopy(self.by_operators(widest_float(device)))

    def by_operators(self, real: torch.dtype) -> Tensor:
        """Every section's numbers, one after another, still on the device."""
        results = []
        for dtype, group in _by_dtype(self._tensors).items():
            tensors = list(group.values())
            results.append(torch.stack(foreach_norm(tensors, 2, dtype=real)))
            self._sections.append(("norms", list(group)))
            if real == torch.float32 or dtype == torch.float64:  # squares may leave the range
                results.append(torch.stack(foreach_norm(tensors, math.inf)).to(real))
                self._sections.append(("peaks", list(group)))
        for group in _by_dtype(self._scalars).values():
            results.append(torch.stack(list(group.values())).to(real))
            self._sections.append(("scalars", list(group)))
        self._tensors, self._scalars = {}, {}
        return torch.cat(results)

    def finish(self, norms: np.ndarray, scalars: list[float]) -> None:
        data = np.empty(0) if self._copy is None else self._copy.result()
        for kind, numbers in self._sections:
            values, data = data[: len(numbers)], data[len(numbers) :]
            if kind == "norms":
                norms[numbers] = values
            elif kind == "peaks":
                norms[numbers] = _within_range(norms[numbers], values)
            else:
                for number, value in zip(numbers, values.tolist(), strict=True):
                    scalars[number] = value
        if self._measured is not None:
            copy, rows, numbers = self._measured
            norms[numbers] = _norms_of(copy.result()[rows])


def _by_dtype(tensors: dict[int, Tensor]) -> dict[torch.dtype, dict[int, Tensor]]:
    groups: dict[torch.dtype, dict[int, Tensor]] = defaultdict(dict)
    for number, tensor in tensors.items():
        groups[tensor.dtype][number] = tensor
    return groups


def _within_range(norms: np.ndarray, peaks: np.ndarray) -> np.ndarray:
    """The largest magnitude is a lower bound that cannot overflow or underflow."""
    return np.where(np.isinf(norms), peaks, np.maximum(norms, peaks))


def _norms_of(records: np.ndarray) -> np.ndarray:
    low, high, _, squares = records.view(np.float64).T[:4]
    nan, inf = records.T[4:6]
    return np.select(
        [nan > 0, inf > 0], [np.nan, np.inf], _within_range(np.sqrt(squares), np.maximum(high, -low))
    )
