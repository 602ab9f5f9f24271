"""Weights that are evaluated or saved after the last update, but are still those from before training."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

from hyperhooks.collector.context import Context
from hyperhooks.events import BeforeUpdate, Event, Hook, Mode, Param, Root, RootCall
from hyperhooks.events.source import source_line
from hyperhooks.events.state import StateSaved
from hyperhooks.findings import Code, Finding, Severity
from hyperhooks.sampling import spread
from hyperhooks.tensors.samples import Samples
from hyperhooks.trace.parts import at

CHECK = "untrained-weights-used"
UNTRAINED = Code(
    CHECK,
    Severity.WARNING,
    "what is scored or shipped is the model as it was before training.",
    explains=("trained-but-not-saved",),
)
_WITNESSES, _SAMPLE = 3, 64
_FEWEST_UPDATES, _UPDATES_OF_A_SLOW_AVERAGE = 16, 128
_MOST_ENTRIES, _MOST_USES = 32, 16
_NEAR = 0.05
"""Weights count as untrained up to this share of the distance that training has moved them."""


class _Use(NamedTuple):
    """Some tensors, each of which may be a witness or a copy of it, were evaluated or saved."""

    verb: str
    source: str | None
    names: list[str]
    witnesses: list[int]
    samples: Samples
    own: Samples
    """The trained model's weights at that time."""


@dataclass
class _Training:
    witnesses: list[Param]
    """The few matrices that are sampled."""
    start: Samples
    moved: Samples | None = None
    updates: int = 0
    uses: dict[object, _Use] = field(default_factory=dict)
    """Those since the latest update."""

    def sample(self) -> Samples:
        return Samples([param.tensor for param in self.witnesses], _SAMPLE)


class UntrainedHook(Hook):
    """Samples stay on their device until the run ends."""

    checks = (CHECK,)
    modes = (Mode.TRAIN, Mode.EVAL)

    def __init__(self) -> None:
        self._trainings: dict[Root, _Training] = {}
        self._calls: Counter[Root] = Counter()
        """Evaluation calls since the latest update."""
        self._steps_called: WeakKeyDictionary[Root, int] = WeakKeyDictionary()

    def on_before_update(self, event: BeforeUpdate, context: Context) -> None:
        self._calls.clear()
        if not event.parameters:
            return
        root = event.parameters[0].root
        for other in self._trainings.values():
            other.uses.pop(root, None)  # a model with the same seed was scored before its own training
        if (training := self._trainings.get(root)) is None:
            fed = [p for p in event.parameters if p.root is root and p.gradient is not None]
            witnesses = spread([p for p in fed if p.tensor is not None and p.tensor.dim() > 1], _WITNESSES)
            training = _Training(witnesses, Samples([param.tensor for param in witnesses], _SAMPLE))
            self._trainings = dict([*self._trainings.items(), (root, training)][-4:])
        if training.updates >= _FEWEST_UPDATES and training.updates.bit_count() == 1:
            training.moved = training.sample()
        training.updates += 1
        training.uses.clear()

    def on_root_call(self, event: RootCall, context: Context) -> None:
        if event.mode is Mode.TRAIN:
            return
        root = event.call.root
        self._calls[root] += 1
        self._steps_called[root] = self._steps_called.get(root, 0) + (self._calls[root] == 1)
        # A teacher, a reference or an actor runs in most steps. Weights may be swapped between calls.
        if self._steps_called[root] > 2 + context.run.steps / 4 or self._calls[root].bit_count() > 1:
            return
        for training in self._trainings.values():
            tensors = [(param.name, param.tensor) for param in root.parameters] if training.moved else []
            self._note(training, root, "evaluated", source_line(own_code=True), tensors, by_name=True)

    def on_state_saved(self, event: StateSaved, context: Context) -> None:
        for training in self._trainings.values():
            tensors = [(e.key, e.tensor) for e in event.contents().weights] if training.moved else []
            self._note(training, event.path, "saved", event.source, tensors, by_name=False)

    def _note(
        self,
        training: _Training,
        holder: object,
        verb: str,
        source: str | None,
        tensors: list[tuple[str, Tensor | None]],
        by_name: bool,
    ) -> None:
        found: list[tuple[str, int, Tensor]] = []
        for number, witness in enumerate(training.witnesses):
            shape = getattr(witness.tensor, "shape", None)
            alike = [(name, number, t) for name, t in tensors if t is not None and t.shape == shape]
            named = [item for item in alike if item[0].endswith(witness.name)]
            found += named[:_MOST_ENTRIES] if by_name or len(alike) > _MOST_ENTRIES else alike
        if found and (holder in training.uses or len(training.uses) < _MOST_USES):
            names, numbers, values = map(list, zip(*found, strict=True))
            own = training.sample()
            training.uses[holder] = _Use(verb, source, names, numbers, Samples(values, _SAMPLE), own)

    def on_run_end(self, event: Event, context: Context) -> None:
        context.skip("no trained model was evaluated or saved after its last update")
        for root, training in self._trainings.items():
            if training.uses and training.moved is not None:
                context.passed()
                if finding := _judge(root, training, training.moved):
                    context.report(finding)


