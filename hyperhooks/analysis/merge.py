"""Global statistics from the rows of many ranks.

A *copy* is one whole instance of a tensor: a plain tensor on one rank, or a distributed tensor on one
mesh. Within a copy, shards add up and replicas count once. Copies of a weight are replicas of each
other; copies of an activation are parts of the global batch, unless they are equal.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from hyperhooks.analysis.groups import Groups, mask, per_text, text_codes
from hyperhooks.analysis.meshes import Mesh, locate, parse_mesh
from hyperhooks.records import SKETCH_SIZE
from hyperhooks.store.schema import is_valid, lists, numbers, sketches, strings, to_numpy

KEY = ("step", "root", "name", "kind", "micro", "call", "slot")
STATISTICS = ("min", "max", "mean", "norm", "nan", "inf", "zeros", "saturated", "checksum")
COLUMNS = (*KEY, "rank", "shape", "numel", "layout", *STATISTICS)
"""What `merge` needs. A sketch is merged if it is there, and other columns pass through."""

STATE_KINDS = ("param", "grad", "buffer", "optimizer_state", "main_param", "update")
OUTCOMES = ("partial", "incomplete", "diverged", "batches", "shards", "replicas", "single")
_SCATTER = np.uint64(0x9E3779B97F4A7C15)  # odd, so that different tensors get different offsets


def merge(table: pa.Table) -> pa.Table:
    """One row for each tensor in a statistics table, in order of first appearance.

    Two columns are added: `ranks`, how many ranks saw the tensor, and `merged`, one of `OUTCOMES`.
    docs/runs.md says what each means.
    """
    if not len(table):
        table = table.append_column("ranks", numbers(np.zeros(0, np.int64)))
        return table.append_column("merged", strings([]))
    rank = to_numpy(table["rank"])
    tensors = _tensors(table, rank).in_order()
    copies = _Copies.of(table, tensors, rank)
    first = copies.rows.first(rank, copies.shards)
    owners = Groups(tensors.ids[first], tensors.size)
    is_state = per_text(table["kind"], STATE_KINDS.__contains__, False)[first]

    # An activation counts once for each distinct content; a weight counts once, by its most telling copy.
    contents = Groups.by(copies.content + (owners.ids << 40 ^ copies.numel).astype(np.uint64) * _SCATTER)
    distinct = mask(len(first), contents.first(rank[first]))
    leader = owners.first(rank[first], ~copies.unusable, copies.non_finite & is_state)
    counted = np.where(is_state, mask(len(first), leader), distinct)
    parts = copies.shards & counted[copies.rows.ids]

    several = owners.count(distinct & ~copies.unusable) > 1
    conditions = [
        owners.any(counted & copies.partial),
        owners.any(counted & copies.unusable),
        owners.any(copies.diverged) | (several & is_state[leader]),
        several,
        tensors.count(parts) > 1,
        tensors.count() > 1,
    ]
    outcome = np.select(conditions, range(len(conditions)), len(conditions))
    numel = owners.sum(copies.numel * counted)
    columns = _totals(table, tensors, parts, ~conditions[0] & ~conditions[1], owners.count(counted) == 1)
    columns["numel"] = numbers(numel)
    columns["shape"] = _shapes(table, copies, first, owners, counted, leader)
    rest = table.drop_columns(list(columns)).take(numbers(first[leader]))
    columns |= dict(zip(rest.column_names, rest.columns, strict=True))
    if "values" in columns:  # a saved tensor is only one rank's part
        columns["values"] = columns["values"].take(
            numbers(np.arange(tensors.size), tensors.count(parts) == 1)
        )
    merged = pa.Table.from_arrays([columns[name] for name in table.column_names], table.column_names)
    merged = merged.append_column("ranks", numbers(tensors.count()))
    return merged.append_column("merged", strings(list(OUTCOMES)).take(numbers(outcome)))


@dataclass
class _Copies:
    rows: Groups
    """The copy that each row belongs to."""
    shards: np.ndarray
    """For each row, whether it counts toward its copy."""
    meshes: list[Mesh | None]
    layout: np.ndarray
    """For each row, its place in `meshes`."""
    numel: np.ndarray
    content: np.ndarray
    non_finite: np.ndarray
    diverged: np.ndarray
    partial: np.ndarray
    unusable: np.ndarray
    """Partial, or short of shards."""

    @classmethod
    def of(cls, table: pa.Table, tensors: Groups, rank: np.ndarray) -> _Copies:
        layout, texts = text_codes(table["layout"])
        meshes = [parse_mesh(text) for text in texts.to_pylist()]
        holder, position = locate(meshes, layout, rank)
        rows = Groups.by(tensors.ids, holder)
        places = Groups.by(tensors.ids, Groups.by(holder, position).ids)
        content = _content(table)
        non_finite = to_numpy(table["nan"]) + to_numpy(table["inf"]) > 0
        chosen = places.first(rank, non_finite)  # so that a NaN in one replica is not hidden
        shards = mask(len(rank), chosen)
        found = rows.sum(to_numpy(table["numel"]) * shards)
        whole = np.array([math.prod(mesh.shape) if mesh else -1 for mesh in meshes], np.int64)[layout]
        whole = rows.reduce(np.maximum, whole, -1)
        partial = rows.any(np.array([bool(mesh and mesh.partial) for mesh in meshes])[layout])
        return cls(
            rows,
            shards,
            meshes,
            layout,
            numel=np.where(whole < 0, found, whole),
            content=rows.sum(content * shards),
            non_finite=rows.any(non_finite),
            diverged=rows.any(content != content[chosen][places.ids]),
            partial=partial,
            unusable=partial | ((whole >= 0) & (found != whole)),
        )


def _tensors(table: pa.Table, rank: np.ndarray) -> Groups:
    keys = [
        to_numpy(table[name]) if name in ("step", "micro", "call") else text_codes(table[name])[0]
        for name in KEY
    ]
    tensors = Groups.by(*keys)
    pairs = tensors.ids.astype(np.int64) << 32 | rank
    if np.all(np.diff(np.sort(pairs))):
        return tensors
    # A rank recorded one key twice. Its n-th row goes with the other ranks' n-th.
    order = np.argsort(pairs, kind="stable")
    repeat = np.empty(len(pairs), np.int64)
    repeat[order] = np.arange(len(pairs)) - np.searchsorted(pairs[order], pairs[order])
    return Groups.by(tensors.ids, repeat)


def _content(table: pa.Table) -> np.ndarray:
    """Equal for equal values, and additive over shards: the checksum, or else the norm's bits."""
    checksum = to_numpy(table["checksum"])
    return np.where(checksum != 0, checksum, to_numpy(table["norm"]).view(np.uint64))


