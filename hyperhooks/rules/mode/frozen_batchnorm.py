from __future__ import annotations

from hyperhooks.findings import Severity
from hyperhooks.rules import Skip, Verdicts, Wait, found, rule
from hyperhooks.sampling import spread
from hyperhooks.trace import LoopLog, Model
from hyperhooks.trace.parts import Part, ancestors, listed, members, parts_of, shapes_of


@rule(
    "frozen-batchnorm-updates",
    Severity.WARNING,
    "the frozen part's features drift, and it no longer matches the checkpoint that it came from.",
    phase="forward",
)
def frozen_statistics_move(model: Model, log: LoopLog) -> Verdicts:
    """Warning. A part's weights are frozen, but it is in train mode, so its running statistics still change.
    Its features drift, and it no longer matches its checkpoint. Call `eval()` on the part, and again after
    every `model.train()`.

    It is an info where trained layers come before the batch norm, as adapters do, and for a frozen twin of a
    trained part. A momentum encoder, whose weights move too, is no fault.

    Bad:

        model.encoder.requires_grad_(False)
        train(model)

    Good:

        model.encoder.requires_grad_(False).eval()
        train(model)
    """
    norms = {name: layer.running_mean for name, layer in model.layers.items() if layer.running_mean}
    if not norms:
        yield Skip("the model has no batch norm")
        return
    # A GAN's loop freezes its critic for every other update.
    frozen = {
        part.name: part
        for part in parts_of(p for p in model.parameters if not p.trainable and p.first_gradient is None)
    }
    layers = [name for name in norms if model.layers[name].training and frozen.keys() & ancestors(name)]
    parts = [part for name, part in frozen.items() if any(name in ancestors(layer) for layer in layers)]
    statistics, weights = [norms[name] for name in spread(layers, 4)], spread(members(parts), 6)
    if not layers or any(parameter.moved for parameter in weights):
        return
    if statistics[0].readings < 4:
        yield Wait(
            "the run was too short to tell whether frozen statistics move", weights=[*statistics, *weights]
        )
    elif any(item.moved for item in statistics):
        yield Skip("frozen statistics move, which may be meant")
        yield found(
            f"The weights of {listed(parts, 2)} are frozen, but train mode still changes the running statistics "
            f"of batch norm in {listed(layers, 2)}.",
            "call eval() on the frozen part, and again after every model.train().",
            owner=parts[0].name,
            model=model,
            severity=Severity.INFO if _may_be_meant(model, layers, parts, log) else Severity.WARNING,
            layers=layers[:20],
            parts=[str(part) for part in parts[:20]],
        )


def _may_be_meant(model: Model, layers: list[str], parts: list[Part], log: LoopLog) -> bool:
    """Statistics have to follow layers that learn before them, and a target network follows its twin."""
    position = {name: index for index, name in enumerate(model.layers)}
    for parameter in (p for p in model.parameters if p.trainable and p.layer_name in position):
        kin = (
            name for name in layers if "." not in name or model.part_of(name) == model.part_of(parameter.name)
        )
        if any(position[parameter.layer_name] < position[name] for name in kin):
            return True
    trained = [shapes_of(part.parameters) for part in parts_of(p for p in log.parameters if p.trainable)]
    return any(
        len(own) > 2 and own == twin[: len(own)]
        for own in (shapes_of(p.parameters) for p in parts)
        for twin in trained
    )
