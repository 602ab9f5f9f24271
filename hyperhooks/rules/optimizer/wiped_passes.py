from __future__ import annotations

import numpy as np

from hyperhooks.findings import Severity
from hyperhooks.rules import Skip, Verdicts, Wait, found, rule
from hyperhooks.trace import Backward, Clipping, LoopLog, Update
from hyperhooks.trace.loop import Row
from hyperhooks.trace.parts import about, at, describe


@rule(
    "gradients-wiped",
    Severity.ERROR,
    "the batches whose gradients are cleared teach nothing, though their loss is computed and logged.",
    phase="update",
    explains=["zero-gradient", "update-rounds-away", "adapter-refrozen"],
    needs="norms",
)
def step_gets_only_the_last_pass(update: Update, log: LoopLog, final: bool) -> Verdicts:
    """The same code is given if the step gets only the last of several passes, in the same way for three
    updates. Inside Accelerate's `accumulate`, a `zero_grad()` before `backward()` has this effect.

    | Severity | When |
    | --- | --- |
    | Error | The lost pass comes from the same line as the last. |
    | Warning | It comes from another line. |
    | Info | The script uses the lost gradients' values later, as A-GEM does. |
    | Info | A pass from another line is measured, or gives an input a gradient, as for adversarial examples. |

    It is no fault if the pass served another optimizer (a GAN), if the weights moved in between (SAM), or if
    the step's gradient was put together from saved ones.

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
    optimizer, rows = update.optimizer, log.audited_passes(update) or []
    lost, last = _lost_passes(update, rows)
    if last is None or log.flat_shards or update.in_backward or update.skipped:
        yield Skip("no backward pass was seen to feed an update")
    if not lost or last is None or log.flat_shards or update.skipped:
        return
    # A loop that drops a bad batch now and then loses no fixed number of them.
    audited = [item for item in optimizer.updates if item.before is not None and not item.skipped]
    counts = [len(_lost_passes(item, log.audited_passes(item) or [])[0]) for item in audited[-3:]]
    if set(counts) != {len(lost)} or not (len(counts) == 3 or (log.ended and sum(counts) >= 4)):
        if not final and len(audited) < 8:
            yield Wait(
                "the run was too short to tell whether passes are lost in every update",
                norms=True,
                gradient_uses=True,
            )
        return
    is_same_line = any(row.stack == last.stack for row in lost)
    alike = [row for row in log.backwards if row.stack == lost[-1].stack]
    is_used = any(row.reuses_earlier for row in log.backwards)
    is_used |= not is_same_line and any(row.was_read or row.feeds_inputs for row in alike)
    yield found(
        f"The gradients that backward{at(lost[-1].source)} makes for {describe(optimizer.parameters)} are cleared "
        f"before {optimizer} has used them. Its step gets only the last pass's."
        + "\nThe script makes its own use of that pass, so this may be meant."
        * is_used,
        "call zero_grad() only after step(), not for each micro-batch.",
        severity=Severity.INFO if is_used else Severity.ERROR if is_same_line else Severity.WARNING,
        source=lost[-1].source,
        cleared=len(lost),
        **about(optimizer.parameters),
    )


def _lost_passes(update: Update, rows: list[Row]) -> tuple[list[Backward], Backward | None]:
    """The passes whose gradients were thrown away, and the last one that added to them."""
    own, lost, last, served = update.optimizer, [], None, False
    for row in rows:
        served |= isinstance(row, Update)
        if not isinstance(row, Backward):
            continue
        if last is not None and not row.before[own].any():
            # A generator's pass also reaches the critic, and only the critic's share is thrown away.
            served |= row.stack != last.stack and any(
                last.added_to(o) and norms.any() for o, norms in row.before.items()
            )
            has_moved = row.weights.get(own, last.weights.get(own)) != last.weights.get(own)
            lost, last = lost if served or has_moved else [*lost, last], None
        if row.added_to(own):
            last, served = row if np.isfinite(row.after[own]).all() else None, False
    return lost if last is not None and _is_all_that_counts(update, last, rows) else [], last


def _is_all_that_counts(update: Update, last: Backward, rows: list[Row]) -> bool:
    """Whether the step's gradients are the last pass's, and were not put together from saved ones."""
    clips = [row for row in rows[rows.index(last) :] if isinstance(row, Clipping)]
    made = last.after[update.optimizer]
    used = next(
        (clip.before[update.optimizer] for clip in clips if update.optimizer in clip.before), update.before
    )
    if used is None or not (used.any() and np.isfinite(used).all()):
        return False
    factors = [
        1,
        1 / (last.scale or 1),
        *[used.sum() / made.sum()] * bool(clips or np.count_nonzero(made) > 2),
    ]
    return any(np.allclose(used, made * factor, rtol=1e-2 if clips else 1e-4, atol=0) for factor in factors)
