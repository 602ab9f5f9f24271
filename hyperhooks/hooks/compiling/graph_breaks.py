"""Lists the lines at which `torch.compile` has to end a graph."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hyperhooks.events import Hook, RunEnd, StepEnd, Wake
from hyperhooks.events.compilations import Compilation, GraphBreak
from hyperhooks.findings import Code, Severity
from hyperhooks.hooks.compiling.recompiles import NOTHING_COMPILED

if TYPE_CHECKING:
    from hyperhooks.collector.context import Context

GRAPH_BREAKS = Code(
    "graph-breaks",
    Severity.INFO,
    "Nothing is fused across a break, and one inside a loop leaves its whole function uncompiled.",
)
_QUIET_STEPS = 32
_MOST_SHOWN = 10


class GraphBreakHook(Hook):
    checks = (GRAPH_BREAKS.slug,)

    def __init__(self) -> None:
        self._reasons: dict[str, str] = {}
        """By line. Dynamo meets a break again in each function that leads to it."""
        self._last_step = 0

    def on_wake(self, event: Wake, context: Context) -> None:
        context.skip(NOTHING_COMPILED)

    def on_compilation(self, event: Compilation, context: Context) -> None:
        context.passed()

    def on_graph_break(self, event: GraphBreak, context: Context) -> None:
        if event.line not in self._reasons:
            self._reasons[event.line], self._last_step = event.reason, event.step

    def on_step_end(self, event: StepEnd, context: Context) -> None:
        # A long run may be killed, so the list does not wait for its end.
        if self._reasons and event.step >= self._last_step + _QUIET_STEPS:
            self._report(context)
            context.sleep()

    def on_run_end(self, event: RunEnd, context: Context) -> None:
        if self._reasons:
            self._report(context)

    def _report(self, context: Context) -> None:
        reasons, self._reasons = self._reasons, {}
        lines = [f"{line}: {reason}" for line, reason in reasons.items()]
        if len(lines) > _MOST_SHOWN:
            lines[_MOST_SHOWN:] = [f"and {len(lines) - _MOST_SHOWN} more"]
        count = "one line" if len(reasons) == 1 else f"{len(reasons)} lines"
        context.report(
            GRAPH_BREAKS.finding(
                "\n".join([f"torch.compile breaks its graph at {count}:", *lines]),
                facts={"breaks": [{"source": line, "reason": reason} for line, reason in reasons.items()]},
                remediation="Move these lines out of the compiled code, or write them with tensors alone. "
                "TORCH_LOGS=graph_breaks prints torch's advice for each.",
            )
        )
