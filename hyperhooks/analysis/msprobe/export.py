"""Writes a run in the format that `msprobe compare` reads."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hyperhooks.analysis.foreign import Record
from hyperhooks.analysis.msprobe.dump import CONSTRUCT, DUMP, STACK, TENSORS
from hyperhooks.files import InputError
from hyperhooks.records import SAVED_ROOT
from hyperhooks.store import Run

_KINDS = ("param", "input", "output", "grad_output", "grad")
_MOST_SLOTS = 4096


def export(run: Run, folder: Path) -> int:
    """Write `folder/stepN/rankR`, and return how many such folders there are."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder}: it is in the way, and nothing is overwritten. Name a new folder.")
    count = 0
    for rank in run.recorded_ranks:
        trees = run.note("modules", rank)
        for step, table in run.iter_stats(ranks=rank, kinds=_KINDS):
            _Step(run, trees, table.drop_columns("sketch").to_pylist()).write(
                folder / f"step{step}/rank{rank}"
            )
            count += 1
    if not count:
        raise InputError(f"{run.path}: this run has no statistics. Record it with HYPERHOOKS=stats.")
    return count


class _Step:
    """One rank's step."""

    def __init__(self, run: Run, trees: Any, rows: list[Record]) -> None:
        self._run = run
        self._rows = sorted((row for row in rows if row["root"] != SAVED_ROOT), key=lambda row: row["order"])
        self._roots = list(dict.fromkeys(row["root"] for row in self._rows))
        self._classes = {place: str(found.get("class")) for place, found in _members(trees, "modules")}
        self._frozen = {place for place, found in _members(trees, "parameters") if not found.get("trainable")}
        reached = {(_call(row), row["slot"]) for row in self._rows if row["kind"] == "grad_output"}
        outputs = [row for row in self._rows if row["kind"] == "output"]
        self._live = {row["checksum"] for row in outputs if (_call(row), row["slot"]) in reached}
        self._dead = {row["checksum"] for row in outputs if "/" not in row["name"]} - self._live
        self._first_live = min(
            (row["order"] for row in outputs if row["checksum"] in self._live), default=math.inf
        )
        self._ends: dict[tuple[Any, ...], list[Record]] = {}
        for row in outputs:
            self._ends.setdefault(_call(row)[:3], []).append(row)
        self._indices: dict[tuple[Any, ...], int] = {}
        self._counts: Counter[str] = Counter()
        self._data: dict[str, Any] = {}
        self._parents: dict[str, str | None] = {}
        self._stacks: dict[str, list[str]] = {}
        self._files: dict[str, Record] = {}

    def write(self, folder: Path) -> None:
        self._gather()
        folder.mkdir(parents=True)
        for name, row in self._files.items():
            _save(self._run, row, folder / TENSORS / name)
        levels = {"L1" if "/" in name else "L0" for _, name, _ in self._ends if name} or {"L0"}
        dump = {
            "task": "tensor" if self._files else "statistics",
            "level": "mix" if len(levels) > 1 else levels.pop(),
            "framework": "pytorch",
            "dump_data_dir": str((folder / TENSORS).absolute()) if self._files else None,
            "data": self._data,
        }
        stacks = {str(number): [keys, [line]] for number, (line, keys) in enumerate(self._stacks.items())}
        for name, content in ((DUMP, dump), (CONSTRUCT, self._parents), (STACK, stacks)):
            (folder / name).write_text(json.dumps(content, indent=1), encoding="utf-8")

    def _gather(self) -> None:
        weights: dict[tuple[str, str], dict[str, Record]] = {}
        for row in self._rows:
            module, _, leaf = row["name"].rpartition(".")
            if row["kind"] == "param":
                weights.setdefault((row["root"], module), {})[leaf] = row
            elif row["kind"] == "grad" and module:
                key = f"{self._module_key(row['root'], module)}.parameters_grad.0"
                self._data.setdefault(key, {})[leaf] = [self._tensor(row, f"{key}.{leaf}")]
            elif row["kind"] != "grad" and row["name"]:  # msprobe has no entry for the model itself
                self._add_to_call(row, weights.get((row["root"], row["name"]), {}))

    def _add_to_call(self, row: Record, weights: dict[str, Record]) -> None:
        key, backward = self._key(row), _is_backward(row)
        if key not in self._data:
            self._data[key] = (
                {"input": [], "output": []}
                if backward
                else {"input_args": [], "input_kwargs": {}, "output": []}
            )
            if not backward and "/" not in row["name"]:
                self._data[key]["parameters"] = {
                    leaf: self._tensor(weight, f"{key}.parameters.{leaf}") for leaf, weight in weights.items()
                }
            self._parents[key] = self._parent_key(row)
            self._stacks.setdefault(_frame(row["source"]), []).append(key)
        entry = self._data[key] = self._data.pop(key)  # msprobe lists a call when it ends
        field, slot = _field(row), row["slot"] or "0"
        if field != "input_kwargs" and not _is_index(slot.partition(".")[0]):
            slot = f"0.{slot}"
        _put(entry[field], slot.split("."), self._tensor(row, f"{key}.{field.partition('_')[0]}.{slot}"))

    def _key(self, row: Record) -> str:
        direction = "backward" if _is_backward(row) else "forward"
        _, is_operator, operator = row["name"].partition("/")
        start = (
            "Aten." + re.sub(r"\W", "_", operator)
            if is_operator
            else self._module_key(row["root"], row["name"])
        )
        if _call(row) not in self._indices:  # msprobe counts calls over the whole step
            self._indices[_call(row)] = self._counts[start]
            self._counts[start] += 1
        index = self._indices[_call(row)]
        return f"{start}.{index}.{direction}" if is_operator else f"{start}.{direction}.{index}"

    def _module_key(self, root: str, name: str) -> str:
        number = f"{self._roots.index(root)}." if len(self._roots) > 1 else ""
        return f"Module.{number}{name}.{self._classes.get((root, name), 'Module')}"

    def _parent_key(self, row: Record) -> str | None:
        parent = row["parent"]
        calls = self._ends.get((row["root"], parent, row["micro"]), []) if parent else []
        if row["kind"] == "grad_output":
            return self._key({**calls[-1], "kind": "grad_output"}) if calls else None
        # It is the first call of the parent to end after this row.
        return next((self._key(call) for call in calls if call["order"] > row["order"]), None)

    def _requires_grad(self, row: Record) -> bool:
        """msprobe compares this flag, which we do not record. What a gradient reached has it."""
        if row["kind"] == "param":
            return (row["root"], row["name"]) not in self._frozen
        if row["kind"] == "grad" or _is_backward(row) or row["checksum"] in self._dead:
            return False
        is_mask = row["max"] == 0
        return row["checksum"] in self._live or (row["order"] > self._first_live and not is_mask)

    def _tensor(self, row: Record, name: str) -> dict[str, Any]:
        floating = row["dtype"].startswith(("float", "bfloat", "complex"))
        found = {"type": "torch.Tensor", "dtype": f"torch.{row['dtype']}", "shape": row["shape"]}
        found |= {**_statistics(row, floating), "requires_grad": floating and self._requires_grad(row)}
        if row["values"]:
            found["data_name"] = re.sub(r"[^\w.<>-]", "_", name)[-200:] + ".pt"
            self._files[found["data_name"]] = row
        return found


