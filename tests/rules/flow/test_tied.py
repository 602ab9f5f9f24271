from types import SimpleNamespace

import pytest
import torch
from learning import assert_found, assert_quiet, audit, status, train
from torch import nn

UNTIED = "tied-weights-untied"


class Decoder(nn.Module):
    def __init__(self, declared):
        super().__init__()
        self.config = SimpleNamespace(tie_word_embeddings=declared)
        self.tokens, self.output = nn.Embedding(10, 4), nn.Linear(4, 10, bias=False)

    def forward(self, ids):
        return self.output(self.tokens(ids))


def tie(model):
    model.output.weight = model.tokens.weight


def copy_values(model):
    model.output.weight.data = model.tokens.weight.data.clone()


def share_memory(model):
    model.output.weight.data = model.tokens.weight.data


def script(declared, prepare, after=lambda model: None):
    model = Decoder(declared)
    prepare(model)
    return train(
        model, loss=lambda _: model(torch.randint(10, (8,))).square().mean(), after=lambda _: after(model)
    )


def test_a_copy_is_no_tie():
    assert_found(audit(script, True, copy_values), UNTIED, "output.weight", "tokens.weight")


@pytest.mark.parametrize(
    ("arguments", "outcome"),
    [
        ((True, tie), "passed"),
        ((True, share_memory), "passed"),
        ((True, copy_values, copy_values), "passed"),
        ((False, copy_values), "skipped"),
    ],
)
def test_a_tie_that_holds_or_was_never_asked_for(arguments, outcome):
    run = audit(script, *arguments)
    assert_quiet(run)
    assert status(run, UNTIED) == outcome
