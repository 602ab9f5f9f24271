"""A directory that msprobe wrote, presented as a run."""

from __future__ import annotations

import json
import os
import re
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from hyperhooks.analysis.foreign import ForeignRun, Record, to_table
from hyperhooks.analysis.msprobe.entries import DumpEntry, rows_of
from hyperhooks.files import InputError
from hyperhooks.findings import Check, Code, Finding, Severity, Status
from hyperhooks.store import RawTensor

DUMP, CONSTRUCT, STACK, TENSORS = "dump.json", "construct.json", "stack.json", "dump_tensor_data"
MAX_BYTES = 2**30
NAN_IN_DUMP = Code(
    "nan-in-dump", Severity.ERROR, "A NaN spreads to the loss, and from there to every weight."
)

_STEP = re.compile(r"step(\d{1,15})")
_WRITER = re.compile(r"rank(\d{0,6})|proc\d+")


def find_dump(path: Path) -> Dump | None:
    """The dump at `path`: all of it, one step's folder, one rank's folder, or one dump.json."""
    root = path.parent if path.name == DUMP else path
    found = [name for pattern in (DUMP, f"*/{DUMP}", f"step*/*/{DUMP}") for name in root.glob(pattern)]
    homes: dict[tuple[int, int], str] = {}
    for file in sorted(found, key=lambda file: file.lstat().st_mtime):  # of several processes, the last
        folder = Path(os.path.abspath(file.parent))
        step, writer = _STEP.fullmatch(folder.parent.name), _WRITER.fullmatch(folder.name)
        if file.parent == root or (step and writer):
            place = int(step[1]) if step else 0, int((writer and writer[1]) or 0)
            homes[place] = file.parent.relative_to(root).as_posix()
    return Dump(root, homes) if homes else None


class Dump(ForeignRun):
    rough = True

    def __init__(self, path: Path, homes: dict[tuple[int, int], str]) -> None:
        steps_by_rank: dict[int, list[int]] = {}
        for step, rank in sorted(homes):
            steps_by_rank.setdefault(rank, []).append(step)
        super().__init__(path, steps_by_rank)
        self._places = homes

    def rows(self, step: int, rank: int) -> list[Record]:
        home = self._places[step, rank]
        rows = self._folder.read(f"{home}/{DUMP}", partial(_read_rows, self._parents(home))) or []
        for row in rows:
            row["values"] = row["values"] and f"{home}/{TENSORS}/{Path(row['values']).name}"
        return rows

    def _parents(self, home: str) -> dict[str, Any]:
        parents = self._folder.read(f"{home}/{CONSTRUCT}", _read_object) or {}
        # Under Megatron a parent comes with its micro-batch.
        return {
            key: value[0] if isinstance(value, list) and value else value for key, value in parents.items()
        }

    def note(self, name: str, rank: int | None = None) -> Any:
        if name != "modules":
            return None
        entries = map(DumpEntry.parse, self._parents(self._places[min(self._places)]))
        classes = {entry.name: entry.kind_of_module for entry in entries if entry and entry.kind_of_module}
        return [{"root": "", "modules": [{"name": key, "class": kind} for key, kind in classes.items()]}]

    def values(self, reference: str, rank: int = 0) -> RawTensor:
        found = self._folder.read(reference, _read_tensor) if ".." not in reference.split("/") else None
        if found is None:
            raise InputError(
                f"{self.path / reference}: {self._folder.damaged.get(reference, 'no such file')}."
            )
        return found

    @cached_property
    def findings(self) -> list[Finding]:
        for step, rank in sorted(self._places):
            for row in self.rows(step, rank):
                if row.get("nan"):
                    message = f"The first NaN in this dump is in the {row['kind']} of {row['name']}."
                    remedy = "Run the script with HYPERHOOKS=1, which names the operator and the source line."
                    place = {"step": step, "rank": rank, "owner_fqn": row["name"]}
                    return [NAN_IN_DUMP.finding(message, remediation=remedy, **place)]
        return []

    @cached_property
    def checks(self) -> list[Check]:
        if self.findings:
            nan = Check(NAN_IN_DUMP.slug, Status.FAILED)
        elif self._folder.damaged or not any("nan" in row for row in self.rows(*min(self._places))):
            nan = Check(
                NAN_IN_DUMP.slug, Status.SKIPPED, "not all of the dump has statistics that can be read"
            )
        else:
            nan = Check(NAN_IN_DUMP.slug, Status.PASSED)
        return [
            nan,
            Check("training", Status.SKIPPED, "this is a dump of msprobe, so no check ran in training"),
        ]


def _read_object(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is over the limit of {MAX_BYTES:,} bytes")
    try:
        data = json.loads(path.read_bytes())
    except (ValueError, RecursionError):
        raise ValueError("it is not valid JSON") from None
    if not isinstance(data, dict):
        raise ValueError("it holds no JSON object")
    return data


def _read_rows(parents: dict[str, Any], path: Path) -> list[Record]:
    try:
        rows = rows_of(_read_object(path)["data"], parents)
        to_table(rows, 0, 0)  # numbers that no column can hold are damage too
    except (LookupError, TypeError, AttributeError, OverflowError):
        raise ValueError("its entries are not those of an msprobe dump") from None
    return rows


def _read_tensor(path: Path) -> RawTensor:
    if path.suffix == ".npy":
        array = np.load(path, allow_pickle=False)
        return RawTensor(array.dtype.name, array.shape, array.astype(array.dtype.name).tobytes())
    import torch

    from hyperhooks.tensors.raw import to_bytes

    fields = to_bytes(torch.load(path, map_location="cpu", weights_only=True))
    if fields is None:
        raise ValueError("it holds no values")
    return RawTensor(*fields)
