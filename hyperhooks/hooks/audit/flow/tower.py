"""The verdict on trainable parts that never ran."""

from __future__ import annotations

from collections.abc import Sequence

from hyperhooks.events import Param
from hyperhooks.findings import Code, Finding, Severity
from hyperhooks.hooks.audit.flow.evidence import Evidence
from hyperhooks.hooks.audit.parts import about, describe, listed, parts_of

TOWER_NEVER_RUNS = Code(
    "tower-never-runs", Severity.WARNING, "the model learns without this input, and the tower stays as it is."
)


def judge(suspects: Sequence[Param], evidence: Evidence) -> list[Finding]:
    idle = [param for param in suspects if param in evidence.traced and param not in evidence.ran]
    # An expert or a task's head that waits for its turn has a number, or siblings that run.
    parts = [part for part in parts_of(idle) if part.name and not any(map(str.isdigit, part.name.split(".")))]
    towers = [param for part in parts if part.module is not None for param in part.parameters]
    if not towers:
        return []
    message = f"No pass has run the trainable {describe(towers)}"
    if unused := sorted(evidence.given_inputs - evidence.used_inputs):
        finding = TOWER_NEVER_RUNS.finding(
            f"{message}, though the model is given {listed(unused)}, on which the loss does not depend.",
            phase="forward",
            remediation="see that forward() reads the field under this name and calls the tower with it.",
            **about(towers, fields=unused),
        )
    else:
        finding = TOWER_NEVER_RUNS.finding(
            f"{message}. The batches so far may not have needed it.",
            severity=Severity.INFO,
            phase="forward",
            why_unsafe="",
            remediation="if it should run, see that its input is in the batch.",
            **about(towers),
        )
    return [finding]
