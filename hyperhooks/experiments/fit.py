"""Fit one batch: trained on it again and again, the loss must get near its floor."""

from __future__ import annotations

import math
import time
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hyperhooks.experiments.lab.baseline import Baseline
from hyperhooks.experiments.lab.graph import MOVES
from hyperhooks.experiments.lab.laboratory import Blind, Lab, Skip
from hyperhooks.experiments.lab.narrowing import at
from hyperhooks.experiments.lab.scores import BY_CLASS, BY_DISTANCE
from hyperhooks.experiments.lab.state import Backup
from hyperhooks.experiments.lab.tape import Tape
from hyperhooks.findings import Code, Finding, Severity

BOUNDED = Code(
    "predictions-bounded", Severity.ERROR, "no weights can fit these targets, so the loss levels off high."
)
ONE_BATCH = Code("one-batch-fit", Severity.INFO)
_RANGES = {"sigmoid": (0, 1), "softmax": (0, 1), "tanh": (-1, 1), "relu": (0, math.inf)}
_RANGES |= {"softplus": (0, math.inf), "exp": (0, math.inf), "relu_": (0, math.inf)}
_FACTORS = (1, 10, 100, 0.1)
_STEPS = 50
_NEAR = 0.1
"""As a share of the first loss."""


def run(lab: Lab, tape: Tape) -> list[Finding]:
    base = Baseline.of(lab, tape)
    if cause := _proven_cause(base):
        return [cause]
    first = float(base.loss)
    if not (base.scores and 0 < first < math.inf) or len(lab.kinds) > 1:
        raise Skip("the loss has no known floor")
    if lab.is_sharded:
        raise Skip("a sharded model's weights are not copied to the host")
    weights = [value.tensor for value in base.graph.path if value.is_weight and value.tensor.requires_grad]
    if not weights:
        raise Skip("no weight is trained")
    backup, gradients = Backup(weights), [weight.grad for weight in weights]
    end = time.monotonic() + lab.seconds_left / 2
    losses: dict[float, float] = {}
    try:
        for factor in _FACTORS:
            optimizer = _fresh_optimizer(lab, weights, factor)
            if (loss := _lowest_loss(base, optimizer, weights, end)) is None:
                break
            losses[max(float(group["lr"]) for group in optimizer.param_groups)] = loss
            backup.restore()
    finally:
        backup.restore()
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
    if not losses:
        raise Blind("the time budget allows too few steps; more seconds would help")
    tried = ", ".join(f"{rate:.1g}" for rate in sorted(losses))
    if not (good := sorted(rate for rate, loss in losses.items() if loss <= _NEAR * first)):
        lowest = min(losses.values())
        raise Skip(
            f"{_STEPS} steps took the loss from {first:.3g} only to {lowest:.3g}, at the rates {tried}"
        )
    span = f"rate {good[0]:.1g}" if len(good) == 1 else f"rates {good[0]:.1g} to {good[-1]:.1g}"
    message = (
        f"One batch is fitted to a tenth of its loss within {_STEPS} steps at the {span} (tried: {tried})."
    )
    return [ONE_BATCH.finding(message, facts={"rates": good, "tried": sorted(losses)})]


def _fresh_optimizer(lab: Lab, weights: list[Tensor], factor: float) -> Optimizer:
    """Of the script's class and settings where one of torch's holds all the weights, and otherwise Adam."""
    wanted = set(map(id, weights))
    for own in lab.optimizers:
        if not type(own).__module__.startswith("torch.optim") or isinstance(own, torch.optim.LBFGS):
            continue
        groups: list[dict[str, Any]] = [
            {
                **{key: setting for key, setting in group.items() if key != "param_names"},
                "params": [weight for weight in group["params"] if id(weight) in wanted],
                "lr": factor * float(group.get("initial_lr") or group["lr"]),  # not that of a warm-up
            }
            for group in own.param_groups
        ]
        groups = [group for group in groups if group["params"]]
        if sum(len(group["params"]) for group in groups) == len(wanted):
            return type(own)(groups)  # type: ignore[call-arg]
    return torch.optim.Adam(weights, lr=1e-3 * factor)


def _lowest_loss(base: Baseline, optimizer: Optimizer, weights: list[Tensor], end: float) -> float | None:
    """None if the time ran out first."""
    first, lowest = float(base.loss), math.inf
    keeps_sparse = isinstance(optimizer, torch.optim.SparseAdam)
    for _ in range(_STEPS):
        if time.monotonic() > end:
            return None
        run = base.lab.run(base.tape, weights=weights)
        lowest = min(lowest, float(run.loss))
        if lowest <= _NEAR * first or not float(run.loss) < 100 * first:
            break
        for weight in weights:
            gradient = run.gradients.pop(id(weight), None)
            weight.grad = gradient if gradient is None or keeps_sparse else gradient.to_dense()
        optimizer.step()
        optimizer.zero_grad()
    return lowest


def _proven_cause(base: Baseline) -> Finding | None:
    """The last step bounds the predictions, and the targets lie beyond."""
    for score in base.scores:
        op = score.prediction.op
        while op is not None and op.name in MOVES and op.name != "cat" and op.inputs:
            op = op.inputs[0].op
        if op is None or op.name not in _RANGES or score.op.name not in BY_DISTANCE | BY_CLASS:
            continue
        low, high = _RANGES[op.name]
        targets = score.target.tensor.double()
        if score.op.name == "cross_entropy" and op.name == "tanh":
            problem = "so cross-entropy can never be sure of a class"
        elif score.op.name in BY_CLASS:
            continue  # the audit knows probabilities that are taken for logits
        else:
            margin = 0.25 * float(targets.std()) if targets.numel() > 1 else math.inf
            share = float(((targets < low - margin) | (targets > high + margin)).double().mean())
            if not share > 0.15:
                continue
            problem = f"but {share:.0%} of the targets lie well outside that"
        return BOUNDED.finding(
            f"The predictions come from {op}, which keeps them between {low} and {high}, {problem}.",
            remediation="leave that step out, or scale the targets into its range.",
            **at(op),
        )
    return None
