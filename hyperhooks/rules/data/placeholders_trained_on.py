from hyperhooks.rules import Skip, Verdicts, found, rule
from hyperhooks.trace import Trace
from hyperhooks.trace.data import MODALITIES
from hyperhooks.trace.labels import NO_TOKEN_LOSS, about_labels, alignments
from hyperhooks.trace.tokens import comes_in_runs


@rule(
    "loss-on-placeholder-tokens", "warning", check="placeholders-not-trained-on", phase="data", needs="calls"
)
def placeholders_count_in_the_loss(trace: Trace) -> Verdicts:
    """Warning. Image, video or audio placeholders count towards the language loss. A lone placeholder in only
    some rows gives an info, since a model may be learning to ask for an image.

    Why it matters: predicting placeholders teaches nothing, and they can outnumber the text in the loss.

    Fix: set the labels to -100 where the ids hold that token.

    Bad:

        loss = llava(captions, pixel_values=images, labels=captions).loss

    Good:

        loss = llava(captions, pixel_values=images, labels=captions.masked_fill(captions == IMAGE, -100)).loss
    """
    declared = {token: kind for kind in MODALITIES for token in trace.special(kind)}
    held = [
        (alignment, token) for token in declared for alignment in alignments(trace) if token in alignment.ids
    ]
    if not declared:
        yield Skip("the model declares no image, video or audio token")
    elif not held:
        yield Skip("the audited batches had no placeholder token" if alignments(trace) else NO_TOKEN_LOSS)
    for alignment, token in held:
        ids, count = alignment.ids, int((alignment.labels[alignment.counted] == token).sum())
        in_runs, is_filled = comes_in_runs(ids, token), any(item.is_features for item in trace.fields)
        if count and not (is_filled or (in_runs and (ids == token).any(1).mean() >= 0.5)):
            yield Skip(f"id {token} is declared a placeholder, but is not used as one")
        elif count:
            message = (
                f"{count:,} of {alignment.counted.sum():,} labels are {declared[token]} tokens (id {token})."
            )
            sure = in_runs or count >= len(ids) > 1
            yield found(**about_labels(trace, alignment.loss, message), sure=sure, id=token, count=count)
