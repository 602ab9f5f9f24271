"""Odd but correct runs break no rule, no check passes unseen, and an ordinary step costs little."""

import sys
from collections import Counter
from pathlib import Path

import pytest
import torch
from data_runs import Decoder, expect, status_of, text, token_loss, train, watch
from learning import Net, adam, batch, loss_of
from torch import nn
from torch.nn import functional as F

import hyperhooks
from hyperhooks.rules import Wait, rule


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def test_a_tied_weight_may_serve_layers_of_two_widths():
    class Autoencoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.outer, self.inner = nn.Linear(6, 16), nn.Linear(16, 8)

        def forward(self, x):
            code = self.inner(self.outer(x).relu()).relu()
            return F.linear(F.linear(code, self.inner.weight.t()).relu(), self.outer.weight.t())

    run = train(Autoencoder(), lambda model, _: F.mse_loss(model(x := torch.randn(32, 6)), x))
    assert status_of(run, "dead-units").status == "passed"


def test_a_later_models_loss_is_not_held_against_an_earlier_schedule():
    def folds():
        for steps in (100, 12):
            model, x = nn.Linear(4, 1), torch.randn(64, 4)
            optimizer = torch.optim.SGD(model.parameters(), 0.3 if steps > 12 else 1e-3)
            decay = torch.optim.lr_scheduler.StepLR(optimizer, 25, gamma=1e-4)
            for _ in range(steps):
                optimizer.zero_grad()
                F.mse_loss(model(x), x[:, :1]).backward()
                optimizer.step()
                decay.step()

    expect(watch(folds))


def test_a_batch_norm_of_the_scripts_own_needs_no_count_of_batches():
    class Centre(nn.Module):
        def __init__(self):
            super().__init__()
            self.track_running_stats = True
            self.register_buffer("running_mean", torch.zeros(8))

        def forward(self, x):
            self.running_mean.lerp_(x.detach().mean(0), 0.1)
            return x - x.mean(0)

    def loss(model, step):
        with torch.no_grad():
            for _ in range(2 * (step == 2)):
                model(batch()[0])
        return loss_of(model)

    assert "evaluation-updates-batchnorm" in [found.code for found in train(Net(Centre()), loss).findings]


def test_a_rule_on_lookups_may_query_the_unfinished_trace():
    @rule("curious", "info")
    def curious(lookup, trace):
        assert not trace.loss_ops or lookup.targets

    model, ids = Decoder(), text()
    with hyperhooks.attach(model, optimizer := adam(model), plugins=curious) as run:
        token_loss(model(ids)[:, :-1].softmax(-1), ids[:, 1:]).backward()
        optimizer.step()
    expect(run, "softmax-before-cross-entropy")


@pytest.mark.parametrize(
    ("check", "scale", "is_blind"),
    [("updates-too-large", 1, False), ("input-steady", 1, False), ("input-varies", 0, True)],
)
def test_a_run_too_short_for_a_check_does_not_pass_it(check, scale, is_blind):
    run = train(Net(), lambda model, _: loss_of(model, (batch()[0] * scale, batch()[1])), range(3))
    assert (status_of(run, check).status, status_of(run, check).blind) == ("skipped", is_blind)


def test_a_rule_stops_waiting_for_an_optimizer_that_is_gone():
    concluded = []

    @rule("patient", "info")
    def patient(update, final):
        concluded.extend([update.step] * final)
        return Wait(patient=True)

    model = Net()
    with hyperhooks.attach(model, plugins=patient):
        for _ in range(3):
            optimizer = adam(model)
            loss_of(model).backward()
            optimizer.step()
            optimizer.zero_grad()
        assert 0 in concluded


def test_the_child_of_a_sequential_is_called_a_layer():
    run = train(nn.Sequential(nn.Linear(6, 3), nn.Softmax(1)), lambda model, _: loss_of(model))
    [finding] = [finding for finding in run.findings if finding.is_alarm]
    assert finding.owner_fqn == "1"
    assert "step 0, layer 1\n" in str(finding) and "in layer 1 (Softmax) of" in finding.message


def lines_run_by_the_audit(layers, loop):
    """In steps 41 to 46, by file."""
    model, lines = nn.Sequential(nn.Linear(6, 3), *(nn.LayerNorm(3) for _ in range(layers))), Counter()

    def count(frame, event, argument):
        path = Path(frame.f_code.co_filename)
        if {"capture", "rules", "trace"} & set(path.parent.parts[-2:]) and "hyperhooks" in path.parts:
            lines[path.name] += 1
            return count

    def run():
        update, earlier = loop(model), sys.gettrace()
        try:
            for step in range(47):
                sys.settrace(count if step > 40 else earlier)
                loss_of(model).backward()
                update()
                model.zero_grad()
        finally:
            sys.settrace(earlier)

    watch(run, torch.optim.SGD([torch.zeros(1)]))
    return lines


def warming_up_in_16_bits(model):
    optimizer = adam(model.bfloat16())
    warm_up = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 1000)
    return lambda: (optimizer.step(), warm_up.step())


def beside_an_unused_optimizer(model):
    optimizers = adam(model), adam(model)
    return lambda: optimizers[0].step()


@pytest.mark.parametrize("loop", [warming_up_in_16_bits, beside_an_unused_optimizer])
def test_an_ordinary_step_does_no_work_for_each_parameter(loop):
    few, many = (lines_run_by_the_audit(layers, loop) for layers in (10, 30))
    assert few["loop.py"] and few == many
