import pytest
import torch
import torch.nn.functional as F
from data_runs import VOCABULARY, WIDTH, compiled, expect, status_of, text, token_loss, train
from torch import nn
from torch.utils.data import DataLoader

CODE = "attention-across-batch"


def same(x):
    return x


def swap(x):
    return x.transpose(0, 1)


class Tagger(nn.Module):
    def __init__(self, batch_first=False, before=same, after=same, recurrent=False):
        super().__init__()
        self.before, self.after = before, after
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        kind = nn.LSTM if recurrent else nn.TransformerEncoderLayer
        self.encoder = kind(WIDTH, *([WIDTH] if recurrent else [2, 16]), batch_first=batch_first)
        self.head = nn.Linear(WIDTH, 3)

    def forward(self, tokens):
        x = self.encoder(self.before(self.embed(tokens)))
        return self.head(self.after(x[0] if isinstance(x, tuple) else x))


def tag(model, ids):
    return token_loss(model(ids), ids % 3)


def classify(model, ids):
    return F.cross_entropy(model(ids).mean(1), ids[:, 0] % 3)


def reshaped(x):
    return x.reshape(x.shape[1], x.shape[0], -1)


@pytest.mark.parametrize("rows, length", [(6, 10), (4, 12), (8, 8)])
@pytest.mark.parametrize(
    "code, settings",
    [
        (CODE, {}),
        (CODE, {"recurrent": True}),
        (None, {"batch_first": True}),
        (None, {"before": swap, "after": swap}),
        (None, {"before": lambda x: x.permute(1, 0, 2).contiguous(), "after": swap, "recurrent": True}),
    ],
)
def test_with_a_loader(code, settings, rows, length):
    run = train(Tagger(**settings), tag, DataLoader(text(3 * rows, length), rows))
    expect(run, code, *(["encoder", "batch_first"] if code else []))
    assert status_of(run, "samples-apart").status == ("failed" if code else "passed")


@pytest.mark.parametrize(
    "settings",
    [{"batch_first": True, "before": swap, "after": swap}, {"before": reshaped, "after": reshaped}],
)
def test_other_causes(settings):
    expect(train(Tagger(**settings), tag, DataLoader(text(18, 10), 6)), CODE)


def test_a_batch_as_one_sequence_is_only_a_warning():
    model = Tagger(before=lambda x: x.mean(1, keepdim=True), after=lambda x: x.expand(-1, 10, -1))
    run = train(model, tag, DataLoader(text(18, 10), 6))
    expect(run, CODE, "one sequence", '"severity": "warning"')


@pytest.mark.parametrize("build", [same, pytest.param(compiled)])
def test_the_loss_shows_the_samples(build):
    expect(train(build(Tagger()), lambda model, _: classify(model, text())), CODE, "TransformerEncoderLayer")


@pytest.mark.parametrize("length", [6, 12])
@pytest.mark.parametrize("collates", [True, False])
def test_sequence_first_batches(length, collates):
    loader = DataLoader(
        text(18, length), 6, collate_fn=(lambda rows: torch.stack(rows, 1)) if collates else None
    )
    expect(train(Tagger(), lambda model, ids: tag(model, ids if collates else ids.T.contiguous()), loader))


def test_sequence_first_with_no_loader_is_skipped():
    run = train(Tagger(), lambda model, _: tag(model, text().T))
    expect(run)
    assert status_of(run, "samples-apart").status == "skipped"


@pytest.mark.parametrize(
    "settings",
    [
        {
            "batch_first": True,
            "before": lambda x: x.mean(1)[None],
            "after": lambda x: swap(x).expand(-1, 12, -1),
        },
        {
            "batch_first": True,
            "before": lambda x: x.view(-1, 6, WIDTH),
            "after": lambda x: x.view(6, -1, WIDTH),
        },
    ],
    ids=["between samples on purpose", "windows as long as the batch"],
)
def test_attention_that_only_looks_like_it(settings):
    expect(train(Tagger(**settings), tag, DataLoader(text(18, 12), 6)))


def test_positions_show_the_samples():
    table = nn.Parameter(torch.zeros(1, 12, WIDTH))
    model = Tagger(before=lambda x: x + table)
    model.table = table
    expect(train(model, lambda model, _: tag(model, text())), CODE)
