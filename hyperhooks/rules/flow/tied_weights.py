from __future__ import annotations

from hyperhooks.findings import Severity
from hyperhooks.rules import Skip, Verdicts, Wait, found, rule
from hyperhooks.trace import LoopLog, Model


@rule(
    "tied-weights-untied",
    Severity.ERROR,
    "the two train apart, and loading the checkpoint ties them again, which discards one of them.",
    phase="update",
)
def tie_has_come_apart(model: Model, log: LoopLog, final: bool) -> Verdicts:
    """Error. The config ties the embedding and the head, but they are separate tensors and their values
    differ. Loading the checkpoint ties them again, which discards one of the two.

    `to_empty`, replacing either layer and PEFT's `modules_to_save` all break a tie. The flags are
    `tie_word_embeddings`, `tie_embeddings`, `tie_weights` and `share_embeddings_and_output_weights`, on a
    module or on its `config` or `cfg`.

    Bad:

        llama.config.tie_word_embeddings = True
        train(llama, lambda: llama(ids, labels=labels).loss)

    Good:

        llama.config.tie_word_embeddings = True
        llama.lm_head.weight = llama.model.embed_tokens.weight
        train(llama, lambda: llama(ids, labels=labels).loss)
    """
    if not model.ties:
        yield Skip("no config asks for tied embeddings")
    for tie in [tie for tie in model.ties if not tie.equal][:1]:
        yield found(
            f"{tie.setting} is true, but {tie.head}.weight and {tie.embedding}.weight of {model.name} are "
            "separate tensors, and their values differ.",
            "tie them again (model.tie_weights()) after to_empty(), loading or replacing either, and before the "
            f"optimizer is made. With PEFT, pass ensure_weight_tying=True. Or set {tie.setting} to false.",
            owner=tie.head,
            model=model,
            embedding=tie.embedding,
            head=tie.head,
            setting=tie.setting,
        )
    if not final and any(tie.equal and not tie.shared for tie in model.ties):
        yield Wait("two tensors that start equal part only once the rate is above zero")
