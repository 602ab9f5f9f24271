"""The outcome of a bundle check."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from hyperhooks.bundle.codes import NO_PROVENANCE
from hyperhooks.bundle.file import BadFile
from hyperhooks.findings import Check, Finding, Severity, Status, jsonable
from hyperhooks.phrases import first_few

NOTHING_LOADED = {"network_used": False, "model_deserialized": False}


class Unchecked(Exception):
    """A check cannot run. The message is the reason."""


@dataclass
class BundleReport:
    kind: str | None = None
    """`huggingface` or `geniml`."""
    contract: dict[str, Any] = field(default_factory=NOTHING_LOADED.copy)
    """`network_used` and `model_deserialized`, both false. For geniml also `assembly`, `coordinate_system`
    and the versions."""
    paths: dict[str, str] = field(default_factory=dict)
    """The paths that were given."""
    artifacts: dict[str, Any] = field(default_factory=dict)
    """For geniml, each file's `sha256` and `size_bytes`."""
    checks: list[Check] = field(default_factory=list)
    """As in a run. A check that could not run is `skipped`, with the reason."""
    findings: list[Finding] = field(default_factory=list)
    """As in a run."""
    beyond_reach: tuple[str, ...] = ()
    """What no check of files can settle."""

    @property
    def ok(self) -> bool:
        """Whether no error was found."""
        return not self.errors

    @property
    def errors(self) -> dict[str, int]:
        """A count for each code: of lines for a universe, and otherwise of findings."""
        return _counts(finding for finding in self.findings if finding.severity is Severity.ERROR)

    @property
    def warnings(self) -> dict[str, int]:
        """The same for warnings."""
        always = NO_PROVENANCE.slug  # an info, but geniml's check script counts it among the warnings
        return _counts(
            each for each in self.findings if each.severity is Severity.WARNING or each.code == always
        )

    @property
    def next_checks(self) -> list[str]:
        """What is still unchecked."""
        skipped = [f"{check.name}: {check.reason}" for check in self.checks if check.status is Status.SKIPPED]
        return [*skipped, *self.beyond_reach]

    def check(self, name: str, findings: Iterable[Finding]) -> None:
        """Run one check: a generator of findings, which may raise `Unchecked` or `BadFile`."""
        found, unchecked = [], ""
        try:
            for finding in findings:
                found.append(finding)
        except BadFile as error:
            found.append(error.finding)
        except Unchecked as reason:
            unchecked = str(reason)
        self.findings += found
        if alarms := dict.fromkeys(finding.code for finding in found if finding.is_alarm):
            self.checks.append(Check(name, Status.FAILED, ", ".join(alarms)))
        else:
            self.checks.append(Check(name, Status.SKIPPED if unchecked else Status.PASSED, unchecked))

    def to_json(self) -> dict[str, Any]:
        """What `--json` prints."""
        keys = "ok kind contract paths artifacts checks errors warnings findings next_checks"
        return {key: jsonable(getattr(self, key)) for key in keys.split()}


def _counts(findings: Iterable[Finding]) -> dict[str, int]:
    counts: Counter[str] = Counter()
    for finding in findings:
        counts[finding.code] += finding.facts.get("count", 1)
    return dict(sorted(counts.items()))


def some(items: Iterable[object], count: int | None = None) -> str:
    """The first few of `count` items, for a message."""
    return first_few((str(item)[:200] for item in items), 5, count)
