"""Checks each tensor against a reference run as it is made, and on request saves the first that differ."""

from __future__ import annotations

import zlib
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from hyperhooks.analysis.compare.live import Reference
from hyperhooks.analysis.compare.result import Divergence
from hyperhooks.collector.context import Context
from hyperhooks.config import Settings
from hyperhooks.events import BackwardStart, Detail, Mode, RootCall, RunEnd, StepStart
from hyperhooks.findings import Code, Severity
from hyperhooks.hooks.dumps.dump import OperatorDumpHook, chosen_kinds
from hyperhooks.hooks.dumps.values import Values, raw_tensor, saved_sentence
from hyperhooks.records import Row, Stats
from hyperhooks.store import Run
from hyperhooks.tensors.transfer import Fetch

if TYPE_CHECKING:
    from torch import Tensor

DIFFERS = Code(
    "differs-from-reference", Severity.ERROR, "This run no longer computes what the reference did."
)
OTHER_BATCH = Code("batch-differs-from-reference", Severity.WARNING, "The models cannot be compared.")
_CONFIG = ("bench_path", "diff_nums", "tolerances", "exact")


class BenchHook(OperatorDumpHook):
    """Records what the reference has, at the steps that it has."""

    checks = (DIFFERS.slug,)

    def __init__(self, settings: Settings, run: Run) -> None:
        self._saved = Values("differing", settings.disk_budget_mb)
        super().__init__(settings, values=self._saved)
        self._reference = Reference(run, settings.exact, settings.tolerances)
        self._steps: set[int] | None = None
        self._left = settings.diff_nums or 1
        self._differences = 0
        self._operators = self._scaled = self._met = False

    def is_due(self, step: int, context: Context) -> bool:
        run, rank = self._reference.run, context.run.rank
        if run.ranks != context.run.world_size and not self._reference.rough:
            context.blind(
                f"the reference has {run.ranks:,} ranks, unlike this run; `hyperhooks compare` can do that"
            )
            return False
        if self._steps is None:
            self._steps = set(run.stat_steps(rank))
        return self._left != 0 and step in self._steps and super().is_due(step, context)

    def on_step_start(self, event: StepStart, context: Context) -> None:
        super().on_step_start(event, context)
        if not self._active:
            return
        if not self._reference.load(event.step, context.run.rank):
            self._active = False
            context.withdraw(f"the reference's statistics of step {event.step:,} are damaged")
            return
        held = self._reference.held
        allowed = chosen_kinds(self.settings.model_copy(update={"inputs": self.settings.inputs is not False}))
        self.kinds = frozenset(kind for kind, operator in held if not operator) & allowed
        self._operators = not self._reference.rough and any(operator for _, operator in held)
        self.operator_inputs = ("input", True) in held

    def wants(self, step: int, mode: Mode) -> Detail:
        detail = super().wants(step, mode)
        return detail if self._operators else detail & ~Detail.OPERATORS

    def on_operator(self, event: Any, context: Context) -> None:
        if self._operators:
            super().on_operator(event, context)

    def on_root_call(self, event: RootCall, context: Context) -> None:
        if self._active and not self._met:
            self._met, root = True, event.call.root
            names = [*(name for name, _ in root.named_modules()), *(param.name for param in root.parameters)]
            self._reference.meet([root.name], names)
        super().on_root_call(event, context)

    def on_backward_start(self, event: BackwardStart, context: Context) -> None:
        self._scaled = event.scaled

    def take(self, context: Context, tensor: Tensor, *place: Any, **more: Any) -> None:
        if not (self._active and self._left):
            return
        context.record(tensor, *place, **more)
        row = context.recorded(*place)
        assert row is not None
        if self._is_comparable(row, context) and (
            found := self._reference.check(row, self._statistics(row, tensor))
        ):
            key = ":".join(map(str, (row.name, row.kind, row.micro, row.call, row.slot))).rstrip(":")
            saved = self._saved.add(context, tensor, key) if self.settings.diff_nums else None
            context.record(tensor, *place, **more, values=saved)
            self._left -= 1
            self._differences += 1
            if self._differences == 1:  # the others follow from it
                self._report(found, saved, context)
            if not self._left:
                self._saved.flush(context)

    def _is_comparable(self, row: Row, context: Context) -> bool:
        """A GradScaler's scale is not known during backward, and msprobe's gradients are not yet reduced."""
        reference, scaled = self._reference, self._scaled or self._reference.scaled
        if row.kind == "grad":
            return not (reference.rough and (scaled or context.run.world_size > 1))
        return not (scaled and (row.kind == "grad_output" or "." in row.name.partition("/")[2]))

    def _statistics(self, row: Row, tensor: Tensor) -> Stats:
        packed: Any = row.packed
        stats = Stats.unpack(
            row.info, packed if isinstance(packed, bytes | None) else Fetch([packed]).result()[0]
        )
        raw = raw_tensor(tensor) if self._reference.by_crc else None
        return stats if raw is None else replace(stats, checksum=zlib.crc32(raw.data))

    def _report(self, found: Divergence, saved: str | None, context: Context) -> None:
        code = OTHER_BATCH if found.cause == "data" else DIFFERS
        message = f"{found.message} (A is the reference, and B this run.)"
        if saved is not None:
            alone = self._left == 0 or code is OTHER_BATCH
            what = "this tensor" if alone else "this tensor and of the next that differ"
            message += "\n" + saved_sentence(what, saved.partition("#")[0], context)
        finding = code.finding(
            message,
            owner_fqn=found.name or found.entry.root,
            facts={**{k: v for k, v in found.to_json().items() if k != "message"}, "values": saved},
            remediation="`hyperhooks compare REFERENCE THIS_RUN` also lists what differs in the set-up.",
            related_config=_CONFIG,
        )
        context.report(finding, DIFFERS.slug)
        if code is OTHER_BATCH:
            self._left = 0

    def on_run_end(self, event: RunEnd, context: Context) -> None:
        self._saved.flush(context)
        if self._reference.compared:
            context.passed()
        elif self._steps is not None:
            context.blind("this run and the reference have no tensor of any step in common")
