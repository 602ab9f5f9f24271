"""MLflow: series as metrics, and findings as tags."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

from . import loggers

if TYPE_CHECKING:
    from hyperhooks.wiring.courier import Point

_METRICS_PER_REQUEST = 1000


class MLflow:
    """By the run's id, since `mlflow.log_metrics` on another thread would start a new run."""

    def __init__(self, tracking_uri: str, run_id: str) -> None:
        self.identity = self._run_id = run_id
        self._tracking_uri = tracking_uri
        self._mlflow = sys.modules["mlflow"]

    @cached_property
    def _client(self) -> Any:
        return self._mlflow.MlflowClient(self._tracking_uri)

    def log_points(self, points: Sequence[Point]) -> None:
        now = int(time.time() * 1000)
        metrics = [
            self._mlflow.entities.Metric(name, float(value), now, step)
            for step, values in points
            for name, value in values.items()
        ]
        for start in range(0, len(metrics), _METRICS_PER_REQUEST):
            self._client.log_batch(self._run_id, metrics[start : start + _METRICS_PER_REQUEST])

    def log_findings(self, key: str, step: int, newest: str, so_far: str) -> None:
        self._client.set_tag(self._run_id, key, so_far)

    def flush(self) -> None:
        """Every call has been answered already."""


def find(trainer: Any) -> MLflow | None:
    mlflow = sys.modules.get("mlflow")
    if not hasattr(mlflow, "active_run") or mlflow is None:
        return None
    for logger in loggers(trainer):  # Lightning's keeps its run to itself
        fields = getattr(logger, "__dict__", {})
        if fields.get("_run_id") and "_mlflow_client" in fields:
            return MLflow(fields["_mlflow_client"].tracking_uri, fields["_run_id"])
    run = mlflow.active_run()
    return None if run is None else MLflow(mlflow.get_tracking_uri(), run.info.run_id)