def _shares(samples: Samples, numbers: list[int], start: list[np.ndarray], way: list[float]) -> list[float]:
    """How much of training's way each tensor has gone. NaN where that cannot be told."""
    return [
        math.dist(values, start[n]) / way[n] if len(values) == len(start[n]) and way[n] > 0 else math.nan
        for values, n in zip(samples.values(), numbers, strict=True)
    ]


def _holds_trained(use: _Use) -> bool:
    """Whether the trained weights are among its tensors, if only to 16 bits."""
    own = use.own.values()
    return any(
        len(values) == len(own[number]) and np.allclose(values, own[number], rtol=0.01, atol=0)
        for values, number in zip(use.samples.values(), use.witnesses, strict=True)
    )


def _judge(root: Root, training: _Training, moved: Samples) -> Finding | None:
    start = training.start.values()
    way = [math.dist(a, b) if len(a) == len(b) else 0 for a, b in zip(start, moved.values(), strict=True)]
    # A tensor of zeros, as half of an adapter is at first, is a copy of any other.
    way = [length if values.any() else 0 for length, values in zip(way, start, strict=True)]
    telling = {number for number, length in enumerate(way) if length > 0}
    near = _NEAR if training.updates >= _UPDATES_OF_A_SLOW_AVERAGE else 1e-6
    stale: list[tuple[_Use, str, float, bool]] = []
    fresh_verbs, copies = set(), []
    for use in training.uses.values():
        shares = _shares(use.samples, use.witnesses, start, way)
        rows = list(zip(use.names, use.witnesses, shares, strict=True))
        old = [row for row in rows if row[2] <= near]
        own = _shares(use.own, list(range(len(start))), start, way)
        is_own = bool(telling) and all(own[number] <= near for number in telling)
        if telling and {number for _, number, _ in old} == telling:
            stale.append((use, old[0][0], max(share for *_, share in old), is_own))
            copies += [old[0][0]] if use.verb == "saved" and not is_own else []
        if _holds_trained(use) and not is_own:
            fresh_verbs.add(use.verb)
    if not stale:
        return None
    use, name, share, is_own = max(stale, key=lambda item: (item[3], item[0].verb not in fresh_verbs))
    state = "exactly those" if not share else f"only {share:.1%} of the way from those"
    lines = [
        f"The weights that are {use.verb}{at(use.source)} are {state} that {root.name} had before its "
        f"{training.updates:,} updates. One of them is `{name}`."
    ]
    if is_own:
        lines.append("They have been copied over the trained ones.")
    if is_own and copies:
        lines.append(f"A checkpoint has the same values as `{copies[0]}`, which never followed training.")
    if not (sure := is_own or use.verb not in fresh_verbs):
        lines.append(f"The trained weights are {use.verb} too, so this copy may be a reference.")
    return UNTRAINED.finding(
        "\n".join(lines),
        severity=Severity.WARNING if sure else Severity.INFO,
        phase="save" if use.verb == "saved" else "evaluation",
        owner_fqn=copies[0] if copies else root.name,
        facts={"source": use.source, "share": share, "model": root.name},
        remediation="if this is an average of the weights (EMA), update it after every step, with a "
        "decay that suits the length of the run. If it is the best state so far, see that it is replaced.",
    )
