from __future__ import annotations

from hyperhooks.findings import Severity
from hyperhooks.rules import Skip, Verdicts, Wait, found, rule
from hyperhooks.rules.schedule import FIRST_PASSES
from hyperhooks.trace import LoopLog, Trace
from hyperhooks.trace.labels import IGNORED, label_field
from hyperhooks.trace.tokens import looked_up

_SYMPTOMS = (
    "zero-gradient",
    "no-gradient",
    "nonfinite-loss",
    "nonfinite-gradient",
    "nan-in-forward",
    "nan-in-backward",
)


@rule(
    "all-labels-ignored",
    Severity.ERROR,
    "the loss is 0 or NaN, and nothing is learnt.",
    check="labels-counted",
    phase="data",
    explains=_SYMPTOMS,
    needs="nothing",
)
def no_label_counts(traces: list[Trace], log: LoopLog, final: bool) -> Verdicts:
    """Error. No label counts for three steps: each equals the ignore index, or a loss mask is all zero. If
    that makes the first loss NaN, it is reported at once. The usual causes are a length limit that cuts off
    every answer, and a response template that is never found.

    It is an info if another term of the loss trains the model. Single batches with no label are no fault.

    Bad:

        loss = llama(ids, labels=torch.full_like(ids, -100)).loss

    Good:

        loss = llama(ids, labels=labels).loss
    """
    labelled = [
        trace
        for trace in traces
        if trace.class_losses or _blank_field(trace) or trace.transformers_argument("labels") is not None
    ]
    if not labelled:
        yield Skip("no classification loss and no labels were seen")
    if not labelled or not all(map(_is_blank, labelled)):
        return
    trace = labelled[-1]
    loss = next(iter(trace.class_losses), None)
    targets, name, reason = loss and loss.targets, _blank_field(trace), f"equals the ignore index, {IGNORED}"
    if targets and targets.weighted_out:
        if (mask := _zero_mask(trace)) is None:
            yield Skip("every label's loss had a weight of zero, as it has with rewards that are all equal")
            return
        reason = f"has a weight of zero, as {mask} is all zero"
    elif targets:
        reason = (
            f"equals the ignore index, {targets.ignore_index}"
            if targets.values.size
            else "is filtered out before the loss"
        )
    is_enough = len(labelled) >= (3 if final or trace.step - labelled[0].step >= 2 else FIRST_PASSES)
    # The guard reports a NaN loss at once, so its cause cannot wait.
    if not (is_enough or (trace.loss_is_nan and labelled[0].step == log.first_step)):
        yield Wait("no label counted, but there were too few batches to tell")
        return
    is_sure = bool(name) or not trace.has_gradient
    if not is_sure:
        yield Skip("no label counted, but the model learns from another term of the loss")
    yield found(
        f"{f'In each of {len(labelled)} batches in a row' if labelled[1:] else 'In the first batch'}, every one "
        f"of the labels {reason}.\nThey reach {trace.describe_loss(loss)}."
        + "\nThe model learns from other terms of the loss."
        * (not is_sure),
        "see whether truncation cuts the answers off, or their template is never found.",
        owner=name or (label_field(trace, targets) if targets else "labels"),
        severity=Severity.ERROR if is_sure else Severity.INFO,
        batches=len(labelled),
        source=trace.source_of(loss),
    )


def _is_blank(trace: Trace) -> bool:
    if not trace.class_losses:
        return _blank_field(trace) is not None
    return not any(op.targets and op.targets.counted.any() for op in trace.class_losses)


def _blank_field(trace: Trace) -> str | None:
    """One that holds nothing but the ignore index, unless another holds labels of the same shape."""
    whole = [item for item in trace.fields if item.values is not None]
    blank = [item for item in whole if (item.values == IGNORED).all()]
    partly = [item.shape for item in whole if item not in blank and (item.values == IGNORED).any()]
    return next((item.name for item in blank if item.shape not in partly), None)


def _zero_mask(trace: Trace) -> str | None:
    """Token types may be all zero too, but an embedding reads those."""
    read = {"token_type_ids", *(tokens.name for tokens in looked_up(trace))}
    fields = (item for item in (*trace.fields, *trace.batch.fields.values()) if item.name not in read)
    return next((item.name for item in fields if item.matrix is not None and not item.matrix.any()), None)
