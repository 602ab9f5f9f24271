from __future__ import annotations

from hyperhooks.findings import Severity
from hyperhooks.rules import Skip, Verdicts, found, rule
from hyperhooks.trace import Trace
from hyperhooks.trace.labels import NO_TOKEN_LOSS, alignments, label_field
from hyperhooks.trace.tokens import MODALITIES, comes_in_runs


@rule(
    "loss-on-placeholder-tokens",
    Severity.WARNING,
    "predicting placeholders teaches nothing, and they can outnumber the text in the loss.",
    check="placeholders-not-trained-on",
    phase="data",
    needs="nothing",
)
def placeholders_count_in_the_loss(trace: Trace) -> Verdicts:
    """Warning. Image, video or audio placeholders count towards the language loss. Set their labels to -100.
    A lone placeholder in only some rows gives an info, since a model may be learning to ask for an image.

    Bad:

        loss = llava(captions, pixel_values=images, labels=captions).loss

    Good:

        loss = llava(captions, pixel_values=images, labels=captions.masked_fill(captions == IMAGE, -100)).loss
    """
    declared = [(kind, token) for kind in MODALITIES for token in trace.special(kind)]
    held = [(item, *pair) for pair in declared for item in alignments(trace) if (item.ids == pair[1]).any()]
    if not declared:
        yield Skip("the model declares no image, video or audio token")
    elif not held:
        yield Skip("the audited batches had no placeholder token" if alignments(trace) else NO_TOKEN_LOSS)
    for alignment, kind, token in held:
        trained, in_runs = (
            int(((alignment.labels == token) & alignment.counted).sum()),
            comes_in_runs(alignment.ids, token),
        )
        is_filled = any(item.is_features for item in trace.fields)
        if trained and not (is_filled or (in_runs and (alignment.ids == token).any(1).mean() >= 0.5)):
            yield Skip(f"id {token} is declared a placeholder, but is not used as one")
        elif trained:
            yield found(
                f"{trained:,} of {alignment.counted.sum():,} labels are {kind} tokens (id {token}).\n"
                f"They reach {trace.describe_loss(alignment.loss)}.",
                f"set the labels to -100 where the ids equal {kind}_token_id.",
                owner=label_field(trace, alignment.targets),
                severity=Severity.WARNING if in_runs or trained >= len(alignment.ids) > 1 else Severity.INFO,
                id=token,
                count=trained,
                source=trace.source_of(alignment.loss),
            )
