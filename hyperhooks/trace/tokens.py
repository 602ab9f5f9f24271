"""Finds the token ids of a pass, and the padding among them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import TypeVar

import numpy as np

from hyperhooks.trace.graph import Trace
from hyperhooks.trace.model import Model
from hyperhooks.trace.ops import Op

MODALITIES = ("image", "video", "audio")
Answer = TypeVar("Answer")


def once_per_trace(question: Callable[[Trace], Answer]) -> Callable[[Trace], Answer]:
    """Keeps the answer with the trace, since several rules ask."""

    @wraps(question)
    def ask(trace: Trace) -> Answer:
        if question.__name__ not in vars(trace):
            vars(trace)[question.__name__] = question(trace)
        return vars(trace)[question.__name__]

    return ask


@dataclass(eq=False)
class Tokens:
    """A matrix of ids that the model reads."""

    name: str
    ids: np.ndarray
    model: Model | None
    given: bool = True
    """It is a field of the batch, and was not made by the model."""
    op: Op | None = None
    """The lookup, if that was traced."""

    @property
    def padding_idx(self) -> int | None:
        return self.op.lookup.padding_idx if self.op and self.op.lookup else None

    def ops_after(self, trace: Trace) -> list[Op]:
        return trace.ops[trace.ops.index(self.op) + 1 :] if self.op else trace.ops

    def attention(self, trace: Trace) -> list[Op]:
        """The attention and recurrent operators that come after the lookup, and have the ids' shape."""
        fits = (self.ids.shape, self.ids.shape[::-1])
        return [
            op
            for op in self.ops_after(trace)
            if op.attention and (op.attention.rows, op.attention.length) in fits
        ]


def is_positional(ids: np.ndarray) -> bool:
    """Whether the ids count upwards from the start of each row or document."""
    steps = np.diff(ids, axis=1)
    counting = (steps == 1) | (steps == 0) | (ids[:, 1:] <= 2)
    return bool((ids[:, 0] <= 2).all() and (ids >= 0).all() and counting.all())


def comes_in_runs(ids: np.ndarray, token: int) -> bool:
    """Whether the token stands in blocks, as placeholders do and words do not."""
    found = ids == token
    pairs = found[:, 1:] & found[:, :-1]
    return bool(pairs.sum() >= 2 and pairs.sum() >= 0.45 * found.sum())


def _is_text(trace: Trace, ids: np.ndarray) -> bool:
    declared = map(trace.transformers_argument, ("input_ids", "decoder_input_ids"))
    if any(other is not None and np.array_equal(ids, other) for other in declared):
        return True
    return len(np.unique(ids)) > 2 and not is_positional(ids) and not is_positional(ids.T)


@once_per_trace
def looked_up(trace: Trace) -> list[Tokens]:
    """Every matrix of ids that an embedding was seen to read: text, positions or anything else."""
    found = []
    for op in trace.ops:
        if op.name == "embedding" and op.lookup and (ids := op.lookup.ids) is not None and ids.ndim == 2:
            name = _field_with(trace, op, ids)
            label = name or f"the input of {op.site.module or 'the embedding'}"
            found.append(Tokens(label, ids, op.site.model, name is not None, op))
    return found


def _field_with(trace: Trace, lookup: Op, ids: np.ndarray) -> str | None:
    """The field that these ids are, or are the start of. Labels may equal them, so their source comes first."""
    source = lookup.inputs[0].producer().given if lookup.inputs else None
    for item in (source, *trace.fields):
        if item and (values := item.matrix) is not None:
            if any(np.array_equal(part, ids) for part in (values, values[:, :-1], values.T)):
                return item.name
    return None


@once_per_trace
def token_inputs(trace: Trace) -> list[Tokens]:
    """The text that was looked up; where that was not seen, the text that a model was given."""
    if found := [tokens for tokens in looked_up(trace) if _is_text(trace, tokens.ids)]:
        return found
    for call in trace.calls:
        given = [
            Tokens(name, item.matrix, call.model)
            for name, item in call.fields.items()
            if item.matrix is not None
        ]
        if call.is_transformers:
            found = [tokens for tokens in given if tokens.name in ("input_ids", "decoder_input_ids")]
        else:
            found = [tokens for tokens in given if tokens.ids.min() >= 0 and _is_text(trace, tokens.ids)][:1]
        if found:
            return found
    return []


def padding_mask(trace: Trace, ids: np.ndarray) -> np.ndarray | None:
    """The mask that came with the ids: transformers' own, or a field that is 0 on one id alone."""
    if (declared := trace.transformers_argument("attention_mask")) is not None:
        return declared if declared.shape == ids.shape else None
    masks = (item.values for item in trace.fields if item.is_mask and item.shape == ids.shape)
    return next((m for m in masks if m is not None and m.any() and len(np.unique(ids[m == 0])) <= 1), None)


@dataclass
class Padding:
    id: int
    declared: bool
    runs: np.ndarray
    """Where the id stands in runs at the rows' ends."""
    sure: np.ndarray
    """The same, less the tokens next to the text, which may really begin or end it."""


def find_padding(trace: Trace, ids: np.ndarray, padding_idx: int | None = None) -> Padding | None:
    """Padding is known by its shape: runs of one id, of differing lengths, at one end of the rows."""
    declared = [*trace.special("pad"), *([] if padding_idx is None else [padding_idx])]
    tallies = (np.unique(column, return_counts=True) for column in (ids[:, -1], ids[:, 0]))
    commonest = [int(values[counts.argmax()]) for values, counts in tallies]
    for candidate in dict.fromkeys([*declared, *trace.special("eos"), *commonest]):
        also_text = candidate in trace.special("eos") or candidate in trace.special("bos")
        found = ids == candidate
        for side in (-1, 1):
            runs = np.logical_and.accumulate(found[:, ::side], axis=1)[:, ::side]
            if padding := _as_padding(candidate, found, runs, candidate in declared, also_text):
                return padding
    return None


def _as_padding(
    token: int, found: np.ndarray, runs: np.ndarray, declared: bool, also_text: bool
) -> Padding | None:
    lengths = runs.sum(1)
    # Runs of one length in all rows are slots of the task, such as the blanks of a copy task.
    varied = len(set(lengths.tolist())) > 1 or (declared and len(runs) == 1)
    if not varied or (not declared and len(set(lengths[lengths > 1].tolist())) < 2):
        return None
    if found.sum() > 1.05 * runs.sum() and not (also_text and lengths.max() > 3):
        return None
    sure = runs.copy()
    for _ in range(2 if also_text else 0 if declared else 1):
        wider = np.pad(sure, ((0, 0), (1, 1)), constant_values=True)
        sure &= wider[:, :-2] & wider[:, 2:]
    return Padding(token, declared, runs, sure) if sure.sum() >= 3 else None
