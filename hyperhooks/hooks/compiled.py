"""What the statistics hooks say of compiled code: what they could not see, and whether it computes right."""

from __future__ import annotations

from hyperhooks.collector.context import Context
from hyperhooks.events.compiled import CompiledCall, GraphOutput
from hyperhooks.findings import Finding, Severity
from hyperhooks.records import COMPILER_SUSPECT, RECOMPUTED_NOTE

FORWARD_CHECK = "statistics-inside-compiled-code"
BACKWARD_CHECK = "backward-statistics-inside-compiled-code"
NO_BACKWARD = "inside compiled code, output gradients and backward operators cannot be recorded"


class CompiledCalls:
    def __init__(self) -> None:
        self._rounding: float | None = None

    def hear(self, event: CompiledCall, context: Context) -> None:
        if event.hidden:
            context.blind(event.hidden, FORWARD_CHECK)
            context.withdraw(event.hidden, FORWARD_CHECK)
        else:
            context.passed(FORWARD_CHECK)
        rounding = self._rounding or 0.0
        for output in event.outputs:
            if output.gap is None:
                continue
            if output.gap > output.limit:
                context.report(_finding(event, output, context.next_row), COMPILER_SUSPECT)
            else:
                context.passed(COMPILER_SUSPECT)
                rounding = max(rounding, output.gap)
        if unchecked := event.hidden or event.unchecked:
            context.blind(unchecked, COMPILER_SUSPECT)
        if event.inputs and rounding != self._rounding:
            self._rounding = rounding
            context.note(RECOMPUTED_NOTE, {"rounding": rounding})


def _finding(event: CompiledCall, output: GraphOutput, next_row: int) -> Finding:
    region = "" if event.root is None else f" of {event.name or event.root.name}"
    place = f" at {output.lines.nearest}" if output.lines.nearest else ""
    return Finding(
        COMPILER_SUSPECT,
        Severity.WARNING,
        f"The compiled code{region} gives another result than its own graph: the tensor made{place} is "
        f"off by {output.gap:.2%}, where rounding explains {output.limit:.2%}. The compiler is the suspect.",
        phase="forward",
        owner_fqn=event.name or None,
        facts={
            "gap": output.gap,
            "limit": output.limit,
            "module": output.module,
            "source": output.lines.nearest,
            "next_row": next_row,
        },
        why_unsafe="The model that trains is not the one that the script describes.",
        remediation='try backend="aot_eager" or another torch, and compile smaller parts to narrow it down.',
    )
