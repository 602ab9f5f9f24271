from __future__ import annotations

from hyperhooks.findings import Severity
from hyperhooks.rules import Blind, Skip, Verdicts, Wait, found, rule
from hyperhooks.trace import Trace
from hyperhooks.trace.labels import NO_TOKEN_LOSS, alignments, label_field, shifted_field
from hyperhooks.trace.tokens import token_inputs


@rule(
    "labels-shifted-twice",
    Severity.ERROR,
    "the model learns to skip a token. The loss falls as usual, and generated text is garbled.",
    check="label-shift",
    phase="forward",
    explains=["eos-never-trained"],
    needs="nothing",
)
def targets_are_two_ahead(traces: list[Trace], final: bool) -> Verdicts:
    """Error. At the loss, the target for position t is the input at t+2, and no loss predicts the next token.
    Usually the dataset shifts the labels, and a causal model of transformers shifts them again.

    Heads that predict further ahead beside the next token are no fault. One that does so alone, with
    `logits[:, :-2]`, gives an info.

    Bad:

        loss = llama(ids[:, :-1], labels=labels[:, 1:]).loss

    Good:

        loss = llama(ids, labels=labels).loss
    """
    shifts = [{shift for alignment in alignments(trace) for shift in alignment.shifts} for trace in traces]
    if any(1 in own for own in shifts):
        return
    suspects = [trace for trace, own in zip(traces, shifts, strict=True) if own == {2}]
    if not suspects:
        last = traces[-1]
        yield (
            Blind(last.hidden)
            if last.hidden and token_inputs(last) and not last.class_losses
            else Skip(NO_TOKEN_LOSS)
        )
        return
    trace = suspects[0]
    alignment = next(item for item in alignments(trace) if item.shifts)
    tokens, attention = alignment.tokens, alignment.tokens.attention(trace)
    field = shifted_field(trace, tokens, 1)
    # A fused kernel may hold the loss on the next token.
    has_fused_loss = any(
        op.name == "function" and len(op.shape) < 2 and op.inputs[1:] for op in trace.loss_ops
    )
    is_meant = field is None and (alignment.ids.shape[1] - alignment.labels.shape[1] > 1 or has_fused_loss)
    if attention and not any(op.attention and op.attention.causal for op in attention):
        yield Skip("the model sees ahead, so its targets need not be the next tokens")
    elif len(suspects) < 2 and not final:
        yield Wait("the run was too short to tell whether another loss predicts the next token")
    else:
        yield from [
            Skip("the loss looks like that of a head that predicts further ahead on purpose")
        ] * is_meant
        yield found(
            f"The target for position t is the token at t+2 of {tokens.name}, not at t+1.\n"
            + f"{field} is already shifted when the model gets it, and the loss shifts it again.\n"
            * bool(field)
            + f"The labels meet the scores in {trace.describe_loss(alignment.loss)}.",
            "shift once. A causal model of transformers shifts by itself: give it unshifted labels.",
            owner=label_field(trace, alignment.targets),
            severity=Severity.INFO if is_meant else Severity.ERROR,
            shift=2,
            inputs=tokens.name,
            source=trace.source_of(alignment.loss),
        )
