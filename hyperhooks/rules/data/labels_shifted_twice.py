from hyperhooks.rules import Blind, Skip, Verdict, found, rule
from hyperhooks.trace import Trace
from hyperhooks.trace.labels import NO_TOKEN_LOSS, about_labels, alignments, shifted_field, shifts
from hyperhooks.trace.tokens import token_inputs


@rule(
    "labels-shifted-twice",
    "error",
    check="label-shift",
    explains=["eos-never-trained"],
    needs="calls",
    confirm=2,
    confirm_at_end=1,
)
def targets_are_two_ahead(traces: list[Trace]) -> Verdict:
    """Error. At the loss, the target for position t is the input at t+2, and no loss predicts the next token.
    Heads that predict further ahead beside the next token are no fault. One that does so alone, with
    `logits[:, :-2]`, gives an info.

    Why it matters: the model learns to skip a token. The loss falls as usual, and generated text is garbled.

    Fix: shift once. A causal model of transformers shifts by itself: give it unshifted labels.

    Bad:

        loss = llama(ids[:, :-1], labels=labels[:, 1:]).loss

    Good:

        loss = llama(ids, labels=labels).loss
    """
    if any(1 in shifts(trace) for trace in traces):
        return None
    trace = next((trace for trace in traces if shifts(trace) == {2}), traces[-1])
    if shifts(trace) != {2}:
        hidden = trace.hidden if token_inputs(trace) and not trace.class_losses else None
        return Blind(hidden) if hidden else Skip(NO_TOKEN_LOSS)
    alignment = next(item for item in alignments(trace) if item.shifts)
    tokens, attentions = alignment.tokens, alignment.tokens.attentions(trace)
    if attentions and not any(attention.causal for _, attention in attentions):
        return Skip("the model sees ahead, so its targets need not be the next tokens")
    message = f"The target for position t is the token at t+2 of {tokens.name}, not at t+1."
    if field := shifted_field(trace, tokens):
        message += f"\n{field} is already shifted when the model gets it, and the loss shifts it again."
    # A fused kernel may hold the loss on the next token.
    has_fused_loss = any(
        op.name == "function" and len(op.shape) < 2 and op.inputs[1:] for op in trace.loss_ops
    )
    is_meant = not field and (alignment.ids.shape[1] - alignment.labels.shape[1] > 1 or has_fused_loss)
    return found(
        **about_labels(trace, alignment.loss, message), sure=not is_meant, shift=2, inputs=tokens.name
    )
