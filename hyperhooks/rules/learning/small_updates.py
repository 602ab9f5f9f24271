from hyperhooks.rules import Facts, Skip, Verdict, found, rule
from hyperhooks.rules.learning.causes import (
    SMALL_UPDATE,
    describe_updates,
    too_early,
    update_ratios,
)
from hyperhooks.trace import Curve, LoopLog
from hyperhooks.trace.starts import starts_untrained

_SMALL_FOR_A_TRAINED_MODEL = 1e-6


@rule("updates-too-small", "warning", explains=["loss-stuck-at-chance"], gives_way=True)
def weights_hardly_move(curve: Curve, log: LoopLog, final: bool) -> Verdict:
    """Warning. No update that was measured changed any matrix by 0.00003 of its size, and the loss is where
    it began. It is judged after 2,000 steps, or at the end of a run of 100, and never during a warm-up. A
    model that was trained before may have little left to learn, so there it is an info, from 0.000001.

    Why it matters: at this pace the weights stay at their random start.

    Fix: raise the learning rate until an update is about 0.001 of the weights. Look for a rate that is
    divided twice, and with SGD for a loss that is scaled down.

    Bad:

        train(model, optimizer=Adam(model.parameters(), 1e-7), steps=100)

    Good:

        train(model, optimizer=Adam(model.parameters(), 1e-3), steps=100)
    """
    ratios = update_ratios(curve)
    if len(ratios) < 3 or curve.first is None:
        return Skip("too few updates could be measured")
    largest = max(ratio for size in curve.update_sizes for ratio in size.by_parameter.values())
    if largest >= SMALL_UPDATE:
        return None
    if early := too_early(curve, final):
        return early
    untrained = starts_untrained(curve.model) and not log.first_step and curve is log.curves[0]
    level = curve.level(steps=len(curve.recent) // 3)
    has_learnt = level < 0.7 * (curve.chance or 0) or level < 0.5 * curve.first.loss or curve.is_falling
    if has_learnt or not (untrained or largest < _SMALL_FOR_A_TRAINED_MODEL):
        return None
    message = f"After {curve.steps:,} steps the loss is {level:.3g}, and it began at {curve.first.loss:.3g}."
    message += f"\nThe rate is likely too low: at most, {describe_updates(curve, max(ratios))}."
    facts: Facts = {"update_ratio": max(ratios), "lr": curve.peak_rate}
    return found(message, model=curve.model, sure=untrained, **facts)
