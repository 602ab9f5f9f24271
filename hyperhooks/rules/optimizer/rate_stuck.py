from __future__ import annotations

from hyperhooks.findings import Severity
from hyperhooks.rules import Blind, Skip, Verdicts, Wait, found, rule
from hyperhooks.sampling import spread
from hyperhooks.trace import LoopLog, Update
from hyperhooks.trace.parts import about, describe

_UPDATES_AT_END, _UPDATES_TO_PROVE = 6, 10
_UPDATES_OF_A_PART = 2000
"""How long a part may wait at zero while the rest learns, before that is worth a word."""


@rule(
    "lr-stuck-at-zero",
    Severity.ERROR,
    "steps run, but they change nothing.",
    phase="update",
    explains=["zero-gradient", "update-rounds-away"],
)
def rate_stays_at_zero(update: Update, log: LoopLog) -> Verdicts:
    """The learning rate is exactly 0 in update after update, and the weights stand still. A per-step warm-up
    may be stepped once per epoch or never, or the schedule may have been given too few steps.

    | Severity | When |
    | --- | --- |
    | Error | Nothing has a rate for ten updates. |
    | Warning | The run ends after six such updates. |
    | Warning | It ends with a whole optimizer, or a group under a scheduler, that never had a rate. |
    | Info | A group was given a rate of 0, or wound down to it, while the rest learns. |

    A rate that is a tensor on an accelerator is not read.

    Bad:

        LambdaLR(optimizer, lambda step: step / 100)
        train(model, optimizer=optimizer)

    Good:

        warm_up = LambdaLR(optimizer, lambda step: step / 100)
        train(model, optimizer=optimizer, after_step=warm_up.step)
    """
    optimizer, groups, count = update.optimizer, update.zero_groups, update.same_zeros
    if not groups or update.skipped:
        if not update.rate:
            yield (
                Blind("the optimizer has no rate, or keeps it on the device")
                if optimizer.kind
                else Skip("the loop updates by hand")
            )
        return
    fed = [
        p
        for index in groups[: len(optimizer.groups)]
        for p in optimizer.groups[index]
        if p.first_gradient is not None
    ]
    first_step = update.step - count + 1
    others_learn = any(
        item.rate and item.step >= first_step for other in log.optimizers for item in other.updates
    )
    is_due = count >= (
        _UPDATES_AT_END if log.ended else _UPDATES_OF_A_PART if others_learn else _UPDATES_TO_PROVE
    )
    if (count < _UPDATES_TO_PROVE and not is_due) or (is_due and fed and not fed[0].readings):
        yield Wait(
            "the rate was still zero when the run ended, as in the first steps of a warm-up",
            weights=spread(fed, 6) * (count > 2),
        )
    elif any(parameter.moved for parameter in fed):
        yield Skip("the weights move at a rate of zero, so the optimizer has a rate of its own")
    elif is_due and fed:
        from_start, scheduled = count > update.number, max(optimizer.planned_rates[index] for index in groups)
        if not from_start:
            fix = "the schedule has run out. Give it the true number of steps, and step it as often as it expects."
        elif scheduled:
            fix = f"a scheduler holds it at 0 times {scheduled:g}. Step the scheduler after every update."
        else:
            fix = "give the optimizer a rate above zero: a scheduler only multiplies it."
        # A group that is given no rate, or is wound down early, is a way to freeze it.
        never_started = log.ended and from_start and (scheduled or not update.rate)
        if others_learn:
            severity = Severity.WARNING if never_started else Severity.INFO
        else:
            severity = Severity.ERROR if count >= _UPDATES_TO_PROVE else Severity.WARNING
        yield found(
            f"{optimizer} had a learning rate (lr) of exactly 0 for {describe(fed)}, in {count:,} updates in a row "
            "that had gradients.",
            fix,
            severity=severity,
            instead={"step": max(first_step, log.first_step)},
            source=optimizer.source,
            groups=groups,
            scheduled_rate=scheduled,
            **about(fed),
        )
