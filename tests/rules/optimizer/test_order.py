"""The order of zero_grad, backward, clip and step."""

import pytest
import torch
from learning import STEPS, Net, adam, assert_found, assert_quiet, audit, batch, loss_of, status, train
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import hyperhooks


def loop(order, steps=STEPS):
    """`order` names what each step does."""
    model = Net()
    both, body, head = adam(model), None, None
    if "body" in order:
        both, body, head = None, adam(model.encoder), adam(model.head)
    spent = iter([])
    actions = {
        "backward": lambda: loss_of(model).backward(),
        "step": lambda: both.step(),
        "zero": model.zero_grad,
        "zero_in_place": lambda: model.zero_grad(set_to_none=False),
        "step_body": lambda: body.step(),
        "step_head": lambda: head.step(),
        "zero_body": lambda: body.zero_grad(),
        "zero_head": lambda: head.zero_grad(),
        "clip": lambda: clip_grad_norm_(model.parameters(), 0.1),
        "clip_value": lambda: clip_grad_value_(model.parameters(), 0.01),
        "clip_spent": lambda: clip_grad_norm_(spent, 0.1),
        "log_norm": lambda: clip_grad_norm_(model.parameters(), float("inf")),
    }
    for _ in range(steps):
        for action in order.split():
            actions[action]()
    return model


@pytest.mark.parametrize(
    ("order", "code", "culprit"),
    [
        ("backward step", "missing-zero-grad", "Net"),
        ("backward backward clip step", "missing-zero-grad", "Net"),
        ("zero_body backward step_body step_head", "missing-zero-grad", "head (Linear)"),
        ("backward zero step", "gradients-wiped", "Net"),
        ("backward clip zero_in_place step", "gradients-wiped", "Net"),
        ("zero backward zero backward zero backward step", "gradients-wiped", "only the last pass"),
        ("zero backward zero_in_place backward clip step", "gradients-wiped", "test_order.py"),
        ("zero backward zero backward clip_value step", "gradients-wiped", "Net"),
        ("backward step_body zero step_head", "gradients-wiped", "head"),
        ("zero backward zero_head backward step_body step_head", "gradients-wiped", "head"),
        ("zero backward", "missing-optimizer-step", "Net"),
        ("backward", "missing-optimizer-step", "Adam"),
        ("zero backward step_body", "missing-optimizer-step", "head"),
        ("zero_body backward step_body", "missing-optimizer-step", "head"),
        ("zero backward step clip", "clip-misplaced", "after the step"),
        ("zero backward step clip_value", "clip-misplaced", "test_order.py"),
        ("zero backward clip_spent step", "clip-misplaced", "no parameters"),
        ("zero backward clip zero backward clip step", "gradients-wiped", "Net"),
        ("zero clip backward step", "clip-misplaced", "before backward"),
        ("zero_in_place clip backward backward step", "clip-misplaced", "Net"),
    ],
)
def test_a_wrong_order_is_named(order, code, culprit):
    assert_found(audit(loop, order), code, culprit)


@pytest.mark.parametrize(
    "order",
    [
        "backward step zero_in_place",
        "zero backward clip backward clip step",
        "zero backward step log_norm",
        "zero backward clip_spent clip step",
        "zero backward clip step clip",
        "zero backward clip step_body step_head",
        "backward step_body zero_body step_head zero_head",
        "zero_head backward step_head zero_body backward step_body",
        "zero_head backward zero_body step_head backward step_body zero_body",
    ],
)
def test_a_right_order_is_quiet(order):
    assert_quiet(audit(loop, order))


def test_a_plain_loop_passes_the_checks_that_could_look():
    run = audit(loop, "zero backward clip step")
    for check in ("missing-zero-grad", "gradients-wiped", "missing-optimizer-step", "clip-misplaced"):
        assert status(run, check) == "passed"
    for check in ("scaler-skips-all-steps", "update-rounds-away", "tied-weights-untied"):
        assert status(run, check) == "skipped"


