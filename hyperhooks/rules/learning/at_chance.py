import math
from itertools import takewhile
from statistics import fmean

import numpy as np

from hyperhooks.rules import Blind, Skip, Verdict, Wait, found, rule
from hyperhooks.rules.learning.causes import (
    LARGE_UPDATE,
    SMALL_UPDATE,
    describe_updates,
    has_metric_scores,
    too_early,
    update_ratios,
)
from hyperhooks.trace import Curve, LoopLog
from hyperhooks.trace.curve import WINDOW, Fit

_TOO_FEW = "too few predictions were seen to tell them from a guess"
_STEP_TO_ASK = 7 * WINDOW
"""Just after the first spot audit. If that left a doubt, more passes are traced, once."""
_FEWEST_PAIRS, _PLENTY_OF_PAIRS = 16, 500
_BRISK_UPDATE, _SLOW_STEPS = 2e-3, 2000
_RELAPSE_STEPS = 5 * WINDOW, 500
"""A tenth of the run, within these limits."""
_LEAST_GAIN = 0.04
"""Of the loss. A model that is 2% better than chance loses this much when targets are swapped."""


@rule("loss-stuck-at-chance", "warning", gives_way=True)
def predictions_say_nothing(curve: Curve, log: LoopLog, final: bool) -> Verdict:
    """Warning. The loss is no better than that of a constant guess, and stays the same when samples swap
    their targets. So a weak signal is told from none, whatever the label smoothing or the class balance. It
    is judged after 2,000 steps, or at the end of a run of 100, and never during a warm-up. It is an info in
    GANs and reinforcement learning, where the loss has other terms, and where a noisy task has a faint
    signal. A run that had learnt, and has then been back at chance for 80 steps or more, counts too.

    Why it matters: the model has learnt nothing from its inputs.

    Fix: print a few inputs beside their targets. They may be shuffled, sorted, cropped or split apart. If
    they match, try to overfit one batch.

    Bad:

        train(model, lambda: F.cross_entropy(model(rows(32)[0]), rows(32)[1]), steps=100)

    Good:

        train(model, lambda batch: F.cross_entropy(model(batch[0]), batch[1]), map(rows, [32] * 100))
    """
    if not curve.fits or curve.first is None:
        return Skip("the loss is of no kind whose chance level is known")
    early = too_early(curve, final or log.ended)
    if early and curve.steps != _STEP_TO_ASK:
        return early
    if not (terms := _late_fits(curve, curve.first.step)):
        return Skip("no late batch was seen whose targets differ among its samples")
    if relapse := _relapse(curve):
        terms = [relapse[len(relapse) // 2 :]]
    verdicts, fit = [_is_useless(fits) for fits in terms], terms[0][-1]
    loss, chance = fmean(item.loss for item in terms[0]), fmean(item.chance for item in terms[0])
    # Where the loss shows only in traced passes, the latest of them may be long ago.
    fallen = curve.level(steps=len(curve.recent) // 3) / (sum(map(_loss_of, terms)) * (curve.scale or 1) or 1)
    is_stale = fit.step < curve.recent[-1].step - WINDOW and fallen < 0.9
    if is_stale or (False in verdicts and (len(terms) > 1 or loss < 0.995 * chance)):
        return None
    if curve.is_falling:
        return Skip("the loss was still falling towards that of a constant guess")
    if None in verdicts:
        return Wait(_TOO_FEW, trace=True) if early else Blind(_TOO_FEW)
    if early:
        return early
    has_other_terms = fallen < 0.7 or (log.first_trace is not None and log.first_trace.has_unknown_terms)
    excuse = curve.need_not_fall or ("the loss has other terms" if has_other_terms else None)
    is_brisk = min(update_ratios(curve)[-2:], default=0) > _BRISK_UPDATE
    if has_metric_scores(log) and (False in verdicts or loss > 1.2 * chance):
        excuse = excuse or "the scores are scaled, and a margin may keep the loss above chance"
    if False in verdicts and (_has_learnt(curve) or not (fit.has_many_classes and is_brisk)):
        excuse = excuse or "the predictions do carry some signal, and the task may be noisy or slow"
    if fmean(item.pairs for item in terms[0]) <= 2 and curve.steps < _SLOW_STEPS and loss > 1.01 * chance:
        excuse = excuse or "batches of a few samples learn slowly, and the loss has yet to settle"
    cause, fix = _likely_cause(curve, loss / (chance or 1), fit, has_signal=False in verdicts)
    if relapse and curve.best:
        cause = f"It had been down to {curve.best.loss:.3g}, and has been back at chance since step "
        cause += f"{relapse[0].step:,}. Since then the targets no longer match the inputs, or the model "
        cause += f"has collapsed: {describe_updates(curve, (update_ratios(curve) or [0.0])[-1])}."
        fix = "look at the data that is read from that step on, and at the rate there."
    message = f"After {curve.steps:,} steps the {fit.name} is {loss:.3g}, "
    message += f"and a constant guess gets {chance:.3g}.\n{cause}"
    message += f"\nThat may be right, since {excuse}." if excuse else ""
    return found(message, fix, model=curve.model, sure=not excuse, loss=loss, chance=chance)


def _late_fits(curve: Curve, first_step: int) -> list[list[Fit]]:
    """For each term, those of the run's second half, or at least its last few."""
    half = (first_step + curve.recent[-1].step) / 2
    terms = [[fit for fit in fits if fit.pairs and fit.step > first_step + 2 * WINDOW] for fits in curve.fits]
    return [fits[-max(sum(fit.step >= half for fit in fits), 2 * WINDOW) :] for fits in terms if fits]


def _has_learnt(curve: Curve) -> bool:
    return curve.best is not None and 0 <= curve.best.loss < (curve.chance or 0) / 2


def _relapse(curve: Curve) -> list[Fit]:
    """The fits since the last good one, if a run that had learnt has settled at chance for long."""
    if len(curve.fits) != 1 or not _has_learnt(curve):
        return []
    fits = [fit for fit in curve.fits[0] if fit.pairs]
    since = list(takewhile(lambda fit: fit.loss > 0.7 * fit.chance, reversed(fits)))[::-1]
    if not since or since[-1].step - since[0].step < np.clip(curve.steps / 10, *_RELAPSE_STEPS):
        return []
    # A new task starts above chance, and shows a signal by the time that it gets there.
    late = since[len(since) // 2 :]
    return since if _loss_of(late) < 1.15 * fmean(fit.chance for fit in late) and _is_useless(late) else []


def _loss_of(fits: list[Fit]) -> float:
    return fmean(fit.loss for fit in fits)


def _likely_cause(curve: Curve, excess: float, fit: Fit, has_signal: bool) -> tuple[str, str]:
    """A sentence on the cause, and its fix. `excess` is the loss over that of a constant guess."""
    ratios = update_ratios(curve) or [0.0]
    updates = describe_updates(curve, max(ratios))
    if max(ratios) > 5 * LARGE_UPDATE or (excess > 1.2 and ratios[-1] > LARGE_UPDATE / 2):
        return f"The rate is likely too high: {updates}.", "lower the learning rate, or warm it up."
    latest = curve.update_sizes[-1].by_parameter if curve.update_sizes else {}
    first, last = next(iter(latest), None), next(reversed(latest), None)
    if first and last and latest[first] < SMALL_UPDATE and latest[last] > 100 * latest[first]:
        cause = f"The gradient vanishes: an update changes {last.name} by {latest[last]:.2g} of its size, "
        fix = "use ReLU or GELU, normalisation or residual connections, and scale the initial weights."
        return cause + f"and {first.name} by {latest[first]:.2g}.", fix
    if 0 < max(ratios) < 1e-4 * curve.peak_rate:
        fix = "check the initial weights, and whether pretrained ones were meant to be loaded."
        return f"The gradients vanish on their way through the model: {updates}.", fix
    if 0 < max(ratios) < 10 * SMALL_UPDATE:
        return f"The rate may be too low: {updates}.", "raise the learning rate."
    if excess > 2 and not fit.is_classification:
        fix = "standardise the targets, and see that the last activation can produce them."
        return "The predictions have not even reached the targets' mean and scale.", fix
    is_creeping = excess > 1.03 and ratios[-1] < 1e-3 and curve.level() < curve.level(len(curve.recent) // 3)
    if has_signal or is_creeping:
        fix = "train for longer or at a higher rate. If that does not help, check the labels."
        return f"So far the model has learnt little but the targets' average: {updates}.", fix
    cause = "The predictions fit other samples' targets about as well as their own, "
    return cause + "so the labels or targets are likely unrelated to the inputs.", ""


def _is_useless(fits: list[Fit]) -> bool | None:
    """None if the samples are too few to tell."""
    pairs, loss = sum(fit.pairs for fit in fits), _loss_of(fits)
    if loss < 0.7 * fmean(fit.chance for fit in fits):
        return False
    gain = sum(fit.pairs * fit.gain for fit in fits) / pairs
    error = math.sqrt(sum(fit.pairs * fit.gain_variance for fit in fits)) / pairs
    if gain > 2 * error and gain > 1e-3 * loss:
        return False
    is_sure = pairs >= _PLENTY_OF_PAIRS or (pairs >= _FEWEST_PAIRS and gain + 3 * error < _LEAST_GAIN * loss)
    return True if is_sure else None
