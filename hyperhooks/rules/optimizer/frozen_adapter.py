from hyperhooks.rules import Skip, Verdict, Wait, found, rule
from hyperhooks.rules.optimizer.all_frozen import SYMPTOMS
from hyperhooks.trace import LoopLog, Model
from hyperhooks.trace.parts import common_layer, describe


@rule("adapter-refrozen", "warning", explains=SYMPTOMS, needs="gradients")
def adapter_is_frozen_at_zero(model: Model, log: LoopLog) -> Verdict:
    """It is a warning if other weights train, while an active PEFT adapter is frozen and still zero at the
    tenth update. A shorter wait may be meant, and so may a trained adapter that is frozen under a new head.

    Why it matters: the adapter adds nothing to the model, and never will.

    Fix: freeze the base model before adding the adapter, and load an adapter with is_trainable=True.

    Bad:

        llama = get_peft_model(llama, LoraConfig(r=2)).requires_grad_(False)
        llama.lm_head.requires_grad_()
        train(llama, lambda: llama(ids, labels=labels).loss)

    Good:

        llama = get_peft_model(llama, LoraConfig(r=2))
        train(llama, lambda: llama(ids, labels=labels).loss)
    """
    adapter = [parameter for parameter in model.parameters if parameter.is_adapter]
    if not any(parameter.first_gradient is not None for parameter in model.parameters):
        return Skip("the model had no gradients")
    if not adapter or any(parameter.trainable for parameter in adapter):
        return None
    if log.steps < 10 or not adapter[0].readings:
        return Wait("the run was too short to tell", weights=adapter[:8] if log.steps > 7 else [])
    if not any(parameter.all_zero and parameter.is_matrix for parameter in adapter):
        return None
    whom = describe(adapter, beside=set(model.parameters) - set(adapter))
    return found(
        f"The adapter is frozen, and still zero: {whom}.", about=adapter, owner=common_layer(adapter)
    )
