"""Finds gradients that are cleared before any update has used them."""

from __future__ import annotations

from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import numpy as np
from torch.optim import Optimizer

from hyperhooks.collector.context import Context
from hyperhooks.events import (
    BackwardEnd,
    BackwardStart,
    BeforeUpdate,
    Clip,
    FinalGradients,
    RunEnd,
    UpdateSkipped,
)
from hyperhooks.events.optimizers import held_by
from hyperhooks.events.source import source_line
from hyperhooks.findings import Code, Finding, Severity
from hyperhooks.hooks.audit.deep_check import DeepCheck, hidden_gradients
from hyperhooks.hooks.audit.optimizer.call_site import CallSite, may_read_gradients
from hyperhooks.hooks.audit.optimizer.holdings import gradient_norms, gradient_of, name_of
from hyperhooks.hooks.audit.parts import about, at, describe
from hyperhooks.hooks.audit.weights import checksum
from hyperhooks.sampling import spread

GRADIENTS_WIPED = Code(
    "gradients-wiped",
    Severity.ERROR,
    "the batches whose gradients are cleared teach nothing, though their loss is computed and logged.",
    explains=("zero-gradient", "update-rounds-away", "adapter-refrozen"),
)
_WITNESSES = 8
_UPDATES_TO_PROVE = 3
_WIPES_TO_PROVE_AT_END = 4


@dataclass
class _Trail:
    """Follows a few of one optimizer's gradients."""

    positions: list[int] = field(default_factory=list)
    norms: np.ndarray = field(default_factory=lambda: np.zeros(0))
    """As the last backward left them; zero once they are used or cleared."""
    at_start: np.ndarray = field(default_factory=lambda: np.zeros(0))
    site: CallSite | None = None
    """Of the backward that last added to them."""
    step: int = 0
    weights: object = None
    """If they move before the gradients are cleared, as in SAM, those were used."""
    wipes: list[CallSite] = field(default_factory=list)
    """Since its last update, the backward passes whose gradients were cleared."""
    served: bool = False
    """Another optimizer has stepped while they waited."""
    unmixed: bool = False
    clamped: bool = False
    """They were clipped by value, which changes their proportions."""
    history: list[int] = field(default_factory=list)
    """How often they were cleared before each update."""
    empty_updates: int = 0

    def read(self, optimizer: Optimizer) -> np.ndarray:
        held = held_by(optimizer)
        return gradient_norms([held[index] for index in self.positions if index < len(held)])

    def read_weights(self, optimizer: Optimizer) -> object:
        return checksum(held_by(optimizer)[self.positions[-1]])

    @property
    def pending(self) -> bool:
        return bool(self.norms.any() and np.isfinite(self.norms).all())


def _is_unmixed(now: np.ndarray, before: np.ndarray, scale: float | None) -> bool:
    """Whether the gradients are the last backward's, and were not put together from saved ones."""
    if now.shape != before.shape or not np.isfinite(now).all():
        return False
    factors = [1, 1 / (scale or 1)]
    if np.count_nonzero(before) > 2:
        factors.append(now.sum() / before.sum())
    return any(np.allclose(now, before * factor, rtol=1e-4, atol=0) for factor in factors)


def _is_proportional(now: np.ndarray, before: np.ndarray) -> bool:
    return now.shape == before.shape and np.allclose(
        now, before * now.sum() / before.sum(), rtol=1e-2, atol=0
    )


