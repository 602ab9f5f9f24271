"""Reads a split that the user already has."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from pydantic import BaseModel, Field

from hyperhooks.files import InputError, read_document, suggestion
from hyperhooks.plan.pipeline.fields import Count, Positive, folded_keys
from hyperhooks.plan.pipeline.options import MAX_CELLS
from hyperhooks.plan.pipeline.profile import KINDS, MAX_LAYERS, Profile
from hyperhooks.validation import validate

RECOMPUTE_KEYS = ("recompute", "select_recompute", "select_comm_recompute")
_MANUAL_KEYS = ("offset", *RECOMPUTE_KEYS, "interleave_num", "show", "file_name")

Layer = tuple[str | None, str]
"""Its group, where the source names one, and its kind of recompute."""


@dataclass(frozen=True)
class GivenSplit:
    label: str
    place: str
    cells: list[list[Layer]]
    stages: int | None = None
    """Where the source says how many there are."""
    stage_of: Sequence[int] = ()
    """Each cell's stage, where the source names them."""

    def as_array(self, profile: Profile) -> np.ndarray:
        layers = [(cell, *layer) for cell, layers in enumerate(self.cells) for layer in layers]
        if len(layers) != profile.layers:
            raise InputError(
                f"{self.place}: it places {len(layers)} layers, but the profile has {profile.layers}."
            )
        groups = [index for index, group in enumerate(profile.body) for _ in range(group.count)]
        split = np.zeros((len(self.cells), len(profile.body), len(KINDS)), dtype=int)
        for (cell, name, kind), index in zip(layers, groups, strict=True):
            group = profile.body[index]
            if name not in (None, group.name):
                raise InputError(
                    f"{self.place}: chunk {cell} has '{name}' where the profile has '{group.name}'."
                )
            if kind not in group.kinds:
                raise InputError(
                    f"{self.place}: chunk {cell} asks for the recompute '{kind}', but the profile gives "
                    f"group '{group.name}' only: {', '.join(group.kinds)}."
                )
            split[cell, index, KINDS.index(kind)] += 1
        return split


def read_splits(given: Any, layers: int, stages: int) -> list[GivenSplit]:
    """From layer counts, a Megatron layout, a file or its content. `stages` is for files that do not say."""
    source = "evaluate"
    if isinstance(given, str) and not os.path.exists(given):
        if re.fullmatch(r"\[?\s*\d{1,9}(\s*,\s*\d{1,9})*\s*\]?", given):
            given = [int(size) for size in re.findall(r"\d+", given)]
        elif re.fullmatch(r"\(?E[EtL|,()*\d]*", given):
            given = _megatron_sizes(given)
    if isinstance(given, (str, os.PathLike)):
        source, given = str(given), read_document(given)
    if isinstance(given, Sequence):
        return [_from_sizes(given, source)]
    document = folded_keys(given, source)
    if not isinstance(document, dict) or not document:
        raise InputError(f"{source}: expected a plan's JSON, a list of layer counts, or YAML with 'offset'.")
    if "chunks" in document:
        return [_from_chunks(document, source)]
    if "offset" in document:
        return [_from_offsets("given", document, source, layers, stages)]
    if "model" in document and "offset" in _nested(document, "model", "model_config"):
        return [_from_mindformers(document, source, layers, stages)]
    return [
        _from_offsets(str(key), entry, f"{source}: {key}", layers, stages) for key, entry in given.items()
    ]


def _megatron_sizes(layout: str) -> list[int]:
    def repeated(match: re.Match[str]) -> str:
        if len(match[2]) > 5 or len(match[1]) * int(match[2]) > 2 * MAX_LAYERS:
            raise InputError(f"evaluate: the layout has over {MAX_LAYERS:,} layers.")
        return match[1] * int(match[2])

    plain = re.sub(r"([t|])\*(\d+)", repeated, layout.replace(",", ""))
    plain = re.sub(r"\(([^()]+)\)\*(\d+)", repeated, plain)
    if not re.fullmatch(r"E[t|]*L", plain):
        raise InputError(f"evaluate: '{layout}' is not a layout of one E, then t and |, then one L.")
    return [cell.count("t") for cell in plain.split("|")]


def _equal_layers(count: int, kind: str, place: str, group: str | None = None) -> list[Layer]:
    if count > MAX_LAYERS:
        raise InputError(f"{place}: {count:,} layers are over the limit of {MAX_LAYERS:,}.")
    return [(group, kind)] * count


class _Sizes(BaseModel):
    layers: list[Count]


def _from_sizes(sizes: Sequence[Any], source: str) -> GivenSplit:
    counts = validate(_Sizes, {"layers": sizes}, source).layers
    return GivenSplit("given", source, [_equal_layers(count, "none", source) for count in counts])


