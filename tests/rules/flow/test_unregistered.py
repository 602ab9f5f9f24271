from types import SimpleNamespace

import pytest
import torch
from learning import Net, adam, assert_found, assert_quiet, audit, batch, net, notes, train
from torch import nn

UNREGISTERED = "unregistered-module"


def hiding(container, use):
    return net(lambda self, x: self.head(use(self.extras, self.encoder(x))), extras=container)


@pytest.mark.parametrize(
    ("wrap", "use", "culprit"),
    [
        (lambda layer: {"a": layer}, lambda extras, x: extras["a"](x), "extras['a'] (Linear)"),
        (lambda layer: [(layer,)], lambda extras, x: extras[0][0].forward(x), "extras[0][0]"),
        (lambda layer: SimpleNamespace(mix=layer), lambda extras, x: extras.mix(x), "extras.mix"),
        (lambda layer: [layer.weight], lambda extras, x: x @ extras[0], "extras[0] (Parameter)"),
        (lambda layer: layer.bias.to(torch.float64)[None], lambda extras, x: x + extras.float(), "extras"),
        (lambda layer: lambda x: layer(x), lambda extras, x: extras(x), "test_unregistered.py"),
        (lambda layer: None, lambda extras, x: nn.Linear(8, 8)(x), "a new Linear"),
    ],
)
def test_a_module_outside_the_tree_is_named(wrap, use, culprit):
    assert_found(audit(lambda: train(hiding(wrap(nn.Linear(8, 8)), use))), UNREGISTERED, culprit)


def test_inside_a_compiled_model():
    def script():
        train(torch.compile(hiding([nn.Linear(8, 8)], lambda extras, x: extras[0](x)), backend="eager"))

    assert_found(audit(script), UNREGISTERED, "extras[0]")


def test_where_the_loop_calls_the_parts():
    def loss(model):
        return model.extras[0](model(batch()[0])).square().mean()

    assert_found(audit(lambda: train(Net(extras=[nn.Linear(3, 3)]), loss=loss)), UNREGISTERED, "extras[0]")


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (lambda: [nn.Linear(8, 8).requires_grad_(False)], lambda extras, x: extras[0](x)),
        (lambda: [nn.Linear(8, 8)], lambda extras, x: x + extras[0](x).detach()),
        (lambda: [nn.GELU()], lambda extras, x: extras[0](x)),
        (lambda: None, lambda extras, x: nn.LayerNorm(8)(x)),
    ],
)
def test_what_needs_no_training_may_stay_outside(make, use):
    assert not audit(lambda: train(hiding(make(), use))).findings


def test_a_list_of_registered_modules_or_of_optimized_ones_is_quiet():
    def script():
        model = hiding([nn.Linear(8, 8)], lambda extras, x: extras[0](x))
        model.shortcuts, model.owner = [model.head, model.encoder[0].weight], [model]
        return train(model, adam([*model.parameters(), *model.extras[0].parameters()]))

    assert_quiet(audit(script))


def test_a_cached_view_of_a_registered_parameter_is_quiet():
    def script():
        model = hiding(None, lambda extras, x: x + extras)
        model.shift = nn.Parameter(torch.zeros(8))
        model.extras = model.shift[None]
        model.register_forward_pre_hook(lambda self, _: setattr(self, "extras", self.shift[None]))
        return train(model)

    assert_quiet(audit(script))


def test_a_hidden_network_in_eval_mode_is_a_note():
    run = audit(lambda: train(hiding([nn.Linear(8, 8).eval()], lambda extras, x: extras[0](x))))
    assert_quiet(run)
    assert notes(run) == [UNREGISTERED]
