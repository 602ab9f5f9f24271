from __future__ import annotations

from os.path import commonprefix

from hyperhooks.findings import Severity
from hyperhooks.rules import Skip, Verdicts, found, rule
from hyperhooks.trace import Backward, LoopLog, Model, Parameter, Update
from hyperhooks.trace.loop import Forward
from hyperhooks.trace.parts import ancestors, at, listed, shapes_of, size_of


@rule(
    "train-in-eval-mode",
    Severity.WARNING,
    "dropout does not regularise, and batch norm neither uses nor updates the batch's statistics.",
    phase="forward",
)
def trained_in_eval_mode(update: Update, log: LoopLog) -> Verdicts:
    """Warning. Three updates came from passes in eval mode, with dropout or batch norm among the trained
    layers. Call `model.train()` after each validation, and after `from_pretrained`, which returns eval mode.
    Lightning keeps each part in the mode that it was given.

    It is a warning if the whole trained network is in eval mode, or a part with dropout and most of the
    trained weights. It is an info for a smaller part, for a backbone with only batch norm, and for a model
    that trains against a fixed twin, as in DPO. These are no fault: a frozen backbone in eval mode, single
    layers that were put into it, dropout with a rate of 0, and a validation with grad left on.

    Bad:

        loss = F.cross_entropy(model.eval()(x), y)

    Good:

        loss = F.cross_entropy(model.train()(x), y)
    """
    # One pass in train mode outweighs all others.
    forwards = [
        forward for row in log.leading_to(update) if isinstance(row, Backward) for forward in row.forwards
    ]
    fewest: dict[Model, Forward] = {f.model: f for f in sorted(forwards, key=lambda f: -len(f.eval_layers))}
    if not forwards:
        yield Skip("no training call of a model was seen")
    for model, in_eval, source in [forward for forward in fewest.values() if forward.eval_layers]:
        trained = [
            p
            for p in update.optimizer.parameters
            if p.model is model and p.trainable and p.first_gradient is not None
        ]
        off, any_on = _layers_that_differ(model, trained, in_eval)
        if not off:
            continue
        affected = [parameter for parameter in trained if parameter.layer_name in in_eval]
        is_whole = len(affected) == len(trained) and not any_on
        # A backbone's batch norm, or the base model around an adapter, is often kept in eval on purpose.
        is_most = 2 * size_of(affected) > size_of(trained) and "" not in in_eval and any(off.values())
        # With a fixed twin, as in DPO, dropout would blur the ratio of the two.
        twins = (
            other for other in log.models if other.kind == model.kind and not (other.trained or other.gone)
        )
        has_twin = any(shapes_of(other.parameters) == shapes_of(model.parameters) for other in twins)
        shared = ".".join(commonprefix([parameter.name.split(".")[:-1] for parameter in affected]))
        owner = next((path for path in ancestors(shared) if path in in_eval), shared)
        yield Skip("a part trains in eval mode, which may be meant")
        yield found(
            f"{f'{owner} of ' * bool(owner)}{model.name} is trained in eval mode{at(source)}, which turns off {listed(list(off))}.",
            "call model.train() "
            + (
                "after each validation."
                if log.has_evaluated
                else "before training: from_pretrained() returns eval mode."
            ),
            owner=owner,
            model=model,
            severity=Severity.WARNING
            if (is_whole or is_most) and (log.has_evaluated or not has_twin)
            else Severity.INFO,
            confirm=3,
            layers=list(off)[:20],
            source=source,
        )


def _layers_that_differ(
    model: Model, trained: list[Parameter], in_eval: frozenset[str]
) -> tuple[dict[str, bool], bool]:
    """Among the trained layers: those that are off, each with whether it is dropout, and whether any is on."""
    learning = {path for parameter in trained for path in ancestors(parameter.name)}
    with_weights = {path for parameter in model.parameters for path in ancestors(parameter.name)}
    with_frozen = {path for p in model.parameters if not p.trainable for path in ancestors(p.name)}
    owners = {parameter.layer_name for parameter in trained}
    off, any_on, learning_has_begun = {}, False, False
    for name, layer in model.layers.items():
        learning_has_begun |= name in owners
        home = next((path for path in reversed(ancestors(name)) if path in with_weights), "")
        # What comes between frozen layers and the first trained one belongs to the frozen features.
        if (
            not (layer.dropout or layer.running_mean)
            or home not in learning
            or (home in with_frozen and not learning_has_begun)
        ):
            continue
        any_on |= name not in in_eval
        # One that was singled out, in a block that is in train mode, was meant to be off.
        block = name.rpartition(".")[0] if home == name and layer.is_leaf else home
        if name in in_eval and block in in_eval:
            off[layer.dropout or str(layer)] = bool(layer.dropout)
    return off, any_on
