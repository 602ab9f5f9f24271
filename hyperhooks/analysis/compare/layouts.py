"""Makes the rows of two layouts comparable: each tensor summed over its ranks and micro-batches.

Copies are summed like parts, and divided out afterwards. Telling them apart by their contents would go
wrong where two parts of a batch happen to be equal, as masks and labels often are.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from hyperhooks.analysis.compare.frames import Catalog, Frame
from hyperhooks.analysis.compare.padding import without_padding
from hyperhooks.analysis.compare.pairs import Pairs, align
from hyperhooks.analysis.groups import Groups, per_text
from hyperhooks.analysis.merge import STATE_KINDS
from hyperhooks.analysis.meshes import parse_mesh

_SUMMARY = ("min", "max", "mean", "norm", "sketch")
_PLAIN, _UNREDUCED = -1, -2
"""In place of a DTensor's whole shape: it is none, or it awaits a reduction."""
_VECTOR, _SCALAR = -1, -2
"""In place of the size of a sample."""


@dataclass
class RankSum:
    """One run's rows, added up rank by rank. `shape` is the whole shape of a DTensor, and else a part's."""

    catalog: Catalog
    frame: Frame = field(default_factory=Frame.empty)
    batches: set[int] = field(default_factory=set)
    """A fingerprint of each distinct batch that a rank was given."""
    stages: set[frozenset[int]] = field(default_factory=set)
    """The distinct sets of parameters that ranks hold: several under pipeline parallelism."""
    passes: int = 1
    """Into how many parts a rank splits its batch."""
    ranks_at: dict[int, set[int]] = field(default_factory=dict)
    """For each step, the ranks that have statistics."""

    def add(self, frame: Frame, table: pa.Table) -> None:
        if not len(frame):
            return
        for step in np.unique(frame["step"]).tolist():
            self.ranks_at.setdefault(step, set()).add(int(frame["rank"][0]))
        catalog, frame = self.catalog, frame.copy()
        self._use_meshes(frame, table)
        frame = frame[~catalog.where(frame, lambda tensor: tensor.is_operator)]
        parameters = frozenset(frame["tensor"][catalog.of_kind(frame, "param")].tolist())
        if not self.stages or (parameters in self.stages and len(self.stages) == 1):
            self.batches.add(self._fingerprint(frame))
        self.stages.add(parameters)
        if len(frame):
            self._number_calls_by_pass(frame)
            own = _added(frame, catalog)
            own["ranks"] = 1
            self.frame = _added(Frame.join([self.frame, own]), catalog)

    def _use_meshes(self, frame: Frame, table: pa.Table) -> None:
        def whole_shape(layout: str) -> int:
            mesh = parse_mesh(layout)
            if mesh is None:
                return _PLAIN
            return _UNREDUCED if mesh.partial else self.catalog.shapes.number(mesh.shape)

        shapes = per_text(table["layout"], whole_shape, _PLAIN)
        frame["shape"] = np.where(shapes >= 0, shapes, frame["shape"])
        _forget(frame, shapes == _UNREDUCED)

    def _fingerprint(self, frame: Frame) -> int:
        """Of what ranks in one tensor-parallel group share: the model's inputs, or else its first output."""
        rows = np.flatnonzero(self.catalog.of_kind(frame, "input") & (frame["parent"] == 0))
        if not len(rows):
            rows = np.flatnonzero(self.catalog.of_kind(frame, "output"))[:1]
        return hash((frame["checksum"][rows].tobytes(), frame["norm"][rows].tobytes()))

    def _number_calls_by_pass(self, frame: Frame) -> None:
        """A batch may also be split into several calls of the model before one backward."""
        passes = self.catalog.last_model_call(frame) + 1
        self.passes = max(self.passes, passes * (int(frame["micro"].max()) + 1))
        if passes > 1:
            groups = Groups.by(frame["step"], frame["tensor"], frame["micro"])
            calls = groups.count()[groups.ids]
            frame["call"] %= np.where(calls % passes == 0, calls // passes, calls)


def _forget(frame: Frame, rows: np.ndarray, fields: tuple[str, ...] = _SUMMARY) -> None:
    """Mark these statistics, and the checksum, as unknown."""
    for name in fields:
        frame[name][rows] = np.nan
    frame["has_checksum"][rows] = False


def _added(frame: Frame, catalog: Catalog) -> Frame:
    """One row for each call of each tensor, with the sum over ranks and micro-batches."""
    groups = Groups.by(frame["step"], frame["tensor"], frame["call"])
    total = frame[groups.first(frame["rank"])]
    empty = frame["numel"] == 0
    for name in ("numel", "nan", "inf", "zeros", "checksum", "ranks"):
        total[name] = groups.sum(frame[name])
    with np.errstate(all="ignore"):
        total["min"] = groups.reduce(np.fmin, frame["min"], np.nan)
        total["max"] = groups.reduce(np.fmax, frame["max"], np.nan)
        total["mean"] = groups.sum(np.where(empty, 0, frame["mean"] * frame["numel"])) / total["numel"]
        _add_norms_and_sketches(total, frame, groups)
    total["has_checksum"] = ~groups.any(~frame["has_checksum"])
    total["mean"][(total["nan"] > 0) | (total["inf"] > 0)] = np.nan
    sample_size = _sample_sizes(frame, catalog)
    _forget(total, groups.any(sample_size != _sample_sizes(total, catalog)[groups.ids]), ("sketch",))
    total["micro"] = total["values"] = 0
    if frame["padding"].any():
        _add_real_tokens(total, frame, groups)
    return total


def _add_norms_and_sketches(total: Frame | np.ndarray, parts: Frame | np.ndarray, groups: Groups) -> None:
    total["norm"] = np.sqrt(groups.sum(parts["norm"] ** 2))
    total["sketch"] = np.stack([groups.sum(entries) for entries in parts["sketch"].T], axis=1)


def _add_real_tokens(total: Frame, frame: Frame, groups: Groups) -> None:
    parts, whole = frame["unpadded"], total["unpadded"]
    with np.errstate(all="ignore"):
        for name in ("tokens", "numel", "nan", "zeros"):
            whole[name] = groups.sum(parts[name])
        _add_norms_and_sketches(whole, parts, groups)
    total["padding"] = groups.reduce(np.maximum, frame["padding"], 0)


def _sample_sizes(frame: Frame, catalog: Catalog) -> np.ndarray:
    """Sketches add up over parts of a batch only if these agree."""
    sizes = [
        math.prod(shape[1:]) if shape[1:] else _VECTOR if shape else _SCALAR for shape in catalog.shapes.items
    ]
    return np.array(sizes, float)[frame["shape"]]


def reconcile(sum_a: RankSum, sum_b: RankSum, catalog: Catalog, partial_steps: list[int]) -> Pairs:
    """The two runs' tensors as a single process would have had them. The others are left out.

    At `partial_steps`, ranks are missing, so the two sums cover other parts of the batch and other shards.
    """
    sums = sum_a, sum_b
    pairs = align(sum_a.frame, sum_b.frame)
    of_several_lengths = np.isnan(pairs.a["sketch"][:, 0] + pairs.b["sketch"][:, 0])
    reshaped = of_several_lengths | (_sample_sizes(pairs.a, catalog) != _sample_sizes(pairs.b, catalog))
    pairs, unpadded = without_padding(pairs, catalog, reshaped)
    a, b = pairs.a, pairs.b
    state, backward = catalog.of_kind(a, *STATE_KINDS), catalog.of_kind(a, "grad_output")
    sample_a, sample_b = _sample_sizes(a, catalog), _sample_sizes(b, catalog)
    scalar = (sample_a == _SCALAR) & (sample_b == _SCALAR) & ~state
    groups = [max(len(total.batches), 1) for total in sums]
    parts = [group * total.passes for group, total in zip(groups, sums, strict=True)]
    one_sample = np.array([shape[:1] == (1,) for shape in catalog.shapes.items], bool)[a["shape"]]
    broadcast = (a["shape"] == b["shape"]) & ((parts[0] != parts[1]) | (one_sample & (parts[0] > 1)))
    broadcast &= ~unpadded
    with np.errstate(all="ignore"):
        usable = _reconcile_state(a, b, state, catalog)
        _reconcile_scalars(a, b, scalar, groups)
        _reconcile_outputs(a, b, ~state & ~backward & ~scalar)
        _reconcile_gradients(a, b, backward & ~scalar, groups, broadcast)
    for frame in (a, b):
        frame["has_checksum"][~state] = False
        _forget(frame, ~state & ((sample_a != sample_b) | (sample_a < 0)), ("sketch",))
        for count in ("nan", "inf"):
            frame[count] = np.clip(frame[count], -1, 1)
    b["shape"][~state] = a["shape"][~state]
    usable &= ~(backward & scalar) & (
        ~np.isin(a["step"], partial_steps) | (state & (a["shape"] == b["shape"]))
    )
    if len(sum_a.stages) > 1 or len(sum_b.stages) > 1:  # each stage's inputs and outputs pass for the model's
        usable &= ~catalog.where(a, lambda tensor: not tensor.name)
    return pairs._replace(a=a[usable], b=b[usable])


def _count_once(frame: Frame, rows: np.ndarray, copies: np.ndarray) -> None:
    copies = np.where(rows & (copies > 0), copies, 1)
    frame["sketch"] /= copies[:, None]
    frame["norm"] /= np.sqrt(copies)
    for count in ("numel", "zeros"):
        frame[count] = np.rint(frame[count] / copies)


def _reconcile_state(a: Frame, b: Frame, rows: np.ndarray, catalog: Catalog) -> np.ndarray:
    """Count the replicas of weights and gradients once. Returns which rows have all their shards."""
    sizes = np.array([math.prod(shape) for shape in catalog.shapes.items], float)
    # Shards that are plain tensors do not say where they belong, but their norms add up.
    cut = rows & (a["shape"] != b["shape"]) & (a["numel"] == b["numel"]) & (a["ranks"] != b["ranks"])
    b["shape"][cut] = a["shape"][cut]
    copies = [np.where(rows & ~cut, np.nan_to_num(f["numel"] / sizes[f["shape"]], nan=1), 1) for f in (a, b)]
    whole = (copies[0] % 1 == 0) & (copies[1] % 1 == 0) & (copies[0] > 0) & (copies[1] > 0)
    for frame, own, other in zip((a, b), copies, copies[::-1], strict=True):
        _forget(frame, cut, ("sketch",))
        _count_once(frame, rows, own)
        frame["checksum"] *= np.where(whole, other, 1).astype(np.uint64)  # both now hold equally many copies
    return whole


def _reconcile_outputs(a: Frame, b: Frame, rows: np.ndarray) -> None:
    """What one run has more of is copies, as of a rotary table on each rank and in each micro-batch."""
    least = np.minimum(a["numel"], b["numel"])
    for frame in (a, b):
        _count_once(frame, rows, frame["numel"] / least)


def _reconcile_scalars(a: Frame, b: Frame, rows: np.ndarray, groups: list[int]) -> None:
    """A loss is the mean of its parts, or their sum where each was divided by the whole batch's size."""
    sums = [
        f["mean"] * f["numel"] / np.maximum(f["ranks"] / n, 1) for f, n in zip((a, b), groups, strict=True)
    ]
    summed = np.abs(sums[0] - sums[1]) < np.abs(a["mean"] - b["mean"])
    for frame, total in zip((a, b), sums, strict=True):
        value = np.where(summed, total, frame["mean"])[rows]
        frame["min"][rows] = frame["max"][rows] = frame["mean"][rows] = value
        frame["norm"][rows], frame["numel"][rows] = np.abs(value), 1


def _reconcile_gradients(
    a: Frame, b: Frame, rows: np.ndarray, groups: list[int], broadcast: np.ndarray
) -> None:
    """Each data-parallel rank's output gradients are too large by the number of such ranks."""
    copies = [np.maximum(frame["ranks"] / group, 1) for frame, group in zip((a, b), groups, strict=True)]
    replicated = a["numel"] / copies[0] == b["numel"] / copies[1]
    # An output that is broadcast over the batch gets a share of its gradient from each part.
    shared = rows & (broadcast | (~replicated & (a["numel"] != b["numel"])))
    for frame, own, group in zip((a, b), copies, groups, strict=True):
        _count_once(frame, rows & (replicated | shared), own)
        rescale(frame, np.where(rows, group, 1))
        _forget(frame, shared, ("min", "max", "mean", "norm"))
        frame["zeros"][shared] = -1
    a["numel"][shared] = b["numel"][shared] = np.minimum(a["numel"], b["numel"])[shared]


def rescale(frame: Frame, divisors: np.ndarray) -> None:
    for name in _SUMMARY:
        frame[name] /= divisors[:, None] if name == "sketch" else divisors
