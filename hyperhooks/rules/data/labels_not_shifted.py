from itertools import takewhile

from hyperhooks.rules import Skip, Verdict, cannot_see, found, rule
from hyperhooks.trace import Trace
from hyperhooks.trace.labels import NO_TOKEN_LOSS, about_labels, alignments, shifts
from hyperhooks.trace.tokens import token_inputs

_MOVES = ("cat", "concat", "roll", "pad", "narrow", "flip", "getitem", "setitem")


@rule("labels-not-shifted", "error", check="label-shift", needs="calls", confirm=2, confirm_at_end=1)
def targets_are_the_input(traces: list[Trace]) -> Verdict:
    """Error. A causal model is trained to predict, at position t, the token that it reads at t. The check is
    skipped for models that see ahead, such as autoencoders and masked language models, and for models that
    shift their embeddings inside.

    Why it matters: the model learns to copy its input. The loss falls to zero, and generation repeats one
    token.

    Fix: compare logits[:, :-1] with labels[:, 1:], or shift the decoder's input to the right.

    Bad:

        loss = F.cross_entropy(llama(ids).logits.mT, labels)

    Good:

        loss = F.cross_entropy(llama(ids).logits[:, :-1].mT, labels[:, 1:])
    """
    if any(1 in shifts(trace) for trace in traces):
        return None
    trace = max((trace for trace in traces if shifts(trace) == {0}), key=lambda t: t.traced, default=None)
    if trace is None:
        return Skip(NO_TOKEN_LOSS)
    if not trace.is_complete:
        return cannot_see(trace, "the model's attention was not seen")
    alignment, inputs = [item for item in alignments(trace) if item.shifts][-1], token_inputs(trace)
    tokens = alignment.tokens
    moves = (
        op for op in takewhile(lambda op: not op.attention, tokens.ops_after(trace)) if op.name in _MOVES
    )
    moved = [sorted(other.shape) for op in moves for other in op.inputs]
    if tokens is not inputs[-1] or (tokens.op and sorted(tokens.op.shape) in moved):
        return Skip("the targets equal the input, but the model may shift them inside")
    attentions = [attention for _, attention in tokens.attentions(trace)]
    # With no encoder, two recurrent networks may be an autoencoder's halves, with one vector between them.
    if len(inputs) == 1:
        attentions = attentions[:1] if sum(item.recurrent for item in attentions) < 2 else []
    if not any(item.causal for item in attentions):
        return Skip("the targets equal the input, and the model was not seen to be causal")
    message = f"The target for position t is the token at t of {tokens.name}, which the causal model can see."
    return found(**about_labels(trace, alignment.loss, message), shift=0, inputs=tokens.name)
