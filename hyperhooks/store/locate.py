"""Finds the run that a path stands for."""

from __future__ import annotations

import os
from pathlib import Path

from hyperhooks.files import InputError
from hyperhooks.store import documents, paths
from hyperhooks.store.folder import Folder


def find_run(path: str | os.PathLike[str]) -> Path:
    """`path` if it is a run, or else the newest run in that folder."""
    path = Path(path).expanduser()
    try:
        if rank_folders(path):
            return path
        runs = [child for child in path.iterdir() if not child.is_symlink() and _is_run(child)]
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', error)}. Expected a run directory.") from None
    if runs:
        return max(runs, key=lambda run: (_start_time(run), run.name))
    if paths.RANK_FOLDER.fullmatch(path.name):
        raise InputError(f"{path}: there is no run here. The run is its parent, {path.absolute().parent}.")
    raise InputError(f"{path}: there is no run here. Record one with HYPERHOOKS=1 python train.py.")


def rank_folders(run: Path) -> dict[int, str]:
    matches = filter(None, map(paths.RANK_FOLDER.fullmatch, os.listdir(run)))
    return dict(sorted((int(match[1]), match[0]) for match in matches))


def _is_run(path: Path) -> bool:
    try:
        return bool(rank_folders(path))
    except OSError:
        return False


def _start_time(run: Path) -> float:
    names = (f"{home}/{paths.HEADER}" for home in rank_folders(run).values())
    header = next(filter(None, (Folder(run).json(name, documents.parse_header) for name in names)), None)
    return header["started"] if header else run.stat().st_mtime
