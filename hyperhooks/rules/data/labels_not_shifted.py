from __future__ import annotations

from hyperhooks.findings import Severity
from hyperhooks.rules import Skip, Verdicts, Wait, found, rule
from hyperhooks.rules.rule import cannot_see
from hyperhooks.trace import Trace
from hyperhooks.trace.labels import NO_TOKEN_LOSS, alignments, label_field
from hyperhooks.trace.tokens import Tokens, token_inputs

_MOVES = ("cat", "concat", "roll", "pad", "narrow", "flip", "getitem", "setitem")


@rule(
    "labels-not-shifted",
    Severity.ERROR,
    "the model learns to copy its input. The loss falls to zero, and generation repeats one token.",
    check="label-shift",
    phase="forward",
    needs="nothing",
)
def targets_are_the_input(traces: list[Trace], final: bool) -> Verdicts:
    """Error. A causal model is trained to predict, at position t, the token that it reads at t. The loss falls
    to zero and the model learns nothing.

    The check is skipped for models that see ahead, such as autoencoders and masked language models, and for
    models that shift their embeddings inside.

    Bad:

        loss = F.cross_entropy(llama(ids).logits.mT, labels)

    Good:

        loss = F.cross_entropy(llama(ids).logits[:, :-1].mT, labels[:, 1:])
    """
    shifts = [{shift for alignment in alignments(trace) for shift in alignment.shifts} for trace in traces]
    if any(1 in own for own in shifts):
        return
    suspects = [trace for trace, own in zip(traces, shifts, strict=True) if own == {0}]
    if not suspects:
        yield Skip(NO_TOKEN_LOSS)
        return
    trace = max(suspects, key=lambda trace: trace.traced)
    alignment, inputs = [item for item in alignments(trace) if item.shifts][-1], token_inputs(trace)
    tokens = alignment.tokens
    attention = [op.attention for op in tokens.attention(trace) if op.attention]
    # Two recurrent networks may be an autoencoder's halves, with one vector between them.
    is_decoder_only = (
        bool(attention) and attention[0].causal and sum(item.recurrent for item in attention) < 2
    )
    if trace.hidden or not trace.traced:
        yield cannot_see(trace, "the model's attention was not seen")
    elif tokens is not inputs[-1] or _may_shift_inside(trace, tokens):
        yield Skip("the targets equal the input, but the model may shift them inside")
    elif not (any(item.causal for item in attention) if inputs[1:] else is_decoder_only):
        yield Skip("the targets equal the input, and the model was not seen to be causal")
    elif len(suspects) < 2 and not final:
        yield Wait("the run was too short to tell whether another loss predicts the next token")
    else:
        yield found(
            f"The target for position t is the token at t of {tokens.name}, which the causal model can see.\n"
            f"The labels were never shifted, and meet the scores in {trace.describe_loss(alignment.loss)}.",
            "compare logits[:, :-1] with labels[:, 1:], or shift the decoder's input to the right.",
            owner=label_field(trace, alignment.targets),
            shift=0,
            inputs=tokens.name,
            source=trace.source_of(alignment.loss),
        )


def _may_shift_inside(trace: Trace, tokens: Tokens) -> bool:
    """Whether the embeddings were cut, joined or rolled before the first attention."""
    sizes = sorted(tokens.op.shape) if tokens.op else None
    for op in tokens.ops_after(trace):
        if op.attention:
            break
        if op.name in _MOVES and any(sorted(other.shape) == sizes for other in op.inputs):
            return True
    return False
