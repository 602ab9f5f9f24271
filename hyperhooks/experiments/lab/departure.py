"""Finds the call at which Dynamo's graph first computes something else than the eager code.

The graph is run with no backend, so each of its operators shows. The two runs need not make the same calls,
so their results are matched by value.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from hyperhooks._torch.modes import PassiveMode
from hyperhooks._torch.tracing import never_compiled
from hyperhooks.experiments.lab.graph import MOVES, Op, Value
from hyperhooks.experiments.lab.laboratory import Conditions, Lab
from hyperhooks.experiments.lab.numbers import sample
from hyperhooks.experiments.lab.tape import Tape
from hyperhooks.tensors.nested import flatten
from hyperhooks.tensors.unwrap import readable, unobserved


def first_departure(lab: Lab, tape: Tape, training: bool, tolerance: float) -> Op | None:
    """None if the graph computes all that the eager code does, or cannot be run in this way."""
    results = _Results()
    try:
        with results.on():
            lab.run(tape, Conditions(training, traced=False, compiled=True, backend="eager"), gradients=[])
        eager = lab.run(tape, Conditions(training), gradients=[], note=_summary)
    except Exception:  # the difference itself stands, with or without its line
        return None
    # A result that the graph has too clears all that led to it.
    departures: dict[Value, Op | None] = {}
    for value in eager.path:
        op, summary = value.op, eager.notes.get(value.key)
        inherited = min(
            filter(None, map(departures.get, value.inputs)), key=lambda op: op.number, default=None
        )
        # A write to a slice, or a kernel of the user's, is no operator's result.
        if op is None or summary is None or op.custom or op.name in MOVES or op.name == "setitem":
            departures[value] = inherited
        elif not results.include(summary, tolerance):
            departures[value] = inherited or op
    return next(filter(None, reversed(departures.values())), None)


def _summary(tensor: Tensor) -> Tensor | None:
    """The huge numbers of masks are cut down, or they would hide the rest."""
    with unobserved():
        values = readable(tensor) if tensor.layout is torch.strided else None
        return None if values is None else sample(values, 256).nan_to_num().clamp(-1e4, 1e4)


class _Results(PassiveMode):
    """A summary of every operator's result."""

    def __init__(self) -> None:
        super().__init__()
        self._by_length: dict[int, list[Tensor]] = defaultdict(list)

    @never_compiled
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for _, tensor in flatten(result):
            if (summary := _summary(tensor)) is not None:
                self._by_length[len(summary)].append(summary)
        return result

    def include(self, summary: Tensor, tolerance: float) -> bool:
        if not (others := self._by_length[len(summary)]):
            return False
        return bool((torch.stack(others) - summary).norm(dim=1).min() <= tolerance * summary.norm())
