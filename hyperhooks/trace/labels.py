"""Lines the labels of a language loss up with the token ids that they were taken from."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hyperhooks.trace.graph import Trace, once_per_trace
from hyperhooks.trace.ops import REORDERS, Op, Slice, Targets
from hyperhooks.trace.tokens import Tokens, token_inputs

IGNORED = -100
NO_TOKEN_LOSS = "no loss was seen whose targets are the input's own tokens"
_KEEPS_POSITIONS = REORDERS | {"log_softmax", "softmax", "linear", "addmm", "mm", "matmul", "layer_norm"}
_KEEPS_POSITIONS |= {"div", "mul", "tanh"}


@dataclass
class Alignment:
    """Labels beside their ids, both as [row, position]."""

    tokens: Tokens
    loss: Op | None
    """None if the loss was not seen. Then these are the labels as transformers' causal models shift them."""
    targets: Targets
    ids: np.ndarray
    labels: np.ndarray
    counted: np.ndarray
    offsets: list[int]
    """Each k for which the label in column t is the id in column t + k."""
    start: int | None
    """The position whose scores meet the first column; None if that is not known."""

    @property
    def shifts(self) -> list[int]:
        """How far ahead the model is asked to predict."""
        return [] if self.start is None else [offset - self.start for offset in self.offsets]


@once_per_trace
def alignments(trace: Trace) -> list[Alignment]:
    losses = [(op, op.targets, _cuts_of_scores(op)) for op in trace.class_losses if op.targets]
    return _align(trace, losses) or _align(trace, _assumed_losses(trace))


def _cuts_of_scores(loss: Op) -> list[Slice]:
    return [cut for op in loss.inputs[0].chain(_KEEPS_POSITIONS) for cut in op.slices]


def _assumed_losses(trace: Trace) -> list[tuple[None, Targets, list[Slice]]]:
    labels, shifted = map(trace.transformers_argument, ("labels", "shift_labels"))
    if labels is None or not any(call.model.shifts_labels for call in trace.calls):
        return []
    values = (labels[:, 1:] if shifted is None else shifted).ravel()
    return [
        (None, Targets(values, values != IGNORED, IGNORED), [Slice(labels.shape[1], 0, labels.shape[1] - 1)])
    ]


def _align(trace: Trace, losses: Sequence[tuple[Op | None, Targets, list[Slice]]]) -> list[Alignment]:
    first = (next(_candidates(tokens, *loss), None) for tokens in token_inputs(trace) for loss in losses)
    return [alignment for alignment in first if alignment is not None]


def _candidates(tokens: Tokens, loss: Op | None, targets: Targets, cuts: list[Slice]) -> Iterator[Alignment]:
    for ids in (tokens.ids, tokens.ids.T):
        rows, length = ids.shape
        if targets.values.size % rows or not targets.values.size:
            continue
        for order in ("C", "F"):
            labels, counted = (
                item.reshape((rows, -1), order=order) for item in (targets.values, targets.counted)
            )
            start = _start(cuts, length, labels.shape[1])
            # Virtual tokens and image features stand before the text.
            labels, counted = labels[:, -length:], counted[:, -length:]
            tried = range(start or 0, (start or 0) + 4)
            if offsets := [offset for offset in tried if _matches(ids, labels, counted, offset)]:
                yield Alignment(tokens, loss, targets, ids, labels, counted, offsets, start)


def _start(cuts: list[Slice], length: int, width: int) -> int | None:
    start = 0
    for cut in cuts:
        if cut.kept == width:
            start, width = start + cut.start, cut.size
    return start if width == length else None


def _matches(ids: np.ndarray, labels: np.ndarray, counted: np.ndarray, offset: int) -> bool:
    shifted = ids[:, offset : offset + labels.shape[1]]
    labels, counted = labels[:, : shifted.shape[1]], counted[:, : shifted.shape[1]]
    # A run of one id, such as padding, matches at any offset, and a row's last label may be in no input.
    telling = counted.copy()
    telling[:, 1:] &= labels[:, 1:] != labels[:, :-1]
    last = counted.copy()
    last[:, :-1] &= ~counted[:, 1:]
    telling &= ~(last & (counted.sum(1, keepdims=True) > 2))
    total = telling.sum()
    return bool(total >= 6 and (shifted == labels)[telling].sum() >= 0.95 * total)


@once_per_trace
def shifts(trace: Trace) -> set[int]:
    """How far ahead the losses of this pass ask the model to predict."""
    return {shift for alignment in alignments(trace) for shift in alignment.shifts}


def blank_field(trace: Trace) -> str | None:
    """A field that holds nothing but the ignore index, unless another holds labels of the same shape."""
    ignoring = [item for item in trace.fields if IGNORED in item.values]
    partly = [item.shape for item in ignoring if (item.values != IGNORED).any()]
    return next((item.name for item in ignoring if item.shape not in partly), None)


def shifted_field(trace: Trace, tokens: Tokens) -> str | None:
    """The other field that holds the ids, moved left by one."""
    for item in trace.fields:
        if item.name != tokens.name and item.values.shape == tokens.ids.shape:
            own = item.values[:, :-1]
            if (own >= 0).any() and (own == tokens.ids[:, 1:])[own >= 0].mean() > 0.75:
                return item.name
    return None


def about_labels(trace: Trace, loss: Op | None, message: str) -> dict[str, Any]:
    """Arguments for `found`, which name the field that the labels come from and the line of their loss."""
    wanted = list(set(loss.targets.values[:256].tolist()) - {IGNORED}) if loss and loss.targets else []
    inputs = {tokens.name for tokens in token_inputs(trace)}
    fields = (item for item in trace.fields if item.name not in inputs and item.matrix is not None)
    name = next(
        (item.name for item in fields if len(wanted) > 2 and np.isin(wanted, item.values).all()), None
    )
    is_transformers = any(call.is_transformers for call in trace.calls)
    return {
        "message": f"{message}\nThe labels reach {trace.describe_loss(loss)}.",
        "owner": "labels" if is_transformers else blank_field(trace) or name or "labels",
        "source": trace.source_of(loss),
    }
