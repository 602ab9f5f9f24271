"""Finds padding by its shape: runs of one id, of differing lengths, at one end of the rows."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hyperhooks.hooks.audit.data.evidence.tokens import SpecialIds

_FEWEST = 3


@dataclass
class Padding:
    id: int
    declared: bool
    runs: np.ndarray
    """The runs of the id at the rows' ends."""
    sure: np.ndarray
    """The same, less the tokens next to the text where they may really begin or end it."""


def trailing(flags: np.ndarray) -> np.ndarray:
    return np.logical_and.accumulate(flags[:, ::-1], axis=1)[:, ::-1]


def leading(flags: np.ndarray) -> np.ndarray:
    return np.logical_and.accumulate(flags, axis=1)


def find_padding(ids: np.ndarray, special: SpecialIds, padding_idx: int | None = None) -> Padding | None:
    declared = [*special["pad"], *([] if padding_idx is None else [padding_idx])]
    ends = [int(values[counts.argmax()]) for values, counts in (_tally(ids[:, -1]), _tally(ids[:, 0]))]
    for candidate in dict.fromkeys([*declared, *special["eos"], *ends]):
        also_text = candidate in special["eos"] or candidate in special["bos"]
        for side in (trailing, leading):
            if padding := _as_padding(
                ids, candidate, side(ids == candidate), candidate in declared, also_text
            ):
                return padding
    return None


def _tally(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.unique(values, return_counts=True)


def _as_padding(
    ids: np.ndarray, candidate: int, runs: np.ndarray, declared: bool, also_text: bool
) -> Padding | None:
    lengths = runs.sum(1)
    # Runs of one length in all rows are slots of the task, such as the blanks of a copy task.
    varied = len(set(lengths.tolist())) > 1 or (declared and len(ids) == 1)
    if not varied or (not declared and len(set(lengths[lengths > 1].tolist())) < 2):
        return None
    elsewhere = int((ids == candidate).sum() - runs.sum())
    if elsewhere > 0.05 * runs.sum() and not (also_text and lengths.max() > 3):
        return None
    sure = runs.copy()
    for _ in range(2 if also_text else 0 if declared else 1):
        wider = np.pad(sure, ((0, 0), (1, 1)), constant_values=True)
        sure &= wider[:, :-2] & wider[:, 2:]
    return Padding(candidate, declared, runs, sure) if sure.sum() >= _FEWEST else None
