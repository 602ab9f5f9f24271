from hyperhooks.names import in_words
from hyperhooks.rules import Facts, Skip, Verdict, Wait, found, rule
from hyperhooks.sampling import spread
from hyperhooks.trace import Layer, Model, Op, Trace
from hyperhooks.trace.parts import listed

_SLOWEST = 1e-4


def _momentum(op: Op) -> float | None:
    """0 where the layer has statistics, but does not hand them to the operator."""
    if "running_mean" in op.settings or op.settings.get(1, "given") is None:
        return 0.0
    return op.setting(6, "momentum")


@rule("running-statistics-stuck", "warning", check="running-statistics", phase="forward", needs="ops")
def running_statistics_never_move(model: Model, traces: list[Trace]) -> Verdict:
    """Warning. A batch norm trains on each batch's own statistics, but its running statistics stay at their
    start: its momentum is 0 or next to it, or `track_running_stats` was turned off after it was made. It is
    an info where they were loaded from a checkpoint, and for a momentum of 0.9 or more, which in torch keeps
    little but the last batch.

    Why it matters: in eval mode the layer normalises with a mean of 0 and a variance of 1, so the model
    scores far worse than in training.

    Fix: use a momentum such as 0.1. It is the weight of the new batch, and so 1 minus that of Keras.

    Bad:

        model.encoder[1].momentum = 0.0
        train(model)

    Good:

        model.encoder[1].momentum = 0.1
        train(model)
    """
    momenta: dict[Layer, float] = {}
    for op in (op for trace in traces for op in trace.ops if op.name == "batch_norm" and op.traced):
        layer, momentum = op.site.layer, _momentum(op)
        is_training = op.site.model is model and op.setting(5, "training")
        if is_training and layer and layer.running_mean and momentum is not None:
            momenta[layer] = max(momentum, momenta.get(layer, 0))
    if not momenta:
        return Skip("no batch norm was seen to train")
    stuck = [layer for layer, momentum in momenta.items() if momentum <= _SLOWEST]
    if not (layers := stuck or [layer for layer, momentum in momenta.items() if 0.9 <= momentum < 1]):
        return None
    names, momentum = [layer.name for layer in layers], momenta[layers[0]]
    facts: Facts = {"owner": f"{names[0]}.running_mean", "model": model, "layers": names[:20]}
    lead = f"The running statistics of batch norm in {listed([*map(in_words, names)], 2)}"
    if not stuck:
        message = f"{lead} follow little but the last batch: the momentum is {momentum:g}."
        return found(
            message, sure=False, why_unsafe="evaluation depends on the last training batch.", **facts
        )
    if momentum:
        return found(f"{lead} hardly move: the momentum is {momentum:g}.", **facts)
    means = [layer.running_mean for layer in spread(stuck, 2) if layer.running_mean]
    if any(mean.moved for mean in means):
        return None  # as with a second pass that is kept from counting
    if means[0].readings < 4:
        return Wait("the run was too short to tell whether running statistics move", weights=means)
    message = f"{lead} never move: the momentum is 0, or they are not tracked."
    if sure := all(mean.all_zero for mean in means):
        message += "\nThey still have their initial values."
    return found(message, sure=sure, **facts)
