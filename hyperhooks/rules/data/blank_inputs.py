from itertools import takewhile

from hyperhooks.rules import Facts, Verdict, Wait, found, rule
from hyperhooks.trace import Feed
from hyperhooks.trace.feeds import FIRST_READINGS, Reading

_SYMPTOMS = ("blank-input", "zero-gradient", "repeated-batches")
_FEWEST_AT_END, _IN_A_ROW = 8, 12


@rule("blank-input", "warning", check="input-varies", explains=_SYMPTOMS)
def input_is_blank(feed: Feed, final: bool) -> Verdict:
    """Warning. An input that a layer reads holds a single value, in batch after batch: from the start, or
    from some step on. Masks and starting states are no fault. It is an info where other inputs still vary and
    this one has varied before, as an image does in a stretch of text-only batches.

    Why it matters: the model cannot tell the samples apart by it, and can only learn the labels' frequencies.

    Fix: look at a batch. Values from 0 to 1 that were cast to integers, and failed reads, give zeros.

    Bad:

        loss = llava(captions, pixel_values=images * 0, labels=caption_labels).loss

    Good:

        loss = llava(captions, pixel_values=images, labels=caption_labels).loss
    """
    blank = list(takewhile(lambda reading: reading.is_constant, reversed(feed.latest)))
    if not blank or feed.stepwise or not _is_data(feed, blank[0]):
        return None
    from_start = all(reading.is_constant for reading in feed.first)
    has_company = any(_varies(other) for other in feed.others)
    if from_start and not _must_vary(feed, blank[0]):
        return None
    if not from_start and sum(not reading.is_constant for reading in feed.first) < 0.9 * min(
        8, len(feed.first)
    ):
        return None
    needed = _FEWEST_AT_END if final else FIRST_READINGS if from_start and has_company else _IN_A_ROW
    if len(blank) < needed:
        return None if final and not from_start else Wait(patient=True)
    since = "in every batch so far" if from_start else f"since step {blank[-1].step:,} or a little before"
    lines = [f"Every value of `{feed.name}` has been {blank[0].low:g} {since}."]
    if earlier := [reading for reading in (*feed.first, *feed.latest) if not reading.is_constant]:
        lines.append(f"At step {earlier[-1].step:,} it ran {earlier[-1]}.")
    lines.append(f"It goes into {feed.entry.op if feed.entry else feed.model.name}.")
    facts: Facts = {"source": feed.source, "value": blank[0].low, "step": blank[-1].step}
    return found("\n".join(lines), owner=feed.name, sure=from_start or not has_company, **facts)


def _varies(feed: Feed) -> bool:
    """Whether its latest batch held several values. Masks and token types do not count."""
    last = feed.latest[-1] if feed.latest else None
    return last is not None and len(last.shape) > 1 and last.high - last.low > (not feed.floating)


def _is_data(feed: Feed, blank: Reading) -> bool:
    """One sample may well be blank, unless it is an image."""
    has_values = feed.is_features or feed.entry is not None
    has_values |= feed.is_first and any(reading.high - reading.low > 2 for reading in feed.first)
    return has_values and len(blank.shape) > 1 and (blank.shape[0] > 1 or feed.is_image)


def _must_vary(feed: Feed, blank: Reading) -> bool:
    """Whether an input that never varied has to. A model that needs no input is often fed ones."""
    others = [other for other in feed.others if _varies(other)]
    if feed.entry is None or feed.is_placeholder or any(other.floating for other in others):
        return False
    return feed.is_image or (not blank.high and (feed.is_transformers or not others))
