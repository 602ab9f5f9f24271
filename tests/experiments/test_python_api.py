"""`hyperhooks.check` leaves all as it was, and says what it could not do."""

import copy

import pytest
import torch
from experiment_cases import CORRECT, FAULTS, Net, classify, labels
from torch import nn

import hyperhooks
from hyperhooks.testing import assert_healthy


def by_name(result):
    return {check.name: check for check in result.checks}


def test_the_model_the_optimizer_and_the_random_state_are_left_as_they_were():
    model, batches, loss = CORRECT["normalised_weights_and_batches"]()
    batch, optimizer = next(batches), torch.optim.Adam(model.parameters(), lr=1e-2)
    loss(model, batch).backward()
    optimizer.step()
    model[2].eval()

    def everything():
        gradients = [weight.grad for weight in model.parameters()]
        return [model.state_dict(), optimizer.state_dict()["state"], gradients, torch.get_rng_state()]

    before, call = copy.deepcopy(everything()), nn.Module.__call__
    result = hyperhooks.check(model, batch, loss, optimizer)
    torch.testing.assert_close(everything(), before, rtol=0, atol=0)
    assert [part.training for part in model] == [True, True, False, True]
    assert nn.Module.__call__ is call
    assert by_name(result)["fit-one-batch"].status == "passed"
    assert result.findings[-1].code == "one-batch-fit"
    assert set(result.findings[-1].facts["rates"]) <= {1e-3, 1e-2, 1e-1, 1.0}
    assert_healthy(result)


def test_a_test_fails_with_the_finding():
    with pytest.raises(AssertionError, match=r"sees-the-future\] second"):
        assert_healthy(hyperhooks.check(*FAULTS["mask_is_off_by_one_in_the_second_block"][1](True)))


def test_a_call_that_does_not_repeat_is_named_in_a_note():
    def compute(m, x):
        return m.head(x).add(next(noise))

    noise = iter(torch.randn(10_000, 3) / 1000)
    result = hyperhooks.check(Net(compute, head=nn.Linear(5, 3)), (torch.randn(6, 5), labels()), classify)
    assert result.verdict == "clean"
    assert (result.findings[0].code, result.findings[0].facts["operator"]) == ("not-repeatable", "add")


def test_without_time_nothing_passes():
    result = hyperhooks.check(nn.Linear(5, 3), (torch.randn(6, 5), labels()), classify, seconds=0)
    assert {check.status for check in result.checks} == {"skipped"}
    assert "time budget" in by_name(result)["run-it-twice"].reason
    assert result.verdict == "incomplete"


def test_with_a_loss_that_is_nan_nothing_passes():
    model = Net(lambda m, x: m.head(x).sqrt(), head=nn.Linear(5, 3))
    result = hyperhooks.check(model, (torch.randn(6, 5), labels()), classify)
    assert result.verdict == "incomplete"
    assert "not finite" in by_name(result)["run-it-twice"].reason


def test_what_forward_writes_to_is_put_back(monkeypatch):
    def compute(m, ids):
        m.queue += 1
        return m.head(m.embed(ids).mean(1))

    monkeypatch.setattr("hyperhooks.experiments.lab.state._LARGEST_COPY", 8)
    model = Net(compute, embed=nn.Embedding(20, 5, max_norm=0.5), head=nn.Linear(5, 3))
    model.register_buffer("queue", torch.zeros(9))
    before = copy.deepcopy(model.state_dict())
    hyperhooks.check(model, (torch.randint(20, (6, 4)), labels()), classify)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_frozen_scripted_part_is_not_taken_for_a_compiled_one():
    model = nn.Sequential(torch.jit.freeze(torch.jit.script(nn.Linear(5, 5).eval())), nn.Linear(5, 3))
    checks = by_name(hyperhooks.check(model, (torch.randn(6, 5), labels()), classify))
    assert (checks["run-it-twice"].status, checks["uncompile-it"].reason) == ("passed", "nothing is compiled")


def test_an_optimizer_without_a_rate_is_replaced_for_the_fit():
    model = nn.Linear(5, 3)
    optimizer = type("OwnRates", (torch.optim.Optimizer,), {})(model.parameters(), {"lr": None})
    result = hyperhooks.check(model, (torch.randn(4, 5), labels(4)), classify, optimizer)
    assert by_name(result)["fit-one-batch"].status == "passed"


def test_a_run_that_is_watched_hears_nothing_of_it(tmp_path):
    model, batch = nn.Linear(5, 3), (torch.randn(6, 5), labels())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with hyperhooks.attach(model, optimizer, dir=tmp_path) as run:
        assert_healthy(hyperhooks.check(model, batch, classify))
        for _ in range(3):
            classify(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_healthy(run)
    assert hyperhooks.load(run).steps == 3


@pytest.mark.parametrize("loss", [lambda model, x: model(x), lambda model, x: x.sum(), lambda model, x: 1.0])
def test_a_loss_that_is_no_loss_is_refused(loss):
    with pytest.raises(ValueError, match="must return one number"):
        hyperhooks.check(nn.Linear(5, 3), torch.randn(6, 5), loss)
