from hyperhooks.rules import Skip, Verdict, Wait, found, rule
from hyperhooks.trace import Model


@rule("tied-weights-untied", "error")
def tie_has_come_apart(model: Model, final: bool) -> Verdict:
    """Error. The config ties the embedding and the head, but they are separate tensors and their values
    differ. `to_empty`, loading, replacing either layer and PEFT's `modules_to_save` can all break a tie. The
    flags are `tie_word_embeddings`, `tie_embeddings`, `tie_weights` and
    `share_embeddings_and_output_weights`, on a module or on its `config` or `cfg`.

    Why it matters: the two train apart, and loading the checkpoint ties them again, which discards one of
    them.

    Fix: call model.tie_weights() before the optimizer is made. With PEFT, pass ensure_weight_tying=True. If
    they are meant to train apart, set the flag to false.

    Bad:

        llama.config.tie_word_embeddings = True
        train(llama, lambda: llama(ids, labels=labels).loss)

    Good:

        llama.config.tie_word_embeddings = True
        llama.lm_head.weight = llama.model.embed_tokens.weight
        train(llama, lambda: llama(ids, labels=labels).loss)
    """
    for setting, embedding, head, _, equal in model.ties:
        if not equal:
            message = f"{setting} is true, but {head}.weight and {embedding}.weight of {model.name} are "
            message += "separate tensors, and their values differ."
            return found(message, owner=head, model=model, embedding=embedding, head=head, setting=setting)
    if not (final or all(tie.shared for tie in model.ties)):
        return Wait("two tensors that start equal part only once the rate is above zero")
    return None if model.ties else Skip("no config asks for tied embeddings")
