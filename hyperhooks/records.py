"""The plain data that flows from hooks to the store: statistics, layouts and contracts."""

from __future__ import annotations

import json
import math
import struct
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from enum import IntEnum
from itertools import chain
from typing import Any, NamedTuple

from hyperhooks.commas import split_items

SKETCH_SIZE = 16
PACKED = struct.Struct(f"<4d4qQ{SKETCH_SIZE}d")
"""What one pass over a tensor gives: min, max, sum and sum of squares of the finite values; counts of
NaN, infinite, zero and saturated values; the checksum; the sketch. With no finite value, min is +inf
and max is -inf. Rows carry these bytes as they are, and the store unpacks them in bulk."""


@dataclass(frozen=True)
class Layout:
    """Where a tensor's elements are. The mesh fields are set for distributed tensors only."""

    device: str = "cpu"
    strides: tuple[int, ...] | None = None
    storage: str = "strided"
    mesh_shape: tuple[int, ...] | None = None
    mesh_names: tuple[str, ...] | None = None
    placements: tuple[str, ...] | None = None
    """For each mesh dimension: `Replicate()`, `Shard(0)`, `StridedShard(0, 2)` or `Partial(sum)`."""
    partial: bool | None = None
    ranks: tuple[int, ...] | None = None
    """The mesh's ranks, in row-major order."""
    local_shape: tuple[int, ...] | None = None
    global_shape: tuple[int, ...] | None = None
    extra: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """What only one framework has. In JSON these keys stand beside the others."""

    def to_json(self) -> dict[str, Any]:
        known = {name: value for name, value in vars(self).items() if value is not None and name != "extra"}
        return {**known, **self.extra}

    def dumps(self) -> str:
        return json.dumps(self.to_json(), separators=(",", ":"))

    @classmethod
    def loads(cls, text: str) -> Layout:
        data = json.loads(text)
        known = {f.name: data.pop(f.name) for f in fields(cls) if f.name in data and f.name != "extra"}
        known = {name: tuple(value) if isinstance(value, list) else value for name, value in known.items()}
        return cls(**known, extra=data)


class TensorInfo(NamedTuple):
    """What is known of a tensor without reading it. Equal tensors' rows share one instance."""

    dtype: str
    """Without a framework's prefix: `float32`, `float8_e4m3fn`."""
    shape: tuple[int, ...]
    """Of the elements that were measured: a distributed tensor's local shape."""
    numel: int
    layout: str
    """`Layout.dumps()`."""


class Padding(IntEnum):
    """How a tensor stands to the padding of its batch. Where parts are added up, the highest counts."""

    UNRELATED = 0
    NONE = 1
    """It has an entry for each token, and the batch has no padding."""
    MASKED = 2
    """It has an entry for each token, some of which are padding."""
    LENGTH = 3
    """Only its size follows the batch's length, as a table of positions does."""
    MIXED = 4
    """It holds padding that cannot be taken out, as attention weights do."""


class Unpadded(NamedTuple):
    """A tensor's real tokens, measured in two halves whose sketches are subtracted."""

    tokens: int
    numel: int
    added: Any
    subtracted: Any
    """`PACKED`, or until it is fetched a device's pending result."""


UNPADDED_SIZE = 5 + SKETCH_SIZE
"""As it is stored: tokens, elements, non-finite values, zeros, the norm and the sketch."""

REAL, RECOMPUTED, RECOMPUTED_RANDOM = "real", "recomputed", "recomputed-random"
"""A row's origin: the run's own tensor; our recomputation of a compiled graph; that, after a random draw."""
RECOMPUTED_NOTE = "recomputed"
"""A run with recomputed rows has it. It holds the largest gap to a real result that was only rounding."""
COMPILER_SUSPECT = "compiled-result-differs"
SAVED_ROOT = "<saved>"
"""The root of the rows that `hyperhooks.save` records."""


RowKey = tuple[str, str, str, int, int, str]
"""Root, name, kind, micro-batch, call and slot: what tells apart the rows of one step."""


