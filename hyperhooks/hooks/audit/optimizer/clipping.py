"""Finds clipping that comes when no gradient waits for an update, or before the gradients are unscaled."""

from __future__ import annotations

from dataclasses import dataclass
from weakref import WeakKeyDictionary

from torch.optim import Optimizer

from hyperhooks.collector.context import Context
from hyperhooks.events import BackwardEnd, BackwardStart, BeforeUpdate, Clip, GradientNorms, UpdateSkipped
from hyperhooks.events.optimizers import held_by
from hyperhooks.events.source import source_line
from hyperhooks.findings import Code, Severity
from hyperhooks.hooks.audit.deep_check import DeepCheck
from hyperhooks.hooks.audit.optimizer.holdings import gradient_of, name_of, parameters_among
from hyperhooks.hooks.audit.parts import about, at

CLIP_MISPLACED = Code("clip-misplaced", Severity.ERROR)
_UPDATES_TO_PROVE = 2
_EMPTY_CLIPS_TO_PROVE = 4
_ONLY_MEASURES = 1e6
"""With a limit this high, the call is there for the norm that it returns."""
_LARGEST_USUAL_LIMIT = 50


@dataclass
class _Cycle:
    """What has happened to an optimizer's gradients since its last update."""

    fed: bool = False
    clipped: bool = False
    idle_clip: str | None = None
    """The words for a clip that came before any backward."""
    source: str | None = None
    unclipped_updates: int = 0


class ClipCheck(DeepCheck):
    checks = (CLIP_MISPLACED.slug,)
    steps = 8

    def __init__(self) -> None:
        super().__init__()
        self._cycles: WeakKeyDictionary[Optimizer, _Cycle] = WeakKeyDictionary()
        self._norms: GradientNorms | None = None
        self._has_clipped = False
        self._empty_clips: list[str | None] = []
        """The lines of the calls that were given no tensor."""

    def rest(self, context: Context) -> None:
        context.skip("no gradients were clipped by torch.nn.utils in the steps that were watched")
        self._cycles.clear()
        context.sleep()

    def on_backward_start(self, event: BackwardStart, context: Context) -> None:
        for optimizer in list(context.run.optimizers):
            self._cycles.setdefault(optimizer, _Cycle()).fed = True

    def on_backward_end(self, event: BackwardEnd, context: Context) -> None:
        self._norms = event.norms
        self.rest_if_done(context)

    def on_clip(self, event: Clip, context: Context) -> None:
        if event.limit >= _ONLY_MEASURES:
            return
        if event.tensors:
            self._has_clipped = True
        elif len(self._empty_clips) < _EMPTY_CLIPS_TO_PROVE:
            self._empty_clips.append(source_line(own_code=True))
        clipped = set(map(id, event.tensors))
        for optimizer, cycle in self._cycles.items():
            tensors = [tensor for tensor in held_by(optimizer) if id(tensor) in clipped]
            has_gradients = any(gradient_of(tensor) is not None for tensor in tensors)
            if cycle.fed and has_gradients:
                cycle.clipped = True
            elif tensors and not cycle.fed:
                cycle.source = source_line(own_code=True)
                cycle.idle_clip = "after the step has used them" if has_gradients else "before backward"
        if event.scaled:
            self._check_scaled(event, context)

    def _check_scaled(self, event: Clip, context: Context) -> None:
        norms = self._norms
        if norms is None or not (norms.readable and norms.finite and (scale := norms.loss_scale)):
            return
        # The script may have multiplied the limit by the scale, or have divided the gradients by it.
        if event.limit > min(_LARGEST_USUAL_LIMIT, scale / 20):
            return
        parameters = parameters_among(event.tensors, context.run)
        unscaled = norms.select(set(parameters)).total
        if event.total_norm is not None and (context.measure(event.total_norm).max or 0) <= 4 * unscaled:
            return
        source = source_line(own_code=True)
        finding = CLIP_MISPLACED.finding(
            f"Gradients are clipped to {event.limit:g}{at(source)} while they still carry GradScaler's scale "
            f"of {scale:,.0f}, so the true limit is {event.limit / scale:.2g}.",
            phase="update",
            why_unsafe="unscaling then shrinks the clipped gradients to almost nothing.",
            remediation="call scaler.unscale_(optimizer) before clipping.",
            explains=("gradients-unscaled-twice",),
            **about(parameters, source=source, limit=event.limit, scale=scale),
        )
        context.report(finding)

    def on_update_skipped(self, event: UpdateSkipped, context: Context) -> None:
        if (cycle := self._cycles.get(event.optimizer)) is not None:
            self._cycles[event.optimizer] = _Cycle(unclipped_updates=cycle.unclipped_updates)

    def on_before_update(self, event: BeforeUpdate, context: Context) -> None:
        cycle = self._cycles.get(event.optimizer, _Cycle())
        # With no backward at all, the loop sets the gradients itself, and their order cannot be seen.
        unclipped = cycle.fed and cycle.idle_clip is not None and not cycle.clipped
        count = cycle.unclipped_updates + 1 if unclipped else 0
        self._cycles[event.optimizer] = _Cycle(unclipped_updates=count)
        if cycle.clipped:
            context.passed()
        elif count == _UPDATES_TO_PROVE:
            finding = CLIP_MISPLACED.finding(
                f"Gradients are clipped{at(cycle.source)} {cycle.idle_clip}, so "
                f"{name_of(event.optimizer, context.run)} steps with unclipped ones.",
                phase="update",
                why_unsafe="nothing protects the run from a gradient spike.",
                remediation="clip between backward() and step().",
                **about(event.parameters, source=cycle.source),
            )
            context.report(finding)
        elif len(self._empty_clips) == _EMPTY_CLIPS_TO_PROVE and not self._has_clipped:
            self._report_empty(event, context)

    def _report_empty(self, event: BeforeUpdate, context: Context) -> None:
        source = self._empty_clips[-1]
        finding = CLIP_MISPLACED.finding(
            f"The call that clips gradients{at(source)} is given no parameters, so "
            f"{name_of(event.optimizer, context.run)} steps with unclipped ones.",
            # The list may be meant for a part that this run does not have.
            severity=Severity.WARNING,
            phase="update",
            why_unsafe="nothing protects the run from a gradient spike.",
            remediation="pass a list, or call parameters() anew: a generator is empty after its first use.",
            **about(event.parameters, source=source),
        )
        context.report(finding)