class WipedCheck(DeepCheck):
    checks = (GRADIENTS_WIPED.slug,)
    steps = 6

    def __init__(self) -> None:
        super().__init__()
        self._trails: WeakKeyDictionary[Optimizer, _Trail] = WeakKeyDictionary()
        self._site: CallSite | None = None

        self._unproven: dict[int, Finding] = {}
        """By optimizer: what stands if the run ends before a third update can show the same again."""

    def rest(self, context: Context) -> None:
        self._trails.clear()
        self._unproven.clear()
        context.sleep()

    def on_backward_start(self, event: BackwardStart, context: Context) -> None:
        self._site = CallSite.here()
        for optimizer, trail in self._trails.items():
            trail.at_start = trail.read(optimizer)
        pending = {optimizer: trail for optimizer, trail in self._trails.items() if trail.pending}
        cleared = {optimizer: trail for optimizer, trail in pending.items() if not trail.at_start.any()}
        for optimizer, trail in cleared.items():
            assert trail.site is not None
            # A generator's pass also reaches the critic, and only the critic's share is thrown away.
            served_another = len(cleared) < len(pending) and trail.site != self._site
            if not (trail.served or served_another or trail.weights != trail.read_weights(optimizer)):
                trail.wipes.append(trail.site)
            trail.norms, trail.served = np.zeros_like(trail.norms), False

    def on_backward_end(self, event: BackwardEnd, context: Context) -> None:
        run = context.run
        # FSDP's first version takes `.grad` away for the length of every forward.
        flattened = any("FullyShardedDataParallel" in root.wrappers for root in run.roots)
        if reason := hidden_gradients(run) or (flattened and "FSDP moves the gradients between passes"):
            context.blind(reason)
            return self.rest(context)
        for optimizer in list(run.optimizers):
            trail = self._trails.setdefault(optimizer, _Trail())
            if not trail.positions:
                fed = [i for i, tensor in enumerate(held_by(optimizer)) if gradient_of(tensor) is not None]
                trail.positions = spread(fed, _WITNESSES)
            norms = trail.read(optimizer)
            if not np.array_equal(norms, trail.at_start):
                if norms.any() and not trail.pending:
                    trail.weights = trail.read_weights(optimizer)
                trail.norms, trail.site, trail.step = norms, self._site, event.step
                trail.clamped = False
        self.rest_if_done(context)

    def on_final_gradients(self, event: FinalGradients, context: Context) -> None:
        trail = None if event.optimizer is None else self._trails.get(event.optimizer)
        if event.optimizer is not None and trail is not None and trail.wipes and trail.pending:
            trail.unmixed = _is_unmixed(trail.read(event.optimizer), trail.norms, event.norms.loss_scale)

    def on_clip(self, event: Clip, context: Context) -> None:
        for trail in self._trails.values():
            trail.clamped |= event.total_norm is None

    def on_update_skipped(self, event: UpdateSkipped, context: Context) -> None:
        if (trail := self._trails.get(event.optimizer)) is not None:
            trail.norms, trail.wipes = np.zeros_like(trail.norms), []

    def on_before_update(self, event: BeforeUpdate, context: Context) -> None:
        if event.in_backward:
            context.skip("the optimizer steps inside backward, so no gradient waits for it")
            return self.rest(context)
        for other in self._trails.values():
            other.served |= other.pending and other is not self._trails.get(event.optimizer)
        if (trail := self._trails.get(event.optimizer)) is None:
            return
        norms = trail.read(event.optimizer)
        if trail.pending and (trail.step == event.step or not trail.served) and not norms.any():
            trail.empty_updates += 1
            if trail.empty_updates == _UPDATES_TO_PROVE:
                context.report(self._nothing_left(event, trail, context))
        elif trail.pending:
            trail.empty_updates = 0
            # Gradients count as final once they are clipped, but DP-SGD adds the saved ones only then.
            trail.unmixed &= trail.clamped or _is_proportional(norms, trail.norms)
            self._judge_micro_batches(event, trail, context)
        trail.norms, trail.wipes, trail.served = np.zeros_like(norms), [], False

    def _judge_micro_batches(self, event: BeforeUpdate, trail: _Trail, context: Context) -> None:
        lost = len(trail.wipes) if trail.unmixed else 0
        history = trail.history
        history.append(lost)
        self._unproven.pop(id(event.optimizer), None)
        if not lost:
            context.passed()
        # A loop that drops a bad batch now and then loses no fixed number of them.
        elif history[-_UPDATES_TO_PROVE:] == [lost] * _UPDATES_TO_PROVE:
            context.report(self._last_only(event, trail, context))
        elif set(history) == {lost} and sum(history) >= _WIPES_TO_PROVE_AT_END:
            self._unproven[id(event.optimizer)] = self._last_only(event, trail, context)

    def on_run_end(self, event: RunEnd, context: Context) -> None:
        for finding in self._unproven.values():
            context.report(finding)

    def _nothing_left(self, event: BeforeUpdate, trail: _Trail, context: Context) -> Finding:
        backward, step = trail.site.source if trail.site else None, source_line(own_code=True)
        return GRADIENTS_WIPED.finding(
            f"Backward{at(backward)} made gradients for {_whose(event)}, but they were cleared before the "
            f"step of {name_of(event.optimizer, context.run)}{at(step)}.",
            phase="update",
            remediation="call zero_grad() after step() or before backward(), never between the two.",
            **about(event.parameters, source=step),
        )

    def _last_only(self, event: BeforeUpdate, trail: _Trail, context: Context) -> Finding:
        source, lost = trail.wipes[-1].source, len(trail.wipes)
        message = (
            f"The gradients that backward{at(source)} makes for {_whose(event)} are cleared before "
            f"{name_of(event.optimizer, context.run)} has used them. Its step gets only the last pass's."
        )
        # A pass from another line may serve another purpose, as for an adversarial example.
        severity = Severity.ERROR if trail.site in trail.wipes else Severity.WARNING
        if trail.wipes[-1].is_followed_by_read() or (severity is Severity.WARNING and may_read_gradients()):
            severity = Severity.INFO
            message += "\nThe script reads `.grad`, so it may have used them itself."
        return GRADIENTS_WIPED.finding(
            message,
            severity=severity,
            phase="update",
            remediation="call zero_grad() only after step(), not for each micro-batch.",
            **about(event.parameters, source=source, cleared=lost),
        )


def _whose(event: BeforeUpdate) -> str:
    return describe(event.parameters) if event.parameters else "its tensors"
