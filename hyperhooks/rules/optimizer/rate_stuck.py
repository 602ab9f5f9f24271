from hyperhooks.rules import Blind, Facts, Skip, Verdict, Wait, found, rule
from hyperhooks.sampling import spread
from hyperhooks.trace import LoopLog, Update
from hyperhooks.trace.parts import describe

_UPDATES_AT_END, _UPDATES_TO_PROVE = 6, 10
_UPDATES_OF_A_PART = 2000
"""How long a part may wait at zero while the rest learns, before that is worth a word."""


@rule("lr-stuck-at-zero", "error", explains=["zero-gradient", "update-rounds-away"])
def rate_stays_at_zero(update: Update, log: LoopLog) -> Verdict:
    """The learning rate is exactly 0 in update after update, and the weights stand still. A per-step warm-up
    may be stepped once per epoch or never, or the schedule may have been given too few steps. A rate that is
    a tensor on an accelerator is not read.

    | Severity | When |
    | --- | --- |
    | Error | Nothing has a rate for ten updates. |
    | Warning | The run ends after six such updates. |
    | Warning | It ends with a whole optimizer, or a group under a scheduler, that never had a rate. |
    | Info | A group was given a rate of 0, or wound down to it, while the rest learns. |

    Why it matters: steps run, but they change nothing.

    Fix: give the optimizer a rate above zero: a scheduler only multiplies it.

    Bad:

        LambdaLR(optimizer, lambda step: step / 100)
        train(model, optimizer=optimizer)

    Good:

        warm_up = LambdaLR(optimizer, lambda step: step / 100)
        train(model, optimizer=optimizer, after_step=warm_up.step)
    """
    optimizer, groups, count = update.optimizer, update.zero_groups, update.same_zeros
    if not optimizer.kind or update.skipped:
        return Skip("no optimizer was seen to update the weights")
    if not groups:
        return None if update.rate else Blind("the optimizer has no rate, or keeps it on the device")
    stuck = {
        parameter for index, group in enumerate(optimizer.groups) if index in groups for parameter in group
    }
    fed, first_step = [p for p in optimizer.fed if p in stuck], max(update.step - count + 1, log.first_step)
    others_learn = any(
        item.rate and item.step >= first_step for other in log.optimizers for item in other.updates
    )
    needed = _UPDATES_AT_END if log.ended else _UPDATES_OF_A_PART if others_learn else _UPDATES_TO_PROVE
    if count < min(needed, _UPDATES_TO_PROVE) or (count >= needed and fed and not fed[0].readings):
        reason = "the rate was still zero when the run ended, as in the first steps of a warm-up"
        return Wait(reason, weights=spread(fed, 6) if count > 2 else [])
    if any(parameter.moved for parameter in fed):
        return Skip("the weights move at a rate of zero, so the optimizer has a rate of its own")
    if count < needed or not fed:
        return None
    scheduled, fix = max(optimizer.planned_rates[index] for index in groups), ""
    if count <= update.number:
        fix = (
            "the schedule has run out. Give it the true number of steps, and step it as often as it expects."
        )
    elif scheduled:
        fix = f"a scheduler holds it at 0 times {scheduled:g}. Step the scheduler after every update."
    severity = "error" if count >= _UPDATES_TO_PROVE else "warning"
    if others_learn:  # a group that is given no rate, or is wound down early, is a way to freeze it
        severity = (
            "warning" if log.ended and count > update.number and (scheduled or not update.rate) else "info"
        )
    message = f"{optimizer} had a learning rate (lr) of exactly 0 for {describe(fed)}, "
    message += f"in {count:,} updates in a row."
    facts: Facts = {"source": optimizer.source, "groups": groups, "scheduled_rate": scheduled}
    return found(message, fix, about=fed, severity=severity, step=first_step, **facts)
