"""The shapes of pipeline that a sweep tries, and how plans of different shapes compare."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence

from hyperhooks.files import InputError
from hyperhooks.plan.pipeline.result import Plan
from hyperhooks.plan.pipeline.schedules import DUALPIPE_V, Schedule

MAX_SWEEP = 256


def ranked(plans: Sequence[Plan]) -> tuple[Plan, ...]:
    """Those that fit come first. Each ranks by its device time or, with no split, by the memory it needs."""

    def rank(plan: Plan) -> tuple[bool, float]:
        return not plan.fits, plan.smallest_limit or plan.device_time or 0.0

    return tuple(sorted(plans, key=rank))


def sweep_shapes(base: Schedule, lists: Mapping[str, list[int]], layers: int) -> list[Schedule]:
    """Those that the lists make, or without any list, the neighbours of `base`. The quick ones first."""
    if lists:
        axes = {
            name: lists.get(name, [getattr(base, name)]) for name in ("stages", "interleave", "micro_batches")
        }
    else:
        axes = {
            "stages": [max(base.stages // 2, 1), base.stages, base.stages * 2],
            "interleave": [1, 2, 4, base.interleave],
            "micro_batches": [max(base.micro_batches // 2, 1), base.micro_batches, base.micro_batches * 2],
        }
    if base.name == DUALPIPE_V:
        axes["interleave"] = [2]
    counts = [sorted(set(values)) for values in axes.values()]
    if math.prod(map(len, counts)) > MAX_SWEEP:
        raise InputError(f"sweep: the lists make over {MAX_SWEEP} combinations.")
    shapes = [Schedule(base.name, *shape) for shape in itertools.product(*counts)]
    useful = [shape for shape in shapes if lists or shape == base or shape.cells <= layers + 2]
    return sorted(useful, key=lambda shape: shape.cells * shape.micro_batches)
