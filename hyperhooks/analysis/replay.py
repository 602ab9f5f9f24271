"""Runs a saved failing operator again, alone: as it was, and in float64."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from hyperhooks.files import InputError
from hyperhooks.records import Stats
from hyperhooks.store import Run
from hyperhooks.store.artifacts import Artifact

if TYPE_CHECKING:
    from torch import Tensor

    from hyperhooks.analysis.operator_call import OperatorCall

_EVENT = re.compile(r"nan-([0-9]{1,18})")
_MOST_BYTES = 2**31

VERDICTS = {
    "precision": "Precision is at fault: in float64 the same inputs give a finite result.",
    "mathematics": "The mathematics is at fault: these inputs have no finite result in float64 either.",
    "inputs": "Neither precision nor this operator is at fault: it was handed non-finite values.",
    "not-reproduced": "Alone and on this CPU the result is finite, so suspect the run's own kernel.",
    "not-run": "The operator was not run again",
}


@dataclass
class Replay:
    step: int
    rank: int
    event: dict[str, Any]
    """What the finding knew."""
    saved: list[str]
    verdict: str = "not-run"
    reason: str = ""
    call: str | None = None
    inputs: dict[str, Stats] = field(default_factory=dict)
    as_run: list[Stats] = field(default_factory=list)
    float64: list[Stats] = field(default_factory=list)

    @property
    def explanation(self) -> str:
        return VERDICTS[self.verdict] + (f": {self.reason}." if self.reason else "")

    def to_json(self) -> dict[str, Any]:
        known = {key: self.event.get(key) for key in ("code", "owner_fqn", "operator", "source", "cause")}
        results = {key: value for key, value in vars(self).items() if key not in ("event", "reason")}
        return {**known, **results, "explanation": self.explanation}


def saved_events(run: Run) -> list[tuple[int, int]]:
    """The step and rank of each, earliest first."""
    names = ((_EVENT.fullmatch(name), rank) for rank in run.recorded_ranks for name in run.artifacts(rank))
    return sorted((int(match[1]), rank) for match, rank in names if match)


def replay(run: Run, step: int | None = None, rank: int | None = None) -> Replay:
    """The earliest saved event, of this step and rank if they are given. One with an operator comes first."""
    events = saved_events(run)
    chosen = [event for event in events if step in (None, event[0]) and rank in (None, event[1])]
    if not events:
        raise InputError(
            f"{run.path}: no failing operator was saved. One is, when a step goes non-finite "
            "and neither overflow_nums nor overflow_mb is 0."
        )
    if not chosen:
        listed = ", ".join(f"step {step} of rank {rank}" for step, rank in events[:10])
        raise InputError(f"{run.path}: nothing was saved for that step and rank. Saved: {listed}.")
    earliest = [(run.artifact(f"nan-{s}", r), s, r) for s, r in chosen[:64] if s == chosen[0][0]]
    artifact, step, rank = max(earliest, key=lambda found: "call" in found[0].metadata)
    place = f"{run.path}: the artifact 'nan-{step}' of rank {rank}"
    result = Replay(step, rank, _read_event(artifact, place), sorted(artifact.tensors))
    if "call" in artifact.metadata:
        _run(result, artifact, place)
    elif result.event.get("inputs") is not None:
        result.reason = "its inputs were larger than overflow_mb"
    else:
        result.reason = "this event has no single operator, and only its batch was saved"
    return result


def _read_event(artifact: Artifact, place: str) -> dict[str, Any]:
    try:
        event = json.loads(artifact.metadata["event"])
        return {key: event[key] if key == "inputs" else _text(event[key]) for key in event.keys()}  # noqa: SIM118
    except (AttributeError, KeyError, ValueError, RecursionError):
        raise InputError(f"{place} is damaged: it does not describe its event.") from None


def _text(value: Any) -> str | None:
    return value[:1000] if isinstance(value, str) else None


def _run(result: Replay, artifact: Artifact, place: str) -> None:
    from hyperhooks.analysis.operator_call import NotRunnable, OperatorCall
    from hyperhooks.tensors.raw import to_tensor

    room = _MOST_BYTES

    def load(key: str) -> Tensor:
        nonlocal room
        room -= len(artifact.tensors[key].data)
        if room < 0:
            raise ValueError(f"its inputs are over {_MOST_BYTES >> 30} GiB")
        return to_tensor(artifact.tensors[key])

    try:
        call = OperatorCall.decode(artifact.metadata["call"], load)
    except NotRunnable as error:
        raise InputError(f"{place}: {error}.") from None
    result.call = call.name[:200]
    try:
        _judge(result, call)
    except NotRunnable as error:
        result.reason = str(error)


def _judge(result: Replay, call: OperatorCall) -> None:
    from hyperhooks.tensors import tensor_stats
    from hyperhooks.tensors.nested import flatten

    result.inputs = {name: tensor_stats(tensor) for name, tensor in flatten(call.arguments)}
    result.as_run = [tensor_stats(tensor) for tensor in call.run()]
    result.float64 = [tensor_stats(tensor) for tensor in call.in_float64().run()]
    if not _any_bad(result.as_run):
        result.verdict = "not-reproduced"
    elif not _any_bad(result.float64):
        result.verdict = "precision"
    elif result.event.get("cause") in ("data", "weight", "constant", "untraced"):
        result.verdict = "inputs"
    else:
        result.verdict = "mathematics"


def _any_bad(results: list[Stats]) -> bool:
    return any(stats.nan or stats.inf for stats in results)
