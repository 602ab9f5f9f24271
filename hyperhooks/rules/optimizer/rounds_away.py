import numpy as np

from hyperhooks.rules import Blind, Facts, Skip, Verdict, Wait, found, rule
from hyperhooks.sampling import spread
from hyperhooks.trace import Optimizer, Parameter, Update
from hyperhooks.trace.parts import listed

_EPSILON = {"float16": 2.0**-10, "bfloat16": 2.0**-7}
_UPDATES, _MOST_TENSORS = 6, 32
_MOMENTS = {"step", "exp_avg", "exp_avg_sq", "max_exp_avg_sq", "momentum_buffer"}


@rule("update-rounds-away", "warning")
def updates_are_too_small_for_the_dtype(update: Update, final: bool) -> Verdict:
    """Warning. Weights in bfloat16 or float16 have gradients, but six updates left their stored bits as they
    were. bfloat16 values just above 1 are 0.0078 apart, so the scales of norm layers are the first to stick.

    Up to 256 values of about 32 tensors are sampled, once the warm-up is over. A tensor counts if 90% of its
    samples stand still, or 75% if that is so for the whole model. It is an info for an optimizer from outside
    torch and transformers that may keep the remainder in its state. Updates made by hand are not checked.

    Why it matters: these weights keep their values, whatever their gradients say.

    Fix: keep the trained weights in float32 and use autocast, or use an optimizer with Kahan summation or
    stochastic rounding.

    Bad:

        model, x = model.bfloat16(), x.bfloat16()
        train(model, lambda: F.cross_entropy(model(x), y), optimizer=Adam(model.parameters(), 1e-5))

    Good:

        train(model, optimizer=Adam(model.parameters(), 1e-5))
    """
    optimizer, samples = update.optimizer, update.optimizer.samples
    if optimizer.has_master_weights:
        return Skip("the updates go into float32 copies of the weights")
    if len(samples) >= _UPDATES - final:
        return _judge(optimizer)
    groups = (
        group for group, rate in zip(optimizer.groups, update.rates, strict=False) if rate or not update.rate
    )
    # This runs on every step of a warm-up, so it stops at the first such weight.
    half = (p for group in groups for p in group if p.dtype in _EPSILON and p.trainable and p.model)
    if (first := next(half, None)) is None:
        return Skip("no trained weight has 16 bits")
    # Small updates are lost in every warm-up, and that does no harm.
    rate, planned = update.rate, max(optimizer.planned_rates, default=0)
    if planned:
        is_warm = rate >= 0.8 * planned or 0.25 * planned <= rate < optimizer.peak_rate
    else:
        is_warm = len(optimizer.updates) > 1 and 0 < rate <= optimizer.updates[-2].rate
    if not (samples or is_warm):
        return Wait("the learning rate was still warming up", patient=True)
    return Wait(
        f"the run had fewer than {_UPDATES} updates at its full rate", samples=_choose([first, *half])
    )


def _choose(parameters: list[Parameter]) -> list[Parameter]:
    """One of each kind, such as `layers.#.norm.weight`, and then others from all over the model."""
    kinds = {"".join(c for c in item.name if not c.isdigit()): item for item in reversed(parameters)}
    chosen = set(spread(list(kinds.values()), _MOST_TENSORS))
    chosen.update(spread(parameters, max(2, _MOST_TENSORS - len(chosen))))
    return [parameter for parameter in parameters if parameter in chosen]


def _judge(optimizer: Optimizer) -> Verdict:
    first, updates = optimizer.samples[0], len(optimizer.samples)
    history = {p: [item[p] for item in optimizer.samples if p in item] for p in first}
    pushes = {p: np.abs([item.gradient for item in own]) for p, own in history.items()}
    fed = {p: (values > 0).sum(0) >= updates / 2 for p, values in pushes.items()}
    if not any(flags.any() for flags in fed.values()):
        return Blind("the sampled weights had no gradients")
    # What is only rounding noise, as the gradient of a key's bias is, may well be lost.
    least_push = 1e-3 * np.median(np.concatenate([pushes[p].sum(0)[fed[p]] for p in first]))
    fed = {p: flags & (pushes[p].sum(0) > least_push) for p, flags in fed.items()}
    still = {
        p: int((fed[p] & np.all([item.after == first[p].before for item in history[p]], 0)).sum())
        for p in first
    }
    share = sum(still.values()) / max(sum(int(flags.sum()) for flags in fed.values()), 1)
    least = 0.75 if share >= 0.75 else 0.9
    stuck = [p for p in first if fed[p].sum() >= min(len(fed[p]), 4) and still[p] >= least * fed[p].sum()]
    if not stuck:
        return None
    names, dtype, rate = [parameter.name for parameter in stuck], stuck[0].dtype, optimizer.peak_rate
    # Rounded at random, so many elements would be expected to have moved.
    is_plain = "exp_avg" in optimizer.state_keys and optimizer.state_keys <= _MOMENTS
    sure = optimizer.is_stock or (
        is_plain and sum(map(still.__getitem__, stuck)) * updates * rate / _EPSILON[dtype] >= 30
    )
    message = (
        f"{updates} steps of {optimizer} at a rate of {rate:.2g} left {listed(names)} as they were: each "
    )
    message += f"update is under half the spacing of {dtype}.\n"
    message += f"Of all sampled {dtype} weights with a gradient, {share:.0%} did not move."
    message += (
        "" if sure else "\nThis optimizer may make up for that, by stochastic rounding or in its own state."
    )
    facts: Facts = {"parameters": names, "dtype": dtype, "share": share, "source": optimizer.source}
    return found(message, owner=names[0], model=stuck[0].model, sure=sure, **facts)
