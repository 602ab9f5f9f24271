"""However a loop is written, steps are counted right and the records are those of the training passes."""

import threading

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from toys import Log, codes, loss_of, mlp, rows, sgd, train

import hyperhooks
from hyperhooks import GradientHook, StatsHook

pytestmark = pytest.mark.usefixtures("no_failure_of_ours")


def steps_of(attachment):
    return hyperhooks.load(attachment.path).steps


def norm(tensor):
    return pytest.approx(tensor.double().norm().item(), rel=1e-6)


def test_events_come_in_order():
    model = mlp()
    optimizer = sgd(model)
    names = "step_start root_call root_return backward_start backward_end final_gradients clip before_update"
    log = Log(*names.split(), "after_update", "step_end", "run_end")
    with hyperhooks.attach(model, optimizer, [log]):
        loss_of(model).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    assert [name for name, _, _ in log.entries] == [*names.split(), "after_update", "step_end", "run_end"]


def test_accumulation_makes_one_step_of_several_micro_batches():
    model = mlp()
    optimizer = sgd(model)
    with hyperhooks.attach(model, optimizer, [StatsHook()]) as run:
        for _ in range(2):
            optimizer.zero_grad()
            losses = [loss_of(model)]
            losses[0].backward()
            losses.append(loss_of(model))
            losses[1].backward()
            optimizer.step()
    assert steps_of(run) == 2
    assert [(r["step"], r["micro"]) for r in rows(run, name="2", kind="output")] == [
        (0, 0),
        (0, 1),
        (1, 0),
        (1, 1),
    ]
    assert [r["norm"] for r in rows(run, name="2.weight", kind="grad", step=1)] == [
        norm(model[2].weight.grad)
    ]
    series = hyperhooks.load(run.path).series().to_pylist()
    assert [s["value"] for s in series if s["name"] == "loss"][-1] == pytest.approx(sum(losses).item())


@pytest.mark.parametrize("by_value", [False, True])
def test_weights_are_recorded_before_the_update_and_gradients_before_the_clip(by_value):
    clip = nn.utils.clip_grad_value_ if by_value else nn.utils.clip_grad_norm_
    model = mlp()
    optimizer = sgd(model)
    weight = model[0].weight.detach().clone()
    with hyperhooks.attach(model, optimizer, [StatsHook()]) as run:
        loss_of(model).backward()
        gradient = model[0].weight.grad.clone()
        clip(model.parameters(), 1e-4)
        optimizer.step()
    assert model[0].weight.grad.abs().max() <= 1e-4
    assert rows(run, name="0.weight", kind="param")[0]["norm"] == norm(weight)
    assert rows(run, name="0.weight", kind="grad")[0]["norm"] == norm(gradient)


def test_a_line_search_is_one_step_with_one_set_of_records():
    model = mlp()
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4)
    x, passes = torch.randn(5, 4), []

    def closure():
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        passes.append(model[0].weight.grad.clone())
        return loss

    with hyperhooks.attach(model, optimizer, [StatsHook()]) as run:
        optimizer.step(closure)
        optimizer.step(closure=closure)
    assert len(passes) > 4
    assert steps_of(run) == len(rows(run, name="", kind="output")) == 2
    assert rows(run, name="0.weight", kind="grad", step=0)[0]["norm"] == norm(passes[0])


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("unscale", [False, True])
def test_steps_that_a_scaler_skips_count_and_gradients_are_unscaled(fused, unscale):
    model = mlp()
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**22, backoff_factor=2.0**-5)
    log = Log("update_skipped", "after_update")
    scales = []
    with hyperhooks.attach(model, optimizer, [StatsHook(), GradientHook(["0.*"]), log]) as run:
        for _ in range(4):
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype=torch.float16):
                loss = loss_of(model)
            scales.append(scaler.get_scale())
            scaler.scale(loss).backward()
            gradient = model[0].weight.grad / scales[-1]
            if unscale:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
    skips = [step for step in range(3) if scales[step + 1] < scales[step]]
    assert log.steps("update_skipped") == skips != []
    assert len(log.steps("after_update")) == 4 - len(skips)
    assert (steps_of(run), codes(run)) == (4, [])
    assert rows(run, name="0.weight", kind="grad", step=3)[0]["norm"] == norm(gradient)


