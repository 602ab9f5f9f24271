"""Tells a part that was forgotten from one that may have been left out of a checkpoint on purpose."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass, field
from pathlib import Path

from hyperhooks.events import RunState
from hyperhooks.hooks.state.holdings import Weight
from hyperhooks.names import common_module, is_under

_SAME_SAVE_SECONDS = 300


@dataclass
class Checkpoint:
    """The files that were saved between two steps."""

    step: int
    source: str | None
    time: float = field(default_factory=time.time)
    paths: list[str] = field(default_factory=list)
    held: set[Weight] = field(default_factory=set)
    stale: set[Weight] = field(default_factory=set)
    foreign: list[str] = field(default_factory=list)
    widths: set[int] = field(default_factory=set)
    evidence: int = 0
    moments: set[tuple[int, ...] | None] = field(default_factory=set)
    """The shapes in the optimizer state that it holds."""
    optimizers: int = 0
    weights: list[Weight] = field(default_factory=list)
    """All that the run had at the time."""


def full_name(weight: Weight) -> str:
    return f"{weight.label}.{weight.name}".strip(".")


def _is_whole_part(held: list[Weight], checkpoint: Checkpoint) -> bool:
    """Whether the files hold whole modules, and not a selection such as an adapter."""

    def part(weight: Weight) -> tuple[int, str]:
        return weight.model, weight.name.removeprefix(trunk).partition(".")[0]

    trunk = common_module(w.name for w in checkpoint.weights if w.model == held[0].model) + "."
    parts = set(map(part, held))
    return all(w in checkpoint.held for w in checkpoint.weights if part(w) in parts)


def _was_merged(weight: Weight, checkpoint: Checkpoint) -> bool:
    """Whether a frozen layer beside it, with a side as long as one of its own, has changed."""
    return any(
        frozen.model == weight.model
        and is_under(weight.name, ".".join(frozen.name.split(".")[:-2]))
        and not set(frozen.shape).isdisjoint(weight.shape)
        for frozen in checkpoint.held
        if frozen.optimizer is None and frozen.changed and len(frozen.shape) > 1
    )


def _has_other_writers(checkpoint: Checkpoint, own_files: set[str]) -> bool:
    """Whether files of the same type, which this rank did not save, appeared beside its own at that time."""
    own = set(map(Path, own_files))
    for folder, suffix in {(path.parent, path.suffix) for path in map(Path, checkpoint.paths)}:
        with contextlib.suppress(OSError):
            others = (path for path in folder.iterdir() if path.suffix == suffix and path not in own)
            times = (path.stat().st_mtime for path in others if path.is_file())
            if any(abs(written - checkpoint.time) < _SAME_SAVE_SECONDS for written in times):
                return True
    return False


def excuses(
    lacking: list[Weight], checkpoint: Checkpoint, run: RunState, own_files: set[str]
) -> dict[Weight, str]:
    """For each of these that may be missing on purpose, why."""
    held = [weight for weight in checkpoint.held if weight.trained]
    if checkpoint.foreign:
        return dict.fromkeys(lacking, f"it may have been merged into {checkpoint.foreign[0]}")
    if run.world_size > 1 and (run.rank > 0 or _has_other_writers(checkpoint, own_files)):
        return dict.fromkeys(lacking, "another rank may have saved it")
    saved = {weight.optimizer for weight in held if weight.optimizer is not None}
    whole = bool(held) and not checkpoint.optimizers and _is_whole_part(held, checkpoint)
    touched = {weight.model for weight in checkpoint.held | checkpoint.stale}
    pretrained = {w.model for w in checkpoint.weights if w.optimizer is None and len(w.shape) > 1}
    found = {}
    for weight in lacking:
        own = weight.optimizer
        assert own is not None
        together = any(own.last == other.last for other in saved) or (not held and weight.model in touched)
        earlier_phase = weight.model in touched & pretrained and all(
            own.last < other.first for other in saved
        )
        resumable = checkpoint.optimizers > len(saved) and weight.shape in checkpoint.moments
        if _was_merged(weight, checkpoint):
            found[weight] = "it may have been merged into the weights that were saved"
        elif weight.may_be_table and weight.shape[-1] in checkpoint.widths:
            found[weight] = "only the rows that are trained may have been saved"
        elif not (together or earlier_phase or resumable or weight in checkpoint.stale):
            found[weight] = "it is trained apart from what was saved, as a critic or an earlier phase is"
        elif whole and weight not in checkpoint.stale:
            found[weight] = "the save holds whole parts and no optimizer state, as an export does"
    return found
