from __future__ import annotations

from hyperhooks.findings import Severity
from hyperhooks.rules import Skip, Verdicts, Wait, found, rule
from hyperhooks.sampling import spread
from hyperhooks.trace import LoopLog
from hyperhooks.trace.parts import about, describe

_CLEARED_PASSES_ALONE = 32
_MOST_PASSES = 1024
"""Beyond any usual accumulation, or wait for a critic's turn."""


@rule(
    "missing-optimizer-step",
    Severity.ERROR,
    "these weights stay as they are, however long the run lasts.",
    phase="update",
    explains=["no-gradient", "zero-gradient"],
)
def optimizer_never_steps(log: LoopLog) -> Verdicts:
    """An optimizer's parameters get gradients, but it never steps and they never change. Call `step()`. If
    that is under a condition, as in accumulation, see that the condition is ever met.

    It is an error if nothing steps: after 32 passes whose gradients were cleared unread, or when the run
    ends. It is a warning if other optimizers step, and this one has not after 1,024 backward passes or by the
    end of the run. At the end it takes eight passes, or four that were cleared. A run that an exception ends
    is not judged, and an optimizer that has stepped once is not watched any further.

    Bad:

        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()

    Good:

        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    """
    stepping = [optimizer for optimizer in log.optimizers if optimizer.has_stepped]
    if not (stepping or log.steps):
        yield Skip("no optimizer had enough backward passes for a step to be due")
    # Another optimizer may train the same parameters, if only at a rate of zero so far.
    trained = {parameter for optimizer in stepping for parameter in optimizer.parameters}
    for optimizer in [item for item in log.optimizers if item.idle_passes and not item.has_stepped]:
        fed = [p for p in optimizer.parameters if p.model is not None and p.first_gradient is not None]
        if not fed or any(parameter.moved or parameter in trained for parameter in fed):
            continue
        passes, cleared, rows = optimizer.idle_passes, optimizer.cleared_passes, log.backwards
        is_accumulating, is_alone = passes < (log.accumulation or 0), not log.steps
        # A script may use gradients for another end before it trains, as for Fisher information.
        is_read, is_reused = (
            any(row.was_read for row in rows),
            any(row.reuses_earlier or row.feeds_inputs for row in rows),
        )
        if log.ended:
            is_due = (passes >= 8 or cleared >= 4) and not log.crashed
        else:
            is_due = is_alone and cleared >= _CLEARED_PASSES_ALONE and not (is_read or is_reused)
            is_due |= passes >= _MOST_PASSES and not (is_accumulating or is_reused)
        if is_due and max(parameter.readings for parameter in fed) > 1:
            yield found(
                f"{optimizer} never stepped, and {describe(fed)} never changed, in {passes:,} backward passes with gradients.",
                "call its step() after backward(). If that is under a condition, see that it is met.",
                severity=Severity.ERROR
                if is_alone and not is_accumulating and (log.ended or cleared > 1)
                else Severity.WARNING,
                instead={"step": fed[0].first_gradient},
                source=optimizer.source,
                **about(fed),
            )
        elif not log.ended and (passes <= _CLEARED_PASSES_ALONE or is_due) and (passes > 1 or not is_alone):
            follows = is_alone and 1 < cleared <= 8 and not is_reused
            yield Wait(
                "an optimizer had too few backward passes for a step to be due",
                weights=spread(fed, 6),
                gradient_uses=follows,
            )
