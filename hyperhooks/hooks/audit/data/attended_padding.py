"""Does attention hide the padding and show the text?"""

from __future__ import annotations

import numpy as np

from hyperhooks.collector.context import Context
from hyperhooks.events import BackwardEnd
from hyperhooks.findings import Code, Severity
from hyperhooks.hooks.audit.data.dropped_fields import DROPPED, where_lost
from hyperhooks.hooks.audit.data.evidence.attention import Mixer
from hyperhooks.hooks.audit.data.evidence.calls import accepted_by, is_transformers_model
from hyperhooks.hooks.audit.data.evidence.padding import Padding, find_padding
from hyperhooks.hooks.audit.data.evidence.record import Pass, Tokens
from hyperhooks.hooks.audit.data.evidence.tokens import config_of, token_inputs
from hyperhooks.hooks.audit.data.evidence.watch import COMPILED, PassCheck, Watch

MASK_WRONG = Code(
    "attention-mask-wrong",
    Severity.ERROR,
    "what the model makes of a text depends on the padding around it, or on none of its words.",
    explains=(
        "attention-mask-wrong",
        "nan-in-forward",
        "nonfinite-loss",
        "nonfinite-gradient",
        "zero-gradient",
    ),
)
MASK = "attention_mask"
_FIX = (
    "hide the padding. transformers and scaled_dot_product_attention keep what is 1 or True, "
    "and nn.MultiheadAttention hides it."
)


def _masks(grids: dict[str, np.ndarray], shape: tuple[int, ...]) -> list[str]:
    return [
        name
        for name, values in grids.items()
        if sorted(values.shape) == sorted(shape)
        and values.min() >= 0
        and values.max() <= 1
        and "type" not in name
    ]


def _shows_padding(mixer: Mixer, padding: Padding) -> bool:
    """Whether text sees padding, in most of the rows that have some."""
    assert mixer.visible is not None
    runs, sure = padding.runs[: len(mixer.visible)], padding.sure[: len(mixer.visible)]
    sees = (mixer.visible & ~runs[:, mixer.queries, None] & sure[:, None, :]).any((1, 2))
    return bool(sees.any() and sees.sum() * 2 >= sure.any(1).sum())


def _hides_text(mixer: Mixer, padding: Padding) -> bool:
    assert mixer.visible is not None
    text = ~padding.runs[: len(mixer.visible)]
    return bool(text.any() and mixer.visible.max(1)[text].mean() < 0.1)


def _fault_of_mask(shown: np.ndarray, padding: Padding | None, ids_name: str) -> str | None:
    if not shown.any():
        return "is all zero, so it hides every token"
    if padding is None:
        return None
    text = ~padding.runs
    hidden, shows_padding = (text & ~shown).sum(), (shown & padding.sure).sum()
    if shows_padding and hidden >= 0.9 * text.sum():
        return f"is inverted: it hides the text and shows the padding (id {padding.id})"
    if padding.declared and hidden >= 0.5 * shows_padding >= 2:
        return f"hides text and shows padding (id {padding.id}), so it does not line up with {ids_name}"
    # Tokens that are dropped at random leave gaps. One block is another field, or a wrong length.
    one_block = ((np.diff(shown, axis=1, prepend=False) & shown).sum(1) <= 1).all()
    if one_block and hidden >= 0.25 * text.sum() and not padding.runs[:, 0].any():
        return (
            f"hides {hidden / text.sum():.0%} of the text in {ids_name}, as token types or a loss mask would"
        )
    return None


def _first_attention(seen: Pass, tokens: Tokens) -> Mixer | None:
    fitting = (mixer for mixer in seen.mixers[tokens.first_mixer :] if mixer.visible is not None)
    return next((m for m in fitting if sorted((m.rows, m.length)) == sorted(tokens.ids.shape)), None)


def _learns_without_mask(mixer: Mixer) -> bool:
    """SigLIP was trained on its padding, and diffusion models are on that of their frozen text encoders."""
    root = mixer.place.root
    if root is None or str(getattr(config_of(root), "model_type", "")).startswith("siglip"):
        return True
    part = root.part_of(mixer.place.module or "")
    has_several_models = root.module is not None and "config" not in vars(root.module)
    return not any(
        param.trainable for param in root.parameters if param.part == part or not has_several_models
    )


