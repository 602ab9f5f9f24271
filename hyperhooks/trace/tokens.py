"""Finds the token ids of a pass."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hyperhooks.trace.graph import Trace, once_per_trace
from hyperhooks.trace.model import Model
from hyperhooks.trace.ops import Attention, Op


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

    def attentions(self, trace: Trace) -> list[tuple[Op, Attention]]:
        """Those that come after the lookup, and have the ids' shape."""
        fits = (self.ids.shape, self.ids.shape[::-1])
        return [
            (op, op.attention) for op in self.ops_after(trace) if op.attention and op.attention.shape in fits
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
    has_three_values = bool(((ids > ids.min()) & (ids < ids.max())).any())
    return has_three_values and not is_positional(ids) and not is_positional(ids.T)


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
    """The field that these ids are, or are the start of. Labels may equal them, so the graph comes first."""
    source = lookup.inputs[0].producer().given if lookup.inputs else None
    for item in filter(None, (source, *trace.fields)):
        parts = () if item.matrix is None else (item.values, item.values[:, :-1], item.values.T)
        if any(np.array_equal(part, ids) for part in parts):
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
