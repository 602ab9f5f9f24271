from __future__ import annotations

import math

from hyperhooks.findings import Severity
from hyperhooks.rules import Blind, Skip, Verdicts, Wait, found, rule
from hyperhooks.trace import Backward, Clipping, LoopLog, Update
from hyperhooks.trace.parts import about, at, describe


@rule(
    "gradients-unscaled-twice",
    Severity.ERROR,
    "the updates all but vanish, or drown in the optimizer's epsilon.",
    phase="update",
    explains=["update-rounds-away", "gradients-wiped"],
    needs="norms",
)
def gradients_are_unscaled_twice(update: Update, log: LoopLog) -> Verdicts:
    """Error. Between backward and the step, gradients shrink by the square of the loss scale. `scaler.step()`
    unscales by itself, so remove the division by hand. It does so for each optimizer, so give no parameter to
    two.

    The scale is GradScaler's, or a constant of 8 or more that the loss is multiplied by.

    Bad:

        optimizer.zero_grad()
        scaler.scale(F.cross_entropy(model(x), y)).backward()
        for parameter in model.parameters():
            parameter.grad /= scaler.get_scale()
        scaler.step(optimizer)
        scaler.update()

    Good:

        optimizer.zero_grad()
        scaler.scale(F.cross_entropy(model(x), y)).backward()
        scaler.step(optimizer)
        scaler.update()
    """
    rows = log.audited_passes(update) or []
    passes = [row for row in rows if isinstance(row, Backward)]
    scale = passes and (passes[-1].scale or passes[-1].scale_by_hand)
    if not scale or update.before is None:
        yield Skip("the loss is not scaled")
    elif update.skipped:
        yield Wait("every audited update was skipped", norms=True)
    elif scale < 8 or scale == len(passes):
        yield Blind("the loss scale is too small to tell from other factors")
    else:
        made, used = (
            passes[-1].model_norms,
            dict(zip(update.optimizer.parameters, update.before, strict=False)),
        )
        if not used.keys() & made.keys() and len(used) == len(made):
            used = dict(zip(made, update.before, strict=True))  # master weights stand in, one for one
        clips = [
            row for row in rows[rows.index(passes[-1]) :] if isinstance(row, Clipping) and row.total_norm
        ]
        twice = []
        for parameter in (p for p in used if made.get(p)):
            clipped = math.prod(
                min(1, c.limit / ((c.total_norm or 0) + 1e-6)) for c in clips if parameter in c.parameters
            )
            left = (
                used[parameter] / made[parameter] / (clipped or 1) / (scale if update.unscales_itself else 1)
            )
            # A loop may also average over its micro-batches by hand.
            twice += [parameter] * any(abs(left * scale**2 * count - 1) < 0.03 for count in (1, len(passes)))
        if twice:
            yield found(
                f"The loss is scaled by {scale:,g}, but between backward and the step of {update.optimizer}"
                f"{at(update.source)}, the gradients of {describe(twice)} are divided by that twice.",
                "unscale once. scaler.step() does it for each optimizer that holds a parameter.",
                confirm=2,
                source=update.source,
                scale=scale,
                **about(twice),
            )
