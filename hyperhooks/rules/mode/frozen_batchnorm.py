from hyperhooks.names import ancestors, in_words
from hyperhooks.rules import Facts, Skip, Verdict, Wait, found, rule
from hyperhooks.sampling import spread
from hyperhooks.trace import LoopLog, Model
from hyperhooks.trace.parts import listed, members, parts_of, shapes_of


@rule("frozen-batchnorm-updates", "warning", phase="forward")
def frozen_statistics_move(model: Model, log: LoopLog) -> Verdict:
    """Warning. A part's weights are frozen, but it is in train mode, so its running statistics still change.
    It is an info where trained layers come before the batch norm, as adapters do, and for a frozen twin of a
    trained part. A momentum encoder, whose weights move too, is no fault.

    Why it matters: the frozen part's features drift, and it no longer matches the checkpoint that it came
    from.

    Fix: call eval() on the frozen part, and again after every model.train().

    Bad:

        model.encoder.requires_grad_(False)
        train(model)

    Good:

        model.encoder.requires_grad_(False).eval()
        train(model)
    """
    norms = {name: layer.running_mean for name, layer in model.layers.items() if layer.running_mean}
    if not norms:
        return Skip("the model has no batch norm")
    # A GAN's loop freezes its critic for every other update.
    frozen = {part.name: part for part in parts_of(p for p in model.parameters if p.is_frozen)}
    layers = [name for name in norms if model.layers[name].training and frozen.keys() & ancestors(name)]
    parts = [part for name, part in frozen.items() if any(name in ancestors(layer) for layer in layers)]
    statistics, weights = [norms[name] for name in spread(layers, 4)], spread(members(parts), 6)
    if not layers or any(parameter.moved for parameter in weights):
        return None
    if statistics[0].readings < 4:
        return Wait(
            "the run was too short to tell whether frozen statistics move", weights=statistics + weights
        )
    if not any(item.moved for item in statistics):
        return None
    # Statistics have to follow layers that learn before them, and a target network follows its twin.
    order, trainable = list(model.layers), {p.layer_name for p in model.parameters if p.trainable}
    earlier = ((name, other) for name in layers for other in order[: order.index(name)] if other in trainable)
    follows = any("." not in name or model.part_of(name) == model.part_of(other) for name, other in earlier)
    trained = [shapes_of(part.parameters) for part in parts_of(p for p in log.parameters if p.trainable)]
    shapes = (shapes_of(part.parameters) for part in parts if len(part.parameters) > 2)
    has_twin = any(own == twin[: len(own)] for own in shapes for twin in trained)
    message = f"The weights of {listed(parts, 2)} are frozen, but train mode still changes the running "
    message += f"statistics of batch norm in {listed([*map(in_words, layers)], 2)}."
    facts: Facts = {"layers": layers[:20], "parts": [str(part) for part in parts[:20]]}
    return found(message, owner=parts[0].name, model=model, sure=not (follows or has_twin), **facts)