@pytest.mark.parametrize("through_data", [False, True])
def test_updates_by_hand_count(through_data):
    model = mlp()
    with hyperhooks.attach(model, hooks=[StatsHook()]) as run:
        for _ in range(3):
            model.zero_grad()
            loss_of(model).backward()
            loss_of(model).backward()
            with torch.no_grad():
                for weight in model.parameters():
                    (weight.data if through_data else weight).sub_(0.1 * weight.grad)
    assert steps_of(run) == 3
    gradients = rows(run, name="0.weight", kind="grad")
    assert [row["step"] for row in gradients] == [0, 1, 2]
    assert gradients[-1]["norm"] == norm(model[0].weight.grad)


def test_updates_by_hand_inside_backward_count():
    def update(weight):
        weight.data -= 0.1 * weight.grad
        weight.grad = None

    model = mlp()
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(update)
    with hyperhooks.attach(model) as run:
        for _ in range(3):
            loss_of(model).backward()
    assert (steps_of(run), codes(run)) == (3, [])


def test_updates_from_autograd_grad_count():
    model = mlp()
    with hyperhooks.attach(model, hooks=[StatsHook()]) as run:
        for _ in range(3):
            weights = list(model.parameters())
            for weight, gradient in zip(weights, torch.autograd.grad(loss_of(model), weights), strict=True):
                weight.data -= 0.1 * gradient
    assert steps_of(run) == 3


@pytest.mark.parametrize(("rate", "expected"), [(0.1, []), (1e30, ["nonfinite-gradient"])])
def test_a_loop_with_no_backward_has_a_record_and_a_guard(rate, expected):
    model = mlp()
    with hyperhooks.attach(model) as run:
        for _ in range(6):
            weights = list(model.parameters())
            for weight, gradient in zip(weights, torch.autograd.grad(loss_of(model), weights), strict=True):
                weight.data -= rate * gradient
        assert run.path is not None
    assert codes(run) == expected


def test_a_run_with_no_update_stays_at_step_0():
    model = mlp()
    with hyperhooks.attach(model, sgd(model), [StatsHook()]) as run:
        for _ in range(3):
            loss_of(model).backward()
    assert steps_of(run) == 0
    assert {row["step"] for row in rows(run)} == {0}


