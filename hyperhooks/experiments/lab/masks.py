"""Recognises padding by its values: ends of rows that hold a filler, or that a mask or lengths mark."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from hyperhooks.experiments.lab.baseline import Baseline, once
from hyperhooks.experiments.lab.graph import Key, Value, ancestors
from hyperhooks.experiments.lab.sequences import Sequences, possible_sequences

_MOST_FILLERS = 64
_APPLY_MASKS = frozenset(
    {
        *("masked_fill", "masked_fill_", "where", "mul", "_pack_padded_sequence"),
        *("scaled_dot_product_attention", "multi_head_attention_forward"),
    }
)


@dataclass(eq=False)
class Padding(Sequences):
    key: Key
    """What to change, so that a mask which is made from the source stays as it is."""
    padded: Tensor
    """By row and position."""
    is_marked: bool
    """By a mask, lengths or ignored targets, and not only by its filler."""


@once
def paddings_of(base: Baseline) -> list[Padding]:
    made = [value for op in base.graph.ops for value in op.outputs.values() if value.from_batch]
    given = dict.fromkeys([*base.tape.constants, *made])
    marks = [value for value in given if not value.learned and value.data is not None and value.shape]
    marks = [value for value in marks if value.tensor.layout is torch.strided]
    contents = list(_contents(base, marks))
    found = []
    for content, key in contents:
        is_alone = all(other.shape[:2] != content.shape[:2] for other, _ in contents if other is not content)
        options = []
        for axis, by_row in possible_sequences(content):
            padded = _filled_and_marked(base, by_row, marks)
            padded = _masked(base, by_row, marks) if padded is None and is_alone else padded
            options += [] if padded is None else [Padding(content, axis, key, padded, is_marked=True)]
            padded = _only_filled(by_row)
            options += [] if padded is None else [Padding(content, axis, key, padded, is_marked=False)]
        found += sorted(options, key=lambda padding: not padding.is_marked)[:1]
    return found


def real_places(shape: tuple[int, ...], padded: Tensor) -> Tensor | None:
    """Flags that broadcast with an output, if its layout is plain. Where two fit, both must agree."""
    for real in (~padded, ~padded[:, 1:] & ~padded[:, :-1]):  # the second is for shifted outputs
        layouts = [
            it for it in (real, real.T, real.flatten(), real.T.flatten()) if shape[: it.dim()] == it.shape
        ]
        fits = [it.reshape(*it.shape, *[1] * (len(shape) - it.dim())) for it in layouts]
        fits += [real[:, None]] if len(shape) == 3 and (shape[0], shape[2]) == real.shape else []
        if fits:
            return torch.stack(torch.broadcast_tensors(*fits)).all(0)
    is_pooled = shape[:1] == padded.shape[:1] and len(shape) <= 2
    return torch.tensor(True) if is_pooled else None


def _contents(base: Baseline, marks: list[Value]) -> Iterator[tuple[Value, Key]]:
    replayed = ((value, value.op) for value in marks if value.op and value.is_from_replay)
    tested = set(ancestors(it for it, op in replayed if not it.is_float or op.name == "sign"))
    floats = [value for value in base.contents if value.is_float and len(value.shape) > 2]
    yield from ((value, value.key) for value in floats if value not in tested)
    for value, layer in base.entries:
        is_ids = layer.name == "embedding" and len(value.shape) > 1
        is_tested_float = len(value.shape) > 2 and not tested.isdisjoint({*floats} & {*ancestors([value])})
        if value.data is not None and (is_ids or is_tested_float) and len(value.data.unique()) > 2:
            yield value, (layer.key, value.key)


def _ends(flags: Tensor) -> Tensor:
    """The runs of flags that reach the end of their rows."""
    return flags.flip(1).long().cumprod(1).flip(1).bool()


def _readings(value: Value, rows: int, length: int) -> Iterator[Tensor]:
    """What it may say of which positions are padding."""
    tensor = value.tensor.squeeze() if rows > 1 else value.tensor.reshape(1, -1)
    if tensor.shape == (rows,) and not tensor.is_complex() and ((tensor >= 1) & (tensor <= length)).all():
        if (tensor == tensor.long()).all():
            beyond = torch.arange(length) >= tensor.cpu()[:, None]
            yield from (beyond, beyond.flip(1))
    elif sorted(tensor.shape) == sorted((rows, length)) and len(values := tensor.unique()) == 2:
        for layout in (tensor.cpu(), tensor.cpu().T):
            if layout.shape == (rows, length):
                yield from (layout == values[0].cpu(), layout == values[1].cpu())


def _fillings(by_row: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """For each value that may be a filler: where it stands, and its runs at the ends or starts of rows."""
    flat = by_row.reshape(*by_row.shape[:2], -1)
    for edge in (-1, 0):
        for filler in flat[:, edge, 0].unique()[:_MOST_FILLERS]:
            is_filler = (flat == filler).all(2)
            filled = _ends(is_filler) if edge else _ends(is_filler.flip(1)).flip(1)
            counts = filled.sum(1)
            if 0 < counts.max() < flat.shape[1] and not (counts == 1).all():
                yield is_filler, filled


def _filled_and_marked(base: Baseline, by_row: Tensor, marks: list[Value]) -> Tensor | None:
    """Ends of rows that all hold one filler, where something else in the pass says so too."""
    rows, length = by_row.shape[:2]
    fillings = [filled for _, filled in _fillings(by_row)]
    readings = [flags for value in marks if fillings for flags in _readings(value, rows, length)]
    for ignored in (~flags for flags in base.counted.values() if len(flags) == rows * length):
        readings += [
            it for it in (ignored.view(rows, length), ignored.view(length, rows).T) if it[:, -1].any()
        ]
    for filled, flags in itertools.product(fillings, readings):
        # An end-of-text token may be the filler too, and shifted targets end one place sooner.
        allowed = int(filled.sum(1).max() > 1)
        if (flags ^ filled).sum(1).max() <= allowed and (flags & filled).any():
            return flags & filled
    return None


def _only_filled(by_row: Tensor) -> Tensor | None:
    """Ragged ends that nothing marks, of a value that stands nowhere else."""
    for is_filler, filled in _fillings(by_row) if by_row.dim() <= 3 else ():
        is_ragged = len(filled.sum(1).unique()) > 2 and filled.sum(1).max() > 2
        if is_ragged and not filled[:, 0].any() and torch.equal(is_filler, filled):
            return filled
    return None


def _masked(base: Baseline, by_row: Tensor, marks: list[Value]) -> Tensor | None:
    """Ends of rows that hold anything, but that the model masks. Some row is full, as after collating."""
    ops = [op for op in base.graph.path_ops if op.name in _APPLY_MASKS]
    inside = (op for op in ops if not base.inside.isdisjoint(op.outputs.values()))
    applied = set(ancestors(value for op in inside for value in op.inputs[1:] if not value.learned))
    for value in marks:
        for flags in _readings(value, *by_row.shape[:2]) if value in applied else ():
            is_ragged = flags[:, -1].any() and not flags[:, -1].all() and not flags[:, 0].any()
            if is_ragged and torch.equal(flags, _ends(flags)):
                return flags
    return None
