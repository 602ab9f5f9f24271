"""Records what the user's code hands to `hyperhooks.save`."""

from __future__ import annotations

from collections import Counter

import numpy as np
import torch

from hyperhooks.collector.context import Context
from hyperhooks.config import Settings
from hyperhooks.events import Event, Hook
from hyperhooks.events.operators import Save
from hyperhooks.events.source import source_line
from hyperhooks.hooks.dumps.values import CHECK, Values
from hyperhooks.records import SAVED_ROOT
from hyperhooks.tensors.nested import flatten


class SaveHook(Hook):
    def __init__(self, settings: Settings, values: Values) -> None:
        self._settings = settings
        self._values = values
        self._counted = (-1, -1)
        self._calls: Counter[str] = Counter()

    def on_save(self, event: Save, context: Context) -> None:
        if not self._settings.records(event.step, context.run.rank):
            return
        if self._counted != (event.step, event.micro):
            self._counted, self._calls = (event.step, event.micro), Counter()
        call = self._calls[event.name]
        self._calls[event.name] += 1
        tensors = flatten(event.value) or _as_tensor(event.value)
        if not tensors:
            context.skip(f"hyperhooks.save('{event.name}', ...) got no tensor, array or number", CHECK)
        for slot, tensor in tensors:
            values = self._values.add(
                context, tensor, f"{event.name}:{event.micro}:{call}:{slot}".rstrip(":")
            )
            place = (event.name, "output", SAVED_ROOT, event.micro, call, slot)
            context.record(tensor, *place, source=source_line(), values=values)

    def on_step_end(self, event: Event, context: Context) -> None:
        self._values.flush(context)

    on_backward_start = on_before_update = on_run_end = on_step_end


def _as_tensor(value: object) -> list[tuple[str, torch.Tensor]]:
    try:
        return [("", torch.from_numpy(np.array(value)))]
    except (TypeError, ValueError):
        return []