class Row(NamedTuple):
    """One tensor, seen once. A row of the statistics table."""

    step: int
    root: str
    name: str
    """A module or parameter; for an operator, `module/operator`. The root module's own name is empty."""
    kind: str
    micro: int
    call: int
    slot: str
    """The path into a nested value, such as `0`, `logits` or `hidden_states.2`; empty for a bare tensor."""
    order: int
    info: TensorInfo
    packed: bytes | None
    """`PACKED`; None where values were not or could not be read."""
    operator: str | None = None
    parent: str | None = None
    source: str | None = None
    values: str | None = None
    """`file#key` of the saved tensor, where `file` is the name of an artifact of this rank."""
    padding: int = Padding.UNRELATED
    unpadded: Unpadded | None = None
    random: int = 0
    """A fingerprint of the model's random generator when this was made; 0 if none was taken."""
    origin: str = REAL


Cells = list[Any]
"""Rows laid end to end, so that a column is a slice. An object for each row would keep the garbage collector
busy, and bring on its full collections."""
ROW_WIDTH = len(Row._fields)


def cells_of(rows: Iterable[Sequence[Any]]) -> Cells:
    return list(chain.from_iterable(rows))


def column(field: str) -> slice:
    """Where a field of `Row` stands in `Cells`."""
    return slice(Row._fields.index(field), None, ROW_WIDTH)


@dataclass(frozen=True)
class Stats:
    """Statistics of one tensor. min, max, mean and norm cover the finite elements.

    What could not be read, as on the meta device, is None; so are min, max and mean of no finite element.
    """

    dtype: str
    shape: tuple[int, ...]
    numel: int
    layout: Layout
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    norm: float | None = None
    nan: int | None = None
    inf: int | None = None
    zeros: int | None = None
    saturated: int | None = None
    """fp8 and fp16 values at the dtype's largest finite magnitude; 0 for other dtypes."""
    checksum: int | None = None
    sketch: tuple[float, ...] | None = None

    @classmethod
    def unpack(cls, info: TensorInfo, packed: bytes | None) -> Stats:
        head = (info.dtype, info.shape, info.numel, Layout.loads(info.layout))
        if packed is None:
            return cls(*head)
        low, high, total, squares, nan, inf, zeros, saturated, checksum, *sketch = PACKED.unpack(packed)
        finite = info.numel - nan - inf
        low, high, mean = (low, high, total / finite) if finite > 0 else (None, None, None)
        counts = (nan, inf, zeros, saturated)
        return cls(*head, low, high, mean, math.sqrt(squares), *counts, checksum, tuple(sketch))

    @property
    def zero_share(self) -> float | None:
        return self.zeros / self.numel if self.zeros is not None and self.numel else None

    @property
    def saturated_share(self) -> float | None:
        return self.saturated / self.numel if self.saturated is not None and self.numel else None

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "layout": self.layout.to_json()}


@dataclass(frozen=True)
class Contract:
    """What a model needs from its data pipeline."""

    required_forward_fields: Sequence[str] = ()
    """Arguments that the first training step must pass, and not as None."""
    modality_fields: Sequence[str] = ()
    """Fields that carry images, audio or video. A batch may lack them unless they are also required."""
    runtime_fields: Sequence[str] = ()
    """Fields that a runtime adapter has to supply."""
    labels_are_shifted: bool | None = None
    """Whether the model expects labels that the pipeline has already shifted."""
    processor_revision_required: bool = False
    """Whether a tokenizer or processor has to say where it was loaded from."""
    modality_parameter_patterns: Sequence[str] = ()
    """Globs of parameters that must get a gradient whenever a modality field is in the batch."""

    def __post_init__(self) -> None:
        for item in fields(self):
            if item.default == ():
                names = getattr(self, item.name) or ()
                object.__setattr__(
                    self, item.name, tuple(split_items(names) if isinstance(names, str) else names)
                )

    def to_json(self) -> dict[str, Any]:
        return asdict(self)
