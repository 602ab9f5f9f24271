from hyperhooks.rules import Skip, Verdict, cannot_see, found, rule
from hyperhooks.rules.data.attention_mask import SYMPTOMS
from hyperhooks.trace import Attention, Op, Trace
from hyperhooks.trace.padding import Padding, padding_of
from hyperhooks.trace.tokens import token_inputs

_WRONG, _DROPPED = "attention-mask-wrong", "batch-field-dropped"


@rule(_WRONG, "warning", check="attention-mask", needs="calls")
def text_sees_padding(trace: Trace) -> Verdict:
    """In any model, it is a warning if text sees padding in the first attention layer, and an error if the
    text itself is hidden. It is an info if the run has no mask and declares no pad id, or if the encoder is
    frozen or SigLIP's. A mask that exists but never reaches attention gives `batch-field-dropped`. Right
    padding under a causal mask needs no mask.

    Why it matters: what the model makes of a text depends on the padding around it, or on none of its words.

    Fix: hide the padding. transformers and scaled_dot_product_attention keep what is 1 or True.
    nn.MultiheadAttention hides what is True, and adds a float mask to the scores.

    Bad:

        loss = encoder(ids, mask.float())[:, 0, 0].mean()

    Good:

        loss = encoder(ids, mask == 0)[:, 0, 0].mean()
    """
    inputs = token_inputs(trace)
    verdict: Verdict = Skip("no attention over padded ids was seen")
    if (trace.hidden or not trace.traced) and any(padding_of(trace, tokens) for tokens in inputs):
        verdict = cannot_see(trace, "the model's attention was not seen on a padded batch")
    firsts = {t: next((pair for pair in t.attentions(trace) if pair[1].visible.size), None) for t in inputs}
    for tokens, first in firsts.items():
        if first is None or (padding := padding_of(trace, tokens, first[1].shape)) is None:
            continue
        (op, attention), verdict = first, None
        # With several inputs of one shape, it may be the attention of any of them.
        rivals = [padding_of(trace, other, attention.shape) for other in inputs if firsts[other] == first]
        if all(
            other and (other.is_seen_by(attention) or other.text_is_hidden(attention)) for other in rivals
        ):
            inverted = padding.text_is_hidden(attention)
            code, name, cause, has_mask = _cause(trace, attention, padding, inverted)
            effect = "hides the text" if inverted else "attends to the padding"
            return found(
                f"The {op} {effect} of {tokens.name} (pad id {padding.id}).\n{cause}",
                at=op,
                owner=name,
                code=code,
                severity="error" if inverted else "warning",
                sure=has_mask or (padding.declared and not _learns_without_mask(op)),
                explains=SYMPTOMS if inverted else (_WRONG,),
                pad_id=padding.id,
            )
    return verdict if inputs else Skip("no token ids were seen")


def _cause(
    trace: Trace, attention: Attention, padding: Padding, inverted: bool
) -> tuple[str, str, str, bool]:
    """The code, the field, a sentence on it, and whether the run has a mask at all."""
    call, batch = trace.calls[0], trace.batch
    declared = "attention_mask" if call.is_transformers and "attention_mask" in call.accepts else None
    given = [item for item in trace.fields if padding.is_marked_by(item) or item.name == declared]
    if call.whole and given and not any(item.used for item in given):
        return _DROPPED, given[0].name, f"The model is given {given[0].name}, but never uses it.", True
    if inverted or not (attention.causal or attention.visible.all()) or (given and call.whole):
        name = given[0].name if given else "attention_mask"
        return _WRONG, name, "Its mask is wrong, or is read the wrong way.", True
    masks = [name for name, item in batch.fields.items() if padding.is_marked_by(item)]
    masks += [name for name in batch.example_fields if name not in batch.fields and name in call.accepts]
    if not (declared or masks):
        return _WRONG, "attention_mask", "It is given no mask.", False
    name = declared or masks[0]
    return _DROPPED, name, f"Attention never gets {name}. {batch.where_lost(name)}", bool(masks)


def _learns_without_mask(op: Op) -> bool:
    """SigLIP was trained on its padding, and diffusion models are on that of their frozen text encoders."""
    model = op.site.model
    if model is None or (model.model_type or "").startswith("siglip"):
        return True
    part = model.part_of(op.site.module or "")
    is_one_model = model.model_type and not model.holds_several_models
    return not any(p.trainable for p in model.parameters if is_one_model or model.part_of(p.name) == part)
