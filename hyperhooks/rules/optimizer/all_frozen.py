from hyperhooks.rules import Skip, Verdict, found, rule
from hyperhooks.trace import LoopLog, Update
from hyperhooks.trace.parts import common_layer, describe

SYMPTOMS = ("no-gradient", "zero-gradient", "frozen-batchnorm-updates", "lr-stuck-at-zero")


@rule("adapter-refrozen", "error", explains=SYMPTOMS, needs="gradients", confirm=3)
def nothing_is_left_to_train(update: Update, log: LoopLog) -> Verdict:
    """Error. No parameter has a gradient in three updates in a row, since all that the optimizer could train
    is frozen. Something froze the model after the adapter was added, or the adapter was loaded frozen.

    Why it matters: the loop runs and logs a loss, but these weights learn nothing.

    Fix: freeze the base model before adding the adapter, and load an adapter with is_trainable=True. Check
    requires_grad after the trainer is made.

    Bad:

        train(model.requires_grad_(False), lambda: model(x.requires_grad_()).sum(), optimizer=optimizer)

    Good:

        train(model, lambda: model(x).sum(), optimizer=optimizer)
    """
    if update.has_gradients:
        return None
    held, called = update.optimizer.parameters, [p for p in log.parameters if p.model and p.model.called]
    frozen = [p for p in called if p.is_adapter] or [p for p in held if p.model] or called
    if not frozen or any(parameter.trainable for parameter in (*held, *frozen)):
        return Skip("the optimizer's parameters are trainable, but had no gradients")
    message = f"No parameter has a gradient when {update.optimizer} steps, since all that it could train is "
    message += f"frozen: {describe(frozen, beside=set(called) - set(frozen))}."
    return found(message, about=frozen, owner=common_layer(frozen), source=update.optimizer.source)
