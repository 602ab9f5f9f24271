from hyperhooks.rules import Skip, Verdict, Wait, found, rule
from hyperhooks.rules.learning.causes import curve_of, rate_too_high
from hyperhooks.trace import Curve, LoopLog, Trace
from hyperhooks.trace.starts import starts_untrained
from hyperhooks.trace.units import RECTIFIERS, has_enough, units_in

_MOSTLY_DEAD, _ALMOST_ALL_DEAD, _DIED = 0.75, 0.9, 0.4
_FEWEST_ROWS = 80
_DEADLY_UPDATE, _SOLVED = 0.5, 0.02


@rule("dead-units", "warning", explains=["zero-gradient"], gives_way=True)
def most_units_never_fire(traces: list[Trace], log: LoopLog, final: bool) -> Verdict:
    """Three quarters of a hidden layer's ReLU, GELU or SiLU units are off for every sample of ten batches. It
    is a warning if they died under updates of half the weights' size, and the task is not solved all the
    same, or if nine tenths of an untrained layer are dead from the start. Otherwise it is an info: trained
    models can be very sparse.

    Why it matters: a unit that is always off gets no gradient and cannot come back, so the layer is far
    narrower than it looks.

    Fix: lower the learning rate or warm it up. If they are dead from the start, check the bias and the
    inputs' mean.

    Bad:

        nn.init.constant_(mlp.hidden.bias[2:], -9)
        train(mlp, lambda: F.cross_entropy(mlp(x), y))

    Good:

        nn.init.zeros_(mlp.hidden.bias)
        train(mlp, lambda: F.cross_entropy(mlp(x), y))
    """
    if not (layers := units_in(traces, RECTIFIERS)):
        return Skip("no hidden layer has a rectifier")
    dead = {weight: units for weight, units in layers.items() if units.dead_share >= _MOSTLY_DEAD}
    if not dead:
        return None
    dead = {weight: units for weight, units in dead.items() if units.rows >= _FEWEST_ROWS}
    if not dead or not has_enough(traces, final):
        return Wait("many units were off, but too few samples were seen to call them dead", trace=True)
    first = units_in([log.first_trace], RECTIFIERS)
    at_start = {weight: first[weight].dead_share for weight in dead if weight in first}
    died = [w for w, share in at_start.items() if dead[w].dead_share - share >= _DIED]
    killed = [weight for weight in died if _was_harmed(curve_of(weight, log), dead[weight].dead_share)]
    born_dead = [w for w, share in at_start.items() if min(share, dead[w].dead_share) >= _ALMOST_ALL_DEAD]
    born_dead = [weight for weight in born_dead if starts_untrained(weight.model)]
    weight = (killed or born_dead or list(dead))[0]
    units = dead[weight]
    layer = units.layer.site.layer or weight.name
    message = f"{units.dead_share:.0%} of the {units.count:,} units of {layer} are dead: "
    message += f"their {units.activation.name} was off for all of {units.rows:,} samples."
    message += f" So it is in {len(dead) - 1} more of the {len(layers)} layers." if len(dead) > 1 else ""
    if weight in died:
        message += f"\nAt the start it was {at_start[weight]:.0%}. {rate_too_high(curve_of(weight, log))}"
    elif weight in at_start:
        message += "\nThey were dead from the start, so the cause is in the initial values or the inputs."
    return found(message, at=units.layer, sure=bool(killed or born_dead), dead_share=units.dead_share)


def _was_harmed(curve: Curve | None, dead_share: float) -> bool:
    """A wide layer on a simple task loses most of its units at a usual rate, and does not miss them."""
    if curve is None or curve.first is None or not rate_too_high(curve, _DEADLY_UPDATE):
        return False
    return dead_share > 0.95 or curve.level() > _SOLVED * (curve.chance or curve.first.loss)
