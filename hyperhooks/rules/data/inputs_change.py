from itertools import takewhile

from hyperhooks.rules import Facts, Skip, Verdict, Wait, found, rule
from hyperhooks.trace import Feed
from hyperhooks.trace.feeds import Reading, is_rescaled, likely_step, pooled

_CODES = ("input-changes-scale", "evaluation-input-differs")
"""Two inputs that went through one pipeline have one cause."""
_FEWEST_BEFORE, _IN_A_ROW = 4, 12


def _is_steady(readings: list[Reading]) -> bool:
    spreads = [reading.std for reading in readings]
    means = [reading.mean for reading in readings]
    return 0 < max(spreads) <= 2.5 * min(spreads) and max(means) - min(means) <= 2 * max(spreads)


@rule("input-changes-scale", "warning", check="input-steady", explains=_CODES)
def training_input_changes_scale(feed: Feed, final: bool) -> Verdict:
    """Warning. A training input was steady, then jumps to another scale and stays there. A slow drift, as in
    a curriculum or in reinforcement learning, is no fault.

    Why it matters: a later shard or source is prepared unlike the first, and the model unlearns what it knew.

    Fix: prepare all of the data in one way.

    Bad:

        train(model, lambda n: F.cross_entropy(model(x * 20 if n > 7 else x), y), range(20))

    Good:

        train(model, lambda n: F.cross_entropy(model(x), y), range(20))
    """
    if not feed.is_features or len(feed.latest) <= _FEWEST_BEFORE:
        return Skip("no input of floating-point data was read often enough")
    readings, last = list(feed.latest), feed.latest[-1]
    changed = list(takewhile(lambda item: not is_rescaled(item, last, feed.is_image), reversed(readings)))
    before = readings[: -len(changed)]
    if (
        len(before) < _FEWEST_BEFORE
        or len(last.shape) < 2
        or not (_is_steady(before) and _is_steady(changed))
    ):
        return None
    old, new = pooled(before), pooled(changed)
    if not is_rescaled(old, new, feed.is_image) or any(
        is_rescaled(old, r, feed.is_image) for r in feed.first[:4]
    ):
        return None
    if len(changed) < _IN_A_ROW:
        return None if final else Wait(patient=True)
    message = f"Until step {before[-1].step:,}, `{feed.name}` ran {old}.\n"
    message += f"Since step {new.step:,} it runs {new}.\n{likely_step(old, new)}"
    return found(message, owner=feed.name, step=new.step, source=feed.source)


@rule("evaluation-input-differs", "warning", phase="evaluation", explains=_CODES[1:])
def evaluation_is_prepared_otherwise(feed: Feed) -> Verdict:
    """Warning. A model is evaluated on inputs of another scale than it is trained on. Images must differ by a
    factor of five, or be centred on one side and run from 0 to 1 on the other. Other inputs must differ by a
    factor of eight, since series drift. It is an info where the call may be one of sampling.

    Why it matters: validation scores the model on inputs that it has never seen, and so picks the wrong one.

    Fix: give the evaluation data the same scaling and normalisation as the training data.

    Bad:

        train(model).eval()
        model(torch.randn(64, 6) * 20 + 100)

    Good:

        train(model).eval()
        model(torch.randn(64, 6))
    """
    evaluated = [reading for reading in feed.evaluated if not reading.is_constant]
    trained = [reading for reading in feed.latest if not reading.is_constant] if evaluated else []
    if len(trained) < _FEWEST_BEFORE:
        return Skip("no model was seen to be evaluated on the kind of input that it is trained on")
    old, new = pooled(trained), pooled(evaluated)
    rows = sum(reading.shape[0] for reading in evaluated)
    if len(new.shape) != len(old.shape) or len(new.shape) < 2 or (not feed.is_image and rows < 16):
        return Skip("too few evaluation samples were seen")
    if not all(is_rescaled(a, b, feed.is_image) for a in (old, *trained) for b in (new, *evaluated)):
        return None
    message = f"In training, the input `{feed.name}` of {feed.model.name} runs {old}.\n"
    message += f"In the evaluation at {feed.evaluation_source}, it runs {new}.\n{likely_step(old, new)}"
    facts: Facts = {"source": feed.evaluation_source, "training_source": feed.source}
    return found(message, owner=feed.name, sure=feed.evaluated_from_loader or not feed.others, **facts)