class AttendedPadding(PassCheck):
    checks = ("attention-mask",)

    def __init__(self, watch: Watch) -> None:
        super().__init__(watch)
        self._looked = False

    def judge(self, seen: Pass, event: BackwardEnd, context: Context) -> None:
        inputs = token_inputs(seen)
        if not inputs:
            context.skip("no token ids were seen")
        elif self._settle_by_mask(seen, inputs[0], context) or (self._looked and not seen.watched):
            return
        elif not any(self._padding(ids, tokens) for tokens in inputs for ids in (tokens.ids, tokens.ids.T)):
            context.skip("the first batches had no padding")
        elif self.watch.look_inside(seen):
            self._looked = True
            self._judge_attention(seen, context)
        else:
            context.blind(
                COMPILED if seen.compiled else "the model's attention was not seen on a padded batch"
            )

    def _padding(self, ids: np.ndarray, tokens: Tokens) -> Padding | None:
        return find_padding(ids, self.watch.special, tokens.padding_idx)

    def _settle_by_mask(self, seen: Pass, tokens: Tokens, context: Context) -> bool:
        """A transformers model keeps what its mask has as 1, so the batch alone can decide."""
        call = next((call for call in seen.calls if MASK in call.grids and is_transformers_model(call)), None)
        if call is None or call.grids[MASK].shape != tokens.ids.shape:
            return False
        shown, padding = call.grids[MASK] != 0, self._padding(tokens.ids, tokens)
        if fault := _fault_of_mask(shown, padding, tokens.name):
            finding = MASK_WRONG.finding(
                f"{MASK} {fault}.\nThe model is called from {call.source}.",
                phase="data",
                owner_fqn=MASK,
                facts={"pad_id": padding and padding.id, "source": call.source},
                remediation="make it 1 on the text and 0 on the padding.",
            )
            context.report(finding)
            return True
        if padding is not None and not shown[padding.sure].any() and not seen.watched:
            context.passed()
            return True
        return False

    def _judge_attention(self, seen: Pass, context: Context) -> None:
        context.skip("no attention over the padded ids was seen")
        inputs = token_inputs(seen)
        for tokens in inputs:
            mixer = _first_attention(seen, tokens)
            if mixer is None or (padding := self._padding_for(mixer, tokens)) is None:
                continue
            # With several inputs of one shape, it may be the attention of any of them.
            rivals = [
                self._padding_for(mixer, other) for other in inputs if _first_attention(seen, other) is mixer
            ]
            if all(item and (_shows_padding(mixer, item) or _hides_text(mixer, item)) for item in rivals):
                self._report(seen, tokens, mixer, padding, context)
                return
            context.passed()

    def _padding_for(self, mixer: Mixer, tokens: Tokens) -> Padding | None:
        fitting = (ids for ids in (tokens.ids, tokens.ids.T) if ids.shape == (mixer.rows, mixer.length))
        return next(filter(None, (self._padding(ids, tokens) for ids in fitting)), None)

    def _cause(
        self, seen: Pass, mixer: Mixer, padding: Padding, context: Context
    ) -> tuple[Code, str, str, bool]:
        """The code, the field, a sentence on it, and whether the run has a mask at all."""
        feed, shape = self.watch.feed, padding.runs.shape
        given = [name for call in seen.calls for name in _masks(call.grids, shape) if "label" not in name]
        if swallowed := [name for name in given if name in seen.unused]:
            return (
                DROPPED,
                swallowed[0],
                f"The model is given {swallowed[0]}, but its forward never uses it.",
                True,
            )
        assert mixer.visible is not None
        has_effect = _hides_text(mixer, padding) or not (mixer.causal or mixer.visible.all())
        if has_effect or (given and seen.calls[0].whole):
            return MASK_WRONG, next(iter(given), MASK), "Its mask is wrong, or is read the wrong way.", True
        offered = [name for name in (*_masks(feed.grids, shape), *feed.example_names) if "label" not in name]
        offered = [name for name in offered if "mask" in name or name.startswith("batch.")]
        accepted = [name for call in seen.calls[:1] if call.whole for name in accepted_by(call)]
        names = [name for name in (*offered, *accepted) if name in (MASK, "mask") or "pad" in name]
        if not (offered or names):
            return MASK_WRONG, MASK, "It is given no mask.", False
        name = next(iter(names), MASK)
        return DROPPED, name, f"Attention never gets {name}. {where_lost(name, feed, context)}", bool(offered)

    def _report(self, seen: Pass, tokens: Tokens, mixer: Mixer, padding: Padding, context: Context) -> None:
        inverted = _hides_text(mixer, padding)
        code, name, cause, has_mask = self._cause(seen, mixer, padding, context)
        sure = has_mask or (padding.declared and not _learns_without_mask(mixer))
        if not sure:
            context.skip("padding is attended to, but the model may be meant to run without a mask")
        effect = (
            f"hides the text of {tokens.name}" if inverted else f"attends to the padding of {tokens.name}"
        )
        finding = code.finding(
            f"The {mixer.place} {effect} (pad id {padding.id}).\n{cause}".rstrip(),
            severity=Severity.ERROR if inverted else Severity.WARNING if sure else Severity.INFO,
            phase="forward",
            owner_fqn=name,
            facts={"pad_id": padding.id, "module": mixer.place.module, "source": mixer.place.source},
            why_unsafe=MASK_WRONG.why_unsafe,
            remediation=_FIX,
            explains=MASK_WRONG.explains if inverted else (MASK_WRONG.slug,),
        )
        context.report(finding)
