"""Reads the fingerprints that earlier launches kept of their saves."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from hyperhooks.hooks.state.saves import INDEX_NOTE, KEPT, Candidate, note_name
from hyperhooks.hooks.state.snapshots import Origin, Snapshot
from hyperhooks.store import documents, paths
from hyperhooks.store.folder import Folder

_MOST_RUNS = 200
_MOST_MARKS = 64


def _note(rank: int, name: str) -> str:
    return f"{paths.rank_folder(rank)}/{paths.note_file(name)}"


def _parse_index(data: Any) -> list[tuple[int, list[int]]]:
    return [
        (int(entry["note"]), [int(mark) for mark in entry["marks"][:_MOST_MARKS]]) for entry in data[-KEPT:]
    ]


def _parse_snapshot(data: Any) -> Snapshot:
    from pydantic import TypeAdapter

    snapshot = TypeAdapter(Snapshot).validate_python(data)
    if not 0 <= snapshot.step < 2**62 or not all(optimizer.rates for optimizer in snapshot.optimizers):
        raise ValueError("it is not the record of a save")
    return snapshot


def _read(folder: Folder, rank: int, place: int, same_rank: bool) -> Origin | None:
    snapshot = folder.json(_note(rank, note_name(place)), _parse_snapshot)
    progress = folder.json(f"{paths.rank_folder(rank)}/{paths.PROGRESS}", documents.parse_progress)
    finished = progress is not None and progress.status == "finished"
    return None if snapshot is None else Origin(snapshot, folder.root.name, finished, same_rank)


def earlier_saves(runs: Path, own_run: Path | None, rank: int) -> Iterator[Candidate]:
    """Those of this rank and, since it often saves for all, of rank 0. Damaged records are passed over."""
    names: list[str] = []
    with contextlib.suppress(OSError):
        names = sorted(os.listdir(runs), reverse=True)  # a run's name starts with its time
    for name in names[:_MOST_RUNS]:
        folder = Folder(runs / name)
        for writer in dict.fromkeys([rank, 0]) if runs / name != own_run else ():
            for place, marks in reversed(folder.json(_note(writer, INDEX_NOTE), _parse_index) or []):
                yield Candidate(marks, partial(_read, folder, writer, place, writer == rank))
