"""Finds padding by its shape: runs of one id, of differing lengths, at one end of the rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hyperhooks.trace.data import Field
from hyperhooks.trace.graph import Trace
from hyperhooks.trace.model import Shape
from hyperhooks.trace.ops import Attention
from hyperhooks.trace.tokens import Tokens


@dataclass
class Padding:
    id: int
    declared: bool
    runs: np.ndarray
    """Where the id stands in runs at the rows' ends."""
    sure: np.ndarray
    """The same, less the tokens next to the text, which may really begin or end it."""

    def is_seen_by(self, attention: Attention) -> bool:
        """Whether text sees padding, in most of the rows that have some."""
        runs, sure = self.runs[: len(attention.visible)], self.sure[: len(attention.visible)]
        sees = (attention.visible & ~runs[:, attention.queries, None] & sure[:, None, :]).any((1, 2))
        return bool(sees.any() and sees.sum() * 2 >= sure.any(1).sum())

    def text_is_hidden(self, attention: Attention) -> bool:
        text = ~self.runs[: len(attention.visible)]
        return bool(text.any() and attention.visible.max(1)[text].mean() < 0.1)

    def is_marked_by(self, field: Field) -> bool:
        """Whether the field is a mask of this padding, whichever way round."""
        values = field.values if field.is_mask else None
        masks = () if values is None else (m for m in (values, values.T) if m.shape == self.runs.shape)
        return any((m == self.runs).mean() > 0.8 and m[self.sure].all() for v in masks for m in (v, 1 - v))


def padding_of(trace: Trace, tokens: Tokens, shape: Shape | None = None) -> Padding | None:
    """The ids may have positions on either axis. `shape` says which, as (rows, positions)."""
    layouts = (ids for ids in (tokens.ids, tokens.ids.T) if shape in (None, ids.shape))
    return next(filter(None, (find_padding(trace, ids, tokens.padding_idx) for ids in layouts)), None)


def padding_mask(trace: Trace, ids: np.ndarray) -> np.ndarray | None:
    """The mask that came with the ids: transformers' own, or a field that is 0 on one id alone."""
    if (declared := trace.transformers_argument("attention_mask")) is not None:
        return declared if declared.shape == ids.shape else None
    masks = (item.values for item in trace.fields if item.is_mask and item.shape == ids.shape)
    return next((mask for mask in masks if mask.any() and len(np.unique(ids[mask == 0])) <= 1), None)


def find_padding(trace: Trace, ids: np.ndarray, padding_idx: int | None = None) -> Padding | None:
    declared = [*trace.special("pad"), *([] if padding_idx is None else [padding_idx])]
    tallies = (np.unique(column, return_counts=True) for column in (ids[:, -1], ids[:, 0]))
    commonest = [int(values[counts.argmax()]) for values, counts in tallies]
    for token in dict.fromkeys([*declared, *trace.special("eos"), *commonest]):
        also_text, found = token in (*trace.special("eos"), *trace.special("bos")), ids == token
        for side in (-1, 1):
            runs = np.logical_and.accumulate(found[:, ::side], axis=1)[:, ::side]
            lengths = runs.sum(1).tolist()
            # Runs of one length in all rows are slots of the task, such as the blanks of a copy task.
            varied = len(set(lengths) - (set() if token in declared else {0, 1})) > 1
            is_rare_elsewhere = found.sum() <= 1.05 * runs.sum() or (also_text and max(lengths) > 3)
            if is_rare_elsewhere and (varied or (token in declared and len(ids) == 1)):
                sure = runs.copy()
                for _ in range(2 if also_text else 0 if token in declared else 1):
                    wider = np.pad(sure, ((0, 0), (1, 1)), constant_values=True)
                    sure &= wider[:, :-2] & wider[:, 2:]
                if sure.sum() >= 3:
                    return Padding(token, token in declared, runs, sure)
    return None