def test_a_step_outside_the_batch_loop_is_named_at_the_end():
    assert_found(audit(loop, "zero backward " * 12 + "step", 1), "gradients-wiped", "only the last pass")


def test_a_run_that_never_steps_is_named_while_it_runs():
    assert_found(audit(loop, "zero backward", 40), "missing-optimizer-step", "in 32 backward passes")


def test_a_second_loss_that_wipes_the_first():
    def script():
        model = Net()
        optimizer = adam(model)
        for _ in range(STEPS):
            loss_of(model).backward()
            optimizer.zero_grad()
            loss_of(model).backward()
            optimizer.step()
            optimizer.zero_grad()

    assert_found(audit(script), "gradients-wiped")


def test_a_critic_whose_real_pass_is_wiped():
    def script():
        generator, critic = Net(), nn.Linear(3, 1)
        optimizers = adam(generator), adam(critic)
        for _ in range(STEPS):
            critic(torch.randn(8, 3)).mean().backward()
            train(critic, optimizers[1], 1, lambda critic: critic(generator(batch()[0]).detach()).mean())
            train(critic, optimizers[0], 1, lambda critic: critic(generator(batch()[0])).mean())
            critic.zero_grad()

    assert_found(audit(script), "gradients-wiped", "Linear")


def test_a_run_that_is_interrupted_in_mid_accumulation_is_not_blamed(tmp_path):
    model = Net()
    optimizer = adam(model)
    with pytest.raises(KeyboardInterrupt), hyperhooks.attach(model, optimizer, dir=tmp_path) as run:
        for _ in range(STEPS):
            loss_of(model).backward()
        raise KeyboardInterrupt
    assert_quiet(run)
    assert status(run, "missing-optimizer-step") == "skipped"


def long_accumulation(model, optimizer):
    for index in range(1, 64 + 40):
        loss_of(model).backward()
        if index % 64 == 0:
            optimizer.step()
            optimizer.zero_grad()


def zeroed_through_data(model, optimizer):
    for _ in range(STEPS):
        loss_of(model).backward()
        optimizer.step()
        for parameter in model.parameters():
            parameter.grad.data.zero_()


def gradients_as_momentum(model, optimizer):
    for _ in range(STEPS):
        loss_of(model).backward()
        optimizer.step()
        for parameter in model.parameters():
            parameter.grad.mul_(0.5)


def sharpness_aware(model, optimizer):
    for _ in range(STEPS):
        data, pushes = batch(), []
        for second in (False, True):
            optimizer.zero_grad()
            loss_of(model, data).backward()
            pushes = [-push for push in pushes] if second else [0.05 * p.grad for p in model.parameters()]
            for parameter, push in zip(model.parameters(), pushes, strict=True):
                parameter.data.add_(push)
        optimizer.step()


def adversarial_examples(model, optimizer):
    for _ in range(STEPS):
        x, y = batch()
        for _ in range(2):
            loss_of(model, (x.requires_grad_(), y)).backward()
            x = (x + 0.1 * x.grad.sign()).detach()
        optimizer.zero_grad()
        loss_of(model, (x, y)).backward()
        optimizer.step()
        optimizer.zero_grad()


def gradient_surgery(model, optimizer):
    for _ in range(STEPS):
        tasks = []
        for _ in range(3):
            optimizer.zero_grad()
            loss_of(model).backward()
            tasks.append([parameter.grad for parameter in model.parameters()])
        for parameter, *gradients in zip(model.parameters(), *tasks, strict=True):
            parameter.grad = sum(gradients)
        optimizer.step()


def fisher_information_first(model, optimizer):
    fisher = 0
    for _ in range(40):
        optimizer.zero_grad()
        loss_of(model).backward()
        fisher += model.head.weight.grad**2
    train(model, optimizer, 2)


