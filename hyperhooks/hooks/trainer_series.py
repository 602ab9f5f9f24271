"""Records the numbers that a trainer logs itself, as the series `trainer/NAME`."""

from __future__ import annotations

import functools

import numpy as np

from hyperhooks.collector.context import Context
from hyperhooks.events import Event, Hook, RunEnd
from hyperhooks.events.trainers import TrainerLog
from hyperhooks.tensors.nested import is_tensor
from hyperhooks.tensors.readings import Readings
from hyperhooks.tensors.samples import sample


class TrainerSeriesHook(Hook):
    def __init__(self) -> None:
        self._readings = Readings()
        self._values: dict[tuple[int, str], float] = {}
        """Of a name that is logged several times in a step, the last value stands."""

    def on_trainer_log(self, event: TrainerLog, context: Context) -> None:
        for name, value in event.values.items():
            if issubclass(type(value), (int, float, np.integer, np.floating)):
                self._values[event.step, name] = float(value)
            elif is_tensor(value) and value.numel() == 1 and (copy := sample(value, 1)) is not None:
                self._readings.samples([copy], functools.partial(self._keep, event.step, name))
        self._readings.send()

    def _keep(self, step: int, name: str, values: np.ndarray) -> None:
        self._values[step, name] = float(values[0])

    def on_step_end(self, event: Event, context: Context) -> None:
        if isinstance(event, RunEnd):
            self._readings.settle()
        self._readings.collect()
        values, self._values = self._values, {}
        for (step, name), value in values.items():
            context.series(f"trainer/{name}", value, step)

    on_run_end = on_step_end
