"""An average of the weights whose increments round away in its 16-bit dtype."""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from hyperhooks._torch.tensors import version_of
from hyperhooks.collector.context import Context
from hyperhooks.events import Event, Hook, Param
from hyperhooks.events.optimizers import held_by
from hyperhooks.events.state import Scope
from hyperhooks.findings import Code, Finding, Severity
from hyperhooks.hooks.naming import listed
from hyperhooks.hooks.state.copies import Copy, find_copies
from hyperhooks.tensors.fingerprints import fingerprints_of, joint_checksum
from hyperhooks.tensors.samples import Samples
from hyperhooks.tensors.unwrap import PLAIN_TYPES, dtype_name, local

CHECK = "ema-stalled"
STALLED = Code(
    CHECK,
    Severity.WARNING,
    "what is evaluated or shipped stays near the weights that the average began with.",
    explains=("untrained-weights-used",),
)
_SEARCH_STEPS = (2, 16, 128)
_MOST_PAIRS = 16
_MOST_RIVALS = 64
_SAMPLE = 1024
_SURE_WINDOW = 128
_SHORTEST_WINDOW = 4


class Observation(NamedTuple):
    """The average and the weights at one step, sampled at the same places."""

    steps: int
    average: np.ndarray
    weights: np.ndarray
    writes: tuple[int, ...]
    """Changes when the copy is updated: the checksum of all its weights, and their version counters."""


@dataclass
class _Average:
    pairs: dict[str, Param]
    dtype: torch.dtype
    history: list[Observation] = field(default_factory=list)
    finding: Finding | None = None


def _form(tensor: Tensor | None) -> tuple[torch.Size, bool] | None:
    """Tensors of one form are sampled at the same places. None for a tensor with no values to read."""
    shard = None if tensor is None else local(tensor)
    if shard is None or type(shard) not in PLAIN_TYPES or shard.is_meta or shard.layout != torch.strided:
        return None
    return (
        (shard.shape, shard.is_contiguous()) if shard.numel() and shard.untyped_storage().nbytes() else None
    )


def _pair_up(copy: Copy, parameters: list[Param]) -> dict[str, Param]:
    """Some of the copy's matrices, each with the trained one whose values are near."""
    by_form: dict[object, list[Param]] = defaultdict(list)
    for param in parameters:
        if (form := _form(param.tensor)) and len(form[0]) > 1:
            by_form[form].append(param)
    keys = [key for key, tensor in copy.items() if _form(tensor) in by_form]
    rivals_by_key = {}
    for key in keys[:: math.ceil(len(keys) / _MOST_PAIRS) or 1]:
        alike = by_form[_form(copy[key])]
        rivals_by_key[key] = [param for param in alike if key.endswith(param.name)] or alike[:_MOST_RIVALS]
    tensors = [t for key, rivals in rivals_by_key.items() for t in (copy[key], *(p.tensor for p in rivals))]
    samples = iter(Samples(tensors, 64).values())
    pairs = {}
    for key, rivals in rivals_by_key.items():
        own, *others = islice(samples, 1 + len(rivals))
        distances = [math.dist(own, other) if len(own) == len(other) else math.inf for other in others]
        nearest = int(np.argmin(distances))
        if distances[nearest] < np.linalg.norm(own):
            pairs[key] = rivals[nearest]
    return pairs


def _weights_in(copy: Copy) -> list[Tensor]:
    """Its tensors without the statistics that a forward pass changes."""
    parameters: list[Tensor] = [tensor for tensor in copy.values() if isinstance(tensor, Parameter)]
    return parameters or [t for key, t in copy.items() if not key.endswith(("running_mean", "running_var"))]


def _writes_to(tensors: list[Tensor]) -> tuple[int, ...]:
    # A write through `.data` counts no version, but moves at least the values that lie near zero.
    versions = (version_of(t) + version_of(local(t)) for t in tensors if not t.is_inference())
    return joint_checksum(fingerprints_of(tensors)), *versions


def _stuck_share(old: Observation, new: Observation, dtype: torch.dtype) -> float | None:
    """Of the values that had a clear way to go all the time, the share that has not moved.

    None if there are too few. Values that are very far behind are left out: they move even in a stall.
    """
    limits = torch.finfo(dtype)
    with np.errstate(all="ignore"):
        spacing = limits.eps * 2 ** np.floor(np.log2(np.maximum(np.abs(old.average), limits.tiny)))
        before, after = (old.weights - old.average) / spacing, (new.weights - old.average) / spacing
        behind = (before * after > 0) & (np.minimum(abs(before), abs(after)) >= 4)
        behind &= np.maximum(abs(before), abs(after)) <= 48
        # Even a fast average rests a few spacings away from weights that have settled.
        is_telling = behind.sum() >= 12 and (behind & (abs(after) >= 12)).sum() >= 4
    return float(np.mean(new.average[behind] == old.average[behind])) if is_telling else None


