"""Fills `Op.operands`, `units` and `expert_tokens`, and samples the terms of a traced loss."""

from __future__ import annotations

import functools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hyperhooks.capture.fits import ELEMENTWISE, Sample, sample_classes
from hyperhooks.capture.reads import pass_reads
from hyperhooks.capture.values import grid, is_dense, is_ids, plain
from hyperhooks.tensors.unwrap import unobserved
from hyperhooks.trace import Op, Trace
from hyperhooks.trace.experts import CHOOSES, experts_of
from hyperhooks.trace.ops import SUMS
from hyperhooks.trace.units import RECTIFIERS, SQUASHERS, layer_before

_TWO_SIDED = frozenset(
    "sub mul cosine_similarity cosine_embedding_loss pairwise_distance "  # noqa: SIM905
    "triplet_margin_loss margin_ranking_loss cdist matmul mm".split()
) | set(ELEMENTWISE)
_PICKS = ("gather", "getitem", "mul")
_IN_LAYERS_TOO = ("sub", "mul", "cdist", "matmul", "mm")
_MOST_OF_A_KIND, _MOST_UNITS, _MOST_CHOICES = 64, 256, 1 << 15


class Signals:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._class_samples: dict[Op, Sample] = {}

    def _has_room(self, kind: str) -> bool:
        self._counts[kind] += 1
        return self._counts[kind] <= _MOST_OF_A_KIND

    def before(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """An operator in place is about to overwrite its operand."""
        if op.name in _PICKS and not op.grad_off and _takes_log_probabilities(op):
            with unobserved():
                self._add_classes(op, _picked_by_hand(op, args, kwargs))
        is_class_loss = op.name in ("cross_entropy", "nll_loss")
        is_loss_code = op.site.model is None or not op.site.module or op.name not in _IN_LAYERS_TOO
        if not (is_class_loss or (op.name in _TWO_SIDED and is_loss_code)):
            return
        operands = [*args, *(kwargs[key] for key in ("input", "target") if key in kwargs)][:2]
        if len(operands) < 2 or op.grad_off or not any(item.needs_grad for item in op.inputs):
            return
        with unobserved():
            if is_class_loss:
                ignored = op.settings.get("ignore_index", -100)
                are_logits = op.name == "cross_entropy"
                self._add_classes(op, sample_classes(operands[0], operands[1], ignored, are_logits))
            elif all(getattr(plain(item), "ndim", 0) for item in operands) and self._has_room(op.name):
                grids = [sampled for sampled in map(grid, operands) if sampled is not None]
                if len(grids) == 2:
                    pass_reads.samples(grids, lambda *values: setattr(op, "operands", values))

    def _add_classes(self, op: Op, sample: Sample | None) -> None:
        if sample and self._has_room("classes"):
            pass_reads.samples(sample.values, functools.partial(self._keep_classes, op, sample))

    def _keep_classes(self, op: Op, sample: Sample, *values: Any) -> None:
        self._class_samples[op] = sample._replace(values=(values[0], values[1]))

    def after(self, op: Op, result: Tensor) -> None:
        if op.name in RECTIFIERS or op.name in SQUASHERS:
            self._read_units(op, result)
        elif op.name in CHOOSES and is_ids(result) and experts_of(op) and self._has_room("choices"):
            with unobserved():
                if (choices := plain(result)) is not None:
                    rows = choices.reshape(math.prod(op.inputs[0].shape[:-1]), -1)
                    kept = rows[:: -(-rows.numel() // _MOST_CHOICES)].clone()
                    pass_reads.samples([kept], functools.partial(_keep_choices, op, len(rows)))

    def _read_units(self, op: Op, result: Tensor) -> None:
        layer = layer_before(op) if op.needs_grad and result.numel() else None
        values = plain(result) if layer else None
        if layer is None or values is None or not self._has_room("units"):
            return
        with unobserved():
            values = values.movedim(1, -1) if layer.name.startswith("conv") else values
            values = values[..., :: -(-values.shape[-1] // _MOST_UNITS)]
            reading = values.amax(tuple(range(values.dim() - 1))) if op.name in RECTIFIERS else grid(values)
        if reading is not None:
            pass_reads.samples([reading], lambda units: setattr(op, "units", units))

    def finish(self, trace: Trace) -> list[Sample]:
        """The samples of the loss's terms, once `pass_reads` is settled."""
        samples, queue = [], list(trace.losses)
        for op in queue:
            if sample := self._class_samples.get(op.producer(SUMS)) or _elementwise(op):
                samples.append(sample)
            elif math.prod(op.shape) == 1 and len(queue) < _MOST_OF_A_KIND:  # arithmetic on single numbers
                queue += [item for item in op.inputs if item.needs_grad and item not in queue]
            else:
                trace.has_unknown_terms = trace.is_complete
        return samples


def _takes_log_probabilities(op: Op) -> bool:
    learning = [item for item in op.inputs if item.needs_grad]
    return len(learning) == 1 and learning[0].producer().name == "log_softmax"


def _picked_by_hand(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sample | None:
    """Cross-entropy as `scores.gather(dim, labels)`, `scores[rows, labels]` or `scores * one_hot`."""
    tensors = [plain(item) for item in (*args, *kwargs.values()) if is_dense(item)]
    if op.name == "getitem" and type(args[1]) is tuple and len(args[1]) == 2:
        rows, labels = args[1]
        is_by_row = (
            (type(rows) is range or is_ids(rows)) and is_ids(labels) and labels.device == args[0].device
        )
        return sample_classes(args[0], labels, -1, False) if is_by_row and op.inputs[0].shape[0] > 1 else None
    if len(tensors) != 2 or tensors[0] is None or tensors[1] is None:
        return None
    scores, labels = (tensors[0], tensors[1]) if op.inputs[0].needs_grad else (tensors[1], tensors[0])
    if scores.dim() < 2 or len(scores) < 2 or labels.dim() != scores.dim():
        return None
    if op.name == "gather" and type(axis := op.setting(1, "dim")) is int:
        return sample_classes(scores.movedim(axis, 1), labels.squeeze(axis), -1, False)
    if op.name == "mul" and labels.shape == scores.shape and scores.dim() == 2:
        top, classes = labels.max(1)
        return sample_classes(scores, torch.where((top > 0.7) & (top <= 1), classes, -1), -1, False)
    return None


def _keep_choices(op: Op, tokens: int, choices: np.ndarray) -> None:
    counts = np.bincount(choices.astype(int).ravel(), minlength=op.inputs[0].shape[-1])
    op.expert_tokens = np.rint(counts * tokens / len(choices)).astype(int)


def _elementwise(op: Op) -> Sample | None:
    """Also `(predictions - targets) ** 2`, written by hand."""
    name = op.name
    if op.name in ("square", "abs") or (op.name == "pow" and op.setting(1, "exponent") == 2):
        name, op = "l1_loss" if op.name == "abs" else "mse_loss", op.inputs[0]
        if op.name != "sub" or op.fixed_side is None:
            return None
    if name not in ELEMENTWISE or not op.operands or op.inputs[0].shape != op.inputs[1].shape:
        return None
    first, second = op.operands
    return Sample(name, 0, (first, second) if op.inputs[0].needs_grad else (second, first))
