from __future__ import annotations

import numpy as np

from hyperhooks.findings import Severity
from hyperhooks.rules import Skip, Verdicts, found, rule
from hyperhooks.trace import Backward, LoopLog, Update
from hyperhooks.trace.parts import about, at, describe


@rule(
    "missing-zero-grad",
    Severity.ERROR,
    "every update also contains the earlier gradients, so steps grow and point the wrong way.",
    phase="backward",
    explains=["scaler-skips-all-steps"],
    needs="norms",
)
def old_gradients_are_added_to(update: Update, log: LoopLog) -> Verdicts:
    """Error. In two updates, a gradient that the update before had used was still there, unchanged, and
    backward added to it. Call that optimizer's `zero_grad()` between each `step()` and the next `backward()`.
    `model.zero_grad()` does not reach parameters outside that model.

    The gradients themselves are read, so any way of clearing or decaying them counts.

    Bad:

        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    Good:

        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    """
    optimizer, passes = update.optimizer, log.audited_passes(update)
    left = optimizer.updates[-2].after if len(optimizer.updates) > 1 else None
    if left is None or update.after is None or left.shape != update.after.shape or passes is None:
        yield Skip("no two updates in a row were audited")
        return
    uncleared, added_to = (left != 0) & (update.after != 0), np.zeros(len(left), dtype=bool)
    for row in passes:
        if isinstance(row, Backward):
            before, after = row.before[optimizer], row.after[optimizer]
            uncleared &= np.isclose(before, left, rtol=1e-6, atol=0, equal_nan=True) & (before != 0)
            added_to |= ~np.isclose(after, before, rtol=1e-9, atol=0) | np.isinf(after)
            left, source = after, row.source
    if stale := [
        parameter for parameter, bad in zip(optimizer.parameters, uncleared & added_to, strict=False) if bad
    ]:
        yield found(
            f"The gradients of {describe(stale)} were not cleared after {optimizer} had used them, and the "
            f"backward pass{at(source)} added to them.",
            "call this optimizer's zero_grad() once between each step() and the next backward().",
            confirm=2,
            source=source,
            **about(stale),
        )
