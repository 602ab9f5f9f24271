from __future__ import annotations

import math

from hyperhooks.findings import Severity
from hyperhooks.rules import Skip, Verdicts, found, rule
from hyperhooks.trace import Backward, Clipping, LoopLog, Update
from hyperhooks.trace.parts import about, at

_ONLY_MEASURES = 1e6
"""With a limit this high, the call is there for the norm that it returns."""


@rule(
    "clip-misplaced",
    Severity.ERROR,
    "nothing protects the run from a gradient spike.",
    phase="update",
    needs="norms",
)
def clipping_is_out_of_order(update: Update, log: LoopLog) -> Verdicts:
    """Error. `clip_grad_norm_` or `clip_grad_value_` comes at the wrong moment. The order is backward,
    `scaler.unscale_`, clip, step.

    - After the step or before backward, it does nothing.
    - Before unscaling, it makes the true limit smaller by the loss scale.
    - A warning: every call is given no parameters, as happens with a generator that has been used up.

    A call with a limit of a million or more only measures, and a limit that was multiplied by the scale is
    right. Clipping that is written by hand is not seen.

    Bad:

        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.zero_grad()

    Good:

        F.cross_entropy(model(x), y).backward()
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    """
    optimizer, held = update.optimizer, update.optimizer.parameters
    backward, clips, idle = None, [], None
    for row in log.leading_to(update):
        if isinstance(row, Backward):
            backward = row
        elif isinstance(row, Clipping) and row.limit < _ONLY_MEASURES:
            clips.append(row)
            had_gradients = [row.parameters[parameter] for parameter in held if parameter in row.parameters]
            if backward is None and had_gradients:
                idle = row, "after the step has used them" if any(had_gradients) else "before backward"
            elif backward is not None and any(had_gradients):
                yield from _if_scaled(row, backward)
                return
    # With no backward at all, the loop sets the gradients itself, and their order cannot be seen.
    if idle and backward:
        yield found(
            f"Gradients are clipped{at(idle[0].source)} {idle[1]}, so {optimizer} steps with unclipped ones.",
            "clip between backward() and step().",
            confirm=2,
            source=idle[0].source,
            **about(held),
        )
    elif clips and all(clip.is_empty for clip in clips):
        yield found(
            f"The call that clips gradients{at(clips[-1].source)} is given no parameters, so {optimizer} steps "
            "with unclipped ones.",
            "pass a list, or call parameters() anew: a generator is empty after its first use.",
            severity=Severity.WARNING,  # the list may be meant for a part that this run does not have
            confirm=4,
            source=clips[-1].source,
            **about(held),
        )
    else:
        yield Skip("no gradients were clipped by torch.nn.utils in the audited steps")


def _if_scaled(clip: Clipping, backward: Backward) -> Verdicts:
    scale = backward.scale or 0
    unscaled = math.hypot(*(backward.model_norms.get(parameter, 0) for parameter in clip.parameters)) / (
        scale or 1
    )
    # The script may have multiplied the limit by the scale, or have divided the gradients by it.
    if clip.scaled and math.isfinite(unscaled) and clip.limit <= min(50, scale / 20):
        if clip.total_norm is None or clip.total_norm > 4 * unscaled:
            yield found(
                f"Gradients are clipped to {clip.limit:g}{at(clip.source)} while they still carry GradScaler's "
                f"scale of {scale:,.0f}, so the true limit is {clip.limit / scale:.2g}.",
                "call scaler.unscale_(optimizer) before clipping.",
                instead={
                    "why_unsafe": "unscaling then shrinks the clipped gradients to almost nothing.",
                    "explains": ("gradients-unscaled-twice",),
                },
                source=clip.source,
                limit=clip.limit,
                scale=scale,
                **about(list(clip.parameters)),
            )