@pytest.mark.parametrize("evaluation", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_evaluation_leaves_no_step_and_no_record(evaluation):
    model = mlp()
    optimizer = sgd(model)
    with hyperhooks.attach(model, optimizer, [StatsHook()]) as run:
        for step in range(4):
            model.eval()
            with evaluation():
                model(torch.randn(7, 4)), model(torch.randn(7, 4))
            model.train()
            train(model, optimizer, steps=step < 3)
    assert steps_of(run) == 3
    outputs = [(r["step"], r["call"], r["shape"]) for r in rows(run, name="", kind="output")]
    assert outputs == [(step, 0, [3, 5, 2]) for step in range(3)]


def test_training_in_eval_mode_is_still_training():
    model = mlp().eval()
    optimizer = sgd(model)
    with hyperhooks.attach(model, optimizer, [StatsHook()]) as run:
        train(model, optimizer)
    assert [row["step"] for row in rows(run, name="0", kind="grad_output")] == [0, 1, 2]


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.block, self.reentrant = (
            nn.Linear(4, 4),
            nn.Sequential(nn.Linear(4, 4), nn.Tanh()),
            reentrant,
        )

    def forward(self, x):
        x = self.stem(x)
        for _ in range(2):
            x = (
                self.block(x)
                if self.reentrant is None
                else checkpoint(self.block, x, use_reentrant=self.reentrant)
            )
        return x


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_gives_the_records_of_a_run_without_it(reentrant):
    def records(model):
        optimizer = sgd(model)
        with hyperhooks.attach(model, optimizer, [StatsHook()]) as run:
            train(model, optimizer, steps=2)
        return sorted((r["step"], r["name"], r["kind"], r["call"], r["checksum"]) for r in rows(run))

    assert records(Checkpointed(reentrant)) == records(Checkpointed(None))


def test_two_optimizers_share_a_step():
    model = mlp()
    optimizers = [sgd(model[0]), sgd(model[2])]
    with hyperhooks.attach(model, optimizers, [StatsHook()]) as run:
        for _ in range(3):
            loss_of(model).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
    assert steps_of(run) == 3
    assert len(rows(run, kind="grad")) == 3 * 4


def test_a_subclass_that_calls_super_steps_once_and_a_failed_step_is_forgotten():
    class Flaky(torch.optim.SGD):
        fails = True

        def step(self):
            if self.fails:
                self.fails = False
                raise ValueError
            super().step()

    model = mlp()
    sgd(model)
    optimizer, log = Flaky(model.parameters(), lr=0.1), Log("after_update")
    with hyperhooks.attach(model, optimizer, [log]):
        with pytest.raises(ValueError):
            optimizer.step()
        train(model, optimizer)
    assert len(log.steps("after_update")) == 3


def test_a_resumed_loop_goes_on_from_the_optimizers_count():
    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    train(model, optimizer, steps=5)
    for config, expected in [(None, [5, 6]), ({"first_step": 40_000}, [40_000, 40_001])]:
        log = Log("after_update")
        with hyperhooks.attach(model, optimizer, [log], config=config):
            train(model, optimizer, steps=2)
        assert log.steps("after_update") == expected


def test_training_on_another_thread_is_watched_from_its_first_forward():
    model = mlp()
    optimizer = sgd(model)
    with hyperhooks.attach(model, optimizer, [StatsHook()]) as run:
        thread = threading.Thread(target=train, args=(model, optimizer))
        thread.start()
        thread.join()
    assert len(rows(run, name="", kind="output")) == steps_of(run) == 3


def test_an_output_gradient_survives_an_in_place_operator():
    model = mlp()
    x = torch.randn(3, 5, 4)
    hidden = model[0](x)
    (expected,) = torch.autograd.grad(model[2](hidden.relu()).sum(), hidden)
    with hyperhooks.attach(model, hooks=[StatsHook()]) as run:
        model(x).sum().backward()
    (row,) = rows(run, name="0", kind="grad_output")
    assert (row["shape"], row["norm"]) == ([3, 5, 8], norm(expected))
    assert rows(run, name="0", kind="output")[0]["min"] < 0


def test_an_inner_loop_on_borrowed_weights_is_no_update():
    model = mlp()
    optimizer = sgd(model)

    def adapted_loss(model):
        weights, x = dict(model.named_parameters()), torch.randn(3, 4)
        gradients = torch.autograd.grad(model(x).sum(), list(weights.values()), create_graph=True)
        adapted = {name: w - 0.1 * g for (name, w), g in zip(weights.items(), gradients, strict=True)}
        return torch.func.functional_call(model, adapted, x).square().mean()

    with hyperhooks.attach(model, optimizer, []) as run:
        train(model, optimizer, 3, adapted_loss)
    assert steps_of(run) == 3


def test_building_a_model_is_no_training():
    class Sized(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.utils.parametrizations.weight_norm(nn.Linear(4, 6))
            self.head = nn.Linear(self.body(torch.zeros(1, 4)).numel(), 2)

        def forward(self, x):
            return self.head(self.body(x))

    with hyperhooks.attach(hooks=[StatsHook()]) as run:
        model = Sized()
        train(model, sgd(model), 1)
    assert [(row["root"], row["shape"]) for row in rows(run, name="body", kind="output")] == [
        ("Sized", [3, 5, 6])
    ]