def _call(row: Record) -> tuple[Any, ...]:
    return row["root"], row["name"], row["micro"], row["call"]


def _is_backward(row: Record) -> bool:
    return row["kind"] == "grad_output" or "." in row["name"].partition("/")[2]


def _field(row: Record) -> str:
    if not _is_backward(row):
        by_position = _is_index(row["slot"].partition(".")[0] or "0")
        return "output" if row["kind"] == "output" else "input_args" if by_position else "input_kwargs"
    # A module's output gradient is what its backward is given. An operator's is what it made.
    return "input" if row["kind"] == "input" or "/" not in row["name"] else "output"


def _members(trees: Any, key: str) -> Iterator[tuple[tuple[str, str], dict[str, Any]]]:
    for tree in trees if isinstance(trees, list) else ():
        members = tree.get(key) if isinstance(tree, dict) else None
        for member in members if isinstance(members, list) else ():
            if isinstance(member, dict):
                yield (str(tree.get("root")), str(member.get("name"))), member


def _frame(source: str | None) -> str:
    file, _, line = (source or "").rpartition(":")
    return f"File {file}, line {line}" if source else "No source line was recorded"


def _put(container: Any, path: list[str], value: Any) -> None:
    """Set a value in nested lists and dicts, making those that are missing."""
    for part, following in zip(path, [*path[1:], None], strict=True):
        if isinstance(container, list) and _is_index(part):
            container += [None] * (int(part) + 1 - len(container))
        elif not isinstance(container, dict):
            return
        key: Any = int(part) if isinstance(container, list) else part
        if following is None:
            container[key] = value
        elif not (container[key] if isinstance(container, list) else container.get(key)):
            container[key] = [] if _is_index(following) else {}
        container = container[key]


def _is_index(part: str) -> bool:
    return part.isdecimal() and len(part) < 9 and int(part) < _MOST_SLOTS


def _statistics(row: Record, floating: bool) -> dict[str, Any]:
    """msprobe's statistics include the values that are not finite."""
    found = {name.capitalize(): row[name] for name in ("max", "min", "mean", "norm")}
    if row["nan"]:
        return dict.fromkeys(found, math.nan)
    if row["inf"]:  # their sign is not recorded; in activations it is nearly always a mask's
        return {"Max": found["Max"] or 0.0, "Min": -math.inf, "Mean": -math.inf, "Norm": math.inf}
    if not row["shape"]:
        return dict.fromkeys(found, found["Max"])
    return found if floating else {**found, "Mean": None, "Norm": None}


def _save(run: Run, row: Record, path: Path) -> None:
    import torch

    from hyperhooks.tensors.raw import to_tensor

    try:
        tensor = to_tensor(run.values(row["values"], row["rank"]))
    except ValueError as error:
        raise InputError(f"{run.path}: the values of {row['name']} cannot be exported: {error}") from None
    path.parent.mkdir(exist_ok=True)
    torch.save(tensor, path)
