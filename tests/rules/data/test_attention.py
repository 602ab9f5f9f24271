"""Padding and packed documents, as attention sees them."""

import pytest
import torch
import torch.nn.functional as F
from data_runs import (
    FILL,
    STOP,
    VOCABULARY,
    WIDTH,
    Decoder,
    compiled,
    expect,
    padded,
    pretrained,
    status_of,
    text,
    token_loss,
    train,
)
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

WRONG, DROPPED, LEAK = "attention-mask-wrong", "batch-field-dropped", "packed-documents-leak"


def classify(make_mask, **batch):
    def loss_of(model, _):
        ids, mask = padded(**batch)
        return model(ids, attention_mask=make_mask(ids, mask), labels=ids.sum(1) % 2).loss

    return loss_of


@pytest.mark.parametrize(
    "code, loss_of",
    [
        (None, classify(lambda ids, mask: mask)),
        (None, classify(lambda ids, mask: mask * (torch.rand(mask.shape) > 0.2))),
        (WRONG, classify(lambda ids, mask: 1 - mask)),
        (WRONG, classify(lambda ids, mask: 0 * mask)),
        (WRONG, classify(lambda ids, mask: torch.ones(mask.shape))),
        (WRONG, classify(lambda ids, mask: mask.flip(1))),
        (WRONG, classify(lambda ids, mask: ids != FILL, fill=3)),
        (WRONG, classify(lambda ids, mask: mask * (torch.arange(ids.shape[1]) > 2))),
        (DROPPED, classify(lambda ids, mask: None)),
    ],
)
def test_an_encoder(code, loss_of):
    model = pretrained("Bert", "ForSequenceClassification", attn_implementation="eager")
    expect(train(model, loss_of), code, *(["attention_mask"] if code else []))


@pytest.mark.parametrize(
    "left, mask, code", [(False, None, None), (False, 1, None), (True, None, DROPPED), (True, 1, WRONG)]
)
def test_only_left_padding_needs_a_mask_in_a_causal_model(left, mask, code):
    def loss_of(model, _):
        ids, real = padded(end=STOP, left=left)
        return model(
            ids, attention_mask=mask and torch.ones_like(ids), labels=ids.masked_fill(real == 0, -100)
        ).loss

    expect(train(pretrained("Llama"), loss_of), code)


class Encoder(nn.Module):
    def __init__(self, hides, padding_idx=None):
        super().__init__()
        self.hides = hides
        self.embed = nn.Embedding(VOCABULARY, WIDTH, padding_idx=padding_idx)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, batch_first=True)

    def forward(self, tokens, attention_mask=None):
        return (
            self.layer(self.embed(tokens), src_key_padding_mask=self.hides(attention_mask))[:, 0]
            .square()[:, 0]
            .mean()
        )


@pytest.mark.parametrize(
    "code, hides, build",
    [
        (None, lambda mask: mask == 0, Encoder),
        (WRONG, lambda mask: mask == 1, Encoder),
        (WRONG, lambda mask: mask.float(), Encoder),
        (DROPPED, lambda mask: None, Encoder),
        pytest.param(WRONG, lambda mask: mask.float(), lambda hides: compiled(Encoder(hides))),
    ],
)
def test_torchs_own_layers(code, hides, build):
    run = train(build(hides), lambda m, _: m(*padded(tight=False)), range(4))
    expect(run, code, *(["attention_mask", "layer.self_attn"] if code else []))
    assert status_of(run, "attention-mask").status == ("failed" if code else "passed")


def test_a_mask_that_the_loop_leaves_in_the_batch():
    loader = DataLoader(
        TensorDataset(*map(torch.cat, zip(*(padded(tight=False) for _ in range(4)), strict=True))), 6
    )
    model = pretrained("T5", "ForConditionalGeneration")
    expect(train(model, lambda m, batch: m(batch[0], labels=text()).loss, loader), DROPPED, "attention_mask")


@pytest.mark.parametrize("mixer", ["fused", "softmax", "module"])
@pytest.mark.parametrize("pad, code", [(FILL, None), (39, WRONG)])
def test_a_mask_made_from_the_wrong_id(mixer, pad, code):
    def loss_of(model, _):
        ids, _ = padded()
        return model(ids, (ids == pad)[:, None])[:, 0].square().mean()

    expect(train(Decoder(mixer, causal=False, padding_idx=FILL), loss_of), code)


def test_blanks_are_no_padding():
    model = Decoder(causal=False)
    model.pad_id = FILL
    expect(train(model, lambda m, _: token_loss(m(F.pad(t := text(), (0, 12)))[:, 12:], t)))


def test_ids_that_only_happen_to_be_the_pad_id():
    expect(
        train(
            pretrained("Bert", "ForMaskedLM"),
            lambda m, _: m(torch.randint(4, (16, 12)), labels=text(16)).loss,
        )
    )


def positions(*lengths):
    return torch.cat([torch.arange(length) for length in lengths])[None]


PACKED = positions(5, 3, 4)


@pytest.mark.parametrize(
    "code, settings",
    [
        (None, {"position_ids": PACKED, "use_cache": False}),
        (None, {}),
        (None, {"position_ids": positions(4, 8), "token_type_ids": (torch.arange(12) > 3).long()[None]}),
        (LEAK, {"position_ids": positions(4, 4, 4)}),
        (None, {"position_ids": F.pad(positions(8), (4, 0), value=1)}),
        (None, {"position_ids": F.pad(positions(8), (0, 4))}),
        (LEAK, {"position_ids": PACKED, "use_cache": True}),
        (
            LEAK,
            {"position_ids": PACKED.expand(6, -1), "attention_mask": torch.ones(6, 12), "use_cache": False},
        ),
    ],
)
def test_packing_in_transformers(code, settings):
    run = train(pretrained("Llama"), lambda m, _: m(ids := text(), labels=ids, **settings).loss)
    expect(run, code, *(["position_ids", "self_attn"] if code else []))


class Packed(Decoder):
    def __init__(self, mixer, separates):
        super().__init__(mixer)
        self.separates = separates
        self.places = nn.Embedding(12, WIDTH)

    def forward(self, tokens, positions):
        numbers = (positions == 0).cumsum(1)
        hidden = (numbers[:, None] != numbers[..., None]) & self.separates
        return self.head(self.mix(self.embed(tokens) + self.places(positions), hidden))


@pytest.mark.parametrize("separates", [True, False])
@pytest.mark.parametrize(
    "mixer, compiles",
    [("fused", False), ("softmax", False), ("module", False), pytest.param("fused", True)],
)
def test_packing_by_hand(mixer, compiles, separates):
    model = Packed(mixer, separates)
    run = train(
        compiled(model) if compiles else model,
        lambda m, _: token_loss(m(t := text(), PACKED)[:, :-1], t[:, 1:]),
    )
    expect(run, *([] if separates else [LEAK, "positions"]))
    assert status_of(run, "packed-documents").status == ("passed" if separates else "failed")


@torch.library.custom_op("hyperhooks_tests::same_ids", mutates_args=())
def same_ids(ids: torch.Tensor) -> torch.Tensor:
    return ids.clone()


same_ids.register_fake(lambda ids: torch.empty_like(ids))


def test_what_lies_behind_a_custom_operator_is_blind_and_not_passed():
    model = Encoder(lambda mask: same_ids(mask).float())
    check = status_of(
        train(compiled(model), lambda m, _: m(*padded(tight=False)), range(4)), "attention-mask"
    )
    assert check.blind and "hyperhooks_tests::same_ids" in check.reason
