from hyperhooks.rules import Skip, Verdict, Wait, found, rule
from hyperhooks.rules.learning.causes import curve_of, rate_too_high
from hyperhooks.trace import LoopLog, Trace
from hyperhooks.trace.starts import starts_untrained
from hyperhooks.trace.units import SQUASHERS, has_enough, units_in

_MOSTLY, _ALMOST_ALL = 0.6, 0.9


@rule("saturated-units", "warning", explains=["zero-gradient"], gives_way=True)
def most_outputs_are_at_the_limit(traces: list[Trace], log: LoopLog, final: bool) -> Verdict:
    """In ten batches, over 60% of a hidden tanh's or sigmoid's outputs lie where its slope is under 4% of the
    peak. It is a warning if the model starts so, or if large updates have driven 90% there and the loss is
    near chance. Otherwise it is an info: trained gates and codes saturate by design.

    Why it matters: almost no gradient passes, so this layer and all before it hardly learn.

    Fix: scale the layer's initial weights by 1 / √fan-in, normalise its inputs, or lower the learning rate.

    Bad:

        model.encoder[1] = nn.Identity()
        nn.init.normal_(model.encoder[0].weight, std=10)
        train(model)

    Good:

        model.encoder[1] = nn.Identity()
        train(model)
    """
    if not (layers := units_in(traces, SQUASHERS)):
        return Skip("no hidden layer has a tanh or a sigmoid")
    flat = {weight: units for weight, units in layers.items() if units.saturated_share >= _MOSTLY}
    if not flat:
        return None
    first = units_in([log.first_trace], SQUASHERS)
    born_so = [
        w for w in flat if w in first and first[w].saturated_share >= _MOSTLY and traces[0] is log.first_trace
    ]
    weight = born_so[0] if born_so else max(flat, key=lambda weight: flat[weight].saturated_share)
    units, curve = flat[weight], curve_of(weight, log)
    is_lost = (
        curve is not None and curve.level() > 0.7 * (curve.chance or float("inf")) and not curve.need_not_fall
    )
    driven = rate_too_high(curve) if is_lost and units.saturated_share >= _ALMOST_ALL else ""
    if not has_enough(traces, final) and (born_so or driven):
        return Wait("many outputs were saturated, but too few batches were seen", trace=True)
    message = f"{units.saturated_share:.0%} of the outputs of the {units.activation.name} after "
    message += f"{units.layer.site.layer or weight.name} are saturated."
    if born_so and weight.start:
        gain = weight.start.rms * (weight.size / units.count) ** 0.5
        cause = (
            f"its weights are {gain:.0f} times as large as 1 / √fan-in"
            if gain > 2
            else "its inputs are large"
        )
        message += f"\nThey were so from the start: {cause}."
    sure = starts_untrained(weight.model) if born_so else bool(driven)
    return found(f"{message}\n{driven}", at=units.layer, sure=sure, saturated_share=units.saturated_share)
