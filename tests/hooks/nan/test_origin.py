"""Each cause of a NaN is told apart and placed, by replay and by tracing alike."""

import linecache
import random

import numpy as np
import pytest
import torch
from engine_thread import backward_on_its_own_thread
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import hyperhooks

both_ways = pytest.mark.parametrize("preset", ["1", "nan"])


class Middle(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.armed = fault, False

    def forward(self, x):
        return self.fault(x) if self.armed else x


class Net(nn.Module):
    def __init__(self, fault=None, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.first = nn.Linear(4, 8)
        self.block = nn.Sequential(nn.Dropout(0.3), nn.Linear(8, 8))
        self.block.add_module("middle", Middle(fault))
        self.norm = nn.BatchNorm1d(8)
        self.last = nn.Linear(8, 2)
        self.reentrant = reentrant

    def forward(self, features):
        x = self.first(features)
        x = (
            self.block(x)
            if self.reentrant is None
            else checkpoint(self.block, x, use_reentrant=self.reentrant)
        )
        return self.last(self.norm(x))


def squared_error(model, x, y, bad):
    return functional.mse_loss(model(x).float(), y)


@pytest.fixture
def run(tmp_path):
    def run(model, config="1", loss=squared_error, micros=1, optimizer=None, scaler=None, bad_steps=(3,)):
        """Six steps. The fault is armed for the first micro-batch of the bad steps."""
        optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.01)
        x, y = torch.empty(6, 4), torch.empty(6, 2)  # a loop may reuse its buffers
        with hyperhooks.attach(model, optimizer, config=config, dir=tmp_path) as attached:
            for step in range(6):
                optimizer.zero_grad()
                for micro in range(micros):
                    model.block.middle.armed = step in bad_steps and model.block.middle.fault is not None
                    value = loss(model, x.normal_(), y.normal_(), step in bad_steps and micro == 0)
                    (scaler.scale(value) if scaler else value).backward()
                if scaler:
                    scaler.step(optimizer)
                    scaler.update()
                else:
                    nn.utils.clip_grad_norm_(model.parameters(), 10.0)
                    optimizer.step()
        return attached

    return run


def only_alarm(attached):
    (finding,) = [finding for finding in attached.findings if finding.is_alarm]
    return finding


def line_of(finding):
    file, _, number = finding.facts["source"].rpartition(":")
    return linecache.getline(file, int(number))


def summary(finding):
    return finding.code, finding.step, finding.owner_fqn, finding.facts["cause"], finding.facts["operator"]


class Poison(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return gradient / 0


def masked_rows(x):
    return (x + torch.full_like(x, -torch.inf)).softmax(-1)


FAULTS = {
    "domain": (lambda x: x.log(), "forward", "domain", "log"),
    "in place": (lambda x: x.clone().sqrt_(), "forward", "domain", "sqrt_"),
    "overflow": (lambda x: (x * 1e6).half().float(), "forward", "overflow", "_to_copy"),
    "exp": (lambda x: (x.abs() + 100).exp(), "forward", "overflow", "exp"),
    "mask": (masked_rows, "forward", "mask", "_softmax"),
    "constant": (lambda x: x * torch.inf, "forward", "constant", "mul"),
    "pole": (lambda x: (x - x.detach()).abs().sqrt() + x, "backward", "domain", "sqrt"),
    "unused branch": (lambda x: torch.where(x > 0, x.sqrt(), x), "backward", "domain", "sqrt"),
    "custom": (lambda x: Poison.apply(x), "backward", "domain", "PoisonBackward"),
}


@both_ways
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_in_a_module_is_named_once(run, preset, name):
    fault, direction, cause, operator = FAULTS[name]
    finding = only_alarm(run(Net(fault), preset))
    assert summary(finding) == (f"nan-in-{direction}", 3, "block.middle", cause, operator)
    assert finding.facts["source"].partition(":")[0].endswith("test_origin.py")
    assert finding.facts["inputs"]["self"]["shape"] == (6, 8)
    assert [entry["step"] for entry in finding.facts["gradient_norms"]] == [0, 1, 2, 3]


@both_ways
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("name", ["domain", "pole", "custom"])
def test_checkpointing_hides_nothing(run, preset, reentrant, name):
    fault, direction, cause, operator = FAULTS[name]
    finding = only_alarm(run(Net(fault, reentrant), preset))
    assert summary(finding) == (f"nan-in-{direction}", 3, "block.middle", cause, operator)
    assert f".{operator}()" in line_of(finding) or name == "custom"


@both_ways
@pytest.mark.parametrize("reentrant", [True, False, None])
@pytest.mark.parametrize("name", ["pole", "custom"])
def test_backward_on_a_thread_of_its_own_hides_nothing(run, preset, reentrant, name):
    fault, direction, cause, operator = FAULTS[name]
    with backward_on_its_own_thread():
        finding = only_alarm(run(Net(fault, reentrant), preset))
    assert summary(finding) == (f"nan-in-{direction}", 3, "block.middle", cause, operator)


@both_ways
def test_a_harmless_nan_before_the_real_one_is_not_blamed(run, preset):
    def fault(x):
        with torch.no_grad():
            harmless = torch.where(x > 0, x.log(), 0)
        return (harmless + 5).acos() + x

    assert only_alarm(run(Net(fault), preset)).facts["operator"] == "acos"


@both_ways
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_bad_data_in_an_earlier_micro_batch(run, preset, value):
    def loss(model, x, y, bad):
        if bad:
            x[2, 1] = value
        return squared_error(model, x, y, bad)

    finding = only_alarm(run(Net(), preset, loss, micros=3))
    assert (finding.code, finding.step, finding.owner_fqn) == ("nonfinite-input", 3, "features")


@both_ways
def test_a_bad_target(run, preset):
    def loss(model, x, y, bad):
        y[0] = torch.nan if bad else 0
        return squared_error(model, x, y, bad)

    finding = only_alarm(run(Net(), preset, loss))
    assert (finding.code, finding.facts["cause"]) == ("nonfinite-input", "data")
    assert "mse_loss" in line_of(finding)


@both_ways
def test_a_weight_that_was_already_bad(run, preset):
    def loss(model, x, y, bad):
        if bad:
            model.last.weight.data[1, 1] = torch.nan
        return squared_error(model, x, y, bad)

    assert summary(only_alarm(run(Net(), preset, loss)))[:4] == ("nan-in-forward", 3, "last.weight", "weight")


@both_ways
@pytest.mark.parametrize("direction", ["forward", "backward"])
def test_the_loss_code_has_its_line(run, preset, direction):
    def loss(model, x, y, bad):
        out = model(x)
        errors = torch.zeros(6, 2)
        errors[:] = (out.T - y.T).T.square()
        offset = {"forward": -100, "backward": -errors.detach()}[direction] if bad else 1
        distance = (errors + offset).sqrt()
        return distance.mean()

    finding = only_alarm(run(Net(), preset, loss, micros=2))
    assert summary(finding) == (f"nan-in-{direction}", 3, "<loss>", "domain", "sqrt")
    assert "distance = " in line_of(finding)


@both_ways
def test_a_gap_in_the_loss_code_still_leaves_the_models_fault(run, preset):
    class Opaque(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, gradient: gradient * 2)

    attached = run(
        Net(FAULTS["pole"][0]), preset, lambda model, x, y, bad: Opaque.apply(model(x)).mul(y).sum()
    )
    assert summary(only_alarm(attached)) == ("nan-in-backward", 3, "block.middle", "domain", "sqrt")


@both_ways
def test_the_first_update_divides_by_zero(run, preset):
    model = Net()
    model.first.weight.register_hook(torch.zeros_like)
    finding = only_alarm(run(model, preset, optimizer=torch.optim.Adam(model.parameters(), eps=0.0)))
    assert summary(finding) == ("nan-in-update", 0, "first.weight", "update", "Adam.step")
    assert "eps = 0" in finding.message and "optimizer.step()" in line_of(finding)


@both_ways
@pytest.mark.parametrize("step", [3, 5])
@pytest.mark.parametrize("fault", ["rate", "state"])
def test_a_later_update_ruins_the_weights(run, preset, fault, step):
    model = Net()
    optimizer = torch.optim.Adam(model.parameters())

    def loss(model, x, y, bad):
        optimizer.param_groups[0]["lr"] = torch.inf if bad and fault == "rate" else 1e-3
        if bad and fault == "state":
            optimizer.state[model.first.weight]["exp_avg"][0] = torch.nan
        return squared_error(model, x, y, bad)

    finding = only_alarm(run(model, preset, loss, optimizer=optimizer, bad_steps=[step]))
    assert summary(finding)[:4] == ("nan-in-update", step, "first.weight", "update")


@both_ways
def test_under_a_scaler_only_a_lasting_forward_overflow_is_a_fault(run, preset):
    def loss(model, x, y, bad):
        with torch.autocast("cpu", torch.float16):
            return squared_error(model, x, y, bad)

    def overflowing(steps):
        model, scaler = Net(lambda x: x * 1e3 * 1e3), torch.amp.GradScaler("cpu", 2.0**20)
        model.norm = nn.BatchNorm1d(model.norm.num_features, track_running_stats=False)
        return run(model, preset, loss, scaler=scaler, bad_steps=steps)

    assert [finding for finding in overflowing([3]).findings if finding.is_alarm] == []
    finding = only_alarm(overflowing([1, 2, 3, 4]))
    assert summary(finding) == ("nan-in-forward", 3, "block.middle", "overflow", "mul")
    assert finding.facts["output"]["dtype"] == "float16"


@both_ways
def test_a_generator_trained_after_its_critics_update(tmp_path, preset):
    generator, critic = Net(FAULTS["pole"][0]), nn.Linear(2, 1)
    first, second = (torch.optim.SGD(model.parameters(), lr=0.01) for model in (critic, generator))
    with hyperhooks.attach([generator, critic], [first, second], config=preset, dir=tmp_path) as attached:
        for step in range(3):
            generator.block.middle.armed = step == 2
            fake = generator(torch.randn(6, 4))
            for optimizer, sample in ((first, fake.detach()), (second, fake)):
                optimizer.zero_grad()
                critic(sample).square().mean().backward()
                optimizer.step()
    assert summary(only_alarm(attached))[2:] == ("Net.block.middle", "domain", "sqrt")


@both_ways
def test_strict_stops_before_the_update(run, preset):
    model = Net(FAULTS["pole"][0])
    with pytest.raises(hyperhooks.TrainingFault) as stop:
        run(model, f"{preset},strict")
    assert stop.value.finding.code == "nan-in-backward"
    assert all(weight.isfinite().all() for weight in model.parameters())


@both_ways
@pytest.mark.parametrize("after_backward", [False, True])
def test_a_script_that_stops_itself_at_a_bad_loss(tmp_path, preset, after_backward):
    model = Net(FAULTS["domain"][0])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    attached = hyperhooks.attach(model, optimizer, config=preset, dir=tmp_path)
    with pytest.raises(AssertionError), attached:
        for step in range(4):
            model.block.middle.armed = step == 3
            loss = model(torch.randn(6, 4)).square().mean()
            assert after_backward or loss.isfinite()
            loss.backward()
            assert loss.isfinite()
            optimizer.step()
            optimizer.zero_grad()
    assert summary(only_alarm(attached)) == ("nan-in-forward", 3, "block.middle", "domain", "log")


def test_inputs_too_large_to_keep_are_let_go(run, monkeypatch):
    monkeypatch.setattr("hyperhooks.hooks.nan.tape._MOST_BYTES", 10)
    assert "too large" in only_alarm(run(Net(FAULTS["domain"][0]))).message


def test_a_replay_draws_the_same_numbers_from_every_generator(run):
    drawn = []

    def fault(x):
        drawn.append((random.random(), np.random.rand(), torch.rand(1).item(), (x == 0).sum().item()))
        return x.log()

    np.random.rand(700)
    assert only_alarm(run(Net(fault))).facts["operator"] == "log"
    assert len(drawn) == 2 and drawn[0] == drawn[1]


def test_what_does_not_come_again_points_to_the_preset(run):
    def once():
        powers = [0.5]
        return Net(lambda x: x ** (powers.pop() if powers else 1))

    finding = only_alarm(run(once()))
    assert (finding.code, finding.facts["operator"]) == ("nan-in-forward", None)
    assert "HYPERHOOKS=nan" in finding.remediation
    assert only_alarm(run(once(), "nan")).facts["operator"] == "pow"


def test_an_optimizer_inside_backward_is_never_replayed(tmp_path):
    model, steps = Net(FAULTS["pole"][0]), []
    optimizer = torch.optim.SGD([model.first.weight], lr=0.1)
    model.first.weight.register_post_accumulate_grad_hook(lambda _: steps.append(optimizer.step()))
    model.block.middle.armed = True
    with hyperhooks.attach(model, optimizer, dir=tmp_path) as attached:
        model(torch.randn(6, 4)).square().sum().backward()
    finding = next(finding for finding in attached.findings if finding.code == "nan-in-backward")
    assert "inside backward" in finding.message and len(steps) == 1


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_a_replay_leaves_no_trace(tmp_path, reentrant):
    def state_after(watch):
        outside, heard = nn.Parameter(torch.ones(8)), []

        def fault(x):
            model.seen.append(len(model.seen))
            model.norm.bias.data.add_(1)
            return FAULTS["pole"][0](x * (1 if reentrant else outside))

        model = Net(fault, reentrant)
        model.seen, model.block.middle.armed = [], True
        for weight in (outside, model.last.weight):
            weight.register_post_accumulate_grad_hook(lambda _: heard.append(None))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        attached = hyperhooks.attach(model, optimizer, hooks=None if watch else [], dir=tmp_path)
        with attached:
            model(torch.randn(6, 4)).square().sum().backward()
            optimizer.step()
        assert any(finding.facts.get("operator") == "sqrt" for finding in attached.findings) == watch
        gradients = [weight.grad for weight in model.parameters()]
        tensors = [*model.state_dict().values(), *gradients, torch.get_rng_state()]
        return [tensor.numpy().tobytes() for tensor in tensors], model.seen, heard, str(outside.grad)

    assert state_after(watch=True) == state_after(watch=False)


@pytest.mark.parametrize(("limit", "kept"), [(0, 0), (1, 1), (2, 2), (-1, 3)])
def test_overflow_nums_bounds_the_saved_events(run, limit, kept):
    attached = run(Net(FAULTS["domain"][0]), {"overflow_nums": limit})
    assert only_alarm(attached).step == 3
    assert hyperhooks.load(attached.path).artifacts() == ["nan-3", "nan-4", "nan-5"][:kept]
    further = [finding.facts["artifact"] for finding in attached.findings if finding.code == "values-saved"]
    assert further == ["nan-3", "nan-4", "nan-5"][1:kept]


def test_what_is_saved_stays_under_the_cap(run):
    def saved(size):
        attached = run(Net(FAULTS["domain"][0]), {"overflow_mb": size / 2**20})
        return set(hyperhooks.load(attached.path).artifact("nan-3").tensors)

    assert saved(10_000) == {"input.self", "batch.0.features", "batch.0.loss.1"}
    assert saved(200) == {"input.self"}
    assert saved(100) == {"batch.0.features"}
