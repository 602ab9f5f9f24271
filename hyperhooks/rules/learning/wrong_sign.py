from statistics import median

from hyperhooks.rules import Skip, Verdict, found, rule
from hyperhooks.trace import Curve, LoopLog
from hyperhooks.trace.starts import starts_untrained

_FITS = 8


@rule("loss-has-wrong-sign", "warning", explains=["loss-stuck-at-chance"], gives_way=True)
def error_is_maximised(curve: Curve, log: LoopLog) -> Verdict:
    """Warning. The loss is the negative of an error, such as cross-entropy, which has grown to three times
    that of a constant guess. It is an info if the model was trained before, as in unlearning, or has an
    opponent.

    Why it matters: the loss falls because the predictions get worse.

    Fix: take the minus sign away. torch's losses are already meant to be minimised.

    Bad:

        train(mlp, lambda: -F.cross_entropy(mlp(x), y), steps=60)

    Good:

        train(mlp, lambda: F.cross_entropy(mlp(x), y), steps=60)
    """
    if len(curve.fits) != 1 or len(fits := list(curve.fits[0])[-_FITS:]) < _FITS:
        return Skip("the loss is not one term of a known kind, or was seen too seldom")
    error, guess = median(fit.loss for fit in fits), median(max(fit.chance, fit.blank) for fit in fits)
    if not (curve.first and curve.level() < 3 * curve.first.loss < 0 and error > 3 * guess):
        return None
    message = f"The loss fell to {curve.level():.3g} while its {fits[-1].name} rose to {error:.3g}. "
    message += f"A guess gets {guess:.3g}."
    sure = starts_untrained(curve.model) and curve is log.curves[0] and not curve.takes_turns
    return found(message, model=curve.model, sure=sure, error=error)