def _totals(
    table: pa.Table, tensors: Groups, parts: np.ndarray, usable: np.ndarray, one_copy: np.ndarray
) -> dict[str, pa.Array]:
    """The statistics of each tensor, from the rows in `parts`."""
    groups = Groups(tensors.ids[parts], tensors.size)

    def column(name: str, null: float = 0) -> np.ndarray:
        return to_numpy(table[name], null)[parts]

    numel, measured = column("numel"), is_valid(table["norm"])[parts]
    usable = usable & groups.any(measured) & ~groups.any(~measured & (numel > 0))
    finite = numel - column("nan") - column("inf")
    spread = usable & (groups.sum(finite) > 0)
    with np.errstate(all="ignore"):
        columns = {
            "min": numbers(groups.reduce(np.minimum, column("min", np.inf), np.inf), spread),
            "max": numbers(groups.reduce(np.maximum, column("max", -np.inf), -np.inf), spread),
            "mean": numbers(groups.sum(column("mean") * (finite / groups.sum(finite)[groups.ids])), spread),
            "norm": numbers(np.sqrt(groups.sum(column("norm") ** 2)), usable),
            # Each copy indexes from 0, so the checksums of a batch's parts do not add up.
            "checksum": numbers(groups.sum(column("checksum")), usable & one_copy),
            **{
                name: numbers(groups.sum(column(name)), usable)
                for name in ("nan", "inf", "zeros", "saturated")
            },
        }
    if "sketch" in table.column_names:
        columns["sketch"] = _summed_sketches(table["sketch"], tensors, parts, usable)
    return columns


def _summed_sketches(
    column: pa.ChunkedArray, tensors: Groups, parts: np.ndarray, usable: np.ndarray
) -> pa.Array:
    present = is_valid(column)
    totals = np.zeros(tensors.size * SKETCH_SIZE)
    start = 0
    for chunk in column.chunks:  # chunk by chunk, since the sketches are half of the table
        rows = start + np.flatnonzero(present[start : start + len(chunk)])
        start += len(chunk)
        if parts[rows].any():
            values = to_numpy(chunk.flatten()).reshape(-1, SKETCH_SIZE)[parts[rows]]
            starts = tensors.ids[rows[parts[rows]], None].astype(np.int64) * SKETCH_SIZE
            cells = starts + np.arange(SKETCH_SIZE)
            with np.errstate(all="ignore"):
                np.add.at(totals, cells.reshape(-1), values.reshape(-1))
    usable = usable & tensors.any(parts & present) & ~tensors.any(parts & ~present)
    return sketches(totals.reshape(-1, SKETCH_SIZE)[usable], usable)


def _shapes(
    table: pa.Table,
    copies: _Copies,
    first: np.ndarray,
    owners: Groups,
    counted: np.ndarray,
    leader: np.ndarray,
) -> pa.Array:
    """The whole shape. Parts of a batch are joined along dimension 0, or flat if they do not fit."""
    local = table["shape"].combine_chunks()
    lengths = to_numpy(pc.list_value_length(local))
    front = np.append(to_numpy(local.flatten()), 1)[np.where(lengths > 0, np.cumsum(lengths) - lengths, -1)]
    layouts = copies.layout[first]
    mesh_front = np.array([(*mesh.shape, 1)[0] if mesh else -1 for mesh in copies.meshes])[layouts]
    samples = np.where(mesh_front < 0, front[first], mesh_front)
    sample_size = copies.numel // np.maximum(samples, 1)
    ragged = owners.any(counted & (sample_size != sample_size[leader][owners.ids]))
    joined = np.where(ragged, owners.sum(copies.numel * counted), owners.sum(samples * counted))
    shapes = local.take(numbers(first[leader])).to_pylist()
    for index, (code, count) in enumerate(zip(layouts[leader], owners.count(counted), strict=True)):
        if mesh := copies.meshes[code]:
            shapes[index] = mesh.shape
        if count > 1:
            shapes[index] = [joined[index], *(() if ragged[index] else shapes[index][1:])]
    sizes = np.array([size for shape in shapes for size in shape], np.int64)
    return lists(sizes, np.array([len(shape) for shape in shapes]))
