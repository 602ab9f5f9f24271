"""Finds parameters that get gradients, but that no optimizer holds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch.optim import Optimizer

from hyperhooks.collector.context import Context
from hyperhooks.events import BackwardEnd, BackwardStart, BeforeUpdate, Param, RunEnd, RunState, Wake
from hyperhooks.events.optimizers import held_ids
from hyperhooks.findings import Finding
from hyperhooks.hooks.audit.ancestry import nodes_with_edges_to, operator_of
from hyperhooks.hooks.audit.deep_check import DeepCheck, hidden_gradients
from hyperhooks.hooks.audit.optimizer.left_out import DETACHED, NOT_IN_OPTIMIZER, LeftOut
from hyperhooks.hooks.audit.parts import Part, parts_of
from hyperhooks.hooks.audit.weights import Checksums
from hyperhooks.tensors.unwrap import is_distributed

_LAYERS = ("Addmm", "Mm", "Convolution", "Embedding", "EmbeddingBag")
_STEPS_AT_END = 3
_STEPS_TO_PROVE = 6
"""More than a GAN's critic takes before the generator's turn."""


@dataclass
class _Suspect:
    part: Part
    weights: Checksums
    since: int
    """The run's count of steps when it first had a gradient."""
    step: int

    def stands(self, held: set[int], run: RunState) -> bool:
        tensor = self.part.parameters[0].tensor
        is_there = tensor is not None and self.part.root in run.roots
        return is_there and id(tensor) not in held and not self.weights.moved()


class CoverageCheck(DeepCheck):
    checks = (NOT_IN_OPTIMIZER.slug, DETACHED.slug)
    steps = 24
    """A part may get its first gradient only when its modality or task comes up."""
    passes = 4096

    def __init__(self) -> None:
        super().__init__()
        self._fed: Sequence[Param] = ()
        self._met: set[Param] = set()
        self._suspects: list[_Suspect] = []
        self._once_frozen: set[Param] = set()
        self._unproven: Finding | None = None
        self._trains_own_branch: bool | None = None

    def begin(self, event: Wake, context: Context) -> None:
        parameters = [param for root in context.run.roots for param in root.parameters]
        self._once_frozen = {p for p in parameters if p in self._once_frozen or not p.trainable}
        self._met.intersection_update(parameters)

    def is_watching(self, run: RunState) -> bool:
        return (
            bool(self._suspects) and run.steps < self._last_step + _STEPS_TO_PROVE
        ) or super().is_watching(run)

    def on_backward_start(self, event: BackwardStart, context: Context) -> None:
        if self._suspects and self._trains_own_branch is None and event.loss is not None:
            parameters = (param for suspect in self._suspects for param in suspect.part.parameters)
            tensors = [tensor for param in parameters if (tensor := param.tensor) is not None]
            nodes = nodes_with_edges_to(event.loss, set(map(id, tensors)))
            # Under FSDP the graph has other tensors than the model.
            self._trains_own_branch = not any(map(is_distributed, tensors)) and any(
                not edges and operator_of(node) in _LAYERS for node, edges in nodes
            )

    def on_backward_end(self, event: BackwardEnd, context: Context) -> None:
        self._fed = event.norms.parameters
        if not context.run.optimizers:
            context.skip("the run has no optimizer")
        self.rest_if_done(context)

    def on_before_update(self, event: BeforeUpdate, context: Context) -> None:
        run = context.run
        if reason := hidden_gradients(run):
            context.blind(reason)
            return context.sleep()
        if fresh := [param for param in self._fed if param not in self._met]:
            self._met.update(fresh)
            held = held_ids(run)
            for part in parts_of(param for param in fresh if id(param.tensor) not in held):
                self._suspects.append(_Suspect(part, Checksums(part.parameters, 4), run.steps, run.step))
            if not self._suspects:
                context.passed()
        if not self._suspects:
            return
        age = run.steps - self._suspects[0].since
        if age >= _STEPS_AT_END:
            self._unproven = self._judge(event.optimizer, context)
        if age >= _STEPS_TO_PROVE and self._suspects:
            due = self._suspects[0].since
            self._suspects = [suspect for suspect in self._suspects if suspect.since > due + _STEPS_AT_END]
            self._conclude(context)

    def on_run_end(self, event: RunEnd, context: Context) -> None:
        if self._suspects:
            context.blind("the run was too short to tell whether parameters outside the optimizer change")
        self._conclude(context)

    def _conclude(self, context: Context) -> None:
        finding, self._unproven, self._trains_own_branch = self._unproven, None, None
        if finding is not None:
            context.report(finding)
            context.passed(*set(self.checks) - {finding.code})
            context.skip("a part is outside the optimizer, which may be meant", finding.code)

    def _judge(self, optimizer: Optimizer, context: Context) -> Finding | None:
        run, held = context.run, held_ids(context.run)
        self._suspects = [suspect for suspect in self._suspects if suspect.stands(held, run)]
        ripe = [suspect for suspect in self._suspects if run.steps - suspect.since >= _STEPS_AT_END]
        left_out = LeftOut([suspect.part for suspect in ripe], optimizer, run) if ripe else None
        finding = left_out.finding(self._once_frozen, bool(self._trains_own_branch)) if left_out else None
        if finding is None and (ripe or not self._suspects):
            context.passed()
        return finding and replace(finding, step=ripe[0].step)
