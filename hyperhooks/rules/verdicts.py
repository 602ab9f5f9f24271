"""What a rule may return or yield. One that gives no alarm, `Skip`, `Blind` or `Wait` has passed."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from hyperhooks.findings import Finding, Severity
from hyperhooks.sampling import spread
from hyperhooks.trace import Model, Op, Parameter, Trace
from hyperhooks.trace.parts import members, parts_of, size_of

_FINDING_FIELDS = ("code", "severity", "step", "why_unsafe", "explains", "gives_way")


class Skip(NamedTuple):
    """The rule does not apply to this run."""

    reason: str


class Blind(NamedTuple):
    """The rule applies, but the record cannot show what it needs."""

    reason: str


@dataclass(frozen=True)
class Wait:
    """The rule needs more of the run. If that never comes, it is blind for this reason."""

    reason: str = "the run was too short to tell"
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


class Found(NamedTuple):
    """A finding whose rule has yet to fill in what `fields` leaves open."""

    fields: dict[str, Any]
    sure: bool


Verdict = Found | Finding | Skip | Blind | Wait | None
Verdicts = Iterator[Verdict]
Facts = dict[str, Any]
"""Further keywords of `found`."""


def found(
    message: str,
    fix: str = "",
    *,
    at: Op | None = None,
    about: Collection[Parameter] = (),
    model: Model | None = None,
    owner: str | None = None,
    sure: bool = True,
    **facts: Any,
) -> Found:
    """A finding of the rule that gives it.

    Its place is an operator (`at`), some parameters (`about`), or an `owner` in a `model`. An owner without a
    model is a field. Unless it is `sure`, it is an info and the check is skipped. The keywords `severity`,
    `step`, `code`, `why_unsafe`, `explains` and `gives_way` replace the rule's. All others are its facts.
    """
    fields = {name: facts.pop(name) for name in _FINDING_FIELDS if name in facts}
    if at is not None:
        facts = {"operator": at.name, "module": at.site.module, "source": at.site.source, **facts}
        owner, model = (at.site.module, at.site.model or model) if owner is None else (owner, model)
    if parts := parts_of(about):
        largest = max(parts, key=lambda part: size_of(part.parameters))
        owner, model = largest.name if owner is None else owner, largest.model
        names = [parameter.name for parameter in spread(members(parts), 20)]
        facts = {"parts": [str(part) for part in parts[:20]], "parameters": names, **facts}
    if model is not None:
        owner, facts["root"] = owner or model.name, model.name
    lines = "\n".join(filter(None, map(str.strip, message.splitlines())))
    fields |= {"message": lines, "owner_fqn": owner, "facts": facts}
    fields |= {"remediation": fix} if fix else {}
    return Found(fields if sure else {**fields, "severity": Severity.INFO}, sure)


def cannot_see(trace: Trace, reason: str) -> Blind | Wait:
    """For a rule that needs operators which this pass lacks."""
    return Blind(trace.hidden or reason) if trace.hidden or trace.traced else Wait(reason, trace=True)


def not_seen(trace: Trace, reason: str) -> Blind | Skip:
    """For a rule whose kind of operator is not in this pass, unless it is in code that cannot be traced."""
    return Blind(trace.hidden) if trace.hidden else Skip(reason)
