"""The facts that are kept with an operator. Each reader takes the torch function's own arguments."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from hyperhooks.capture.attention import ATTENTION_READERS
from hyperhooks.capture.reads import pass_reads
from hyperhooks.capture.sampled import sample_arguments, sample_result
from hyperhooks.capture.signals import Signals
from hyperhooks.capture.values import is_dense, is_ids, plain, read_integers, read_probabilities
from hyperhooks.trace import Op
from hyperhooks.trace.ops import Dropout, Lookup, Slice, Targets

_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
_MOST_ATTENTION_OPS, _ATTENTION_OPS_PER_LOOKUP = 24, 4


def read_lookup(op: Op, input: Any = None, weight: Any = None, *_: Any, **__: Any) -> None:
    if not (is_dense(weight) and weight.dim() == 2 and is_ids(input)) or (ids := plain(input)) is None:
        return
    padding = op.setting(2, "padding_idx") if op.name == "embedding" else None
    padding = padding if type(padding) is int and padding >= 0 else None
    lookup = op.lookup = Lookup(len(weight), 0, 0, None, weight.shape[1], padding)

    def keep(values: np.ndarray) -> None:
        lookup.ids = values
        _keep_range(lookup, values)

    if not read_integers(ids, keep):  # too many to copy
        read_integers(torch.stack(torch.aminmax(ids)), partial(_keep_range, lookup))


def _keep_range(lookup: Lookup, ids: np.ndarray) -> None:
    if ids.size:
        lookup.lowest, lookup.highest = int(ids.min()), int(ids.max())


def read_targets(op: Op, target: Any, ignore_index: int | None, weight: Any = None) -> None:
    if not is_dense(target):
        return
    targets = Targets(np.empty(target.numel(), np.int64), np.empty(0, bool), ignore_index)

    def keep(values: np.ndarray) -> None:
        targets.values, targets.counted = values.ravel(), values.ravel() != ignore_index

    def weigh(counts: np.ndarray) -> None:
        targets.counted &= counts[targets.values.clip(0, len(counts) - 1)]

    if read_integers(target, keep):
        op.targets = targets
        if (weights := plain(weight)) is not None and weights.dim() == 1 and len(weights):
            pass_reads.values(weights != 0, weigh)


def _class_loss(
    op: Op, input: Any = None, target: Any = None, *_: Any, weight: Any = None, **__: Any
) -> None:
    if op.name == "cross_entropy":
        read_probabilities(op, input, 1)
    read_targets(op, target, op.settings.get("ignore_index", -100), weight)
    if (targets := op.targets) is not None and is_dense(input) and input.dim() > 1:
        lookup = op.lookup = Lookup(input.shape[1], 0, 0)
        pass_reads.then(lambda: _keep_range(lookup, targets.values[targets.values != targets.ignore_index]))


def _log_softmax(op: Op, input: Any = None, *_: Any, **__: Any) -> None:
    read_probabilities(op, input, -1)


def _gather(op: Op, input: Any = None, *others: Any, index: Any = None, **__: Any) -> None:
    if op.inputs and op.inputs[0].producer().name == "log_softmax":
        read_targets(op, others[-1] if index is None and others else index, None)


def _getitem(op: Op, tensor: Tensor, index: Any) -> None:
    if issubclass(type(tensor), Parameter) and is_ids(index):
        return read_lookup(op, index, tensor)
    items = [item for item in (index if type(index) is tuple else (index,)) if item is not None]
    if not is_dense(tensor) or any(type(item) not in (slice, int, type(...)) for item in items):
        return
    first_from_end = items.index(...) if ... in items else len(items)
    for position, item in enumerate(items[: tensor.dim() + 1]):
        axis = position if position < first_from_end else position - len(items)
        if type(item) is not slice or item.step is not None or not -tensor.dim() <= axis < tensor.dim():
            continue
        if all(end is None or type(end) is int for end in (item.start, item.stop)):
            kept = range(size := tensor.shape[axis])[item]
            op.slices += (Slice(size, kept.start, len(kept)),) if len(kept) < size else ()


def _narrow(op: Op, input: Any = None, *_: Any, **__: Any) -> None:
    axis, start, length = op.setting(1, "dim"), op.setting(2, "start"), op.setting(3, "length")
    if is_dense(input) and None not in (axis, start, length) and -input.dim() <= axis < input.dim():
        op.slices = (Slice(input.shape[axis], start % max(input.shape[axis], 1), length),)


def _dropout(op: Op, *_: Any, **__: Any) -> None:
    if op.name == "scaled_dot_product_attention":
        rate, active = op.setting(4, "dropout_p"), True
    elif op.name == "multi_head_attention_forward":
        rate, active = op.setting(10, "dropout_p"), op.setting(13, "training", True)
    else:
        rate, active = op.setting(1, "p"), op.setting(2, "training", op.settings.get("train", True))
    if type(rate) is float and rate > 0:
        op.dropout = Dropout(rate, bool(active))


_READERS: dict[str, Callable[..., None]] = {
    "embedding": read_lookup,
    "embedding_bag": read_lookup,
    "cross_entropy": _class_loss,
    "nll_loss": _class_loss,
    "log_softmax": _log_softmax,
    "gather": _gather,
    "getitem": _getitem,
    "narrow": _narrow,
    **dict.fromkeys((*_DROPOUTS, "scaled_dot_product_attention", "multi_head_attention_forward"), _dropout),
}


class FactReader:
    """Reads the facts of one pass's operators."""

    def __init__(self) -> None:
        self.signals = Signals()
        self._attention_left, self._attention_total = _ATTENTION_OPS_PER_LOOKUP, _MOST_ATTENTION_OPS

    def before(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if op.name in _READERS:
            _READERS[op.name](op, *args, **kwargs)
            if op.dropout and (layer := op.site.layer) and op.dropout.active == layer.training:
                layer.dropout = layer.dropout or f"dropout at {op.site.line}"
            if op.lookup is not None and op.targets is None:
                self._attention_left = _ATTENTION_OPS_PER_LOOKUP
        sample_arguments(op, args, kwargs)
        if op.name in ATTENTION_READERS and min(self._attention_left, self._attention_total) > 0:
            op.attention = ATTENTION_READERS[op.name](op, *args, **kwargs)
            self._attention_left -= op.attention is not None
            self._attention_total -= op.attention is not None
        self.signals.before(op, args, kwargs)

    def after(self, op: Op, result: Tensor) -> None:
        sample_result(op, result)
        self.signals.after(op, result)
