"""What is wrong, and where: the verdict, the vital signs, the findings and the checks."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import NamedTuple

from hyperhooks.analysis.progress import ranks_of
from hyperhooks.analysis.vitals import main_curves
from hyperhooks.findings import Check, Finding, Severity, jsonable
from hyperhooks.report.html.cells import short
from hyperhooks.report.html.figures import figures
from hyperhooks.report.overview import damage_lines, gravest_first, position_lines, rank_list, state_line
from hyperhooks.report.summary import Summary
from hyperhooks.store import Run

_MOST_FINDINGS = 300
_LONGEST_TEXT = 3_000


class Card(NamedTuple):
    anchor: str
    finding: Finding

    @property
    def place(self) -> str:
        finding, ranks = self.finding, ranks_of(self.finding)
        place = [] if finding.step is None else [f"step {finding.step:,}"]
        if ranks[1:] or finding.rank:
            place.append(rank_list(ranks) if ranks[1:] else f"rank {finding.rank}")
        return ", ".join(place)

    @property
    def facts(self) -> list[tuple[str, str]]:
        facts = {**self.finding.facts, "config keys": ", ".join(self.finding.related_config)}
        return [
            (short(name), short(value if isinstance(value, str) else json.dumps(jsonable(value)), 300))
            for name, value in list(facts.items())[:20]
            if value != ""
        ]

    def text(self, field: str) -> str:
        return short(getattr(self.finding, field) or "", _LONGEST_TEXT)


class FirstScreen:
    def __init__(self, run: Run) -> None:
        self.name = run.path.absolute().name
        self.state = state_line(run)
        summary = Summary.of_run(run)
        self.verdict = short(summary.headline(), 600)
        self.lapses = [short(line, 600) for line in summary.lapse_lines()]
        self.signs = [(title, short(text, 600)) for title, text in summary.signs()]
        self.figures = figures([main_curves(run)])
        self.positions = position_lines(run)
        self.damage = damage_lines(run)
        ordered = gravest_first(run.findings)
        self.cards = [Card(f"finding-{index}", finding) for index, finding in enumerate(ordered)]
        self.groups = self._by_code()
        self.left_out = len(self.cards) - sum(map(len, self.groups))
        self.checks = {
            outcome: _by_reason(check for check in run.checks if _outcome(check) == outcome)
            for outcome in ("failed", "blind", "skipped", "passed")
        }
        is_clean = run.status == "finished" and self.checks["passed"] and not self.positions
        alarms = [finding for finding in ordered if finding.is_alarm]
        if alarms:
            self.tone = alarms[0].severity.value
        elif self.lapses:
            self.tone = "warning"
        else:
            self.tone = "passed" if is_clean else "info"

    def _by_code(self) -> list[list[Card]]:
        """One code that recurs cannot crowd out the others."""
        groups: dict[tuple[Severity, str], list[Card]] = {}
        for card in self.cards:
            groups.setdefault((card.finding.severity, card.finding.code), []).append(card)
        each = max(1, _MOST_FINDINGS // max(1, len(groups)))
        return [cards[:each] for cards in groups.values()][:_MOST_FINDINGS]


def _outcome(check: Check) -> str:
    return "blind" if check.blind else check.status.value


def _by_reason(checks: Iterable[Check]) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for check in checks:
        names.setdefault(short(check.reason, 600), []).append(short(check.name))
    return names
