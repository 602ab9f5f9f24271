import numpy as np

from hyperhooks.rules import Facts, Skip, Verdict, Wait, found, rule
from hyperhooks.rules.optimizer.wiped_before_step import SYMPTOMS
from hyperhooks.trace import Backward, Clipping, LoopLog, Update
from hyperhooks.trace.parts import at, describe


@rule("gradients-wiped", "error", explains=SYMPTOMS, needs="norms")
def step_gets_only_the_last_pass(update: Update, log: LoopLog, final: bool) -> Verdict:
    """It is also an error if the step gets only the last of several passes from one line, in the same way for
    three updates. Inside Accelerate's `accumulate`, a `zero_grad()` before `backward()` has this effect. It
    is a warning if the lost pass comes from another line.

    It is an info if the script uses the lost gradients' values later, as A-GEM does. So it is if a pass from
    another line is measured, or gives an input a gradient, as for adversarial examples. It is no fault if the
    pass served another optimizer (a GAN), if the weights moved in between (SAM), or if the step's gradient
    was put together from saved ones.

    Why it matters: the batches whose gradients are cleared teach nothing, though their loss is logged.

    Fix: call zero_grad() only after step(), not for each micro-batch.

    Bad:

        for half in (slice(4), slice(4, 8)):
            optimizer.zero_grad()
            F.cross_entropy(model(x[half]), y[half]).backward()
        optimizer.step()

    Good:

        optimizer.zero_grad()
        for half in (slice(4), slice(4, 8)):
            F.cross_entropy(model(x[half]), y[half]).backward()
        optimizer.step()
    """
    optimizer, (lost, last) = update.optimizer, _lost_passes(update, log)
    if last is None or log.flat_shards or update.in_backward or update.skipped:
        return Skip("no gradients were seen to wait for an update")
    if not lost:
        return None
    # A loop that drops a bad batch now and then loses no fixed number of them.
    audited = [item for item in optimizer.updates if item.before is not None and not item.skipped]
    counts = [len(_lost_passes(item, log)[0]) for item in audited[-3:]]
    if set(counts) != {len(lost)} or not (len(counts) == 3 or (log.ended and sum(counts) >= 4)):
        return None if final else Wait(norms=True, gradient_uses=True)
    is_same_line, source = any(row.stack == last.stack for row in lost), lost[-1].source
    alike = [row for row in log.backwards if row.stack == lost[-1].stack and not is_same_line]
    is_used = any(row.reuses_earlier for row in log.backwards) or any(
        r.was_read or r.feeds_inputs for r in alike
    )
    message = (
        f"The gradients that backward{at(source)} makes for {describe(optimizer.parameters)} are cleared "
    )
    message += f"before {optimizer} has used them. Its step gets only the last pass's."
    message += "\nThe script makes its own use of that pass, so this may be meant." if is_used else ""
    facts: Facts = {
        "severity": "error" if is_same_line else "warning",
        "source": source,
        "cleared": len(lost),
    }
    return found(message, about=optimizer.parameters, sure=not is_used, **facts)


def _lost_passes(update: Update, log: LoopLog) -> tuple[list[Backward], Backward | None]:
    """The passes whose gradients were thrown away, and the last one that added to them."""
    own, last, served = update.optimizer, None, False
    lost: list[Backward] = []
    clips: list[Clipping] = []
    for row in log.audited_rows(update):
        served |= isinstance(row, Update)
        clips += [row] if isinstance(row, Clipping) else []
        if isinstance(row, Backward) and last is not None and not row.before[own].any():
            # A generator's pass also reaches the critic, and only the critic's share is thrown away.
            kept = (other for other, norms in row.before.items() if norms.any())
            served |= row.stack != last.stack and any(map(last.added_to, kept))
            has_moved = row.weights.get(own, last.weights[own]) != last.weights[own]
            lost, last = lost if served or has_moved else [*lost, last], None
        if isinstance(row, Backward) and row.added_to(own):
            last, served, clips = row if np.isfinite(row.after[own]).all() else None, False, []
    used = next((clip.before[own] for clip in clips if own in clip.before), update.before)
    if last is None or used is None or not used.any():
        return [], last
    # Gradients that are out of proportion to the last pass's were put together from saved ones.
    made, factors = last.after[own], [1, 1 / (last.scale or 1)]
    factors += [used.sum() / made.sum()] if clips or np.count_nonzero(made) > 2 else []
    is_unmixed = any(
        np.allclose(used, made * factor, rtol=1e-2 if clips else 1e-4, atol=0) for factor in factors
    )
    return lost if is_unmixed else [], last
