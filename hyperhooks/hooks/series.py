"""Records the few numbers that every step has: loss, gradient norm, learning rate and loss scale."""

from __future__ import annotations

import math

from hyperhooks.collector.context import Context
from hyperhooks.events import Event, FinalGradients, GradientNorms, Hook
from hyperhooks.events.optimizers import rate_of


class SeriesHook(Hook):
    def __init__(self) -> None:
        self._norms: dict[int, GradientNorms] = {}
        self._rate: float | None = None

    def on_final_gradients(self, event: FinalGradients, context: Context) -> None:
        if event.norms.readable:
            self._norms[id(event.optimizer)] = event.norms
        if event.optimizer is not None and self._rate is None:
            rates = map(rate_of, event.optimizer.param_groups)
            self._rate = max((rate for rate in rates if rate is not None), default=None)

    def on_step_end(self, event: Event, context: Context) -> None:
        norms, rate = list(self._norms.values()), self._rate
        self._norms, self._rate = {}, None
        values = {"loss": getattr(event, "loss", None), "lr": rate}
        if norms:
            values["loss"] = norms[-1].loss if values["loss"] is None else values["loss"]
            if norms[-1].overall is not None:
                values["grad_norm"] = norms[-1].overall.total
            elif any(part.parameters for part in norms):
                values["grad_norm"] = math.hypot(*(part.total for part in norms))
            values["loss_scale"] = norms[-1].loss_scale
        for name, value in values.items():
            if value is not None:
                context.series(name, value)

    on_run_end = on_step_end  # a step that was stopped before its update has numbers too
