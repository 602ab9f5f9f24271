from hyperhooks.rules import Skip, Verdicts, Wait, found, rule
from hyperhooks.sampling import spread
from hyperhooks.trace import LoopLog
from hyperhooks.trace.parts import describe

_TOO_FEW = "no optimizer had enough backward passes for a step to be due"
_COMPILED = "look for a rate of zero or a zero_grad() before step(). An uncompiled step shows which it is."
_CLEARED_PASSES_ALONE = 32
_MOST_PASSES = 1024
"""Beyond any usual accumulation, or wait for a critic's turn."""


@rule("missing-optimizer-step", "error", explains=["no-gradient", "zero-gradient"])
def optimizer_never_steps(log: LoopLog) -> Verdicts:
    """An optimizer's parameters get gradients, but it never steps and they never change. It is an error if
    nothing steps: after 32 passes whose gradients were cleared unread, or when the run ends. It is a warning
    if other optimizers step, and this one has not after 1,024 backward passes or by the end of the run. At
    the end it takes eight passes, or four that were cleared. A run that an exception ends is not judged, and
    an optimizer that has stepped once is not watched any further. Where the step is compiled, weights that
    never change give a warning.

    Why it matters: these weights stay as they are, however long the run lasts.

    Fix: call its step() after backward(). If that is under a condition, see that it is met.

    Bad:

        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()

    Good:

        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    """
    if is_alone := not log.steps:
        yield Skip(_TOO_FEW)
    # Another optimizer may train the same parameters, if only at a rate of zero so far.
    trained = {parameter for item in log.optimizers if item.has_stepped for parameter in item.parameters}
    for optimizer in [item for item in log.optimizers if item.idle_passes and not item.has_stepped]:
        fed, passes, cleared = optimizer.fed, optimizer.idle_passes, optimizer.cleared_passes
        if not fed or any(parameter.moved or parameter in trained for parameter in fed):
            continue
        # A script may use gradients for another end before it trains, as for Fisher information.
        is_used = any(row.reuses_earlier or row.feeds_inputs for row in log.backwards)
        is_read = is_used or any(row.was_read for row in log.backwards)
        is_accumulating = passes < (log.accumulation or 0)
        is_due = is_alone and cleared >= _CLEARED_PASSES_ALONE and not is_read
        is_due |= passes >= _MOST_PASSES and not (is_accumulating or is_used)
        is_due |= log.ended and (passes >= 8 or cleared >= 4) and not log.crashed
        if is_due and any(parameter.readings > 1 for parameter in fed):
            is_sure = is_alone and not is_accumulating and (log.ended or cleared > 1)
            what, fix = (
                ("steps in compiled code, but", _COMPILED)
                if log.hidden_updates
                else ("never stepped, and", "")
            )
            yield found(
                f"{optimizer} {what} {describe(fed)} never changed, in {passes:,} backward passes.",
                fix,
                about=fed,
                severity="error" if is_sure and not log.hidden_updates else "warning",
                step=fed[0].first_gradient,
                source=optimizer.source,
            )
        elif not log.ended and 1 < passes <= _CLEARED_PASSES_ALONE:
            yield Wait(_TOO_FEW, weights=spread(fed, 6), gradient_uses=is_alone and 1 < cleared <= 8)
