import math

from hyperhooks.rules import Blind, Skip, Verdict, Wait, found, rule
from hyperhooks.trace import Backward, Clipping, LoopLog, Update
from hyperhooks.trace.parts import at, describe


@rule(
    "gradients-unscaled-twice",
    "error",
    explains=["update-rounds-away", "gradients-wiped"],
    needs="norms",
    confirm=2,
)
def gradients_are_unscaled_twice(update: Update, log: LoopLog) -> Verdict:
    """Error. Between backward and the step, gradients shrink by the square of the loss scale. The scale is
    GradScaler's, or a constant of 8 or more that the loss is multiplied by.

    Why it matters: the updates all but vanish, or drown in the optimizer's epsilon.

    Fix: unscale once. scaler.step() does it for each optimizer that holds a parameter.

    Bad:

        optimizer.zero_grad()
        (1024 * F.cross_entropy(model(x), y)).backward()
        for parameter in model.parameters():
            parameter.grad /= 1024**2
        optimizer.step()

    Good:

        train(model, scaler=scaler)
    """
    rows = log.audited_rows(update)
    passes = [row for row in rows if isinstance(row, Backward)]
    if update.before is None or not (passes and (scale := passes[-1].scale or passes[-1].scale_by_hand)):
        return Skip("the loss is not scaled")
    if update.skipped:
        return Wait("every audited update was skipped", norms=True)
    if scale < 8 or scale == len(passes):
        return Blind("the loss scale is too small to tell from other factors")
    made, used = passes[-1].model_norms, dict(zip(update.optimizer.parameters, update.before, strict=False))
    if not used.keys() & made.keys() and len(used) == len(made):
        used = dict(zip(made, update.before, strict=True))  # master weights stand in, one for one
    clips = [row for row in rows[rows.index(passes[-1]) :] if isinstance(row, Clipping)]
    twice = []
    for parameter in filter(made.get, used):
        clipped = math.prod(clip.factor for clip in clips if parameter in clip.parameters) or 1
        left = used[parameter] / made[parameter] / clipped / (scale if update.unscales_itself else 1)
        # A loop may also average over its micro-batches by hand.
        if any(abs(left * scale**2 * count - 1) < 0.03 for count in (1, len(passes))):
            twice.append(parameter)
    message = f"The loss is scaled by {scale:,g}, but between backward and the step of {update.optimizer}"
    message += f"{at(update.source)}, the gradients of {describe(twice)} are divided by that twice."
    return found(message, about=twice, source=update.source, scale=scale) if twice else None
