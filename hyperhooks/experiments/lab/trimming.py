"""Runs one row with and without its padding. Zeros there can still count, as in the divisor of a mean."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor

from hyperhooks.experiments.lab.baseline import Baseline
from hyperhooks.experiments.lab.graph import Op
from hyperhooks.experiments.lab.masks import Padding
from hyperhooks.experiments.lab.numbers import gap, sample

_DEPEND_ON_LENGTH = ("conv", "pool", "interpolate", "fft", "linspace", "rand", "normal", "batch_norm")
"""Parts of names. Their edges, grids or draws change with the length by design."""


def where_length_counts(base: Baseline, padding: Padding, row: int) -> Op | None:
    """The first call that pools the row into something else once its padding is cut off."""
    rows, length = padding.padded.shape
    kept = int((~padding.padded[row]).sum())
    pooled = [it for it in base.outputs if it.shape[:1] == (rows,) and len(it.shape) <= 2]
    varies = any(part in op.name for op in base.graph.path_ops for part in _DEPEND_ON_LENGTH)
    if varies or not pooled or padding.padded[row, 0]:
        return None

    def only_row(tensor: Tensor, keep: int) -> Tensor:
        """Every row becomes that one, so that no length or index points beyond what is left."""
        is_content = tensor.shape == padding.source.shape
        across = padding.row_axis if tensor.shape[:2] == padding.source.shape[:2] else 0
        if tensor.shape[across : across + 1] == (rows,):
            tensor = tensor.index_select(across, torch.full((rows,), row, device=tensor.device))
        else:
            across = -1
        for axis in [padding.axis] if is_content else range(tensor.dim()):
            tensor = (
                tensor.narrow(axis, 0, keep) if axis != across and tensor.shape[axis] == length else tensor
            )
        return tensor.contiguous()

    try:
        whole, cut = (
            base.lab.run(
                base.tape,
                base.conditions,
                changes={value.key: partial(only_row, keep=keep) for value in base.tape.constants},
                keep=base.keys,
                note=lambda tensor: (tensor.shape, sample(tensor)),
            )
            for keep in (length, kept)
        )
    except (RuntimeError, ValueError, IndexError, AssertionError):
        return None  # the model has one fixed length
    if not any((moved := base.moved(cut, it, whole)) is not None and moved.any() for it in pooled):
        return None
    for value in [value for value in whole.path if value.op and value.learned and value.from_batch]:
        a, b = whole.notes.get(value.key), cut.notes.get(value.key)
        if a and b and a[0] == b[0] and gap(a[1], b[1]) > base.tolerance:
            return value.op if value.op and value.op.kind else None  # the loop's own numbers are as recorded
    return None
