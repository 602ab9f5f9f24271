"""Follows the hidden units of layers over several passes."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import numpy as np

from hyperhooks.trace.graph import Trace, once_per_trace
from hyperhooks.trace.model import Parameter
from hyperhooks.trace.ops import MATRIX_LAYERS, RESHAPES, Op

RECTIFIERS = frozenset({"relu", "relu6", "gelu", "silu", "mish", "hardswish"})
SQUASHERS = frozenset({"tanh", "sigmoid"})
_KEEPS_UNITS = RESHAPES | {"batch_norm", "layer_norm", "group_norm", "instance_norm", "rms_norm", "dropout"}

PASSES_TO_PROVE, _PASSES_AT_END = 10, 4


def has_enough(traces: Collection[Trace], final: bool) -> bool:
    """Whether enough passes were traced. Waiting for ten lets a more exact finding come first."""
    return len(traces) >= (_PASSES_AT_END if final else PASSES_TO_PROVE)


def weight_of(layer: Op) -> Parameter | None:
    parameters = (item.producer().parameter for item in layer.inputs)
    return next((parameter for parameter in parameters if parameter and parameter.is_matrix), None)


def layer_before(activation: Op) -> Op | None:
    """The layer with trainable weights whose units this activation is applied to."""
    if not activation.inputs or len(activation.shape) < 2:
        return None
    layer = activation.inputs[0].producer(_KEEPS_UNITS)
    weight = weight_of(layer) if layer.name in MATRIX_LAYERS else None
    axis = 1 if layer.name.startswith("conv") else -1
    if weight is None or not weight.trainable or len(layer.shape) < 2:
        return None
    return layer if layer.shape[axis] == activation.shape[axis] else None


@dataclass
class Units:
    """The outputs of one layer's activation."""

    activation: Op
    layer: Op
    readings: list[np.ndarray] = field(default_factory=list)
    rows: int = 0
    """For how many samples or positions each unit was computed."""

    @property
    def count(self) -> int:
        return self.layer.shape[1 if self.layer.name.startswith("conv") else -1]

    @property
    def dead_share(self) -> float:
        """Of the units, those that never rose above zero. GELU and SiLU are below it when off."""
        return float((np.max(self.readings, axis=0) <= 0).mean())

    @property
    def saturated_share(self) -> float:
        """Of the values, those where the slope is under 4% of its peak."""
        values = np.concatenate([reading.ravel() for reading in self.readings])
        return float((np.abs(values if self.activation.name == "tanh" else 2 * values - 1) > 0.98).mean())


@once_per_trace
def _hidden_activations(trace: Trace) -> list[Op]:
    """Those that a later layer reads. The model's own output may well be zero or saturated."""
    read: set[Op] = set()
    for op in reversed(trace.ops):
        if op in read or op.name in MATRIX_LAYERS:
            read.update(op.inputs)
    return [op for op in trace.ops if op.units is not None and op in read]


def units_in(traces: Iterable[Trace | None], kinds: Collection[str]) -> dict[Parameter, Units]:
    """By the weight of their layer, in the model's order."""
    found: dict[Parameter, Units] = {}
    for op in (op for trace in traces if trace for op in _hidden_activations(trace) if op.name in kinds):
        layer = layer_before(op)
        if layer and (weight := weight_of(layer)) and op.units is not None:
            units = found.setdefault(weight, Units(op, layer))
            # A tied weight may serve a second layer of another width.
            is_same = op.name == units.activation.name and Units(op, layer).count == units.count
            if is_same and op.units.shape[-1] and np.isfinite(op.units).all():
                units.readings.append(op.units)
                units.rows += math.prod(op.shape) // units.count
    return {weight: units for weight, units in found.items() if units.readings and units.count >= 8}
