"""Precision or mathematics? Runs a failing operator again, alone: as it was, and in float64.

That is done when the NaN happens, so that the record needs no values. Saved values are run again here.
"""

from __future__ import annotations

import json
import re
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from hyperhooks.files import InputError
from hyperhooks.records import Layout, Stats
from hyperhooks.store import Run
from hyperhooks.store.artifacts import Artifact

if TYPE_CHECKING:
    from torch import Tensor

    from hyperhooks.analysis.operator_call import OperatorCall

_EVENT = re.compile(r"nan-([0-9]{1,18})")
_MOST_BYTES = 2**31
NOTE = "nan"
MOST_INPUT_BYTES = 256 * 2**20
"""Of an operator that is tried during a run."""
_HANDED_BAD_VALUES = ("data", "weight", "constant", "untraced")
_IDENTITY = ("code", "owner_fqn", "operator", "source", "cause", "node")
_NUMBERS = ("min", "max", "mean", "norm", "nan", "inf", "zeros")

VERDICTS = {
    "precision": "Precision is at fault: in float64 the same inputs give a finite result.",
    "mathematics": "The mathematics is at fault: these inputs have no finite result in float64 either.",
    "inputs": "Neither precision nor this operator is at fault: it was handed non-finite values.",
    "not-reproduced": "Alone and on this CPU the result is finite, so suspect the run's own kernel.",
    "not-run": "The operator was not run again",
}


@dataclass
class Trial:
    """An operator that was run alone on the CPU, or the reason why it was not."""

    call: str | None = None
    reason: str = ""
    inputs: dict[str, Stats] = field(default_factory=dict)
    as_run: list[Stats] = field(default_factory=list)
    float64: list[Stats] = field(default_factory=list)


@dataclass
class Replay:
    step: int
    rank: int
    event: dict[str, Any]
    """What the finding knew."""
    trial: Trial | None = None
    saved: list[str] = field(default_factory=list)

    @property
    def verdict(self) -> str:
        handed_bad_values = self.event.get("cause") in _HANDED_BAD_VALUES
        if self.trial is None or not self.trial.float64:
            return "inputs" if handed_bad_values else "not-run"
        if not _any_bad(self.trial.as_run):
            return "not-reproduced"
        if not _any_bad(self.trial.float64):
            return "precision"
        return "inputs" if handed_bad_values else "mathematics"

    @property
    def explanation(self) -> str:
        if self.verdict != "not-run":
            return VERDICTS[self.verdict]
        reason = self.trial.reason if self.trial is not None else ""
        return f"{VERDICTS[self.verdict]}: {reason or 'no single operator is known for this event'}."

    def to_note(self) -> dict[str, Any]:
        event = {key: self.event.get(key) for key in _IDENTITY}
        if self.trial is None:
            return {"step": self.step, "event": event}
        trial = {
            **vars(self.trial),
            "inputs": {name: _noted(stats) for name, stats in self.trial.inputs.items()},
            "as_run": list(map(_noted, self.trial.as_run)),
            "float64": list(map(_noted, self.trial.float64)),
        }
        return {"step": self.step, "event": event, "trial": trial}

    def to_json(self) -> dict[str, Any]:
        known = {key: self.event.get(key) for key in _IDENTITY if key != "node"}
        results = {key: value for key, value in vars(self.trial or Trial()).items() if key != "reason"}
        place = {"step": self.step, "rank": self.rank, "saved": self.saved}
        return {**known, **place, **results, "verdict": self.verdict, "explanation": self.explanation}


def try_operator(call: OperatorCall | None) -> Trial:
    from hyperhooks.analysis.operator_call import NotRunnable
    from hyperhooks.tensors import tensor_stats
    from hyperhooks.tensors.nested import flatten

    if call is None:
        return Trial(reason=f"its inputs were over {MOST_INPUT_BYTES >> 20} MB")
    trial, call = Trial(call.name[:200]), call.on_cpu()
    trial.inputs = {name: tensor_stats(tensor) for name, tensor in flatten(call.arguments)}
    try:
        trial.as_run = [tensor_stats(tensor) for tensor in call.run()]
        trial.float64 = [tensor_stats(tensor) for tensor in call.in_float64().run()]
    except NotRunnable as error:
        trial.reason = str(error)
    return trial


