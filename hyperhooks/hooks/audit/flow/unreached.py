"""Watches the trainable parameters that have not had a gradient yet."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from hyperhooks.collector.context import Context
from hyperhooks.events import (
    AfterUpdate,
    BackwardEnd,
    BackwardStart,
    BeforeUpdate,
    Detail,
    FunctionReturn,
    Mode,
    ModuleCall,
    ModuleReturn,
    Param,
    RootCall,
    RootReturn,
    RunEnd,
    RunState,
    Wake,
)
from hyperhooks.events.optimizers import held_ids
from hyperhooks.findings import Finding
from hyperhooks.hooks.audit.deep_check import DeepCheck, hidden_gradients
from hyperhooks.hooks.audit.flow import no_gradient, tower
from hyperhooks.hooks.audit.flow.evidence import Evidence
from hyperhooks.hooks.audit.parts import parts_of, shapes_of
from hyperhooks.hooks.audit.weights import Checksums, checksum
from hyperhooks.hooks.gradient_groups import NO_GRADIENT
from hyperhooks.sampling import spread

_UPDATES_AT_END = 2
_UPDATES_TO_PROVE = 8
"""A part may be detached for a few steps on purpose, or train only on some of them."""
_MOST_PARTS = 32


class UnreachedCheck(DeepCheck):
    checks = (NO_GRADIENT.slug, tower.TOWER_NEVER_RUNS.slug)
    modes = (Mode.TRAIN, Mode.EVAL)
    steps = 32
    passes = 2048

    def __init__(self) -> None:
        super().__init__()
        self._fed: set[Param] = set()
        self._suspects: list[Param] | None = None
        self._weights: list[tuple[list[Param], Checksums]] = []
        self._copies: set[Param] = set()
        self._updates: Counter[Param] = Counter()
        self._evidence = Evidence()
        self._first_step = 0
        self._judged: object = None
        self._unproven: list[Finding] = []

    def begin(self, event: Wake, context: Context) -> None:
        self._suspects = None
        self._fed.intersection_update(param for root in context.run.roots for param in root.parameters)

    def rest(self, context: Context) -> None:
        self._conclude(context, final=True)
        self._suspects, self._evidence = [], Evidence()
        self._updates.clear()
        context.sleep()

    def wants(self, step: int, mode: Mode) -> Detail:
        return self._evidence.wants()

    def on_root_call(self, event: RootCall, context: Context) -> None:
        self._evidence.note_call(event)

    def on_root_return(self, event: RootReturn, context: Context) -> None:
        self._evidence.note_return(event)

    def on_module_call(self, event: ModuleCall, context: Context) -> None:
        if trace := self._evidence.trace:
            trace.on_module_call(event)

    def on_module_return(self, event: ModuleReturn, context: Context) -> None:
        if trace := self._evidence.trace:
            trace.on_module_return(event)

    def on_function_return(self, event: FunctionReturn, context: Context) -> None:
        if trace := self._evidence.trace:
            trace.on_function_return(event)

    def on_backward_start(self, event: BackwardStart, context: Context) -> None:
        self._evidence.note_loss(event.outputs)

    def on_backward_end(self, event: BackwardEnd, context: Context) -> None:
        if reason := hidden_gradients(context.run):
            context.blind(reason)
            return context.sleep()
        self._acquit(event.norms.parameters)
        if self._suspects is None:
            self._suspects = self._find_suspects(context.run)
            context.blind("the run was too short to tell why some parameters have no gradient")
        if not self._suspects:
            self._pass(context)
        elif not self.rest_if_done(context):
            self._evidence.plan(self._suspects)

    def _pass(self, context: Context) -> None:
        if self._fed:
            context.passed()
        else:
            context.skip("no optimizer holds a trainable parameter of the model")
        self._unproven = []
        self.rest(context)

    def _acquit(self, parameters: Iterable[Param]) -> None:
        self._fed.update(parameters)
        if self._suspects:
            self._suspects = [param for param in self._suspects if param not in self._fed]

    def _find_suspects(self, run: RunState) -> list[Param]:
        held = held_ids(run)
        suspects = [
            param
            for root in run.roots
            for param in root.parameters
            if param not in self._fed and param.trainable
            if id(param.tensor) in held or (not held and root.has_name)
        ]
        if suspects:
            parts = spread(parts_of(suspects), _MOST_PARTS)
            self._weights = [(part.parameters, Checksums(part.parameters, 2)) for part in parts]
            self._copies.update(
                p for part in parts if self._is_copy(part.parameters) for p in part.parameters
            )
            self._first_step = run.step
            # With several optimizers, a part may run in the pass before the one that trains it.
            self._evidence.ask_for(1 if len(run.optimizers) < 2 else 3)
        return suspects

    def _is_copy(self, parameters: Sequence[Param]) -> bool:
        """Whether they equal a trained part so far, as a target network or a reference model does."""
        param = next((p for p in parameters if p.tensor is not None and p.tensor.dim() > 1), None)
        if param is None or len(parameters) < 2:
            return False
        alike = (p for p in self._fed if p.key == param.key and shapes_of([p]) == shapes_of([param]))
        others = [p for p in alike if p.root is not param.root or p.part != param.part]
        others.sort(
            key=lambda other: (other.name.partition(".")[2] != param.name.partition(".")[2], other.name)
        )
        return any(checksum(other.tensor) == checksum(param.tensor) for other in others[:4])

    def on_before_update(self, event: BeforeUpdate, context: Context) -> None:
        # The gradient may have been set by hand, or be cleared before backward returns.
        if event.in_backward:
            self._acquit(param for param in event.parameters if param.gradient is not None)
        elif self._suspects:
            self._acquit([param for param in self._suspects if param.gradient is not None])
        elif self._suspects is None and not context.run.backwards:
            context.blind("the loop computes its gradients without backward()")

    def on_after_update(self, event: AfterUpdate, context: Context) -> None:
        if not self._suspects:
            return
        updated = set(self._suspects if event.optimizer is None else event.parameters)
        self._updates.update(param for param in self._suspects if param in updated)
        ripe = [param for param in self._suspects if self._updates[param] >= _UPDATES_AT_END]
        due = bool(ripe) and all(self._updates[param] >= _UPDATES_TO_PROVE for param in ripe)
        state = (
            len(ripe),
            len(self._evidence.ran),
            len(self._evidence.cuts),
            len(self._evidence.traced),
            due,
        )
        if state != self._judged:
            self._judged = state
            self._unproven = self._judge(ripe, context)
            if due:
                self._conclude(context, final=False)

    def _judge(self, ripe: list[Param], context: Context) -> list[Finding]:
        # A momentum encoder or a codebook learns without gradients.
        moved = {param for parameters, weights in self._weights if weights.moved() for param in parameters}
        self._acquit(moved)
        ripe = [param for param in ripe if param not in moved and param.trainable]
        if not ripe:
            return []
        evidence = self._evidence
        if evidence.blind_spot is None:
            context.passed()
        else:
            context.blind(f"some parameters get no gradient, but {evidence.blind_spot}")
        findings = no_gradient.judge(ripe, self._fed, self._copies, evidence)
        if evidence.blind_spot is None:
            findings += tower.judge(ripe, evidence)
        return [replace(finding, step=self._first_step) for finding in findings]

    def _conclude(self, context: Context, final: bool) -> None:
        """What is only worth knowing waits to the last, since a later batch may settle it."""
        for finding in self._unproven:
            if final or finding.is_alarm:
                context.report(finding)
        self._unproven = [] if final else [finding for finding in self._unproven if not finding.is_alarm]

    def on_run_end(self, event: RunEnd, context: Context) -> None:
        self._conclude(context, final=True)
