"""Tells which axis of a pass's input counts the samples, and whether the model has moved it."""

from __future__ import annotations

import math

import numpy as np

from hyperhooks.trace.data import Field
from hyperhooks.trace.graph import Trace
from hyperhooks.trace.ops import Op

_SWAPS = ("transpose", "permute", "t", "T", "movedim", "moveaxis", "swapaxes", "swapdims", "einsum", "stack")


def count_samples(trace: Trace, given: Field) -> int | None:
    """How many samples the input holds, told by the loader, the loss or the position encoding."""
    axes, size, samples = given.shape[:2], math.prod(given.shape), trace.batch.samples
    # The model is given the whole batch, perhaps less one position.
    sizes = (math.prod(item.shape) for item in trace.batch.fields.values() if samples in item.shape[:2])
    if samples and samples in axes and any(abs(other - size) <= samples for other in sizes):
        return samples
    counts = {op.targets.values.size for op in trace.class_losses if op.targets}
    output = next(iter(trace.calls[-1].output_shapes), ())
    if not counts and 0 < len(output) < 3 and sorted(output) != sorted(axes):
        counts = {output[0]}
    if len(counts) == 1 and (count := counts.pop()) in axes and 1 not in axes:
        return count if any(attention.rows > 1 for _, attention in trace.attentions) else None
    lengths = set(map(_encoded_positions, trace.ops_before(trace.attentions[0][0])))
    return axes[0] if axes[1] in lengths and axes[0] not in lengths else None


def _encoded_positions(op: Op) -> int | None:
    """The number of positions, if the op looks up or adds a position encoding."""
    if op.lookup and (ids := op.lookup.ids) is not None and ids.size > 2 and ids.size == ids.shape[-1]:
        return ids.size if (ids.ravel() == np.arange(ids.size)).all() else None
    if op.name == "add" and len(op.inputs) == 2 and len(op.shape) == 3:
        table = op.inputs[1]
        if table.producer().name == "parameter" and table.shape in (op.shape[1:], (1, *op.shape[1:])):
            return op.shape[1]
    return None


def has_moved_first_axis(trace: Trace, before: Op) -> bool:
    layers = {op.site.module for op, _ in trace.attentions}  # with `batch_first`, these transpose inside
    for op in trace.ops_before(before):
        if op.name in _SWAPS and op.site.module not in layers and op.inputs and not op.inputs[0].parameter:
            axes = [
                axis for item in op.settings.values() for axis in (item if type(item) is tuple else [item])
            ]
            first = {0, -len(op.shape)}
            if (
                op.name == "einsum"
                or not axes
                or (axes[0] not in first if op.name == "permute" else first & set(axes))
            ):
                return True
    return False
