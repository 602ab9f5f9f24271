import numpy as np

from hyperhooks.rules import Skip, Verdict, found, rule
from hyperhooks.trace import Backward, LoopLog, Update
from hyperhooks.trace.parts import at, describe


@rule(
    "missing-zero-grad",
    "error",
    phase="backward",
    explains=["scaler-skips-all-steps"],
    needs="norms",
    confirm=2,
)
def old_gradients_are_added_to(update: Update, log: LoopLog) -> Verdict:
    """Error. In two updates, a gradient that the update before had used was still there, unchanged, and
    backward added to it. The gradients themselves are read, so any way of clearing or decaying them counts.
    `model.zero_grad()` does not reach parameters outside that model.

    Why it matters: every update also contains the earlier gradients, so steps grow and point the wrong way.

    Fix: call this optimizer's zero_grad() once between each step() and the next backward().

    Bad:

        F.cross_entropy(model(x), y).backward()
        optimizer.step()

    Good:

        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
    """
    optimizer = update.optimizer
    passes = [row for row in log.audited_rows(update) if isinstance(row, Backward)]
    left = optimizer.updates[-2].after if len(optimizer.updates) > 1 else None
    if left is None or update.after is None or left.shape != update.after.shape or not passes:
        return Skip("no two updates in a row were audited")
    uncleared, added_to = update.after != 0, np.zeros(len(left), dtype=bool)
    for row in passes:
        before, after = row.before[optimizer], row.after[optimizer]
        uncleared &= (before != 0) & np.isclose(before, left, rtol=1e-6, atol=0, equal_nan=True)
        added_to |= ~np.isclose(after, before, rtol=1e-9, atol=0) | np.isinf(after)
        left = after
    if not (stale := [p for p, bad in zip(optimizer.parameters, uncleared & added_to, strict=False) if bad]):
        return None
    message = f"The gradients of {describe(stale)} were not cleared after {optimizer} had used them, and the "
    message += f"backward pass{at(passes[-1].source)} added to them."
    return found(message, about=stale, source=passes[-1].source)
