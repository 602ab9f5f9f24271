from __future__ import annotations

import numpy as np

from hyperhooks.findings import Severity
from hyperhooks.rules import Blind, Skip, Verdicts, Wait, found, rule
from hyperhooks.sampling import spread
from hyperhooks.trace import Parameter, Update
from hyperhooks.trace.parts import listed

_EPSILON = {"float16": 2.0**-10, "bfloat16": 2.0**-7}
_UPDATES, _UPDATES_AT_END, _MOST_TENSORS = 6, 5, 32
_MOMENTS = {"step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer"}


@rule(
    "update-rounds-away",
    Severity.WARNING,
    "these weights keep their values, whatever their gradients say.",
    phase="update",
)
def updates_are_too_small_for_the_dtype(update: Update, final: bool) -> Verdicts:
    """Warning. Weights in bfloat16 or float16 have gradients, but six updates left their stored bits as they
    were. bfloat16 values just above 1 are 0.0078 apart, so the scales of norm layers are the first to stick.
    Keep trained weights in float32 and use autocast, or use an optimizer with Kahan summation or stochastic
    rounding.

    Up to 256 values of about 32 tensors are sampled, once the warm-up is over. A tensor counts if 90% of its
    samples stand still, or 75% if that is so for the whole model. It is an info for an optimizer from outside
    torch and transformers that may keep the remainder in its state. Updates made by hand are not checked.

    Bad:

        train(model.bfloat16(), lambda: F.cross_entropy(model(x.bfloat16()), y), optimizer=Adam(model.parameters(), 1e-5))

    Good:

        train(model, optimizer=Adam(model.parameters(), 1e-5))
    """
    optimizer, samples = update.optimizer, update.optimizer.samples
    groups = (
        group
        for group, rate in zip(optimizer.groups, update.rates, strict=False)
        if rate != 0 or not update.rate
    )
    half = [p for group in groups for p in group if p.dtype in _EPSILON and p.trainable and p.model]
    if not (half or samples):
        yield Skip("no trained weight has 16 bits")
    elif not (samples or _is_warm(update)):
        yield Wait("the learning rate was still warming up", patient=True)
    elif len(samples) < (_UPDATES_AT_END if final else _UPDATES):
        yield Wait(
            f"the run had fewer than {_UPDATES} updates at its full rate",
            samples=list(samples[0]) if samples else _choose(half),
        )
    else:
        parameters = [parameter for parameter in samples[0] if all(parameter in item for item in samples)]
        pushes = {p: np.abs([item[p].gradient for item in samples]) for p in parameters}
        fed = {p: (values > 0).mean(0) >= 0.5 for p, values in pushes.items()}
        if not any(flags.any() for flags in fed.values()):
            yield Blind("the sampled weights had no gradients")
            return
        # What is only rounding noise, as the gradient of a key's bias is, may well be lost.
        least_push = 1e-3 * np.median(np.concatenate([pushes[p].sum(0)[fed[p]] for p in parameters]))
        fed = {p: flags & (pushes[p].sum(0) > least_push) for p, flags in fed.items()}
        still = {
            p: fed[p] & np.all([item[p].after == samples[0][p].before for item in samples], 0)
            for p in parameters
        }
        share = sum(map(np.sum, still.values())) / max(sum(map(np.sum, fed.values())), 1)
        least = 0.75 if share >= 0.75 else 0.9
        if stuck := [
            p
            for p in parameters
            if fed[p].sum() >= min(len(fed[p]), 4) and still[p].sum() >= least * fed[p].sum()
        ]:
            yield from _report(update, stuck, float(share), sum(int(still[p].sum()) for p in stuck))


def _is_warm(update: Update) -> bool:
    """Small updates are lost in every warm-up, and that does no harm."""
    optimizer, rate = update.optimizer, update.rate
    if planned := max(optimizer.planned_rates, default=0):
        return rate >= 0.8 * planned or 0.25 * planned <= rate < optimizer.peak_rate
    return len(optimizer.updates) > 1 and 0 < rate <= optimizer.updates[-2].rate


def _choose(parameters: list[Parameter]) -> list[Parameter]:
    """One of each kind, such as `layers.#.norm.weight`, and then others from all over the model."""
    kinds = {
        "".join(c for c in parameter.name if not c.isdigit()): parameter for parameter in reversed(parameters)
    }
    chosen = set(spread(list(kinds.values()), _MOST_TENSORS))
    chosen.update(spread(parameters, max(2, _MOST_TENSORS - len(chosen))))
    return [parameter for parameter in parameters if parameter in chosen]


def _report(update: Update, stuck: list[Parameter], share: float, elements: int) -> Verdicts:
    optimizer, dtype, names = update.optimizer, stuck[0].dtype, [parameter.name for parameter in stuck]
    # Rounded at random, so many elements would be expected to have moved.
    is_plain = "exp_avg" in optimizer.state_keys and optimizer.state_keys <= _MOMENTS
    is_sure = optimizer.is_stock or (
        is_plain and elements * _UPDATES * optimizer.peak_rate / _EPSILON[dtype] >= 30
    )
    yield from [Skip("the optimizer may keep small updates in its own state")] * (not is_sure)
    yield found(
        f"{len(optimizer.samples)} steps of {optimizer} at a rate of {optimizer.peak_rate:.2g} left {listed(names)} "
        f"as they were: each update is under half the spacing of {dtype}.\n"
        f"Of all sampled {dtype} weights with a gradient, {share:.0%} did not move."
        + "\nThis optimizer may make up for that, by stochastic rounding or in its own state."
        * (not is_sure),
        "keep the trained weights in float32 and use autocast, or use an optimizer with Kahan summation or "
        "stochastic rounding.",
        owner=names[0],
        model=stuck[0].model,
        severity=Severity.WARNING if is_sure else Severity.INFO,
        parameters=names,
        dtype=dtype,
        share=share,
        source=optimizer.source,
    )
