from hyperhooks.names import ancestors, in_words
from hyperhooks.rules import Skip, Verdicts, found, rule
from hyperhooks.trace import Backward, LoopLog, Model, Parameter, Update
from hyperhooks.trace.parts import at, common_layer, listed, shapes_of, size_of


@rule("train-in-eval-mode", "warning", phase="forward", confirm=3)
def trained_in_eval_mode(update: Update, log: LoopLog) -> Verdicts:
    """Warning. Three updates came from passes in eval mode, with dropout or batch norm among the trained
    layers: in the whole trained network, or in a part with dropout and most of the trained weights. It is an
    info for a smaller part, for a backbone with only batch norm, and for a model that trains against a fixed
    twin, as in DPO. These are no fault: a frozen backbone in eval mode, single layers that were put into it,
    dropout with a rate of 0, and a validation with grad left on.

    Why it matters: dropout does not regularise, and batch norm neither uses nor updates the batch's
    statistics.

    Fix: call model.train() after each validation, and after from_pretrained(), which returns eval mode.
    Lightning keeps each part in the mode that it was given.

    Bad:

        loss = F.cross_entropy(model.eval()(x), y)

    Good:

        loss = F.cross_entropy(model.train()(x), y)
    """
    forwards = [item for row in log.leading_to(update) if isinstance(row, Backward) for item in row.forwards]
    if not forwards:
        yield Skip("no training call of a model was seen")
    # One pass in train mode outweighs all others.
    fewest = {item.model: item for item in sorted(forwards, key=lambda item: -len(item.eval_layers))}
    for model, in_eval, source in [item for item in fewest.values() if item.eval_layers]:
        trained = [p for p in update.optimizer.fed if p.model is model and p.trainable]
        off, any_on = _layers_that_differ(model, trained, in_eval)
        if not off:
            continue
        affected = [parameter for parameter in trained if parameter.layer_name in in_eval]
        is_whole = len(affected) == len(trained) and not any_on
        # A backbone's batch norm, or the base model around an adapter, is often kept in eval on purpose.
        is_most = 2 * size_of(affected) > size_of(trained) and "" not in in_eval and any(off.values())
        # With a fixed twin, dropout would blur the ratio of the two.
        fixed = (
            other for other in log.models if other.kind == model.kind and not (other.trained or other.gone)
        )
        has_twin = any(shapes_of(other.parameters) == shapes_of(model.parameters) for other in fixed)
        owner = next(
            (path for path in ancestors(common_layer(affected)) if path in in_eval), common_layer(affected)
        )
        whom = f"{in_words(owner)} of {model.name}" if owner else model.name
        message = f"{whom} is trained in eval mode{at(source)}, which turns off {listed([*off])}."
        sure = (is_whole or is_most) and (log.has_evaluated or not has_twin)
        yield found(message, owner=owner, model=model, sure=sure, layers=[*off][:20], source=source)


def _layers_that_differ(
    model: Model, trained: list[Parameter], in_eval: frozenset[str]
) -> tuple[dict[str, bool], bool]:
    """The trained layers that are off, each with whether it is dropout; and whether any is on."""
    learning = {path for parameter in trained for path in ancestors(parameter.name)}
    with_weights = {path for parameter in model.parameters for path in ancestors(parameter.name)}
    with_frozen = {path for p in model.parameters if not p.trainable for path in ancestors(p.name)}
    owners = {parameter.layer_name for parameter in trained}
    off, any_on, learning_has_begun = {}, False, False
    for name, layer in model.layers.items():
        learning_has_begun |= name in owners
        home = next((path for path in reversed(ancestors(name)) if path in with_weights), "")
        # What comes between frozen layers and the first trained one belongs to the frozen features.
        is_trained = home in learning and (learning_has_begun or home not in with_frozen)
        if is_trained and (layer.dropout or layer.running_mean):
            any_on |= name not in in_eval
            # One that was singled out, in a block that is in train mode, was meant to be off.
            if in_eval >= {name, name.rpartition(".")[0] if home == name and layer.is_leaf else home}:
                off[layer.dropout or str(layer)] = bool(layer.dropout)
    return off, any_on
