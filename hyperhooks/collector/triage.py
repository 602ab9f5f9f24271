"""One cause, one finding: applies the user's rules, drops repeats and folds symptoms into their causes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase

from hyperhooks.config import Rule
from hyperhooks.events.model import Root
from hyperhooks.findings import Finding, Severity
from hyperhooks.names import is_under

MOST_PER_CODE = 50


def _applies(rule: Rule, finding: Finding) -> bool:
    if not fnmatchcase(finding.code, rule.code.replace("_", "-")):
        return False
    # `vision.*` is meant to cover a finding about `vision` itself, and `vision` one about its parts.
    return not rule.names or any(
        fnmatchcase(owner, name) or fnmatchcase(owner + ".", name) or is_under(owner, name)
        for owner in (finding.name_in_model, f"{finding.facts.get('root')}.{finding.name_in_model}")
        for name in rule.names
    )


def _are_survived(*findings: Finding) -> bool:
    return all("survived" in finding.facts for finding in findings)


def _gives_way(finding: Finding, other: Finding) -> bool:
    return finding.gives_way and other.is_alarm and other.code != finding.code


def _explains(cause: Finding, symptom: Finding) -> bool:
    if _gives_way(symptom, cause) and cause.code not in symptom.explains:
        return True
    if cause.is_alarm and cause.explains and not symptom.explains and _are_survived(cause, symptom):
        return True  # a skipped update, and the NaN that it was skipped for
    if symptom.code not in cause.explains or cause is symptom or (symptom.is_alarm and not cause.is_alarm):
        return False
    owner = symptom.owner_fqn or ""
    return not cause.explains_under or any(is_under(owner, name) for name in cause.explains_under)


def with_model_name(finding: Finding, roots: Sequence[Root]) -> Finding:
    """Where models run side by side, an owner such as `linear.weight` does not say whose it is."""
    owner = finding.owner_fqn or ""
    holders = [
        root.name for root in roots if owner and root.has_company and root.has_name and _holds(root, owner)
    ]
    name = finding.facts.get("root") or (holders[0] if len(holders) == 1 else None)
    if name not in holders:
        return finding
    return replace(finding, owner_fqn=f"{name}.{owner}", facts={**finding.facts, "root": name})


def _holds(root: Root, name: str) -> bool:
    """A buffer, or a module that was never registered, is known by the module that it belongs to."""
    module, _, attribute = name.rpartition(".")
    return any(
        path == name or (path == module and attribute in dir(found)) for path, found in root.named_modules()
    ) or any(param.name == name for param in root.parameters)


class Triage:
    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = list(rules)
        self._seen: set[tuple[object, ...]] = set()
        self._counts: Counter[tuple[str, Severity]] = Counter()
        self._causes: list[Finding] = []

    def grade(self, finding: Finding) -> Finding | None:
        """The finding as the last rule that applies grades it; None if it is silenced."""
        for rule in reversed(self.rules):
            if _applies(rule, finding):
                return None if rule.severity == "off" else replace(finding, severity=Severity(rule.severity))
        return finding

    def admit(self, findings: Sequence[Finding]) -> list[Finding]:
        """Those of `findings` that are news: no repeat, and no symptom of an earlier one or of each other."""
        fresh = [finding for finding in findings if self._is_new(finding)]
        admitted = []
        for index, finding in enumerate(fresh):
            # Of two findings that explain each other, the first stands.
            rivals = fresh[:index] + [later for later in fresh[index + 1 :] if not _explains(finding, later)]
            is_late = any(_gives_way(finding, earlier) for earlier in self._causes)
            if not (is_late or any(_explains(cause, finding) for cause in self._causes + rivals)):
                admitted.append(finding)
        self._causes += [finding for finding in fresh if finding.explains or finding.is_alarm]
        return admitted

    def _is_new(self, finding: Finding) -> bool:
        kind = (finding.code, finding.severity)
        # What can recur, such as a spike, is an event of its step and not a standing cause.
        event = finding.step if finding.facts.get("recurs") else None
        # A NaN that was only guessed at, or that the run survived, must not hide a later one.
        stage = ("provisional" in finding.facts, "survived" in finding.facts)
        key = (*kind, finding.owner_fqn, str(finding.facts.get("root")), event, stage)
        if key in self._seen or self._counts[kind] >= MOST_PER_CODE:
            return False
        self._seen.add(key)
        self._counts[kind] += 1
        return True