def bad_batches_dropped(model, optimizer):
    for step in range(STEPS):
        optimizer.zero_grad()
        loss_of(model).backward()
        if step not in (0, 3, 4):
            optimizer.step()


def optimizer_only_clears(model, optimizer):
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss_of(model).backward()
        for parameter in model.parameters():
            parameter.data -= 0.1 * parameter.grad


def gradients_set_by_hand(model, optimizer):
    for _ in range(STEPS):
        gradients = torch.autograd.grad(loss_of(model), list(model.parameters()))
        for parameter, gradient in zip(model.parameters(), gradients, strict=True):
            parameter.grad = gradient
        clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()


def head_first_then_all(model, optimizer):
    train(model, adam(model.head), 10)
    train(model, optimizer, 3)


def last_layer_cancelled(model, optimizer):
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss_of(model).backward()
        model.head.zero_grad()
        optimizer.step()


def critic_steps_with_generator(model, optimizer):
    critic = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
    critics = adam(critic)
    for _ in range(STEPS):
        optimizer.zero_grad()
        fake = model(batch()[0])
        critic(fake).mean().backward()
        critics.zero_grad()
        (critic(torch.randn(8, 3)) - critic(fake.detach())).mean().backward()
        optimizer.step()
        critics.step()


def critic_starts_late(model, optimizer):
    critic = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
    critics = adam(critic)
    for step in range(20):
        optimizer.zero_grad()
        critic(model(batch()[0])).mean().backward()
        optimizer.step()
        critics.zero_grad()
        if step > 15:
            critic(torch.randn(8, 3)).mean().backward()
            critics.step()


def dry_run_with_another_model(model, optimizer):
    rehearsal = Net()
    unused = adam(rehearsal)
    loss_of(rehearsal).backward()
    train(model, optimizer)
    return unused


def clipping_each_sample(model, optimizer):
    for _ in range(STEPS):
        sums = [torch.zeros_like(weight) for weight in model.parameters()]
        for _ in range(3):
            model.zero_grad()
            loss_of(model).backward()
            clip_grad_norm_(model.parameters(), 0.1)
            sums = [total + weight.grad for total, weight in zip(sums, model.parameters(), strict=True)]
        for total, weight in zip(sums, model.parameters(), strict=True):
            weight.grad = total / 3
        optimizer.step()


def projected_only_on_conflict(model, optimizer):
    for _ in range(STEPS):
        inputs, flat = batch(), []
        for _ in range(2):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs[0]), inputs[1]).backward()
            flat.append(torch.cat([weight.grad.flatten() for weight in model.parameters()]))
        if flat[0] @ flat[1] > 0:
            optimizer.step()


def meta_learning(model, optimizer):
    for _ in range(STEPS):
        (x, y), weights = batch(), dict(model.named_parameters())
        inner = torch.autograd.grad(loss_of(model), list(weights.values()), create_graph=True)
        adapted = {name: w - 0.1 * g for (name, w), g in zip(weights.items(), inner, strict=True)}
        optimizer.zero_grad()
        nn.functional.cross_entropy(torch.func.functional_call(model, adapted, x), y).backward()
        optimizer.step()


@pytest.mark.parametrize(
    "recipe",
    [
        long_accumulation,
        zeroed_through_data,
        gradients_as_momentum,
        sharpness_aware,
        adversarial_examples,
        gradient_surgery,
        fisher_information_first,
        bad_batches_dropped,
        optimizer_only_clears,
        gradients_set_by_hand,
        head_first_then_all,
        last_layer_cancelled,
        critic_steps_with_generator,
        critic_starts_late,
        clipping_each_sample,
        projected_only_on_conflict,
        meta_learning,
        dry_run_with_another_model,
    ],
)
def test_an_odd_but_correct_loop_is_quiet(recipe):
    def script():
        model = Net()
        recipe(model, adam(model))
        return model

    assert_quiet(audit(script))