class AverageHook(Hook):
    checks = (CHECK,)

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._averages: dict[str, _Average] = {}
        self._due = _SEARCH_STEPS[0]

    def on_step_start(self, event: Event, context: Context) -> None:
        steps = context.run.steps
        if steps < self._due:
            return
        run = context.run
        trained = {id(tensor) for optimizer in list(run.optimizers) for tensor in held_by(optimizer)}
        parameters = [
            param
            for root in run.roots
            for param in root.parameters
            if (id(param.tensor) in trained if trained else root.trained) and param.trainable
        ]
        copies = find_copies(self._scope(), trained or {id(param.tensor) for param in parameters})
        self._averages = {path: known for path, known in self._averages.items() if path in copies}
        for path, copy in copies.items():
            if path not in self._averages and (pairs := _pair_up(copy, parameters)):
                self._averages[path] = _Average(pairs, copy[next(iter(pairs))].dtype)
            if path in self._averages:
                self._look(path, copy, context)
        if self._averages:
            self._due = steps + max(4, steps // 4)
        else:
            self._due = next((step for step in _SEARCH_STEPS if step > steps), 2 * steps)
            context.skip("no 16-bit copy of the weights was found among the script's variables")

    def _look(self, path: str, copy: Copy, context: Context) -> None:
        average = self._averages[path]
        own = [copy.get(key) for key in average.pairs]
        weights = [param.tensor for param in average.pairs.values()]
        if not all(_form(a) == _form(b) is not None for a, b in zip(own, weights, strict=True)):
            del self._averages[path]
            return
        values = np.split(np.concatenate(Samples([*own, *weights], _SAMPLE).values()), 2)
        new = Observation(context.run.steps, values[0], values[1], _writes_to(_weights_in(copy)))
        # The window is the later half of the run, since an average may follow closely while it warms up.
        earlier = [seen for seen in average.history if seen.steps <= new.steps // 2]
        average.history = [*earlier[-1:], *average.history[len(earlier) :], new]
        if new.steps - average.history[0].steps >= _SHORTEST_WINDOW:
            self._judge(path, average, context)

    def _judge(self, path: str, average: _Average, context: Context) -> None:
        old, new = average.history[0], average.history[-1]
        unchanged = float(np.mean(old.average == new.average))
        stuck = _stuck_share(old, new, average.dtype)
        if stuck is None and unchanged > 0.5:
            context.skip("the weights have not yet moved far enough from their 16-bit copy to tell")
            return
        context.passed()
        average.finding = None
        if stuck is not None and stuck >= 0.98 and unchanged > 0.5:
            average.finding = _describe(path, average, unchanged, updated=old.writes != new.writes)
            if new.steps - old.steps >= _SURE_WINDOW:
                context.report(average.finding)

    def on_run_end(self, event: Event, context: Context) -> None:
        for average in self._averages.values():
            if average.finding is not None:
                context.report(average.finding)


def _describe(path: str, average: _Average, unchanged: float, updated: bool) -> Finding:
    names = [param.name for param in average.pairs.values()]
    dtype, steps = dtype_name(average.dtype), average.history[-1].steps - average.history[0].steps
    cause = (
        f"It is updated, but the increments are under half the spacing of {dtype} and round away."
        if updated
        else "No update of it was seen. It may be a frozen reference, or an average that starts later."
    )
    kind = "average" if updated else "copy"
    root = next(iter(average.pairs.values())).root
    return STALLED.finding(
        f"`{path}`, a {dtype} {kind} of {listed(names)}, does not follow the weights: "
        f"{unchanged:.0%} of its values stayed the same over {steps:,} steps.\n{cause}",
        severity=Severity.WARNING if updated else Severity.INFO,
        phase="update",
        owner_fqn=path,
        facts={
            "dtype": dtype,
            "unchanged": unchanged,
            "model": root.name,
            "parameters": names,
            "copies": list(average.pairs),
        },
        remediation="keep the average in float32, and cast it only to evaluate or export it.",
    )
