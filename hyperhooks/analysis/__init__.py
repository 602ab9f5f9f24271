"""What can be learnt from recorded runs."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hyperhooks.files import InputError

if TYPE_CHECKING:
    from hyperhooks.store import Run

ProgressBar = Callable[[Sequence[Any], int, str], Iterable[Any]]
"""Takes items, their number and what is being done, and passes the items on."""


def no_progress(items: Sequence[Any], total: int, description: str) -> Iterable[Any]:
    return items


def open_run(path: str | os.PathLike[str]) -> Run:
    """The run that a command was pointed at: one of ours, or a dump of msprobe."""
    from hyperhooks.store import load

    try:
        return load(path)
    except InputError:
        if not os.path.exists(os.path.expanduser(path)):
            raise
        from hyperhooks.analysis.msprobe.dump import find_dump

        if (dump := find_dump(Path(path).expanduser())) is None:
            raise
        return dump
