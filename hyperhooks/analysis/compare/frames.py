"""Rows of two runs as NumPy columns, in which partners have the same number."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from hyperhooks.analysis.compare.names import NameMatcher, without_wrappers
from hyperhooks.analysis.groups import Groups, distinct_texts, per_text
from hyperhooks.analysis.merge import KEY
from hyperhooks.records import SAVED_ROOT, SKETCH_SIZE
from hyperhooks.store.schema import is_valid, numbers, to_numpy

Item = TypeVar("Item", bound=Hashable)

_COPIED = ("step", "rank", "micro", "call", "order", "numel", "padding", "random")
_SUMMARY = ("min", "max", "mean", "norm")
_COUNTS = ("nan", "inf", "zeros")
_TEXTS = ("dtype", "parent", "values", "origin")
_SKETCH = np.dtype((np.float64, SKETCH_SIZE))
_UNPADDED = np.dtype(
    [*((name, np.float64) for name in ("tokens", "numel", "nan", "zeros", "norm")), ("sketch", _SKETCH)]
)
"""The numbers of the stored list, by name. `nan` counts the infinite values too."""
_LISTS = {"sketch": _SKETCH, "unpadded": _UNPADDED}
_MEASURED = (*_SUMMARY, "sketch")
COLUMNS = tuple(dict.fromkeys((*KEY, *_COPIED, *_SUMMARY, *_COUNTS, *_TEXTS, *_LISTS, "shape", "checksum")))

_TYPES: dict[str, Any] = {
    **dict.fromkeys((*_COPIED, *_COUNTS, *_TEXTS, "tensor", "shape", "ranks"), np.int64),
    **dict.fromkeys(_SUMMARY, np.float64),
    **_LISTS,
    "checksum": np.uint64,
    "has_checksum": bool,
}


class Frame:
    """Rows as NumPy columns. A name chooses a column, and anything else chooses rows.

    What is unknown is NaN, or a count of -1. `tensor`, `shape` and the texts are numbers in the `Catalog`,
    and `ranks` is how many ranks a row stands for.
    """

    def __init__(self, columns: dict[str, np.ndarray]) -> None:
        self._columns = columns

    @classmethod
    def empty(cls) -> Frame:
        return cls({name: np.zeros(0, kind) for name, kind in _TYPES.items()})

    @classmethod
    def join(cls, frames: Sequence[Frame]) -> Frame:
        return cls({name: np.concatenate([frame[name] for frame in frames]) for name in _TYPES})

    def __len__(self) -> int:
        return len(self._columns["step"])

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return self._columns[key]
        return Frame({name: column[key] for name, column in self._columns.items()})

    def __setitem__(self, name: str, value: Any) -> None:
        self._columns[name][:] = value

    def take_from(self, other: Frame, rows: np.ndarray) -> None:
        """Overwrite these rows. Ranks share most columns, and those need neither a copy nor a change."""
        for name, column in self._columns.items():
            if column is not other[name]:
                self._columns[name] = own = column if column.flags.writeable else column.copy()
                own[rows] = other[name][rows]

    def copy(self) -> Frame:
        return Frame({name: column.copy() for name, column in self._columns.items()})


class TensorKey(NamedTuple):
    root: str
    name: str
    kind: str
    slot: str

    @property
    def is_operator(self) -> bool:
        return "/" in self.name

    @property
    def is_backward(self) -> bool:
        """Whether it is made in backward, on the way to the gradients of the parameters."""
        return self.kind in ("grad_output", "grad_input") or "Backward" in self.name.partition("/")[2]


class Numbered(Generic[Item]):
    def __init__(self, *first: Item) -> None:
        self.items = list(first)
        self._numbers = {item: number for number, item in enumerate(first)}

    def number(self, item: Item) -> int:
        number = self._numbers.setdefault(item, len(self.items))
        if number == len(self.items):
            self.items.append(item)
        return number


class Catalog:
    """Numbers the tensors, shapes and texts of both runs. Side 0 is A, and side 1 is B."""

    def __init__(self, renames: Mapping[str, str]) -> None:
        self.names = NameMatcher(renames)
        self.shapes: Numbered[tuple[int, ...]] = Numbered()
        self.texts: Numbered[str | None] = Numbered(None)
        self.tensors: list[TensorKey] = []
        """By number, under A's name if A has the tensor."""
        self.in_b: dict[int, TensorKey] = {}
        self.padded_only: set[int] = set()
        """Those that were left out, since their padding cannot be taken off."""
        self._numbers: tuple[dict[TensorKey, int], dict[TensorKey, int]] = ({}, {})
        self._partners: Numbered[tuple[str | None, ...]] = Numbered()
        self._names_b: set[str] = set()
        self._roots: dict[str, str] | None = None
        self._latest: dict[tuple[int, str], tuple[pa.Table | pa.ChunkedArray, np.ndarray]] = {}
        """By side and column, what was last converted, and its array."""

    def frames(self, table_a: pa.Table, table_b: pa.Table) -> tuple[Frame, Frame]:
        if self._roots is None and len(table_a) and len(table_b):
            self.meet(
                *(distinct_texts(table[name]) for table in (table_a, table_b) for name in ("root", "name"))
            )
        frame_b = self.frame(table_b, 1)  # first, since A's names look for their partners among B's
        return self.frame(table_a, 0), frame_b

    def frame(self, table: pa.Table, side: int) -> Frame:
        """Read-only, since it shares its memory with the table and with other frames."""
        if not len(table):
            return Frame.empty()
        sources = dict(zip(table.column_names, table.columns, strict=True))
        keys = table.select(TensorKey._fields)
        sources |= {"tensor": keys, "ranks": sources["step"], "has_checksum": sources["checksum"]}
        return Frame({name: self._column(name, sources[name], side) for name in _TYPES})

    def tensor(self, number: int, side: int) -> TensorKey:
        """Under the name that it has in one of the runs."""
        return self.in_b[number] if side else self.tensors[number]

    def last_model_call(self, frame: Frame) -> int:
        """The highest number that a call of the whole model has."""
        whole_model = self.where(frame, lambda tensor: tensor.kind == "output" and not tensor.name)
        return int(frame["call"][whole_model].max(initial=0))

    def where(self, frame: Frame, test: Callable[[TensorKey], Any]) -> np.ndarray:
        """For each row, what `test` says of its tensor."""
        return np.array([bool(test(tensor)) for tensor in self.tensors], bool)[frame["tensor"]]

    def of_kind(self, frame: Frame, *kinds: str) -> np.ndarray:
        return self.where(frame, lambda tensor: tensor.kind in kinds)

    def number(self, tensor: TensorKey, side: int) -> int:
        known = self._numbers[side]
        if tensor not in known:
            root, name = tensor.root, without_wrappers(tensor.name)
            slot = "" if tensor.slot == "0" else tensor.slot  # a tuple of one against a bare tensor
            partner = self.names.partner(name, self._names_b) if side == 0 and root != SAVED_ROOT else name
            root = (self._roots or {}).get(root, root) if side == 0 else root
            if partner is None and self.names.prefixes == ("", ""):
                partner = name
            number = self._partners.number(
                (root, partner, tensor.kind, slot, name if partner is None else "")
            )
            known[tensor] = number
            if number == len(self.tensors):
                self.tensors.append(tensor)
            if side == 0:
                self.tensors[number] = tensor
            else:
                self.in_b[number] = tensor
                self._names_b.add(name)
        return known[tensor]

    def meet(
        self, roots_a: list[str], names_a: Iterable[str], roots_b: list[str], names_b: Iterable[str]
    ) -> None:
        """Pair the models, by name and else in their order, and find the wrappers around them."""
        rest_a = [root for root in roots_a if root not in roots_b and root != SAVED_ROOT]
        rest_b = [root for root in roots_b if root not in roots_a and root != SAVED_ROOT]
        self._roots = dict(zip(rest_a, rest_b, strict=False))
        self.names.find_prefixes(
            *({without_wrappers(name) for name in names} for names in (names_a, names_b))
        )

    def _column(self, name: str, source: pa.Table | pa.ChunkedArray, side: int) -> np.ndarray:
        """Most columns are the same on every rank, and are converted only once."""
        latest = self._latest.get((side, name))
        if latest is None or name in _MEASURED or not latest[0].equals(source):
            latest = self._latest[side, name] = source, self._convert(name, source, side)
            latest[1].flags.writeable = False
        return latest[1]

    def _convert(self, name: str, source: pa.Table | pa.ChunkedArray, side: int) -> np.ndarray:
        if name == "tensor":
            return self._tensor_numbers(source, side)
        if name == "shape":
            return self._shape_numbers(source.combine_chunks())
        if name == "ranks":
            return np.ones(len(source), np.int64)
        if name == "has_checksum":
            return is_valid(source)
        if name in _TEXTS:
            return per_text(source, self.texts.number, 0)
        if name in _LISTS:
            return _from_lists(source, _LISTS[name])
        unknown = np.nan if name in _SUMMARY else -1 if name in _COUNTS else 0
        return to_numpy(source, unknown, copy=False).astype(_TYPES[name], copy=False)

    def _tensor_numbers(self, keys: pa.Table, side: int) -> np.ndarray:
        groups = Groups.by_text(keys)
        return np.array([self.number(TensorKey(*key), side) for key in groups.earliest_rows(keys)])[
            groups.ids
        ]

    def _shape_numbers(self, shapes: pa.ListArray) -> np.ndarray:
        offsets = to_numpy(shapes.offsets)
        starts, lengths = offsets[:-1] - offsets[0], np.diff(offsets)
        sizes = np.append(to_numpy(shapes.flatten()), -1)
        axes = (sizes[np.where(axis < lengths, starts + axis, -1)] for axis in range(lengths.max()))
        groups = Groups.by(lengths, *axes)
        samples = shapes.take(numbers(groups.earliest())).to_pylist()
        return np.array([self.shapes.number(tuple(shape)) for shape in samples])[groups.ids]


def _from_lists(column: pa.ChunkedArray, kind: np.dtype) -> np.ndarray:
    """A column of equally long lists of floats, each as one `kind`. A null is all NaN."""
    unknown = np.full(1, np.nan, kind)
    if column.null_count == len(column):
        return np.broadcast_to(unknown, (len(column), *unknown.shape[1:]))
    items = pa.chunked_array([chunk.flatten() for chunk in column.chunks])
    found = np.frombuffer(to_numpy(items, copy=False), kind)
    if len(found) == len(column):
        return found
    filled = unknown.repeat(len(column), axis=0)
    filled[is_valid(column)] = found
    return filled
