"""Decides whether two ranks' copies of some weights have parted, when, and why."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hyperhooks.events import Param
from hyperhooks.events.ranks import Bond
from hyperhooks.findings import Finding, Severity
from hyperhooks.hooks.naming import count_of
from hyperhooks.hooks.ranks.codes import DRIFT
from hyperhooks.hooks.ranks.data import Pair
from hyperhooks.hooks.ranks.packing import unpack
from hyperhooks.tensors.samples import differ
from hyperhooks.tensors.unwrap import is_distributed

Report = dict[str, Any]
"""The JSON that one rank sends another. `ModelWatch.report` and `Link.send` fill it."""

# Local SGD looks like a fault until its first averaging, so a verdict waits for this many updates.
_PATIENCE = {"bypassed": 16, "no_sync": 128, "unsynchronised": 128}

_CAUSES = {
    "start": (
        "They were never equal: each rank has initialised or loaded them in its own way.",
        "set the same seed on every rank until the model is built, or broadcast rank 0's weights. "
        "Change no weight after wrapping the model.",
    ),
    "bypassed": (
        "Their gradients were never synchronised: the loop calls the model inside DistributedDataParallel, "
        "not the wrapper{where}.",
        "run the training forward through the wrapper, not through `.module` or the unwrapped model.",
    ),
    "no_sync": (
        "Their gradients were not synchronised: the last forward before the update ran under no_sync().",
        "run the forward and backward of each step's last micro-batch outside no_sync().",
    ),
    "unregistered": (
        "Their gradients were never synchronised: they were added or unfrozen after DistributedDataParallel "
        "wrapped the model.",
        "wrap the model again after changing which parameters it trains.",
    ),
    "unsynchronised": (
        "Their gradients differ between the ranks at the update, so they were not synchronised.",
        "put these parameters inside the DistributedDataParallel wrapper, or all-reduce their gradients in "
        "place before the update.",
    ),
    "tensor-gradients": (
        "The tensor-parallel ranks get different gradients for them.",
        "give every rank of the group the same batch and the same dropout seed. Under sequence parallelism, "
        "put these modules in the plan, or sum their gradients over the group.",
    ),
    "settings": (
        "The optimizers differ: {setting} is {values[0]:g} on one rank and {values[1]:g} on the other.",
        "step the scheduler on every rank, and with a metric that has been averaged over the ranks.",
    ),
    "update": (
        "No gradient was seen to differ, so the ranks changed them differently in or after the update.",
        "look for code that only some ranks run, or that uses a rank's own loss or random numbers: "
        "loading a checkpoint or the optimizer's state, skipping an update, editing weights.",
    ),
}


def _differing(mine: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """For each tensor, whether its fingerprints differ."""
    return np.asarray(differ(mine, theirs).any(axis=1))


class DriftJudge:
    def __init__(self, bond: Bond, pair: Pair, parameters: Sequence[Param]) -> None:
        self.bond, self.pair = bond, pair
        self.in_step = False
        """Whether the weights have moved and are all still equal, so that the ranks are replicas."""
        self.compared = False
        self.settled = False
        self._parameters = parameters
        # Read now, since the model may be gone by the last comparison.
        tensors = [param.tensor for param in parameters]
        trained = [param for param in parameters[0].root.parameters if param.trainable] if parameters else []
        self._on_mesh = np.array([tensor is not None and is_distributed(tensor) for tensor in tensors], bool)
        self._is_matrix = np.array([tensor is not None and tensor.dim() > 1 for tensor in tensors], bool)
        self._at_an_end = np.array([param in trained[:1] + trained[-1:] for param in parameters], bool)
        self._start: np.ndarray | None = None
        self._started_apart = np.zeros(len(parameters), bool)
        self._apart = np.zeros(len(parameters), bool)
        self._witnessed: set[int] = set()
        """Of the few parameters that are sampled on every update, those whose samples have differed."""
        self._agreed_step: int | None = None
        self._parted: tuple[int, int, int] | None = None
        """The step and the update at which they parted, and the first parameter that did."""
        self._cause: dict[str, Any] = {}
        self._some_in_step = False

    def add(self, mine: Report, theirs: Report, data_differs: bool) -> Finding | None:
        if self.settled or not self._parameters:
            return None
        rejoined = self._follow_trail(mine, theirs)
        if not rejoined and mine["updates"] == theirs["updates"]:
            rejoined = self._compare_all(mine, theirs)
        if rejoined:
            return self._note_averaging()
        if self._parted is None:
            return None
        if mine["last"] and "cause" not in self._cause:  # it may have come after the last full look
            self._cause |= self._differing_setting(mine, theirs) or mine["lapse"]
        cause = self._cause.get("cause", "update")
        if not mine["last"] and mine["updates"] - self._parted[1] < _PATIENCE.get(cause, 2):
            return None
        self.settled = True
        return self._finding(cause, self._severity(cause, mine, theirs, data_differs))

    def _follow_trail(self, mine: Report, theirs: Report) -> bool:
        """Go through the few weights that were sampled before each update. True if they met again."""
        rows = zip(mine["steps"], unpack(mine["trail"]), unpack(theirs["trail"]), strict=False)
        witnesses = np.array(mine["witnesses"], int)
        witnessed = self._witnessed.intersection(mine["witnesses"])
        for update, (step, own, other) in enumerate(rows, start=mine["updates"] + 1 - len(mine["steps"])):
            apart = differ(own, other)
            if not np.isfinite([own, other]).all():
                self.settled, self._parted = True, None  # a NaN hides any difference
                return False
            if apart.any():
                witnessed.update(witnesses[apart].tolist())
                self._witnessed |= witnessed
                self._part(step, update, witnesses[apart])
            elif witnessed:
                return True
            elif self._parted is None:
                self._agreed_step = step
        return False

    def _part(self, step: int, update: int, indices: np.ndarray) -> None:
        self._apart[indices] = True
        if self._parted is None:
            self._parted = (step if self._agreed_step is None else self._agreed_step, update, int(indices[0]))

    def _compare_all(self, mine: Report, theirs: Report) -> bool:
        weights = unpack(mine["weights"])
        apart = _differing(weights, unpack(theirs["weights"]))
        if self.settled or not np.isfinite(weights).all():
            return False
        if mine["last"]:
            # After training, a rank may load or merge what it likes. And all may load one checkpoint.
            rejoined = self._parted is not None and weights.any() and not apart.any()
            return bool(rejoined) and self._cause.get("cause") != "bypassed"
        self.compared = True
        if self._start is None:
            self._start, self._started_apart = weights, apart
        moved = _differing(weights, self._start)
        self.in_step = bool(moved.any() and not apart.any())
        self._some_in_step = bool((moved & ~apart).any())
        if not apart.any():
            self._read_cause(mine, theirs, np.ones_like(apart))
            return self._parted is not None
        if self._parted is None:  # no witness was among them, so it happened since the last full look
            self._agreed_step = mine["looked"]
        elif self._parted[1] == mine["updates"]:
            self._parted = None  # now with every parameter to choose the first from
        self._part(mine["steps"][-1], mine["updates"], np.flatnonzero(apart))
        self._read_cause(mine, theirs, apart)
        return False

    def _read_cause(self, mine: Report, theirs: Report, suspects: np.ndarray) -> None:
        """The first cause that shows stands, unless the weights have stayed equal in spite of it."""
        if self._parted is not None and self._cause.get("cause", "update") != "update":
            return
        gradients = _differing(unpack(mine["gradients"]), unpack(theirs["gradients"]))
        sync = mine["sync"] or theirs["sync"]
        self._cause = {"gradients_agree": not gradients[suspects].any()}
        if self._started_apart[suspects].any():
            self._cause["cause"] = "start"
        elif setting := self._differing_setting(mine, theirs):
            self._cause |= setting
        elif gradients[suspects].any():
            generic = "tensor-gradients" if self.bond is Bond.TENSOR else "unsynchronised"
            self._cause |= sync if sync and self.bond is Bond.DATA else {"cause": generic}
        elif self._parted is not None and mine["lapse"]:
            self._cause |= mine["lapse"]

    def _differing_setting(self, mine: Report, theirs: Report) -> dict[str, Any]:
        for key, value in mine["settings"].items():
            if not math.isclose(value, other := theirs["settings"].get(key, value), rel_tol=1e-6):
                return {"cause": "settings", "setting": key, "values": sorted([value, other])}
        return {}

    def _note_averaging(self) -> Finding | None:
        if self._cause.get("cause") == "start" or (self._parted and self._parted[1] == 0):
            # Only the start differed, and a broadcast has mended it.
            self._parted, self._cause, self._start = None, {}, None
            self._apart[:] = self._started_apart[:] = False
            self._witnessed.clear()
            return None
        self.settled = True
        return DRIFT.finding(
            f"{self.pair} let their weights part and then make them equal again, as local SGD does.",
            severity=Severity.INFO,
            step=self._parted[0] if self._parted else None,
            why_unsafe="",
            facts={**self.pair.facts, "cause": "periodic-averaging"},
        )

    def _severity(self, cause: str, mine: Report, theirs: Report, data_differs: bool) -> Severity:
        if mine["averages_weights"] and cause != "start":
            return Severity.INFO
        if self.bond is Bond.DATA:
            return Severity.WARNING if cause == "no_sync" and not mine["last"] else Severity.ERROR
        if self.bond is Bond.TENSOR:
            if self._some_in_step and self._are_plain_matrices():
                return Severity.INFO  # experts, or layers that were cut by hand
            return Severity.WARNING if cause == "start" else Severity.ERROR
        # With no wrapper, the ranks may be training models of their own, or parts of one.
        if self._cause.get("gradients_agree") and data_differs and mine["has_gradients"]:
            return Severity.ERROR
        if cause != "unsynchronised" or not (data_differs and mine["has_loss"] and theirs["has_loss"]):
            return Severity.INFO
        if self._some_in_step or self._may_be_experts(mine):
            return Severity.INFO
        splits_data = mine["data"]["shares"] == self.pair.group_size
        meant = splits_data or mine["communicates"] or mine["wrapped"]
        return Severity.WARNING if meant else Severity.INFO

    def _are_plain_matrices(self) -> bool:
        """Whether no mesh declares the parted ones replicas, and they are more than the weights of norms."""
        return not self._on_mesh[self._apart].any() and bool(self._is_matrix[self._apart].any())

    def _may_be_experts(self, mine: Report) -> bool:
        """Experts get their tokens by a collective in the forward pass."""
        if not mine["wrapped"]:
            return bool(mine["exchanges_in_forward"])
        # Wrappers issue collectives too. But experts lie between shared layers, not at the model's ends.
        return not self._at_an_end[self._apart].any()

    def _finding(self, cause: str, severity: Severity) -> Finding:
        assert self._parted is not None
        step, _, index = self._parted
        first = self._parameters[index]
        apart = [param for param, flag in zip(self._parameters, self._apart, strict=True) if flag]
        source = self._cause.get("source")
        reason, advice = _CAUSES[cause]
        group = " of one tensor-parallel group" if self.bond is Bond.TENSOR else ""
        since = "from the start" if cause == "start" else f"since step {step}"
        lines = [
            f"{self.pair}{group} hold different values in {len(apart):,} of {count_of(self._parameters)} "
            f"{since}, first in {first.name}.",
            reason.format(**self._cause, where=f", at {source}" if source else ""),
        ]
        if severity is Severity.INFO:
            lines.append("That is no fault if each rank is meant to have weights of its own.")
        facts = {"cause": cause, "group": self.bond.value, "parameters": [p.name for p in apart[:20]]}
        return DRIFT.finding(
            "\n".join(lines),
            severity=severity,
            step=step,
            phase="update",
            owner_fqn=first.name,
            facts={
                **self.pair.facts,
                **facts,
                "root": first.root.name,
                **({"source": source} if source else {}),
            },
            remediation=advice,
        )
