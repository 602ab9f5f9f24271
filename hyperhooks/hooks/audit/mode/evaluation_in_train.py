"""Finds an evaluation that runs in train mode, where dropout is on and batch norm learns from it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from hyperhooks.collector.context import Context
from hyperhooks.events import BackwardStart, Batch, Hook, LoaderStart, Mode, Root, RootCall, RunEnd
from hyperhooks.events.model import is_under
from hyperhooks.events.source import source_line
from hyperhooks.findings import Code, Finding, Severity
from hyperhooks.hooks.audit.mode.dropout import DROPOUT_IN_EVALUATION
from hyperhooks.hooks.audit.mode.layers import drops, keeps_statistics
from hyperhooks.hooks.audit.parts import at, listed

STATISTICS_IN_EVALUATION = Code(
    "evaluation-updates-batchnorm",
    Severity.WARNING,
    "held-out data leaks into the model, and each score depends on the rest of its batch.",
)
_FIRST_SPELLS, _MOST_SPELLS = 4, 64
"""After the first few, only those that start with a pass over a loader are looked at."""


@dataclass
class _Spell:
    """The calls without grad, and in train mode, between two backward passes."""

    finding: Finding
    name: str
    calls: int = 0
    held_out_batches: int = 0
    loader_starts: int = 0


class EvaluationInTrainCheck(Hook):
    checks = (STATISTICS_IN_EVALUATION.slug,)
    modes = (Mode.TRAIN, Mode.EVAL)

    def __init__(self) -> None:
        self._training_data: set[int] = set()
        self._latest_data: int | None = None
        """The dataset that gave a batch since the last call."""
        self._fresh_loader = False
        self._spells: dict[Root, _Spell | None] = {}
        self._spells_seen = 0

    def on_loader_start(self, event: LoaderStart, context: Context) -> None:
        self._fresh_loader = True

    def on_batch(self, event: Batch, context: Context) -> None:
        self._latest_data = None if event.loader is None else id(event.loader.dataset)

    def on_root_call(self, event: RootCall, context: Context) -> None:
        data, fresh, root = self._latest_data, self._fresh_loader, event.call.root
        self._latest_data, self._fresh_loader = None, False
        if event.mode is Mode.TRAIN:
            if data is not None and len(self._training_data) < 1024:
                self._training_data.add(data)
            # As with pseudo-labels: those calls were a part of this training pass.
            self._spells = {key: spell for key, spell in self._spells.items() if data or _is_long(spell)}
            return
        if not root.trained or event.call.grad_enabled:
            return
        if not event.module.training:
            return context.passed()
        if root not in self._spells and self._spells_seen < (_MOST_SPELLS if fresh else _FIRST_SPELLS):
            self._spells_seen += 1
            self._spells[root] = _begin_spell(event)
        if (spell := self._spells.get(root)) is not None and spell.name == event.call.name:
            spell.calls += 1
            spell.held_out_batches += data is not None and data not in self._training_data
            spell.loader_starts += fresh

    def on_backward_start(self, event: BackwardStart | RunEnd, context: Context) -> None:
        spells, self._spells = self._spells, {}
        for spell in spells.values():
            if spell is None:
                context.passed()
                continue
            # Monte Carlo dropout goes over its data many times, and recalibration uses the training data.
            # A loader that reads ahead has no batch left for the last call.
            is_evaluation = spell.held_out_batches >= max(2, spell.calls - 1) and spell.loader_starts == 1
            severity = spell.finding.severity if is_evaluation else Severity.INFO
            finding = replace(spell.finding, severity=severity)
            context.report(finding, finding.code)
            if finding.facts["batch_norm"]:
                context.report(finding, STATISTICS_IN_EVALUATION.slug)
                context.skip("the model runs in train mode without grad, which may be meant")
            else:
                context.passed()

    def on_run_end(self, event: RunEnd, context: Context) -> None:
        self.on_backward_start(event, context)


def _is_long(spell: _Spell | None) -> bool:
    return spell is not None and spell.calls > 1


def _is_recalibrated(norm: Any) -> bool:
    """Its statistics have been reset, as `update_bn` does after weight averaging."""
    return norm.momentum is None or int(norm.num_batches_tracked) == 0


def _begin_spell(event: RootCall) -> _Spell | None:
    root, source = event.call.root, source_line(own_code=True)
    # Where a `validation_step` calls the parts, the others are in the same mode.
    active = [(name, module) for name, module in root.named_modules() if module.training]
    if not any(is_under(name, event.call.name) for name, _ in active):
        return None
    dropouts = [name or root.name for name, module in active if drops(module)]
    norms = [name for name, module in active if keeps_statistics(module)]
    if not (dropouts or norms) or (norms and _is_recalibrated(dict(active)[norms[0]])):
        return None
    effects = [f"dropout is on in {listed(dropouts, 3)}"] if dropouts else []
    effects += [f"batch norm updates its statistics in {listed(norms, 3)}"] if norms else []
    finding = (DROPOUT_IN_EVALUATION if dropouts else STATISTICS_IN_EVALUATION).finding(
        f"{root.name} runs without grad{at(source)}, but in train mode, so {', and '.join(effects)}.",
        severity=Severity.WARNING,
        step=event.step,
        phase="evaluation",
        owner_fqn=root.name,
        facts={"dropout": dropouts[:20], "batch_norm": norms[:20], "source": source},
        remediation="call model.eval() before evaluating; no_grad() does not do that.",
    )
    return _Spell(finding, event.call.name)