class _Layers(BaseModel):
    group: str
    count: Count
    recompute: str = "none"


class _Chunk(BaseModel):
    stage: Count
    layers: list[_Layers]


class _Chunks(BaseModel):
    chunks: list[_Chunk]


def _from_chunks(document: Mapping[str, Any], source: str) -> GivenSplit:
    chunks = validate(_Chunks, document, source).chunks
    cells = [
        [
            layer
            for run in chunk.layers
            for layer in _equal_layers(run.count, run.recompute.lower(), source, run.group)
        ]
        for chunk in chunks
    ]
    stage_of = [chunk.stage for chunk in chunks]
    return GivenSplit("given", source, cells, len(set(stage_of)), stage_of)


def _nested(data: Any, *keys: str) -> Mapping[str, Any]:
    for key in keys:
        data = data.get(key) if isinstance(data, Mapping) else None
    return data if isinstance(data, Mapping) else {}


class _Parallel(BaseModel):
    pipeline_stage: Positive | None = Field(None, le=MAX_CELLS)


def _from_mindformers(document: Mapping[str, Any], source: str, layers: int, stages: int) -> GivenSplit:
    model, recompute = _nested(document, "model", "model_config"), _nested(document, "recompute_config")
    entry = {key: recompute.get(key) for key in RECOMPUTE_KEYS}
    entry |= {"offset": model["offset"], "interleave_num": model.get("pp_interleave_num")}
    stated = validate(_Parallel, _nested(document, "parallel_config"), source).pipeline_stage
    return _from_offsets("given", entry, source, layers, stated or stages)


def _from_offsets(label: str, raw: Any, place: str, layers: int, stages: int) -> GivenSplit:
    """MindFormers' matrices of chunk by stage, as in SAPP-PPB's manual plans."""
    entry = folded_keys(raw, place)
    if not isinstance(entry, dict) or "offset" not in entry:
        raise InputError(f"{place}: the key 'offset' is missing.")
    for key in [key for key in entry if key not in _MANUAL_KEYS]:
        raise InputError(f"{place}: unknown key '{key}'. {suggestion(key, _MANUAL_KEYS)}")
    chunks, stages = _shape(entry, place, stages)
    offsets = _per_cell(entry, "offset", chunks, stages, place)
    sizes = [layers // len(offsets) + offset for offset in offsets]
    if min(sizes) < 0 or sum(sizes) != layers:
        raise InputError(
            f"{place}: offset: on top of {layers // len(offsets)} layers a chunk, the offsets must add up "
            f"to {layers % len(offsets)} and leave no chunk below 0. They add up to {sum(offsets)}."
        )
    counts = [
        sizes if entry.get(k) is True else _per_cell(entry, k, chunks, stages, place) for k in RECOMPUTE_KEYS
    ]
    cells: list[list[Layer]] = []
    for cell, (size, full, select, comm) in enumerate(zip(sizes, *counts, strict=True)):
        if min(full, select, comm) < 0 or max(full, select, comm) > size:
            raise InputError(f"{place}: chunk {cell} has {size} layers, so it recomputes from 0 to {size}.")
        cells.append([(None, layer_kind(index, full, select, comm)) for index in range(size)])
    return GivenSplit(label, place, cells, stages)


def layer_kind(index: int, full: int, select: int, comm: int) -> str:
    """Each of MindFormers' three counts covers the first layers of a chunk."""
    return "full" if index < full else KINDS[(index < select) + 2 * (index < comm)]


class _Interleave(BaseModel):
    interleave_num: Positive | None = Field(None, le=MAX_CELLS)


def _shape(entry: Mapping[str, Any], place: str, stages: int) -> tuple[int, int]:
    stated = validate(_Interleave, entry, place).interleave_num
    rows = next(
        (entry[key] for key in _MANUAL_KEYS[:4] if isinstance(entry.get(key), list) and entry[key]), None
    )
    if rows is None:
        return stated or 1, stages
    chunks, stages = (len(rows), len(rows[0])) if isinstance(rows[0], list) and rows[0] else (1, len(rows))
    if stated not in (None, chunks):
        raise InputError(f"{place}: interleave_num is {stated}, but the lists have {chunks} row(s).")
    return chunks, stages


def _per_cell(entry: Mapping[str, Any], key: str, chunks: int, stages: int, place: str) -> list[int]:
    value = entry.get(key) or 0
    if type(value) is int:
        return [value] * chunks * stages
    rows = value if isinstance(value, list) and isinstance(value[0], list) else [value]
    flat = [item for row in rows if isinstance(row, list) and len(row) == stages for item in row]
    if len(rows) != chunks or len(flat) != chunks * stages or any(type(item) is not int for item in flat):
        raise InputError(f"{place}: {key}: expected {chunks} row(s) of {stages} whole numbers.")
    return flat
