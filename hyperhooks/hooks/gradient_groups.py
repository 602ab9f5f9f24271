"""A group of parameters, the verdict on its gradients, and the words for each way in which it can fail."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from enum import Enum

from hyperhooks.events import Param, RunState
from hyperhooks.files import nearest
from hyperhooks.findings import Code, Finding, Severity
from hyperhooks.hooks.naming import count_of
from hyperhooks.names import common_module

NO_MATCH = Code("pattern-matches-nothing", Severity.ERROR, "the part that you meant to watch is not watched.")
ALL_FROZEN = Code("group-frozen", Severity.ERROR, "this part stays as it is while the loss still falls.")
NO_GRADIENT = Code("no-gradient", Severity.ERROR, "this part stays as it is while the loss still falls.")
ALL_ZERO = Code("zero-gradient", Severity.WARNING, "a gradient of zero teaches this part nothing.")


class Outcome(str, Enum):
    NOT_CHECKED = "not-checked"
    NO_MATCH = "no-match"
    FROZEN = "frozen"
    NO_GRADIENT = "no-gradient"
    ALL_ZERO = "all-zero"
    NON_FINITE = "non-finite"
    OK = "ok"


@dataclass(frozen=True)
class Verdict:
    """What a group's latest gradients were like. It is true only for a group that passes."""

    outcome: Outcome = Outcome.NOT_CHECKED
    parameters: int = 0
    """Trainable ones."""
    gradients: int = 0
    norm: float | None = None

    @property
    def passed(self) -> bool:
        return self.outcome in (Outcome.OK, Outcome.ALL_ZERO)

    def __bool__(self) -> bool:
        return self.passed

    @classmethod
    def of(cls, parameters: int, norms: list[float]) -> Verdict:
        if not norms:
            return cls(Outcome.NO_GRADIENT, parameters)
        norm = math.hypot(*norms)
        outcome = Outcome.OK if norm else Outcome.ALL_ZERO
        return cls(outcome if math.isfinite(norm) else Outcome.NON_FINITE, parameters, len(norms), norm)


@dataclass
class Group:
    pattern: str
    is_modality: bool = False
    members: list[Param] = field(default_factory=list)
    verdict: Verdict = Verdict()
    proven: bool = False
    """It has had a gradient that is not zero."""
    zero_updates: int = 0
    idle_steps: int = 0
    """Steps in which it did not run though the batch lacked nothing."""
    ran: bool = False
    due: dict[Param, float | None] = field(default_factory=dict)

    @property
    def check(self) -> str:
        return f"gradients:{self.pattern}"


def _finding(code: Code, group: Group, message: str, remediation: str, **details: object) -> Finding:
    facts = {"pattern": group.pattern, "parameters": [param.name for param in group.members[:20]]}
    if len({param.root for param in group.members}) == 1:
        facts["root"] = group.members[0].root.name
    owner = common_module(param.name for param in group.members) or group.pattern
    return code.finding(
        message,
        phase="backward",
        owner_fqn=owner,
        facts=facts,
        remediation=remediation,
        related_config=["gradients"],
        **details,
    )


def no_match(group: Group, run: RunState) -> Finding:
    names = [name for root in run.roots for param in root.parameters for name in param.names]
    modules = {name.rsplit(".", depth)[0] for name in names for depth in range(1, name.count(".") + 1)}
    stem = group.pattern.strip("*.")
    inside = sorted((m for m in modules if m == stem or m.endswith("." + stem)), key=len)[:3]
    similar = [f"{m}.*" for m in inside] or nearest(group.pattern, [*(f"{m}.*" for m in modules), *names], 3)
    parts = list(dict.fromkeys(f"{param.part}.*" for root in run.roots for param in root.parameters))
    advice = f"did you mean {' or '.join(similar)}?" if similar else f"choose from {', '.join(parts[:10])}."
    message = f"No parameter's name matches {group.pattern}. Patterns are case-sensitive."
    return _finding(NO_MATCH, group, message, advice)


def frozen(group: Group) -> Finding:
    message = f"{group.pattern} matches {count_of(group.members)}, all frozen."
    return _finding(ALL_FROZEN, group, message, "set requires_grad on them, or drop the pattern.")


def no_gradient(group: Group) -> Finding:
    lead = "ran" if group.ran else "had its input"
    message = f"{group.pattern} ({count_of(group.members)}) {lead}, but no gradient reached it."
    fix = "look for a detach or no_grad between it and the loss, or for an output that is never used."
    return _finding(NO_GRADIENT, group, message, fix)


def never_ran(group: Group) -> Finding:
    message = f"{group.pattern} ({count_of(group.members)}) got no gradient, and was never seen to run."
    fix = "call it in the model's forward, or freeze it."
    return _finding(NO_GRADIENT, group, message, fix, severity=Severity.WARNING)


def all_zero(group: Group, severity: Severity) -> Finding:
    message = f"Every gradient of {group.pattern} ({count_of(group.members)}) has been exactly zero."
    fix = "look for a gate, mask or loss weight of zero between it and the loss."
    return _finding(ALL_ZERO, group, message, fix, severity=severity)
