"""Which checks passed, failed or could not run."""

from __future__ import annotations

from collections.abc import Iterable

from hyperhooks.findings import Check, Finding, Status

# A later word on a check replaces the earlier one only if it weighs as much or more.
_UNDECIDED, _SKIPPED, _BLIND, _PASSED, _SILENCED, _ABANDONED, _FAILED = range(7)


class Checks:
    def __init__(self) -> None:
        self._entries: dict[str, tuple[int, Check]] = {}
        self._withdrawn: dict[str, str] = {}
        self.changed = False

    def declare(self, names: Iterable[str]) -> None:
        for name in names:
            self._set(_UNDECIDED, name, Status.SKIPPED, "the run did nothing that this check looks at")

    def passed(self, name: str) -> None:
        self._set(_PASSED, name, Status.PASSED, "")

    def skip(self, name: str, reason: str) -> None:
        self._set(_SKIPPED, name, Status.SKIPPED, reason)

    def blind(self, name: str, reason: str) -> None:
        self._set(_BLIND, name, Status.SKIPPED, reason)

    def withdraw(self, name: str, reason: str) -> None:
        """It has missed a part of the run, so no pass of it counts, earlier or later."""
        self.changed |= name not in self._withdrawn
        self._withdrawn.setdefault(name, reason)

    def abandon(self, name: str, reason: str) -> None:
        """The check broke off, so what it passed before no longer vouches for the run."""
        self._set(_ABANDONED, name, Status.SKIPPED, reason)

    def abandon_all(self, reason: str) -> None:
        for name in list(self._entries):
            self.abandon(name, reason)

    def note_alarm(self, name: str, finding: Finding, graded: Finding | None) -> None:
        if graded is None or not graded.is_alarm:
            self._set(_SILENCED, name, Status.SKIPPED, f"the config silences its finding {finding.code}")
        elif self._entries.get(name, (_UNDECIDED,))[0] != _FAILED:
            self._set(_FAILED, name, Status.FAILED, finding.message.partition("\n")[0])

    def _set(self, weight: int, name: str, status: Status, reason: str) -> None:
        entry = self._entries.get(name)
        if entry is None or weight > entry[0] or (weight == entry[0] and reason != entry[1].reason):
            self._entries[name] = (weight, Check(name, status, reason, blind=weight in (_BLIND, _ABANDONED)))
            self.changed = True

    def results(self) -> list[Check]:
        return [
            Check(name, Status.SKIPPED, self._withdrawn[name], blind=True)
            if weight == _PASSED and name in self._withdrawn
            else check
            for name, (weight, check) in list(self._entries.items())
        ]
