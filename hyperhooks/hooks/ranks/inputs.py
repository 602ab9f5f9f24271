"""Fingerprints this rank's batches, both as the loader gives them and as the models get them."""

from __future__ import annotations

import zlib
from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch

from hyperhooks.events import BackwardEnd, Batch, Mode, RootCall
from hyperhooks.hooks.ranks.loaders import LoaderPass, LoaderTracker, tensors_in
from hyperhooks.hooks.ranks.packing import pack
from hyperhooks.tensors.random_state import random_state
from hyperhooks.tensors.samples import SampledFingerprints

_MOST_CALLS = 8


class StepData(NamedTuple):
    """Checksums of what one step trained on."""

    step: int
    inputs: int | None
    batch: int | None
    """None unless the model got all of it: a loop may load the global batch, and take its own slice."""
    loss: float | None
    random_state: int | None
    """Of torch's generator; None if nothing was drawn since the last step."""


def _random_checksum(device: torch.device) -> int:
    return zlib.crc32(random_state(device).numpy().tobytes())


def _is_all_of(batch: torch.Size, given: torch.Size) -> bool:
    # Not exactly all, since a language model's input lacks the last token.
    return batch[:1] == given[:1] and 0.8 * batch.numel() <= given.numel() <= batch.numel()


class InputRecorder:
    def __init__(self) -> None:
        self.loaders = LoaderTracker(hash_rows=True)
        self.recording = True
        self._inputs: list[SampledFingerprints] = []
        self._shapes: list[torch.Size] = []
        self._device = torch.device("cpu")
        self._batches: deque[tuple[LoaderPass, SampledFingerprints, torch.Size]] = deque(maxlen=_MOST_CALLS)
        self._feeder: LoaderPass | None = None
        self._random_state: int | None = None

    def add_batch(self, event: Batch) -> None:
        current = self.loaders.add_batch(event)
        if self.recording and current is not None and (tensors := tensors_in(event.batch)):
            shape = max(tensors, key=torch.Tensor.numel).shape
            self._batches.append((current, SampledFingerprints(tensors), shape))

    def add_call(self, event: RootCall) -> None:
        self.loaders.add_call(event)
        if not self.recording or event.mode is not Mode.TRAIN or len(self._inputs) >= _MOST_CALLS:
            return
        if tensors := tensors_in((event.args, event.kwargs)):
            if not self._inputs:
                self._shapes, self._device = [tensor.shape for tensor in tensors], tensors[0].device
            self._inputs.append(SampledFingerprints(tensors))

    def add_backward(self, event: BackwardEnd) -> None:
        self._feeder = self.loaders.add_backward(event)

    def start_step(self) -> None:
        self._inputs, self._shapes = [], []

    def end_step(self, step: int, loss: float | None) -> StepData:
        inputs = hash(tuple(own.checksum() for own in self._inputs)) if self._inputs else None
        fed = [(batch, shape) for source, batch, shape in self._batches if source is self._feeder]
        self._batches.clear()
        whole = fed and any(_is_all_of(fed[-1][1], shape) for shape in self._shapes)
        earlier, self._random_state = self._random_state, _random_checksum(self._device)
        drawn = None if earlier == self._random_state else self._random_state
        return StepData(step, inputs, fed[-1][0].checksum() if whole else None, loss, drawn)

    def describe(self, with_rows: bool) -> dict[str, Any]:
        first, latest = self.loaders.first, self.loaders.latest
        found: dict[str, Any] = {"shares": latest.shares if latest else 1}
        if latest is not None and latest.stock:
            found["sampler"] = {**latest.settings, "batch": latest.seen, "batches": latest.batches}
        if with_rows and first is not None and first.rows:
            found["rows"] = pack(first.rows, np.uint32)
            found |= {"last_rows": first.last_rows, "independent": first.independent}
            found["complete"] = first.complete and len(first.rows) >= first.last_rows * first.seen
        return found