def replay(run: Run, step: int | None = None, rank: int | None = None) -> Replay:
    """The earliest event, of this step and rank if they are given. One with a verdict comes first."""
    noted = {
        (event.step, event.rank): event
        for number in run.recorded_ranks
        for event in _noted_events(run, number)
    }
    names = (
        (_EVENT.fullmatch(name), number) for number in run.recorded_ranks for name in run.artifacts(number)
    )
    saved = {(int(match[1]), number) for match, number in names if match}
    events = sorted({*noted, *saved})
    chosen = [event for event in events if step in (None, event[0]) and rank in (None, event[1])]
    if not events:
        raise InputError(
            f"{run.path}: no failing operator was recorded. One is, when a step goes non-finite."
        )
    if not chosen:
        listed = ", ".join(f"step {step} of rank {rank}" for step, rank in events[:10])
        raise InputError(f"{run.path}: nothing was recorded for that step and rank. Recorded: {listed}.")
    first = None
    for event in chosen[:64]:
        result = _from_artifact(run, *event, noted.get(event)) if event in saved else noted[event]
        if result.trial is not None or result.verdict != "not-run":
            return result
        first = first or result
    assert first is not None
    return first


def _noted(stats: Stats) -> dict[str, Any]:
    """Without the sketch, from which a small tensor's values could be worked out."""
    return {name: getattr(stats, name) for name in ("dtype", "shape", "numel", *_NUMBERS)}


def _read_stats(data: dict[str, Any]) -> Stats:
    kinds = (float,) * 4 + (int,) * 3
    numbers: list[Any] = [
        None if data[key] is None else kind(data[key]) for key, kind in zip(_NUMBERS, kinds, strict=True)
    ]
    return Stats(str(data["dtype"]), tuple(map(int, data["shape"])), int(data["numel"]), Layout(), *numbers)


def _read_trial(data: dict[str, Any]) -> Trial:
    inputs = {name: _read_stats(stats) for name, stats in data["inputs"].items()}
    results = (list(map(_read_stats, data[key])) for key in ("as_run", "float64"))
    return Trial(_text(data["call"]), _text(data["reason"]) or "", inputs, *results)


def _noted_events(run: Run, rank: int) -> list[Replay]:
    try:
        return [
            Replay(
                int(item["step"]),
                rank,
                _texts(item["event"]),
                _read_trial(item["trial"]) if "trial" in item else None,
            )
            for item in run.note(NOTE, rank) or ()
        ]
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
        raise InputError(f"{run.path}: the note '{NOTE}' of rank {rank} is damaged.") from None


def _from_artifact(run: Run, step: int, rank: int, noted: Replay | None) -> Replay:
    artifact, place = (
        run.artifact(f"nan-{step}", rank),
        f"{run.path}: the artifact 'nan-{step}' of rank {rank}",
    )
    try:
        event = _texts(json.loads(artifact.metadata["event"]))
    except (AttributeError, KeyError, ValueError, RecursionError):
        raise InputError(f"{place} is damaged: it does not describe its event.") from None
    trial = None if noted is None else noted.trial
    if "call" in artifact.metadata:
        trial = try_operator(_saved_call(artifact, place))
    return Replay(step, rank, event, trial, sorted(artifact.tensors))


def _texts(event: dict[str, Any]) -> dict[str, str | None]:
    return {key: _text(event.get(key)) for key in _IDENTITY}


def _text(value: Any) -> str | None:
    return value[:1000] if isinstance(value, str) else None


def _saved_call(artifact: Artifact, place: str) -> OperatorCall:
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
        return OperatorCall.decode(artifact.metadata["call"], load)
    except NotRunnable as error:
        raise InputError(f"{place}: {error}.") from None


def _any_bad(results: list[Stats]) -> bool:
    return any(stats.nan or stats.inf for stats in results)
