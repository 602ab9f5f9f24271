"""The entries of one dump.json as rows of the statistics table."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from hyperhooks.analysis.foreign import Record
from hyperhooks.analysis.mindspore_layout import layout_from

_MODULE = re.compile(
    r"(?:Module|Cell)\.(?:(.*)\.)?([^.]+)\.(forward|backward|parameters_grad)(?:\.(\d{1,9}))?"
)
_FUNCTION = re.compile(r"(.+)\.(\d{1,9})\.(forward|backward)")
_DEEPEST = 64


class DumpEntry(NamedTuple):
    key: str
    name: str
    """Of the module, or of the function without its module."""
    kind_of_module: str | None
    direction: str
    number: int

    @classmethod
    def parse(cls, key: str) -> DumpEntry | None:
        if match := _MODULE.fullmatch(key):
            return cls(key, match[1] or "", match[2], match[3], int(match[4] or 0))
        match = _FUNCTION.fullmatch(key)
        return None if match is None else cls(key, match[1], None, match[3], int(match[2]))

    @property
    def call(self) -> tuple[str, str | None, int]:
        """The same for a forward entry and for its backward."""
        return self.name, self.kind_of_module, self.number


def rows_of(data: Mapping[str, Any], parents: Mapping[str, Any]) -> list[Record]:
    """In execution order. msprobe lists a call when it ends, and its backward only roughly in order."""
    keys = dict.fromkeys(data or parents)  # the task `structure` has no data
    entries = [entry for entry in map(DumpEntry.parse, keys) if entry is not None]
    by_direction: dict[str, list[DumpEntry]] = {"forward": [], "backward": [], "parameters_grad": []}
    for entry in entries:
        by_direction[entry.direction].append(entry)
    forward, backward = by_direction["forward"], {entry.call: entry for entry in by_direction["backward"]}
    places = _places(forward + by_direction["backward"], parents)
    events = list(_starts_and_ends(forward, parents))

    rows = list({row["name"]: row for entry in forward[::-1] for row in _weights(entry, data)[::-1]}.values())
    rows.reverse()
    for entry, ends in events:
        values = data.get(entry.key, {})
        found = _outputs(values.get("output")) if ends else _inputs(values)
        rows += _rows(found, "output" if ends else "input", places[entry.call])
    seen = {entry.call for entry in forward}
    unseen = [
        (entry, ends) for entry in backward.values() if entry.call not in seen for ends in (True, False)
    ]
    for entry, ends in events[::-1] + unseen:
        if entry.call in backward:
            values = data.get(backward[entry.call].key, {})
            found = _outputs(values.get("input" if ends else "output"))
            rows += _rows(found, "grad_output" if ends else "grad_input", places[entry.call])
    for entry in by_direction["parameters_grad"]:
        for name, value in data.get(entry.key, {}).items():
            place = {"name": f"{entry.name}.{name}".lstrip("."), "call": entry.number}
            rows += _rows([("", tensor) for _, tensor in _tensors(value)], "grad", place)
    return rows


def _places(entries: list[DumpEntry], parents: Mapping[str, Any]) -> dict[tuple[Any, ...], Record]:
    """A function is named by its module and counted there, so that an extra call elsewhere shifts nothing."""
    places: dict[tuple[Any, ...], Record] = {}
    calls: Counter[str] = Counter()
    for entry in entries:
        if entry.call in places:
            continue
        parent = DumpEntry.parse(str(parents.get(entry.key)))
        module = parent.name if parent is not None and parent.kind_of_module else None
        if entry.kind_of_module:
            places[entry.call] = {"name": entry.name, "call": entry.number, "parent": module}
        else:
            name = f"{module or ''}/{entry.name}"
            places[entry.call] = {"name": name, "call": calls[name], "parent": module, "operator": entry.name}
            calls[name] += 1
    return places


def _starts_and_ends(
    forward: list[DumpEntry], parents: Mapping[str, Any]
) -> Iterator[tuple[DumpEntry, bool]]:
    waiting = {entry.key: entry for entry in forward}
    for entry in forward:
        chain, key = [], entry.key
        while key in waiting:  # a call starts before the first of its children does
            chain.append(waiting.pop(key))
            key = str(parents.get(key))
        yield from ((outer, False) for outer in reversed(chain))
        yield entry, True


def _weights(entry: DumpEntry, data: Mapping[str, Any]) -> list[Record]:
    found = _tensors(data.get(entry.key, {}).get("parameters"))
    return [_row(tensor, "param", "", {"name": f"{entry.name}.{name}".lstrip(".")}) for name, tensor in found]


def _inputs(values: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [*_tensors(values.get("input_args")), *_tensors(values.get("input_kwargs"))]


def _outputs(values: Any) -> list[tuple[str, Any]]:
    """msprobe puts every result into a list."""
    return list(_tensors(values[0] if isinstance(values, list) and len(values) == 1 else values))


def _tensors(value: Any, slot: str = "", depth: int = 0) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) and isinstance(value.get("dtype"), str) and "shape" in value:
        yield slot, value
    elif isinstance(value, (dict, list)) and depth < _DEEPEST:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _tensors(item, f"{slot}.{key}".lstrip("."), depth + 1)


def _rows(found: list[tuple[str, Any]], kind: str, place: Record) -> list[Record]:
    return [_row(tensor, kind, slot, place) for slot, tensor in found]


def _row(tensor: Mapping[str, Any], kind: str, slot: str, place: Record) -> Record:
    shape = tensor["shape"] or []
    if len(shape) > _DEEPEST or not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError(f"a tensor of {place['name']} has no valid shape")
    file, checksum = tensor.get("data_name"), str(tensor.get("md5"))
    return {
        **place,
        "kind": kind,
        "slot": slot,
        "dtype": _dtype(tensor["dtype"]),
        "shape": shape,
        "numel": math.prod(shape),
        "layout": _layout(tensor, tuple(shape)),
        "checksum": int(checksum, 16) if re.fullmatch(r"(0x)?[0-9a-f]{1,16}", checksum) else None,
        "values": file if isinstance(file, str) and file.endswith((".pt", ".npy")) else None,
        **_statistics(tensor),
    }


def _layout(tensor: Mapping[str, Any], shape: tuple[int, ...]) -> str:
    """MindSpore's, which msprobe writes under keys such as `Device Matrix`."""
    fields = {key.lower().replace(" ", "_"): value for key, value in (tensor.get("layout") or {}).items()}
    shard_size = tensor.get("hsdp_shard_size")
    return layout_from(fields, shape, shard_size).dumps() if fields or shard_size is not None else "{}"


def _dtype(text: str) -> str:
    """`torch.float32`, or MindSpore's `Float32` and `Float8E4M3FN`."""
    return re.sub(r"^float8(?=e)", "float8_", text.rpartition(".")[2].lower())


def _statistics(tensor: Mapping[str, Any]) -> Record:
    """One NaN spoils all four of msprobe's statistics, and it has no counts. So 1 stands for some."""
    found = {name: _number(tensor.get(name.capitalize())) for name in ("min", "max", "mean", "norm")}
    extremes = [value for value in (found["min"], found["max"]) if value is not None]
    if not extremes:
        return {}
    nan, inf = any(map(math.isnan, extremes)), any(map(math.isinf, extremes))
    finite = {name: value for name, value in found.items() if value is not None and math.isfinite(value)}
    if "norm" in finite:
        finite["norm"] = abs(finite["norm"])  # a scalar repeats its value four times
    return {**finite, "nan": int(nan), "inf": int(inf and not nan)}


def _number(value: Any) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None
