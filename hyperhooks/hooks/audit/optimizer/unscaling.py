"""Finds gradients that are divided by the loss scale twice."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from torch import Tensor

from hyperhooks._torch.autograd import saved_tensor
from hyperhooks.collector.context import Context
from hyperhooks.events import BackwardEnd, BackwardStart, BeforeUpdate, Clip, GradientNorms, Param
from hyperhooks.events.optimizers import held_by
from hyperhooks.events.source import source_line
from hyperhooks.findings import Code, Severity
from hyperhooks.hooks.audit.deep_check import DeepCheck
from hyperhooks.hooks.audit.optimizer.holdings import gradient_norms, gradient_of, name_of
from hyperhooks.hooks.audit.parts import about, at, describe

UNSCALED_TWICE = Code(
    "gradients-unscaled-twice",
    Severity.ERROR,
    "the updates all but vanish, or drown in the optimizer's epsilon.",
    explains=("update-rounds-away", "gradients-wiped"),
)
_SMALLEST_SCALE = 8
_UPDATES_TO_PROVE = 2


def _scale_by_hand(loss: Tensor | None, context: Context) -> float | None:
    """The constant in `(loss * 1024).backward()`, also if that is then divided for accumulation."""
    node: Any = None if loss is None else loss.grad_fn
    for _ in range(3):
        if node is None or node.name() not in (
            "MulBackward0",
            "MulBackward1",
            "DivBackward0",
            "DivBackward1",
        ):
            return None
        if node.name().startswith("Mul") and node.next_functions[-1][0] is None:
            factor = saved_tensor(node, "other")
            value = context.measure(factor).max if type(factor) is Tensor and factor.numel() == 1 else None
            if value is not None and value >= _SMALLEST_SCALE:
                return value
        node = node.next_functions[0][0]
    return None


class UnscalingCheck(DeepCheck):
    checks = (UNSCALED_TWICE.slug,)
    steps = 24
    """The first steps under a GradScaler are often skipped."""

    def __init__(self) -> None:
        super().__init__()
        self._hand_scale: float | None = None
        self._norms: GradientNorms | None = None
        self._clipped: dict[int, float] = {}
        self._twice: defaultdict[int, int] = defaultdict(int)
        self._sound_updates = 0

    def on_backward_start(self, event: BackwardStart, context: Context) -> None:
        self._clipped = {}
        self._hand_scale = None if event.scaled else _scale_by_hand(event.loss, context)
        if not event.scaled and self._hand_scale is None and context.run.steps:
            context.skip("the loss is not scaled")
            context.sleep()

    def on_backward_end(self, event: BackwardEnd, context: Context) -> None:
        self._norms = event.norms if event.norms.readable else None
        self.rest_if_done(context)

    def on_clip(self, event: Clip, context: Context) -> None:
        if event.total_norm is not None and self._scale():
            total = context.measure(event.total_norm).max or 0
            factor = min(1.0, event.limit / (total + 1e-6))
            self._clipped.update({id(t): factor * self._clipped.get(id(t), 1) for t in event.tensors})

    def _scale(self) -> float | None:
        return None if self._norms is None else self._norms.loss_scale or self._hand_scale

    def on_before_update(self, event: BeforeUpdate, context: Context) -> None:
        scale = self._scale()
        if self._norms is None or not scale or not self._norms.finite:
            return
        if scale < _SMALLEST_SCALE or scale == event.micro:
            return context.blind("the loss scale is too small to tell from other factors")
        # A fused optimizer has yet to divide by the scale.
        still_to_come = scale if getattr(event.optimizer, "grad_scale", None) is not None else 1
        factor = scale / still_to_come * (self._hand_scale or 1)
        # A loop may also average over its micro-batches by hand.
        counts = {1, max(1, event.micro)}
        shares = self._shares(event, self._norms)
        twice = [p for p, share in shares.items() if any(abs(share * factor * n - 1) < 0.03 for n in counts)]
        key = id(event.optimizer)
        self._twice[key] = self._twice[key] + 1 if twice else 0
        if self._twice[key] == _UPDATES_TO_PROVE:
            self._report(event, twice, scale, context)
        elif shares and not twice:
            context.passed()
            self._sound_updates += 1
            if self._sound_updates % 8 == 0:
                context.sleep()

    def _shares(self, event: BeforeUpdate, before: GradientNorms) -> dict[Param, float]:
        """What is left of each gradient since backward, apart from clipping."""
        parameters = [param for param in event.parameters if before.by_parameter.get(param)]
        tensors = [param.tensor for param in parameters]
        if not parameters:
            # Master weights stand in for the model's own, one for one.
            parameters = list(before.parameters)
            tensors = [tensor for tensor in held_by(event.optimizer) if gradient_of(tensor) is not None]
        if len(tensors) != len(parameters):
            return {}
        now = gradient_norms(tensors)  # type: ignore[arg-type]
        return {
            param: norm / before.by_parameter[param] / (self._clipped.get(id(tensor), 1) or 1)
            for param, tensor, norm in zip(parameters, tensors, now.tolist(), strict=True)
            if before.by_parameter[param]
        }

    def _report(self, event: BeforeUpdate, parameters: list[Param], scale: float, context: Context) -> None:
        source = source_line(own_code=True)
        finding = UNSCALED_TWICE.finding(
            f"The loss is scaled by {scale:,g}, but between backward and the step of "
            f"{name_of(event.optimizer, context.run)}{at(source)}, the gradients of {describe(parameters)} "
            "are divided by that twice.",
            phase="update",
            remediation="unscale once. scaler.step() does it for each optimizer that holds a parameter.",
            **about(parameters, source=source, scale=scale),
        )
        context.report(finding)
