"""Fills `Op.sampled`, with what a loss compares and with what a first layer makes of an input."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from hyperhooks.capture.reads import pass_reads
from hyperhooks.capture.values import is_dense, plain, read_integers
from hyperhooks.tensors.samples import sample
from hyperhooks.tensors.unwrap import unobserved
from hyperhooks.trace import Op
from hyperhooks.trace.feeds import field_read_by
from hyperhooks.trace.reach import DISTANCES, reach_of

_MOST_VALUES = 4096


def _log_sums(scores: Any, axis: int) -> Tensor | None:
    """The log-sum-exp of the first few rows. Log-probabilities give 0."""
    if (tensor := plain(scores)) is None or tensor.dim() < 2 or not tensor.is_floating_point():
        return None
    with unobserved():
        return tensor.movedim(axis, -1)[(slice(4),) * (tensor.dim() - 1)].float().logsumexp(-1)


def _target(op: Op, input: Any = None, target: Any = None, *_: Any, **__: Any) -> dict[str, Any]:
    is_class_index = op.name == "cross_entropy" and not (is_dense(target) and target.is_floating_point())
    return {} if is_class_index else {"target": target}


def _sign(op: Op, *operands: Any, target: Any = None, **_: Any) -> dict[str, Any]:
    return {"target": operands[2] if len(operands) > 2 else target}


def _distance(op: Op, input: Any = None, target: Any = None, *_: Any, **__: Any) -> dict[str, Any]:
    """Either side may be the prediction. Every subtraction comes here, so most must leave at once."""
    if len(op.inputs) != 2 or (side := op.fixed_side) is None:
        return {}
    return {"target": (input, target)[side]} if reach_of(op.inputs[1 - side]) else {}


def _nll(op: Op, input: Any = None, *_: Any, **__: Any) -> dict[str, Any]:
    return {"scores": input, "log_sums": _log_sums(input, 1)}


def _divergence(op: Op, input: Any = None, target: Any = None, *_: Any, **__: Any) -> dict[str, Any]:
    return {"scores": input, "target": target}


def _keep_sequences(op: Op, target: np.ndarray, frames: np.ndarray, lengths: np.ndarray) -> None:
    frames, lengths = frames.ravel(), lengths.ravel()
    if len(frames) == len(lengths):
        is_padded = target.ndim == 2 and len(target) == len(lengths)
        counted = target[np.arange(target.shape[1]) < lengths[:, None]] if is_padded else target.ravel()
        op.sampled = {**op.sampled, "target": counted[: lengths.sum()], "frames": frames, "lengths": lengths}


def _ctc(
    op: Op,
    log_probs: Any = None,
    targets: Any = None,
    input_lengths: Any = None,
    target_lengths: Any = None,
    *_: Any,
    **__: Any,
) -> dict[str, Any]:
    read: dict[str, np.ndarray] = {}
    for role, value in (("target", targets), ("frames", input_lengths), ("lengths", target_lengths)):
        if type(value) in (list, tuple) and all(type(item) is int for item in value):
            read[role] = np.array(value)
        else:
            read_integers(value, partial(read.__setitem__, role))
    pass_reads.then(lambda: _keep_sequences(op, **read) if len(read) == 3 else None)
    return {"scores": log_probs, "log_sums": _log_sums(log_probs, -1)}


_SAMPLED_ARGUMENTS: dict[str, Callable[..., dict[str, Any]]] = {
    **dict.fromkeys(("binary_cross_entropy", "binary_cross_entropy_with_logits", "cross_entropy"), _target),
    **dict.fromkeys(("multilabel_soft_margin_loss", "soft_margin_loss", "hinge_embedding_loss"), _target),
    **dict.fromkeys(("cosine_embedding_loss", "margin_ranking_loss"), _sign),
    **dict.fromkeys((*DISTANCES, "sub"), _distance),
    "poisson_nll_loss": _target,
    "nll_loss": _nll,
    "kl_div": _divergence,
    "ctc_loss": _ctc,
}


def sample_arguments(op: Op, args: Any, kwargs: Any) -> None:
    if op.name in _SAMPLED_ARGUMENTS and any(other.needs_grad for other in op.inputs):
        for role, value in _SAMPLED_ARGUMENTS[op.name](op, *args, **kwargs).items():
            _sample(op, role, value)


def sample_result(op: Op, result: Tensor) -> None:
    if field_read_by(op) is not None:
        _sample(op, "result", result)


def _sample(op: Op, role: str, value: Any) -> None:
    def keep(values: np.ndarray) -> None:
        if (finite := values[np.isfinite(values)]).size:
            op.sampled = {**op.sampled, role: finite}

    if is_dense(value) and not value.is_complex() and (values := sample(value, _MOST_VALUES)) is not None:
        pass_reads.samples([values], keep)
