import pytest
import torch
import torch.nn.functional as F
from data_runs import (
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
    watch,
)
from torch import nn

TWICE, NEVER = "labels-shifted-twice", "labels-not-shifted"


def on_text(loss_of):
    return lambda model, _: loss_of(model, text())


def gathered(scores, targets):
    return -scores.log_softmax(-1).gather(-1, targets[..., None]).mean()


LOSSES = {
    "once": (None, lambda m, t: token_loss(m(t[:, :-1]), t[:, 1:])),
    "once, in the loss": (None, lambda m, t: token_loss(m(t)[:, :-1], t[:, 1:])),
    "once, the last positions only": (None, lambda m, t: token_loss(m(t)[:, -5:-1], t[:, -4:])),
    "once, after a first position": (None, lambda m, t: token_loss(m(t)[:, 1:-1], t[:, 2:])),
    "also two ahead": (
        None,
        lambda m, t: token_loss((s := m(t))[:, :-1], t[:, 1:]) + token_loss(s[:, :-2], t[:, 2:]),
    ),
    "two ahead on purpose": (None, lambda m, t: token_loss(m(t)[:, :-2], t[:, 2:])),
    "the past": (None, lambda m, t: token_loss(m(t)[:, 2:], t[:, :-2])),
    "twice": (TWICE, lambda m, t: token_loss(m(t[:, :-1])[:, :-1], t[:, 2:])),
    "twice, classes first": (TWICE, lambda m, t: F.cross_entropy(m(t[:, :-1])[:, :-1].mT, t[:, 2:])),
    "twice, gathered": (TWICE, lambda m, t: gathered(m(t[:, :-1])[:, :-1], t[:, 2:])),
    "never": (NEVER, lambda m, t: token_loss(m(t), t)),
    "never, both cut alike": (NEVER, lambda m, t: token_loss(m(t)[:, 1:], t[:, 1:], label_smoothing=0.1)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_hand_written_loss(name):
    code, loss_of = LOSSES[name]
    expect(train(Decoder(), on_text(loss_of)), code, *(["labels", ".py:"] if code else []))


@pytest.mark.parametrize("mixer", ["softmax", "module", "gru"])
@pytest.mark.parametrize("name", ["once", "twice", "never"])
def test_other_ways_to_be_causal(mixer, name):
    expect(train(Decoder(mixer), on_text(LOSSES[name][1])), LOSSES[name][0])


class OwnLoss(Decoder):
    def forward(self, tokens, targets):
        return token_loss(super().forward(tokens)[:, :-1], targets[:, 1:])


@pytest.mark.parametrize("shift", [0, 1])
def test_a_compiled_model_that_holds_its_loss(shift):
    run = train(compiled(OwnLoss()), on_text(lambda m, t: m(t[:, :-1], t[:, shift : shift + 11])))
    expect(run, *([TWICE, "targets"] if shift else []))
    assert status_of(run, "label-shift").status == ("failed" if shift else "passed")


class ShiftsInside(Decoder):
    def forward(self, tokens):
        x = self.embed(tokens)
        return self.head(self.mix(torch.cat([torch.zeros_like(x[:, :1]), x[:, :-1]], 1)))


class WithPrefix(Decoder):
    def forward(self, tokens):
        return self.head(self.mix(torch.cat([torch.ones(6, 3, WIDTH), self.embed(tokens)], 1)))[:, 2:-1]


class Autoencoder(Decoder):
    def __init__(self):
        super().__init__("gru")
        self.decoder = nn.GRU(WIDTH, WIDTH, batch_first=True)

    def forward(self, tokens):
        code = self.mix(self.embed(tokens))[:, -1:]
        return self.head(self.decoder(code.expand(-1, tokens.shape[1], -1))[0])


@pytest.mark.parametrize("build", [ShiftsInside, WithPrefix, Autoencoder, lambda: Decoder(causal=False)])
def test_targets_may_equal_the_input(build):
    expect(train(build(), on_text(LOSSES["never"][1])))


def test_a_masked_language_model():
    def loss_of(model, ids):
        chosen = torch.rand(ids.shape) < 0.4
        return model(ids.masked_fill(chosen, 3), labels=ids.masked_fill(~chosen, -100)).loss

    expect(train(pretrained("Bert", "ForMaskedLM"), on_text(loss_of)))


@pytest.mark.parametrize(
    "code, loss_of",
    [
        (None, lambda m, t: m(t, labels=t).loss),
        (NEVER, lambda m, t: m(t, decoder_input_ids=(y := text()), labels=y).loss),
        (TWICE, lambda m, t: token_loss(m(t, labels=(y := text())).logits[:, :-1], y[:, 1:])),
    ],
)
def test_an_encoder_decoder(code, loss_of):
    expect(train(pretrained("T5", "ForConditionalGeneration"), on_text(loss_of)), code)


def test_padded_rows_shifted_twice():
    def loss_of(model, _):
        ids, mask = padded()
        return model(
            ids[:, :-1], attention_mask=mask[:, :-1], labels=ids.masked_fill(mask == 0, -100)[:, 1:]
        ).loss

    expect(train(pretrained("Llama"), loss_of), TWICE)


class TimeFirst(Decoder):
    def forward(self, tokens):
        return self.head(self.mix(self.embed(tokens).transpose(0, 1)).transpose(0, 1))


@pytest.mark.parametrize("shift, code", [(0, NEVER), (1, None), (2, TWICE)])
def test_sequence_first_ids(shift, code):
    expect(train(TimeFirst(), on_text(lambda m, t: token_loss(m(t.T[:10]), t.T[shift : 10 + shift]))), code)


def test_heads_with_a_backward_each():
    model = Decoder()

    def run():
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for _ in range(4):
            ids = text()
            optimizer.zero_grad()
            scores = model(ids[:, :-2])
            token_loss(scores, ids[:, 2:]).backward(retain_graph=True)
            token_loss(scores, ids[:, 1:-1]).backward()
            optimizer.step()

    expect(watch(run))
