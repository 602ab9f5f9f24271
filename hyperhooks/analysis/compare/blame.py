"""Decides what is at fault for the first difference: a tensor, the random numbers, or the compiler."""

from __future__ import annotations

import math

import numpy as np

from hyperhooks.analysis.compare import causes
from hyperhooks.analysis.compare.gaps import Gaps, Judged, lone_entries
from hyperhooks.analysis.compare.pairs import Pairs
from hyperhooks.analysis.compare.reading import Reader
from hyperhooks.analysis.compare.result import Divergence
from hyperhooks.analysis.foreign import is_thinned
from hyperhooks.records import COMPILER_SUSPECT, RECOMPUTED_RANDOM


def first_difference(reader: Reader, gaps: Gaps, judged: Judged, row: int, later_step: bool) -> Divergence:
    """`later_step` says whether earlier steps have agreed."""
    pairs, is_data = gaps.pairs, bool(gaps.is_data[row])
    *before, entry = gaps.entries(judged, slice(row + 1))
    a, b = causes.summary(pairs.a[row], reader.catalog, 0), causes.summary(pairs.b[row], reader.catalog, 1)
    if not is_data and _drew_other_numbers(reader, pairs, row):
        return causes.of_other_masks(entry, a, b, reader.same_layout)
    return past_compiled_code(reader, causes.of_tensor(entry, a, b, is_data, before, later_step), pairs, row)


def past_compiled_code(reader: Reader, found: Divergence, pairs: Pairs, row: int) -> Divergence:
    """Recomputed rows can agree where the compiled code has done something else."""
    if found.cause not in ("computation", "gradient"):
        return found
    for side, run, frame in zip("AB", reader.runs, (pairs.a, pairs.b), strict=True):
        order = frame["order"][row] if row < len(frame) else math.inf
        for finding in run.findings:
            is_now = finding.code == COMPILER_SUSPECT and finding.step == found.step
            if is_now and type(first := finding.facts.get("next_row")) is int and first <= order:
                return causes.of_compiler(found, side, finding)
    random = reader.catalog.texts.number(RECOMPUTED_RANDOM)
    if any((frame["origin"][: row + 1] == random).any() for frame in (pairs.a, pairs.b)):
        states = _generator_states(pairs, slice(row, None))
        if not (reader.same_layout and len(states) and states[0, 0] == states[0, 1]):
            return causes.of_other_masks(found.entry, found.a, found.b, reader.same_layout)
    return found


def missing_gradient(reader: Reader, pairs: Pairs) -> Divergence | None:
    """A parameter that both runs have, and that gets a gradient in only one."""
    catalog = reader.catalog
    if not (len(pairs.only_a) or len(pairs.only_b)):
        return None
    if not catalog.of_kind(pairs.a, "grad").any() or any(reader.rough):
        return None
    weights = pairs.a["tensor"][catalog.of_kind(pairs.a, "param")].tolist()
    for side, frame in enumerate((pairs.only_a, pairs.only_b)):
        if is_thinned(reader.runs[1 - side]):
            continue
        shared = {catalog.tensor(number, side)._replace(kind="grad") for number in weights}
        for row in np.flatnonzero(catalog.of_kind(frame, "grad") & (frame["norm"] > 0)):
            if catalog.tensor(int(frame["tensor"][row]), side) in shared:
                entry = lone_entries(frame[[row]], side, catalog)[0]._replace(status="first")
                return causes.of_missing_gradient(entry, causes.summary(frame[row], catalog, side))
    return None


def _drew_other_numbers(reader: Reader, pairs: Pairs, row: int) -> bool:
    """Whether random numbers were drawn since the last tensor that agrees, and not the same in both."""
    states = _generator_states(pairs, slice(row + 1))
    is_known = pairs.a["random"][row] and pairs.b["random"][row]
    if not is_known or len(states) < 2 or reader.catalog.of_kind(pairs.a[[row]], "grad")[0]:
        return False
    before, after = states[-2:]
    alike = reader.same_layout and before[0] == before[1] and after[0] == after[1]
    return bool((before != after).all() and not alike)


def _generator_states(pairs: Pairs, rows: slice) -> np.ndarray:
    """A's and B's fingerprint of the random generator, for each of these rows at which both took one."""
    states = np.stack([pairs.a["random"][rows], pairs.b["random"][rows]], axis=1)
    return states[states.all(1)]
