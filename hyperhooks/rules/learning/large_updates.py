from statistics import median

from hyperhooks.rules import Skip, Verdict, found, rule
from hyperhooks.rules.learning.causes import LARGE_UPDATE, describe_updates, rate_too_high
from hyperhooks.trace import Curve
from hyperhooks.trace.curve import WINDOW

_MEASURES = 3


@rule("updates-too-large", "warning", explains=["loss-stuck-at-chance"], gives_way=True)
def each_update_rewrites_the_weights(curve: Curve) -> Verdict:
    """From step 16 on, three measured updates in a row changed the typical matrix by over a tenth of its
    size. It is a warning if the loss is half again that of a constant guess, and otherwise an info. Earlier
    updates do not count, since small weights grow fast at first.

    Why it matters: each step overwrites what the last ones learnt.

    Fix: lower the learning rate or the weight decay, until an update is about 0.001 to 0.01 of the weights.

    Bad:

        optimizer = torch.optim.AdamW(mlp.parameters(), 0.5, betas=(0.0, 0.9), weight_decay=1)
        train(mlp, lambda batch: F.cross_entropy(mlp(batch[0]), batch[1]), map(rows, [8] * 80), optimizer)

    Good:

        optimizer = torch.optim.AdamW(mlp.parameters(), 0.005, betas=(0.0, 0.9), weight_decay=1)
        train(mlp, lambda batch: F.cross_entropy(mlp(batch[0]), batch[1]), map(rows, [8] * 80), optimizer)
    """
    settled = curve.first.step + WINDOW if curve.first else 0
    sizes = [size for size in curve.update_sizes if size.step >= settled and size.by_parameter][-_MEASURES:]
    if len(sizes) < _MEASURES:
        return Skip("too few updates could be measured")
    if (ratio := min(median(size.by_parameter.values()) for size in sizes)) < LARGE_UPDATE:
        return None
    latest = sizes[-1].by_parameter
    worst = max(latest, key=latest.__getitem__)
    message = f"At steps {sizes[0].step:,} to {sizes[-1].step:,}, {describe_updates(curve, ratio)}."
    message += f"\n{worst.name} changed most, by {latest[worst]:.2g} times its size."
    chance, level = curve.chance, curve.level(steps=2 * WINDOW)
    sure = chance is not None and level >= 1.5 * chance and not (curve.need_not_fall or curve.is_falling)
    message += f" The loss is {level:.3g}, and a constant guess gets {chance:.3g}." if chance else ""
    return found(message, model=worst.model, sure=sure, update_ratio=ratio, lr=curve.peak_rate)


@rule("updates-too-large", "warning", gives_way=True)
def first_updates_wreck_the_model(curve: Curve, final: bool) -> Verdict:
    """Warning. An update changed the typical matrix by half its size, the loss then spent 16 steps at twice
    its start and twice that of a constant guess, and at the end of the run it is still over half that of the
    guess.

    Why it matters: the weights have grown so large that later updates look small, and the model stays poor.

    Fix: lower the learning rate, or warm it up.

    Bad:

        optimizer = Adam(mlp.parameters(), 0.7)
        train(mlp, lambda batch: F.cross_entropy(mlp(batch[0]), batch[1]), map(rows, [8] * 150), optimizer)

    Good:

        optimizer = Adam(mlp.parameters(), 0.01)
        train(mlp, lambda batch: F.cross_entropy(mlp(batch[0]), batch[1]), map(rows, [8] * 150), optimizer)
    """
    first, worst, chance = curve.first, curve.worst, curve.chance
    if not (final and first and worst and chance) or curve.steps < 4 * WINDOW:
        return Skip("too few updates could be measured")
    cause, level = rate_too_high(curve, 5 * LARGE_UPDATE), curve.level(steps=2 * WINDOW)
    if not cause or worst.loss < 2 * max(first.loss, chance) or level < chance / 2 or curve.need_not_fall:
        return None
    message = (
        f"The loss rose from {first.loss:.3g} to {worst.loss:.3g} near step {worst.step:,}, and ends at "
    )
    message += f"{level:.3g}. A constant guess gets {chance:.3g}.\n{cause}"
    return found(message, model=curve.model, lr=curve.peak_rate)
