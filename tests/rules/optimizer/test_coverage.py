"""Which parameters the optimizers hold, and whether any are left to train."""

import copy

import pytest
import torch
from learning import STEPS, Net, adam, assert_found, assert_quiet, audit, batch, loss_of, net, notes, train
from torch import nn

LEFT_OUT, DETACHED, REFROZEN = "param-not-in-optimizer", "optimizer-detached-by-wrapper", "adapter-refrozen"


def head_forgotten(model):
    train(model, adam(model.encoder))


def first_layer_forgotten(model):
    train(model, adam([*model.encoder[2].parameters(), *model.head.parameters()]))


def biases_forgotten(model):
    train(model, adam([p for p in model.parameters() if p.dim() > 1]))


def head_replaced(model):
    optimizer = adam(model)
    model.head = nn.Linear(8, 5)
    train(model, optimizer)


def probe_replaced(model):
    optimizer = adam(model.requires_grad_(False).head.requires_grad_())
    model.head = nn.Linear(8, 5)
    train(model, optimizer)


def head_replaced_later(model):
    optimizer = adam(model)
    train(model, optimizer, 30)
    model.head = nn.Linear(8, 5)
    train(model, optimizer)


def adapter_added_late(model):
    optimizer = adam(model)
    model.requires_grad_(False).between = nn.Linear(8, 8)
    train(model, optimizer)


def unfrozen_but_not_added(model):
    model.encoder.requires_grad_(False)
    optimizer = adam(model.head)
    train(model, optimizer, 3)
    model.encoder.requires_grad_(True)
    train(model, optimizer)


def loss_module_forgotten(model):
    margin = type("Margin", (nn.Linear,), {})(3, 3)
    train(model, loss=lambda model: margin(model(batch()[0])).square().mean())


def model_copied(model):
    optimizer = adam(model)
    train(copy.deepcopy(model), optimizer)


def model_reloaded_later(model):
    optimizer = adam(model)
    train(model, optimizer, 30)
    train(copy.deepcopy(model), optimizer)


def larger_tower_forgotten(model):
    text = nn.Linear(6, 3)
    towers = net(lambda self, x: Net.forward(self, x) * self.text(x), text=text)
    train(towers, adam(text))


def loaded_by_assignment(model):
    optimizer = adam(model)
    model.load_state_dict(Net().state_dict(), assign=True)
    train(model, optimizer)


def train_masters(model, copy_back, lr=1e-2):
    model.bfloat16()
    masters = [p.detach().float().requires_grad_() for p in model.parameters()]
    optimizer = adam(masters, lr)
    for _ in range(STEPS):
        model.zero_grad()
        loss_of(model).backward()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            master.grad = parameter.grad.float()
        optimizer.step()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            if copy_back:
                parameter.data.copy_(master)


def masters_never_copied_back(model):
    train_masters(model, copy_back=False)


def all_frozen(model):
    optimizer = adam(model.head)
    model.requires_grad_(False)
    train(model, optimizer, loss=lambda model: model(batch()[0].requires_grad_()).sum())


def frozen_later(model):
    optimizer = adam(model.head)
    model.encoder.requires_grad_(False)
    train(model, optimizer, 30)
    model.requires_grad_(False)
    train(model, optimizer, loss=lambda model: loss_of(model).requires_grad_())


def run(recipe):
    def script():
        model = Net()
        recipe(model)
        return model

    return audit(script)


@pytest.mark.parametrize(
    ("recipe", "code", "culprit"),
    [
        (head_forgotten, LEFT_OUT, "head (Linear)"),
        (first_layer_forgotten, LEFT_OUT, "encoder.0"),
        (biases_forgotten, LEFT_OUT, "head.bias"),
        (head_replaced, LEFT_OUT, "replaced"),
        (probe_replaced, LEFT_OUT, "head"),
        (head_replaced_later, LEFT_OUT, "head"),
        (adapter_added_late, LEFT_OUT, "between"),
        (unfrozen_but_not_added, LEFT_OUT, "encoder"),
        (loss_module_forgotten, LEFT_OUT, "Margin"),
        (model_copied, DETACHED, "Net"),
        (model_reloaded_later, DETACHED, "Net"),
        (larger_tower_forgotten, LEFT_OUT, "encoder"),
        (loaded_by_assignment, DETACHED, "learning.py"),
        (masters_never_copied_back, DETACHED, "copied back"),
        (all_frozen, REFROZEN, "head"),
        (frozen_later, REFROZEN, "head"),
    ],
)
def test_the_fault_is_named(recipe, code, culprit):
    assert_found(run(recipe), code, culprit)


def only_the_head(model):
    train(model, adam(model.head))


def group_added_later(model):
    optimizer = adam(model.head)
    train(model, optimizer, 8)
    model.zero_grad()
    optimizer.add_param_group({"params": list(model.encoder.parameters())})
    train(model, optimizer)


def master_weights(model):
    train_masters(model, copy_back=True)


def master_weights_with_a_tiny_rate(model):
    train_masters(model, copy_back=True, lr=1e-7)


def perceptual_loss(model):
    features = nn.Linear(3, 4).eval()
    train(model, loss=lambda model: features(model(batch()[0])).square().mean())


def target_network(model):
    target = copy.deepcopy(model)
    train(model, loss=lambda model: (model(batch()[0]) - target(batch()[0])).square().mean())


def input_is_optimised(model):
    image = torch.randn(64, 6, requires_grad=True)
    train(model, adam([image]), loss=lambda model: model(image).square().mean())


def head_updated_by_hand(model):
    def update(step):
        for parameter in model.head.parameters():
            parameter.data -= 0.1 * parameter.grad
        model.zero_grad()

    train(model, adam(model.encoder), after=update)


def reptile(model):
    for _ in range(STEPS):
        learner = train(copy.deepcopy(model), steps=3)
        for slow, fast in zip(model.parameters(), learner.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.5)


def toggled_optimizers(model):
    turns = [(model.encoder, adam(model.encoder)), (model.head, adam(model.head))]
    for part, optimizer in turns * STEPS:
        model.requires_grad_(False)
        part.requires_grad_(True)
        train(model, optimizer, 1)


def second_optimizer_waits(model):
    model.encoder.requires_grad_(False)
    waiting = adam(model.encoder)
    train(model, adam(model.head), after=lambda step: waiting.step())


def models_trained_in_turn(model):
    models = [model, Net()]
    for each, optimizer in [(each, adam(each)) for each in models]:
        train(each, optimizer)


def lazy_layer(model):
    model.head = nn.LazyLinear(3)
    train(model)


@pytest.mark.parametrize(
    "recipe",
    [
        only_the_head,
        group_added_later,
        master_weights,
        master_weights_with_a_tiny_rate,
        perceptual_loss,
        target_network,
        input_is_optimised,
        head_updated_by_hand,
        reptile,
        toggled_optimizers,
        second_optimizer_waits,
        models_trained_in_turn,
        lazy_layer,
    ],
)
def test_a_correct_recipe_is_quiet(recipe):
    assert_quiet(run(recipe))


def test_a_choice_that_may_be_meant_is_a_note():
    assert notes(run(only_the_head)) == [LEFT_OUT]


def test_a_single_parameter_is_named():
    def script():
        model = net(lambda self, x: Net.forward(self, x) * self.warmth, warmth=nn.Parameter(torch.ones(())))
        train(model, adam([*model.encoder.parameters(), *model.head.parameters()]))

    assert assert_found(audit(script), LEFT_OUT).owner_fqn == "warmth"
