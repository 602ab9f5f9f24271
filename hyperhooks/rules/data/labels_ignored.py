from hyperhooks.rules import Skip, Verdict, Wait, found, not_seen, rule
from hyperhooks.rules.schedule import FIRST_PASSES
from hyperhooks.trace import LoopLog, Trace
from hyperhooks.trace.labels import IGNORED, about_labels, blank_field
from hyperhooks.trace.tokens import looked_up

_SYMPTOMS = ["zero-gradient", "no-gradient", "nonfinite-loss", "nonfinite-gradient"]
_SYMPTOMS += ["nan-in-forward", "nan-in-backward"]


@rule("all-labels-ignored", "error", check="labels-counted", phase="data", explains=_SYMPTOMS, needs="calls")
def no_label_counts(traces: list[Trace], log: LoopLog, final: bool) -> Verdict:
    """Error. No label counts for three steps: each equals the ignore index, or a loss mask is all zero. If
    that makes the first loss NaN, it is reported at once. It is an info if another term of the loss trains
    the model. Single batches with no label are no fault.

    Why it matters: the loss is 0 or NaN, and nothing is learnt.

    Fix: see whether truncation cuts the answers off, or their template is never found.

    Bad:

        loss = llama(ids, labels=torch.full_like(ids, -100)).loss

    Good:

        loss = llama(ids, labels=labels).loss
    """
    labelled = [
        t for t in traces if t.class_losses or blank_field(t) or t.transformers_argument("labels") is not None
    ]
    if not labelled:
        return not_seen(traces[-1], "no classification loss and no labels were seen")
    if any(t.has_counted_labels if t.class_losses else not blank_field(t) for t in labelled):
        return None
    trace, first_step = labelled[-1], labelled[0].step
    loss = next(iter(trace.class_losses), None)
    targets = loss and loss.targets
    reason = f"equals the ignore index, {targets.ignore_index if targets else IGNORED}"
    if targets and targets.weighted_out:
        if (mask := _zero_mask(trace)) is None:
            return Skip("every label's loss had a weight of zero, as it has with rewards that are all equal")
        reason = f"has a weight of zero, as {mask} is all zero"
    elif targets and not targets.values.size:
        reason = "is filtered out before the loss"
    is_enough = len(labelled) >= (3 if final or trace.step - first_step >= 2 else FIRST_PASSES)
    # The guard reports a NaN loss at once, so its cause cannot wait.
    if not (is_enough or (trace.loss_is_nan and first_step == log.first_step)):
        return Wait("no label counted, but there were too few batches to tell")
    batches = f"each of {len(labelled)} batches in a row" if labelled[1:] else "the first batch"
    message = f"In {batches}, every one of the labels {reason}."
    if not (sure := bool(blank_field(trace)) or not trace.has_gradient):
        message += "\nThe model learns from other terms of the loss."
    return found(**about_labels(trace, loss, message), sure=sure, batches=len(labelled))


def _zero_mask(trace: Trace) -> str | None:
    """The name of a mask that is all zero. Token types may be so too, but an embedding reads those."""
    read = {"token_type_ids", *(tokens.name for tokens in looked_up(trace))}
    fields = (item for item in (*trace.fields, *trace.batch.fields.values()) if item.name not in read)
    return next((item.name for item in fields if item.is_mask and not item.values.any()), None)
