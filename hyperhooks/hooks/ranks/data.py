"""Compares what two data-parallel ranks train on."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from hyperhooks.findings import Finding, Severity
from hyperhooks.hooks.ranks.codes import OVERLAP, SAME_DATA
from hyperhooks.hooks.ranks.inputs import StepData
from hyperhooks.hooks.ranks.packing import unpack

WINDOW = 8
"""How many steps in a row have to be equal."""
_FEWEST_SHARED = 8
Streak = deque[tuple[StepData, StepData]]


@dataclass(frozen=True)
class Pair:
    """Two ranks of a data-parallel group."""

    ranks: tuple[int, int]
    group_size: int
    share_another_group: bool

    def __str__(self) -> str:
        return f"Ranks {min(self.ranks)} and {max(self.ranks)}"

    @property
    def facts(self) -> dict[str, Any]:
        return {"compared": sorted(self.ranks)}


class DataJudge:
    def __init__(self, pair: Pair) -> None:
        self.pair = pair
        self.differs = False
        """Whether the two ranks have been seen to get different inputs."""
        self._streaks: dict[str, Streak] = {field: deque(maxlen=4 * WINDOW) for field in ("inputs", "batch")}
        self._broken: set[str] = set()

    def add(self, mine: list[list[Any]], theirs: list[list[Any]]) -> None:
        for own, other in zip(map(StepData._make, mine), map(StepData._make, theirs), strict=False):
            for field, streak in self._streaks.items():
                checksums = {getattr(own, field), getattr(other, field)}
                if len(checksums) > 1:
                    streak.clear()
                    self._broken.add(field)
                elif checksums != {None}:
                    streak.append((own, other))
        self.differs = "inputs" in self._broken

    def same_data(self, last: bool) -> Finding | None:
        for field, streak in self._streaks.items():
            throughout = field not in self._broken and len(streak) > 1
            same_losses = all(own.loss == other.loss for own, other in streak)
            if len({getattr(own, field) for own, _ in streak}) > 1:
                proven = len(streak) >= WINDOW or (last and throughout)
            else:  # one input for ever, as with a whole graph. The targets may still differ.
                proven = same_losses and throughout and (last or len(streak) >= 2 * WINDOW)
            if proven:
                # Equal inputs give different losses through dropout, or because the ranks share the work.
                own_draws = sum(own.random_state != other.random_state for own, other in streak)
                by_chance = 2 * own_draws > len(streak)
                divided = self.pair.share_another_group or (field == "inputs" and not by_chance)
                return self._same_data_finding(streak[0][0].step, divided and not same_losses)
        return None

    def _same_data_finding(self, step: int, may_be_meant: bool) -> Finding:
        message = f"{self.pair} average their gradients, but have had the same batches since step {step}."
        details: dict[str, Any] = {}
        if may_be_meant:
            message += "\nTheir losses differ, so each may be taking its own part, as in context parallelism."
            details = {"severity": Severity.INFO}
        return SAME_DATA.finding(
            message,
            step=step,
            phase="data",
            facts=self.pair.facts,
            remediation="give the loader a DistributedSampler, split a streamed dataset by rank, "
            "or add the rank to the seed that draws the batches.",
            **details,
        )

    def samplers(self, mine: dict[str, Any], theirs: dict[str, Any]) -> Finding | None:
        """What the settings of two DistributedSamplers prove, however large the data."""
        own, other = mine.get("sampler"), theirs.get("sampler")
        if not (own and other) or any(own[key] != other[key] for key in ("total_size", "batch", "batches")):
            return None
        if not mine["shares"] == theirs["shares"] == self.pair.group_size:
            return None
        if self.pair.ranks[0] > self.pair.ranks[1]:
            own, other = other, own
        orders = [one["shuffle"] and ((one["seed"] or 0) + one["epoch"],) for one in (own, other)]
        place = {"phase": "data", "owner_fqn": "DistributedSampler", "facts": self.pair.facts}
        if orders[0] != orders[1]:
            key = next(key for key in ("shuffle", "seed", "epoch") if own[key] != other[key])
            advice = "call set_epoch with the same number" if key == "epoch" else f"pass the same `{key}`"
            return OVERLAP.finding(
                f"{self.pair} cut their shares from different orders of the data: "
                f"the DistributedSampler's {key} is {own[key]} on one and {other[key]} on the other.",
                remediation=f"{advice} on every rank. The sampler splits one shared order.",
                **place,
            )
        if own["rank"] == other["rank"]:
            return SAME_DATA.finding(
                f"{self.pair} both gave their DistributedSampler rank={own['rank']}, "
                "so they draw the same examples.",
                remediation="pass the rank within the data-parallel group, not the local rank.",
                **place,
            )
        return None

    def overlap(self, mine: dict[str, Any], theirs: dict[str, Any]) -> Finding | None:
        """What the examples of the first pass show."""
        if "rows" not in mine or "rows" not in theirs:
            return None
        if "sampler" in mine and "sampler" in theirs and mine["shares"] == self.pair.group_size:
            return None  # their settings prove the split, so equal examples are the dataset's own
        rows = [unpack(side["rows"]) for side in (mine, theirs)]
        # Samplers fill up their last batch with examples from the start.
        unpadded = [
            all_rows[: -side["last_rows"] or None]
            for all_rows, side in zip(rows, (mine, theirs), strict=True)
        ]
        shared = len(np.intersect1d(unpadded[0], unpadded[1]))
        # Data with duplicates, or draws with replacement, repeat as often within a rank as across two.
        repeats = sum(len(part) - len(np.unique(part)) for part in rows)
        size = min(map(len, rows))
        if shared < max(_FEWEST_SHARED, size / 20, 5 * repeats) or np.array_equal(
            rows[0][:size], rows[1][:size]
        ):
            return None
        share = len(np.intersect1d(rows[0], rows[1])) / size
        complete = mine["complete"] and theirs["complete"]
        message = f"{self.pair} both trained on {share:.0%} of the same examples in their first pass."
        details = {"phase": "data", "facts": {**self.pair.facts, "share": share}}
        if mine["shares"] == self.pair.group_size or (complete and share < 0.9 and not mine["independent"]):
            return OVERLAP.finding(
                message,
                remediation="shuffle with the same seed on every rank, and only then take each rank's part.",
                **details,
            )
        if complete and share >= 0.9:
            return OVERLAP.finding(
                f"{message}\nEach goes through all the data in an order of its own.",
                severity=Severity.INFO,
                why_unsafe="an epoch shows each example once to every rank.",
                remediation="if that is not meant, give the loader a DistributedSampler.",
                **details,
            )
        return None
