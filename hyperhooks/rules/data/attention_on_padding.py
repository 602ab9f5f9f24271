from __future__ import annotations

import numpy as np

from hyperhooks.findings import Severity
from hyperhooks.rules import Skip, Verdicts, found, rule
from hyperhooks.rules.rule import cannot_see
from hyperhooks.trace import Op, Trace
from hyperhooks.trace.ops import Attention
from hyperhooks.trace.tokens import Padding, Tokens, find_padding, token_inputs

_WRONG, _DROPPED = "attention-mask-wrong", "batch-field-dropped"
_SYMPTOMS_OF_NO_TEXT = (_WRONG, "nan-in-forward", "nonfinite-loss", "nonfinite-gradient", "zero-gradient")


@rule(
    _WRONG,
    Severity.WARNING,
    "what the model makes of a text depends on the padding around it, or on none of its words.",
    check="attention-mask",
    phase="forward",
    needs="nothing",
)
def text_sees_padding(trace: Trace) -> Verdicts:
    """In any model, it is a warning if text sees padding in the first attention layer, and an error if the
    text itself is hidden. It is an info if the run has no mask and declares no pad id, or if the encoder is
    frozen or SigLIP's. A mask that exists but never reaches attention gives `batch-field-dropped`.

    `scaled_dot_product_attention` keeps what is True. `nn.MultiheadAttention` hides what is True, and adds a
    float mask to the scores. Right padding under a causal mask needs no mask.

    Bad:

        loss = encoder(ids, src_key_padding_mask=mask.float())[:, 0, 0].mean()

    Good:

        loss = encoder(ids, src_key_padding_mask=mask == 0)[:, 0, 0].mean()
    """
    inputs = token_inputs(trace)
    padded = [(tokens, op, padding) for tokens in inputs for op, padding in _first_attention(trace, tokens)]
    if not padded:
        has_padding = any(find_padding(trace, ids, t.padding_idx) for t in inputs for ids in (t.ids, t.ids.T))
        if has_padding and (trace.hidden or not trace.traced):
            yield cannot_see(trace, "the model's attention was not seen on a padded batch")
        else:
            yield Skip("no attention over padded ids was seen" if inputs else "no token ids were seen")
    for tokens, op, padding in padded:
        attention = op.attention
        # With several inputs of one shape, it may be the attention of any of them.
        rivals = [other for _, same, other in padded if same is op]
        if not (
            attention
            and padding
            and all(p and (_sees(attention, p) or _hides_text(attention, p)) for p in rivals)
        ):
            continue
        inverted = _hides_text(attention, padding)
        code, name, cause, has_mask = _cause(trace, attention, padding, inverted)
        is_sure = has_mask or (padding.declared and not _learns_without_mask(op))
        if not is_sure:
            yield Skip("padding is attended to, but the model may be meant to run without a mask")
        yield found(
            f"The {op} {'hides the text' if inverted else 'attends to the padding'} of {tokens.name} "
            f"(pad id {padding.id}).\n{cause}",
            "hide the padding. transformers and scaled_dot_product_attention keep what is 1 or True, "
            "and nn.MultiheadAttention hides it.",
            owner=name,
            at=op,
            severity=Severity.ERROR if inverted else Severity.WARNING if is_sure else Severity.INFO,
            instead={"code": code, "explains": _SYMPTOMS_OF_NO_TEXT if inverted else (_WRONG,)},
            pad_id=padding.id,
            module=op.site.module,
        )
        return


def _first_attention(trace: Trace, tokens: Tokens) -> list[tuple[Op, Padding | None]]:
    """Empty unless it is readable, and some input that has its shape is padded."""
    for op in tokens.attention(trace):
        if op.attention and op.attention.visible is not None:
            shape = (op.attention.rows, op.attention.length)
            paddings = {
                other: next(
                    filter(
                        None,
                        (
                            find_padding(trace, ids, other.padding_idx)
                            for ids in (other.ids, other.ids.T)
                            if ids.shape == shape
                        ),
                    ),
                    None,
                )
                for other in token_inputs(trace)
            }
            return [(op, paddings[tokens])] * any(paddings.values())
    return []


def _sees(attention: Attention, padding: Padding) -> bool:
    """Whether text sees padding, in most of the rows that have some."""
    assert attention.visible is not None
    runs, sure = padding.runs[: len(attention.visible)], padding.sure[: len(attention.visible)]
    sees = (attention.visible & ~runs[:, attention.queries, None] & sure[:, None, :]).any((1, 2))
    return bool(sees.any() and sees.sum() * 2 >= sure.any(1).sum())


def _hides_text(attention: Attention, padding: Padding) -> bool:
    assert attention.visible is not None
    text = ~padding.runs[: len(attention.visible)]
    return bool(text.any() and attention.visible.max(1)[text].mean() < 0.1)


def _cause(
    trace: Trace, attention: Attention, padding: Padding, inverted: bool
) -> tuple[str, str, str, bool]:
    """The code, the field, a sentence on it, and whether the run has a mask at all."""

    def marks_padding(values: np.ndarray) -> bool:
        turned = (values, values.T, 1 - values, 1 - values.T)
        return any(
            m.shape == padding.runs.shape and (m == padding.runs).mean() > 0.9 and m[padding.sure].all()
            for m in turned
        )

    call, batch = trace.calls[0], trace.batch
    given = [item for item in trace.fields if item.is_mask and item.values is not None]
    given = [
        item
        for item in given
        if marks_padding(item.values) or (call.is_transformers and item.name == "attention_mask")
    ]  # type: ignore[arg-type]
    if unused := [item.name for item in given if not item.used and call.whole and item.name in call.fields]:
        return _DROPPED, unused[0], f"The model is given {unused[0]}, but its forward never uses it.", True
    assert attention.visible is not None
    if inverted or not (attention.causal or attention.visible.all()) or (given and call.whole):
        return (
            _WRONG,
            given[0].name if given else "attention_mask",
            "Its mask is wrong, or is read the wrong way.",
            True,
        )
    masks = [name for name, item in batch.fields.items() if item.is_mask and marks_padding(item.values)]  # type: ignore[arg-type]
    if call.is_transformers and "attention_mask" in call.accepts:
        name, has_mask = "attention_mask", bool(masks) or "attention_mask" in batch.example_fields
    elif masks or (
        lost := [
            name
            for name in batch.example_fields
            if name in call.accepts and name not in call.fields and name not in batch.fields
        ]
    ):
        name, has_mask = (masks or lost)[0], bool(masks) or batch.example_fields[lost[0]].shape is not None
    else:
        return _WRONG, "attention_mask", "It is given no mask.", False
    return _DROPPED, name, f"Attention never gets {name}. {batch.where_lost(name)}", has_mask


def _learns_without_mask(op: Op) -> bool:
    """SigLIP was trained on its padding, and diffusion models are on that of their frozen text encoders."""
    model = op.site.model
    if model is None or (model.model_type or "").startswith("siglip"):
        return True
    part = model.part_of(op.site.module or "")
    whole = model.model_type and not model.holds_several_models
    return not any(p.trainable for p in model.parameters if whole or model.part_of(p.name) == part)
