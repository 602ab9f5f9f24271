import math

from hyperhooks.rules import Skip, Verdict, found, rule
from hyperhooks.trace import Backward, Clipping, LoopLog, Update
from hyperhooks.trace.parts import at


@rule("clip-misplaced", "error", explains=["gradients-unscaled-twice"], needs="norms")
def clipping_comes_before_unscaling(update: Update, log: LoopLog) -> Verdict:
    """It is also an error to clip while the gradients carry a GradScaler's scale. A limit that was multiplied
    by the scale is right.

    Why it matters: unscaling then shrinks the clipped gradients to almost nothing.

    Fix: call scaler.unscale_(optimizer) before clipping.

    Bad:

        optimizer.zero_grad()
        scaler.scale(F.cross_entropy(model(x), y)).backward()
        clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()

    Good:

        optimizer.zero_grad()
        scaler.scale(F.cross_entropy(model(x), y)).backward()
        scaler.unscale_(optimizer)
        clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    """
    last = Backward()
    for row in log.leading_to(update):
        last = row if isinstance(row, Backward) else last
        if (
            isinstance(row, Clipping)
            and row.scaled
            and (scale := last.scale)
            and row.limit <= min(50, scale / 20)
        ):
            # The script may have divided the gradients by the scale itself.
            unscaled = (
                math.hypot(*(last.model_norms.get(parameter, 0) for parameter in row.parameters)) / scale
            )
            if math.isfinite(unscaled) and (row.total_norm is None or row.total_norm > 4 * unscaled):
                message = f"Gradients are clipped to {row.limit:g}{at(row.source)} while they still carry "
                message += (
                    f"GradScaler's scale of {scale:,.0f}, so the true limit is {row.limit / scale:.2g}."
                )
                return found(message, about=row.parameters, source=row.source, limit=row.limit, scale=scale)
    return Skip("no gradients were clipped by torch.nn.utils in the audited steps")
