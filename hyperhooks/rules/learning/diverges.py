from statistics import median

from hyperhooks.rules import Skip, Verdict, found, rule
from hyperhooks.rules.learning.causes import rate_too_high
from hyperhooks.trace import Curve
from hyperhooks.trace.curve import WINDOW

_WINDOWS_TO_PROVE = 3
_LONG_AFTER = 1000
"""A run that went well for so many steps does not diverge because of what was found at its start."""


@rule("loss-diverges", "warning", explains=["loss-stuck-at-chance"], gives_way=True)
def loss_ends_far_above_its_start(curve: Curve, final: bool) -> Verdict:
    """Warning. For 48 steps, or for the last 16 of the run, the loss has been three times as high as at first
    and as that of a constant guess. Where that guess is not known it takes thirty times, and a sign that the
    rate is at fault. It is an info without that sign, and in GANs and reinforcement learning.

    Why it matters: the model is worse than before it was trained, though every number is finite.

    Fix: lower the learning rate or warm it up, check which way its schedule goes, and clip the gradients.

    Bad:

        optimizer = Adam(model.parameters(), 50)
        train(model, lambda: F.mse_loss(model(x), x[:, :3]), optimizer=optimizer, steps=20)

    Good:

        optimizer = Adam(model.parameters(), 0.01)
        train(model, lambda: F.mse_loss(model(x), x[:, :3]), optimizer=optimizer, steps=20)
    """
    first, best, windows = curve.first, curve.best or curve.first, 1 if final else _WINDOWS_TO_PROVE
    if first is None or best is None or len(curve.recent) < (WINDOW / 2 if final else windows * WINDOW):
        return Skip("the run was too short to tell where its loss goes")
    level, latest = min(curve.level(index * WINDOW) for index in range(windows)), curve.recent[-1]
    # One batch may have been easy. A loss that rose at once has no lower window than its first step.
    start = max(abs(first.loss), curve.chance or 0, min(best.loss, 3 * abs(first.loss)))
    is_recovering = not final and curve.level() < curve.level((windows - 1) * WINDOW) / 2
    if not 0 < 3 * start < level or is_recovering:
        return None
    terms = [[fit for fit in fits if fit.step > latest.step - windows * WINDOW] for fits in curve.fits]
    excess = [median(f.loss / (max(f.chance, f.blank) or 1) for f in fits) for fits in terms if fits]
    if not (max(excess) > 3 if excess else level > 30 * start):
        return None
    message = f"The loss went from {first.loss:.3g} to {curve.level():.3g}"
    message += (
        f", and was lowest near step {best.step:,}, at {best.loss:.3g}." if best.loss < first.loss else "."
    )
    message += f" A constant guess gets {curve.chance:.3g}." if curve.chance else ""
    cause = rate_too_high(curve)
    if latest.rate > 2 * best.rate > 0:
        cause = f"The learning rate (lr) rose from {best.rate:.3g} to {latest.rate:.3g} meanwhile. {cause}"
    message += (
        f"\n{cause or 'The updates were of a usual size, so check the sign of the loss, and the data.'}"
    )
    if excuse := curve.need_not_fall:
        message += f"\nThat may be right, since {excuse}."
    return found(
        message,
        model=curve.model,
        sure=not excuse and bool(excess or cause),
        gives_way=best.step - first.step < _LONG_AFTER,
        first_loss=first.loss,
        loss=curve.level(),
        lr=latest.rate,
    )
