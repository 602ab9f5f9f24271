"""Whether a resume has restored the weights, moments, schedule, data and loss, judged by fingerprints."""

from __future__ import annotations

import math
import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from hyperhooks.hooks.naming import listed
from hyperhooks.hooks.state.snapshots import OptimizerState, Parameter, Position, Snapshot

BACK, CHANGED, LOST, UNKNOWN = "back", "changed", "lost", "unknown"
"""Only what is lost is a fault. What has changed may have been changed on purpose."""


@dataclass(frozen=True)
class Outcome:
    status: str
    text: str = ""
    names: Sequence[str] = ()


def _same_rates(first: Sequence[float], second: Sequence[float]) -> bool:
    return len(first) == len(second) and all(map(math.isclose, first, second))


def counterpart(now: OptimizerState, saved: Sequence[OptimizerState]) -> OptimizerState | None:
    checksums = {p.weights for p in now.parameters if p.distinct} | {
        p.moments for p in now.parameters if p.moments
    }

    def shared(other: OptimizerState) -> int:
        # The weights say whose it is. The moments may have gone to the wrong optimizer.
        found = sum(4 * (p.weights in checksums) + (p.moments in checksums) for p in other.parameters)
        return found and found + (other.kind == now.kind)

    best = max(saved, key=shared, default=None)
    return best if best is not None and shared(best) else None


def pair_up(now: OptimizerState, saved: OptimizerState) -> list[tuple[Parameter, Parameter]]:
    """Each parameter with its saved self: by its values, since a name may have changed, or else by name."""
    by_name = {parameter.name: parameter for parameter in saved.parameters}
    by_value = {parameter.weights: parameter for parameter in saved.parameters if parameter.distinct}
    pairs = []
    for parameter in now.parameters:
        named = by_name.get(parameter.name)
        same = (
            named if named and named.weights == parameter.weights else by_value.get(parameter.weights, named)
        )
        if same is not None:
            pairs.append((parameter, same))
    return pairs


def weights(pairs: list[tuple[Parameter, Parameter]], never_loaded: Collection[str]) -> Outcome:
    other = [(now, saved) for now, saved in pairs if now.weights != saved.weights]
    lost = [
        now.name
        for now, saved in other
        if now.name in never_loaded and now.moments and now.moments == saved.moments
    ]
    if lost:
        return Outcome(
            LOST, f"The weights of {listed(lost)} were not loaded, though their moments were.", lost
        )
    if other:
        names = [now.name for now, _ in other]
        return Outcome(
            CHANGED, f"The weights of {listed(names)} are not those that training had at the save.", names
        )
    return Outcome(BACK if pairs else UNKNOWN)


def moments(pairs: list[tuple[Parameter, Parameter]], saved: Sequence[OptimizerState]) -> Outcome:
    owners = {p.moments: p.name for optimizer in saved for p in optimizer.parameters if p.moments}
    other = [(now, own) for now, own in pairs if now.moments != own.moments]
    swapped = {now.name: owners[now.moments] for now, _ in other if now.moments in owners}
    if swapped:
        taker, giver = next(iter(swapped.items()))
        text = (
            f"The optimizer state of {listed(swapped)} belongs to other parameters: "
            f"{taker} has the moments of {giver}.\n"
            "An optimizer restores state by position, and the order of the parameters has changed."
        )
        return Outcome(LOST, text, list(swapped))
    dropped = [now.name for now, own in other if not now.moments and now.weights == own.weights]
    if dropped:
        return Outcome(LOST, f"The optimizer's moments of {listed(dropped)} start from zero.", dropped)
    if other:
        names = [now.name for now, _ in other]
        return Outcome(
            CHANGED, f"The optimizer's moments of {listed(names)} are not those of the save.", names
        )
    return Outcome(BACK)


def rate_is_back(now: OptimizerState, saved: OptimizerState) -> bool:
    return _same_rates(now.rates, saved.rates) or _same_rates(now.rates, saved.next_rates)


def schedule(now: OptimizerState, saved: OptimizerState) -> Outcome:
    before, after = saved.schedule, now.schedule
    rates = f"the learning rate is {max(now.rates):.4g}, and was {max(saved.rates):.4g}"
    if before and after and before.position and after.position < max(1, before.position - 1):
        text = f"The learning-rate schedule is at {after.position:,}, and was saved at {before.position:,}"
        text += "." if rate_is_back(now, saved) else f": {rates}."
        constant = _same_rates(saved.rates, saved.first_rates) and rate_is_back(now, saved)
        harmless = (before.restartable and rate_is_back(now, saved)) or constant or not any(saved.rates)
        return Outcome(LOST if after.recipe == before.recipe and not harmless else CHANGED, text)
    if rate_is_back(now, saved):
        return Outcome(BACK)
    if not (before or after) and _same_rates(now.rates, saved.first_rates):
        return Outcome(LOST, f"The learning-rate schedule starts again: {rates}.")
    # A loop that sets the rate itself has moved it on by one step.
    return Outcome(CHANGED if saved.next_rates or before else UNKNOWN, f"{rates[0].upper()}{rates[1:]}.")


def is_mid_pass(saved: Position) -> bool:
    if saved.index is None:
        return False
    if saved.next_index is not None:
        return saved.next_index > saved.index
    return saved.length is not None and saved.index + 1 < saved.length


def data(now: Position, saved: Position) -> Outcome:
    """`now.next_input` is the resumed run's first input."""
    if saved.next_input and now.next_input == saved.next_input:
        return Outcome(BACK)
    if now.index is not None and saved.index is not None and is_mid_pass(saved):
        repeats = now.opening in {saved.opening, saved.first_opening} - {0}
        if now.index < saved.index and (repeats or (now.shuffled and now.length == saved.length)):
            of = f" of {saved.length:,}" if saved.length else ""
            text = (
                "The data position is lost: the loader starts its pass again, "
                f"though the run had reached batch {saved.index + 1:,}{of}."
            )
            return Outcome(LOST, text)
        if now.index > saved.index and repeats and not saved.next_input:
            return Outcome(BACK)
    if now.next_input and now.next_input == saved.first_input:
        if not saved.next_input:
            return Outcome(UNKNOWN, "The data starts with the same batch as the run that saved did.")
        text = "The data position is lost: the data starts again with the first batch of the run that saved."
        # At the end of a pass, that only repeats an order.
        return Outcome(LOST if saved.index is None or is_mid_pass(saved) else CHANGED, text)
    if saved.next_input:
        return Outcome(CHANGED, "The first batch is not the one that followed the save.")
    return Outcome(UNKNOWN)


def loss(now: Sequence[float], saved: Snapshot) -> Outcome:
    """Whether the first losses after a load lie far above all of the last ones before the save."""
    if not now or len(saved.losses) < 8 or saved.first_loss is None:
        return Outcome(UNKNOWN)
    recent = saved.losses[len(saved.losses) // 2 :]
    usual, progress = statistics.median(recent), saved.first_loss - statistics.median(recent)
    margin = max(6 * statistics.pstdev(recent), 0.25 * progress, 0.1 * abs(usual))
    if min(now) <= max(usual + margin, *saved.losses[-16:]):
        return Outcome(BACK)
    text = f"The loss jumps from about {usual:.4g} before the save to {now[0]:.4g} after the load."
    return Outcome(LOST, f"{text} The run that saved began at {saved.first_loss:.4g}.")
