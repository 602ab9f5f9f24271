"""Where do two runs first differ?

comparison = compare("runs/before", "runs/after")
comparison.equal, comparison.first_divergence
"""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from hyperhooks.analysis import ProgressBar, no_progress, open_run
from hyperhooks.analysis.checkpoint import SUFFIX, Checkpoint
from hyperhooks.analysis.compare.comparison import Comparison
from hyperhooks.analysis.compare.conclusion import conclude
from hyperhooks.analysis.compare.frames import Catalog
from hyperhooks.analysis.compare.names import Renames, read_renames
from hyperhooks.analysis.compare.reading import Reader
from hyperhooks.analysis.compare.result import Divergence, Entry
from hyperhooks.analysis.compare.search import Search
from hyperhooks.analysis.digest import Digest
from hyperhooks.files import InputError
from hyperhooks.store import Run

__all__ = ["Comparison", "Divergence", "Entry", "Renames", "Source", "Tolerances", "compare"]

Source = Run | str | os.PathLike[str]
Tolerances = Mapping[str, float] | float | None


def compare(
    a: Source,
    b: Source,
    *,
    exact: bool = False,
    tolerances: Tolerances = None,
    mapping: Renames = None,
    entries: Callable[[Iterator[Entry]], object] | None = None,
    progress: ProgressBar = no_progress,
) -> Comparison:
    """Compare two runs, msprobe dumps or safetensors checkpoints.

    `tolerances` are relative, by name pattern or for all. `mapping` holds A's names and B's, or is a file of
    them.
    """
    # `entries` is given all tensors of all common steps, as they are compared.
    limits, renames = _checked(tolerances), read_renames(mapping)
    run_a, run_b = _open(a), _open(b)
    if not isinstance(run_a, Digest) and os.path.samefile(run_a.path, run_b.path):
        raise InputError(
            f"{run_a.path} was given twice, and is of course equal to itself. A folder of runs stands for "
            "its newest, so name the two runs in it."
        )
    checkpoints = isinstance(run_a, Checkpoint)
    if checkpoints != isinstance(run_b, Checkpoint):
        raise InputError(
            f"Of {run_a.path} and {run_b.path}, one is a checkpoint and one a run. Give two of a kind."
        )
    result = Comparison(str(run_a.path), str(run_b.path), exact, checkpoints)
    search = Search(Reader(run_a, run_b, Catalog(renames), progress), limits, result)
    stream = (entry for step in search.steps(entries is not None) for entry in step)
    if entries is not None:
        entries(stream)
    for _ in stream:
        pass
    conclude(search)
    return result


def _checked(tolerances: Tolerances) -> dict[str, float]:
    if tolerances is None:
        return {}
    limits = dict(tolerances) if isinstance(tolerances, Mapping) else {"*": tolerances}
    for pattern, limit in limits.items():
        if not isinstance(limit, (int, float)) or not 0 <= limit < math.inf:
            raise InputError(f"The tolerance of '{pattern}' must be a number from 0 up, not {limit!r}.")
    return limits


def _open(source: Source) -> Run:
    if isinstance(source, Run):
        return source
    path = Path(source).expanduser()
    if path.suffix.lower() == SUFFIX or any(path.glob(f"*{SUFFIX}")):
        return Checkpoint(path)
    return open_run(path)
