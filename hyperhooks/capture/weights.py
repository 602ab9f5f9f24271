"""Reads the values of the parameters that rules wait for. It keeps no copy of any."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial

import numpy as np
import torch

from hyperhooks.capture.models import ModelRecords
from hyperhooks.capture.reads import loop_reads
from hyperhooks.events.keepers import KEEPERS, values_of_weight
from hyperhooks.events.optimizers import gradient_of
from hyperhooks.records import Stats
from hyperhooks.tensors.samples import sample
from hyperhooks.trace import Parameter
from hyperhooks.trace.loop import Samples

_MOST_ELEMENTS = 256


def _only_decays(tensor: torch.Tensor) -> bool:
    """A library gives zeros to a parameter that has no gradient, and then weight decay moves it."""
    keeper = KEEPERS.get(id(tensor))
    return keeper is not None and id(tensor) in keeper.trained and id(tensor) not in keeper.reached


class WeightReader:
    def __init__(self, models: ModelRecords) -> None:
        self._models = models
        self._baselines: dict[Parameter, int | None] = {}
        self._sampled: dict[Parameter, tuple[torch.Tensor, torch.Tensor]] = {}

    def read(self, parameters: Collection[Parameter]) -> None:
        """Notes whether each has moved. One that the last call did not ask for gets a new baseline."""
        if not (parameters or self._baselines):
            return
        self._baselines = {p: baseline for p, baseline in self._baselines.items() if p in parameters}
        for parameter in parameters:
            if (tensor := self._models.tensor_of(parameter)) is None:
                continue
            only_decays = parameter.zero_filled or _only_decays(tensor)
            loop_reads.stats(values_of_weight(tensor), partial(self._note, parameter, only_decays))
            is_master = not parameter.name and tensor.dtype is torch.float32
            for dtype in (torch.bfloat16, torch.float16) if is_master else ():
                loop_reads.stats(tensor.to(dtype), partial(_note_cast, parameter))

    def _note(self, parameter: Parameter, only_decays: bool, stats: Stats) -> None:
        if parameter not in self._baselines:
            self._baselines[parameter], parameter.readings, parameter.moved = stats.checksum, 0, False
            parameter.first_checksum = parameter.first_checksum or stats.checksum
        parameter.readings += 1
        parameter.moved |= stats.checksum != self._baselines[parameter] and not only_decays
        parameter.all_zero = stats.norm == 0
        parameter.checksums = frozenset([stats.checksum])

    def sample_before_update(self, parameters: Collection[Parameter]) -> None:
        self._sampled = {}
        for parameter in parameters:
            tensor = self._models.tensor_of(parameter)
            if tensor is not None and (values := sample(tensor, _MOST_ELEMENTS)) is not None:
                gradient = sample(gradient_of(tensor), _MOST_ELEMENTS)
                if gradient is None or gradient.shape != values.shape:  # it is missing or sparse
                    gradient = torch.zeros_like(values)
                self._sampled[parameter] = gradient, values

    def sample_after_update(self, keep: Callable[[dict[Parameter, Samples]], None]) -> None:
        if not self._sampled:
            return
        sampled, self._sampled = self._sampled, {}
        after = {p: sample(self._models.tensor_of(p), _MOST_ELEMENTS) for p in sampled}
        parts = {p: (*sampled[p], values) for p, values in after.items() if values is not None}

        def split(*arrays: np.ndarray) -> None:
            keep({parameter: Samples(*arrays[3 * at : 3 * at + 3]) for at, parameter in enumerate(parts)})

        if parts:
            loop_reads.samples([part for three in parts.values() for part in three], split)


def _note_cast(parameter: Parameter, stats: Stats) -> None:
    parameter.checksums |= {stats.checksum}
