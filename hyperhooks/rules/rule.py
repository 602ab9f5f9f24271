"""What a rule is, and what it may yield. One that yields no alarm, `Skip`, `Blind` or `Wait` has passed."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from hyperhooks.findings import Finding, Severity
from hyperhooks.trace import Model, Op, Parameter, Trace

SUBJECTS = {
    "trace": "pass",
    "traces": "pass",
    "lookup": "lookup",
    "eval_trace": "eval_trace",
    "evaluation": "evaluation",
    "loader": "loader",
    "update": "update",
    "model": "model",
    "log": "loop",
}
"""The name of a rule's first argument says when it is run."""
_FURTHER_ARGUMENTS = ("trace", "traces", "log", "final")


class Skip(NamedTuple):
    """The rule does not apply to this run."""

    reason: str


class Blind(NamedTuple):
    """The rule applies, but the record cannot show what it needs."""

    reason: str


@dataclass(frozen=True)
class Wait:
    """The rule needs more of the run. If that never comes, it is blind for this reason."""

    reason: str
    trace: bool = False
    """Trace every operator of the next pass."""
    norms: bool = False
    """Go on recording the norms of gradients."""
    weights: Sequence[Parameter] = ()
    """Read these parameters' values, to tell whether they move."""
    samples: Sequence[Parameter] = ()
    """Sample these parameters around each update."""
    zeros: Sequence[Parameter] = ()
    """Find the operator where these parameters' gradients become zero."""
    gradient_uses: bool = False
    """Follow what the script itself does with the gradients."""
    patient: bool = False
    """Wait for any number of steps, on the cheap rows alone."""


@dataclass(frozen=True)
class Found:
    finding: Finding
    confirm: int = 1
    """It is reported once this many judgements in a row have yielded it."""
    confirm_at_end: int | None = None
    """How many are enough if the run ends first."""


Verdicts = Iterator[Found | Skip | Blind | Wait]


def found(
    message: str,
    fix: str = "",
    *,
    owner: str | None = None,
    model: Model | None = None,
    at: Op | None = None,
    severity: Severity | None = None,
    confirm: int = 1,
    confirm_at_end: int | None = None,
    instead: dict[str, Any] | None = None,
    **facts: Any,
) -> Found:
    """A finding of the rule that yields it.

    `owner` is a module or parameter of `model`, or a field if there is no model. `at` gives both, and the
    source line. `instead` replaces other fields of the `Finding`. All further keywords are its facts.
    """
    if at is not None:
        facts = {"operator": at.name, "source": at.site.source, **facts}
        if owner is None:
            owner, model = at.site.module, at.site.model or model
    if model is not None:
        owner, facts["root"] = owner or model.name, model.name
    finding = Finding("", Severity.INFO, message.strip(), owner_fqn=owner, facts=facts, remediation=fix)
    return _Draft(
        finding, confirm, confirm_at_end, {**({"severity": severity} if severity else {}), **(instead or {})}
    )


@dataclass(frozen=True)
class _Draft(Found):
    """Its rule has yet to fill in the code, and whatever `overrides` leaves open."""

    overrides: dict[str, Any] = field(default_factory=dict)


def cannot_see(trace: Trace, reason: str) -> Blind | Wait:
    """For a rule that needs operators which this pass lacks."""
    return Wait(reason, trace=True) if not (trace.hidden or trace.traced) else Blind(trace.hidden or reason)


@dataclass(frozen=True, eq=False)
class Rule:
    function: Callable[..., Verdicts]
    arguments: tuple[str, ...]
    code: str
    severity: Severity
    why: str
    check: str
    phase: str | None
    explains: tuple[str, ...]
    needs: str

    @property
    def subject(self) -> str:
        return SUBJECTS[self.arguments[0]]

    @property
    def explanation(self) -> str:
        return inspect.getdoc(self.function) or ""

    def __call__(self, *args: Any, **kwargs: Any) -> list[Found | Skip | Blind | Wait]:
        return [
            self._complete(item) if isinstance(item, _Draft) else item
            for item in self.function(*args, **kwargs)
        ]

    def _complete(self, draft: _Draft) -> Found:
        own = {"code": self.code, "severity": self.severity, "why_unsafe": self.why, "phase": self.phase}
        finding = replace(draft.finding, **{**own, "explains": self.explains, **draft.overrides})
        return Found(finding, draft.confirm, draft.confirm_at_end)


def rule(
    code: str,
    severity: Severity | str,
    why: str = "",
    *,
    check: str | None = None,
    phase: str | None = None,
    explains: Collection[str] = (),
    needs: Literal["ops", "gradients", "norms", "nothing"] | None = None,
) -> Callable[[Callable[..., Verdicts]], Rule]:
    """Makes a rule of a generator function, whose docstring is its explanation.

    `why` ends the sentence "Why it matters:". `explains` lists codes that are mere symptoms of this one.

    With `needs="ops"`, the default for a rule over traces, it sees traced passes only, and is blind in place
    of passing where operators are hidden. With `gradients`, it is blind where a framework hides them. With
    `norms`, it also sees only updates that have the norms of their gradients.
    """

    def make(function: Callable[..., Verdicts]) -> Rule:
        arguments = tuple(inspect.signature(function).parameters)
        if not arguments or arguments[0] not in SUBJECTS or not set(arguments[1:]) <= set(_FURTHER_ARGUMENTS):
            raise TypeError(
                f"the rule {function.__name__} must take one of {', '.join(SUBJECTS)} as its first argument, "
                f"and then only {', '.join(_FURTHER_ARGUMENTS)}."
            )
        need = needs or ("ops" if SUBJECTS[arguments[0]] == "pass" else "nothing")
        return Rule(
            function, arguments, code, Severity(severity), why, check or code, phase, tuple(explains), need
        )

    return make
