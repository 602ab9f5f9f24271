"""Ids that no table has, and values that are no numbers."""

import pytest
import torch
import torch.nn.functional as F
from data_runs import VOCABULARY, Decoder, compiled, expect, status_of, text, token_loss, train, watch
from torch import nn
from torch.utils.data import DataLoader

OUT_OF_RANGE = "token-id-out-of-range"


def texts(step, stray):
    ids = text(6 * 20)
    ids[6 * step, 3] = stray
    return ids


def until_it_raises(model, batches, loss_of=lambda model, ids: model(ids).square().mean()):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def run():
        with pytest.raises((IndexError, RuntimeError)):
            for batch in batches:
                optimizer.zero_grad()
                loss_of(model, batch).backward()
                optimizer.step()

    return watch(run, optimizer)


@pytest.mark.parametrize("stray", [VOCABULARY, -100])
@pytest.mark.parametrize("step", [0, 15])
@pytest.mark.parametrize("split", [lambda ids: ids.split(6), lambda ids: DataLoader(ids, 6)])
def test_the_id_and_its_field_are_named(stray, step, split):
    run = until_it_raises(Decoder(), split(texts(step, stray)))
    expect(run, OUT_OF_RANGE, f"tokens holds id {stray}", "embed (Embedding)", "data_runs.py")
    assert run.findings[0].step == step


@pytest.mark.parametrize("step", [0, 15])
def test_it_is_printed_before_the_operator_runs(step, capsys, monkeypatch):
    printed, lookup = [], torch.embedding
    monkeypatch.setattr(
        torch, "embedding", lambda *args: printed.append(capsys.readouterr().err) or lookup(*args)
    )
    until_it_raises(Decoder(), DataLoader(texts(step, 77), 6))
    assert "tokens holds id 77" in printed[-1]


def test_a_compiled_model():
    expect(until_it_raises(compiled(Decoder()), texts(5, 77).split(6)), OUT_OF_RANGE, "tokens holds id 77")


def test_a_label_beyond_the_classes():
    run = until_it_raises(Decoder(), texts(0, 77).split(6), lambda model, ids: token_loss(model(text()), ids))
    expect(run, OUT_OF_RANGE, "id 77", "40 classes")


def test_ids_that_the_model_replaces_before_the_lookup():
    class Replaces(Decoder):
        def forward(self, tokens):
            return super().forward(tokens.clamp(min=0))

    run = train(Replaces(), lambda model, ids: model(ids).square().mean(), DataLoader(texts(15, -200), 6))
    expect(run)
    assert status_of(run, "token-ids").status == "passed"


class Indexed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(8, 4))

    def forward(self, items):
        return self.table[items]


@pytest.mark.parametrize("code, ids", [(OUT_OF_RANGE, [-1, 3, 7]), (None, [-1, 3, 6]), (None, [-3, 0, 3])])
def test_a_negative_index_that_wraps_round(code, ids):
    expect(train(Indexed(), lambda model, _: model(torch.tensor(ids)).square().mean()), code)


class Regressor(nn.Linear):
    def forward(self, features, cleans=False):
        return super().forward(features.nan_to_num() if cleans else features)


@pytest.mark.parametrize("step", [0, 7])
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_feature_that_is_no_number(step, value):
    features = torch.randn(10, 6, 4)
    features[step, 2, 1] = value
    expect(
        train(Regressor(4, 1), lambda model, x: model(x).square().mean(), features),
        "nonfinite-input",
        "features",
    )


def test_a_target_that_is_no_number():
    targets = torch.randn(10, 6, 1)
    targets[4, 2] = torch.nan
    expect(
        train(Regressor(4, 1), lambda model, y: F.mse_loss(model(torch.randn(6, 4)), y), targets),
        "nonfinite-input",
    )


def test_missing_values_that_are_masked_out():
    def loss_of(model, _):
        values = torch.randn(6, 5).masked_fill(torch.rand(6, 5) < 0.2, torch.nan)
        known = ~values[:, 4].isnan()
        return F.mse_loss(model(values[:, :4], cleans=True)[known, 0], values[known, 4])

    expect(train(Regressor(4, 1), loss_of))
