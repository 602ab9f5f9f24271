"""Weights & Biases: series on an axis of their own, and findings in the run's summary."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from . import first_instance, held_by

if TYPE_CHECKING:
    from hyperhooks.wiring.courier import Point

AXIS = "hyperhooks/step"


class WeightsAndBiases:
    def __init__(self, run: Any) -> None:
        self.identity = id(run)
        self._run = run
        self._defined: set[str] = set()

    def log_points(self, points: Sequence[Point]) -> None:
        """Joins the row that the script logs next. A row of our own would move the script's step."""
        values = {name: value for point in points for name, value in point.values.items()}
        with self._unless_finished():
            for name in values.keys() - self._defined:
                self._run.define_metric(name, step_metric=AXIS)
                self._defined.add(name)
            self._run.log({**values, AXIS: points[-1].step}, commit=False)

    def log_findings(self, key: str, step: int, newest: str, so_far: str) -> None:
        if not _is_finished(self._run):
            with self._unless_finished():
                self._run.summary[key] = so_far

    def flush(self) -> None:
        """W&B's own process has everything already."""

    @contextlib.contextmanager
    def _unless_finished(self) -> Iterator[None]:
        """The script may finish its run at any moment, and that is no failure."""
        try:
            yield
        except Exception:
            if not _is_finished(self._run):
                raise


def _is_finished(run: Any) -> bool:
    return bool(vars(run).get("_is_finished"))


def find(trainer: Any) -> WeightsAndBiases | None:
    candidates = [*held_by(trainer), getattr(sys.modules.get("wandb"), "run", None)]
    run = first_instance(candidates, "wandb.sdk.wandb_run", "Run")
    return None if run is None or _is_finished(run) else WeightsAndBiases(run)
