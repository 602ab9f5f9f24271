"""Parts that get no gradient."""

import copy

import pytest
import torch
from learning import (
    STEPS,
    Net,
    adam,
    assert_found,
    assert_quiet,
    audit,
    batch,
    loss_of,
    net,
    notes,
    status,
    train,
)
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

NO_GRADIENT, NEVER_RUNS = "no-gradient", "tower-never-runs"


def without_grad(self, x):
    with torch.no_grad():
        features = self.encoder(x).relu()
    return self.head(features)


def written_into_a_buffer(self, x):
    features = torch.zeros(len(x), 8)
    features[:] = self.encoder(x).detach()
    return self.head(features)


CUTS = {
    "detach": lambda self, x: self.head(self.encoder(x).detach()),
    "requires_grad_ again": lambda self, x: self.head(self.encoder(x).detach().requires_grad_()),
    ".data": lambda self, x: self.head(self.encoder(x).data * 2),
    "no_grad": without_grad,
    "setitem": written_into_a_buffer,
    "numpy": lambda self, x: self.head(torch.from_numpy(self.encoder(x).detach().numpy() * 2)),
    "tolist": lambda self, x: self.head(torch.tensor(self.encoder(x).tolist())),
    "tensor": lambda self, x: self.head(torch.tensor(self.encoder(x), requires_grad=True)),
    "argmax": lambda self, x: self.head(F.one_hot(self.encoder(x).argmax(1), 8).float()),
    "reentrant": lambda self, x: self.head(checkpoint(self.encoder, x, use_reentrant=True)),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("cut", CUTS)
def test_the_cut_is_named_with_its_line(cut):
    finding = assert_found(audit(lambda: train(net(CUTS[cut]))), NO_GRADIENT, "test_unreached.py")
    assert finding.owner_fqn == "encoder"
    assert finding.facts["operator"] == cut or cut in (
        ".data",
        "requires_grad_ again",
        "setitem",
        "numpy",
        "reentrant",
    )


def test_the_line_is_that_of_the_detach():
    finding = assert_found(audit(lambda: train(net(CUTS["detach"]))), NO_GRADIENT)
    assert finding.facts["source"].endswith(f":{CUTS['detach'].__code__.co_firstlineno}")


def test_a_cut_inside_a_compiled_model():
    def script():
        model = net(CUTS["detach"])
        train(torch.compile(model, backend="aot_eager", fullgraph=True))
        return model

    assert_found(audit(script), NO_GRADIENT, "encoder", "detach at")


@pytest.mark.parametrize("cut", ["detach", "no_grad"])
def test_a_cut_between_compiled_parts(cut):
    def script():
        model = Net()
        model.encoder = torch.compile(model.encoder, backend="eager")
        train(model, loss=lambda model: CUTS[cut](model, batch()[0]).square().mean())

    assert_found(audit(script), NO_GRADIENT, "encoder", cut)


def test_a_tower_that_the_loop_calls_under_no_grad():
    def script():
        tower, head = type("Tower", (nn.Linear,), {})(6, 8), nn.Linear(8, 3)

        def loss(_):
            with torch.no_grad():
                features = tower(batch()[0]).relu()
            return head(features).square().mean()

        train(None, adam([*tower.parameters(), *head.parameters()]), loss=loss)

    assert_found(audit(script), NO_GRADIENT, "Tower", "no_grad")


@pytest.mark.parametrize(
    "rebuild",
    [
        lambda loss: loss.detach().requires_grad_(),
        lambda loss: torch.tensor(loss.item(), requires_grad=True),
        lambda loss: torch.tensor(2 * loss.detach().numpy(), requires_grad=True),
    ],
)
def test_a_loss_that_is_rebuilt(rebuild):
    assert_found(audit(lambda: train(Net(), loss=lambda model: rebuild(loss_of(model)))), NO_GRADIENT, "Net")


def test_an_auxiliary_loss_that_is_added_as_a_number():
    def loss(model):
        return loss_of(model) + model.extra(batch()[0]).square().mean().item()

    assert_found(audit(lambda: train(Net(extra=nn.Linear(6, 1)), loss=loss)), NO_GRADIENT, "extra", "item")


def gan(detached, critic_steps=1):
    generator, critic = Net(), nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizers = adam(generator), adam(critic)
    for _ in range(STEPS):
        fake = generator(batch()[0])
        train(critic, optimizers[1], critic_steps, lambda critic, fake=fake: critic(fake.detach()).mean())
        train(
            critic,
            optimizers[0],
            1,
            lambda critic, fake=fake: -critic(fake.detach() if detached else fake).mean(),
        )
    return generator


def test_a_generator_is_detached_only_for_the_critic():
    assert_found(audit(gan, True), NO_GRADIENT, "Net")
    assert_quiet(audit(gan, False, 10))


class Captioner(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.text, self.use = Net(), use
        self.vision = nn.Sequential(nn.Conv2d(1, 3, 4), nn.Flatten())

    def forward(self, x, pixel_values=None, **others):
        seen = 0 if pixel_values is None else self.use(self.vision, pixel_values)
        return self.text(x) + seen


def caption(use, field="pixel_values", every=1):
    steps = iter(range(1, 99))

    def loss(model):
        images = {} if next(steps) % every else {field: torch.randn(8, 1, 4, 4)}
        return model(batch()[0], **images).square().mean()

    return train(Captioner(use), steps=16, loss=loss)


def test_a_tower_that_is_cut_off_on_its_rare_batches():
    run = audit(caption, lambda tower, images: tower(images).detach(), "pixel_values", 5)
    assert_found(run, NO_GRADIENT, "vision")


def test_a_tower_that_is_never_called():
    assert_found(
        audit(caption, lambda tower, images: 0 * len(images / 255)), NEVER_RUNS, "vision", "pixel_values"
    )


def test_a_tower_with_no_input_is_a_note():
    run = audit(caption, None, "pixel_values", 50)
    assert_quiet(run)
    assert notes(run) == [NEVER_RUNS]


def logged_only(self, x):
    self.logged = self.extra(x).detach().mean().item()
    return Net.forward(self, x)


def lends_its_shape(self, x):
    unused = self.extra(x)
    return Net.forward(self, x).type_as(unused) + torch.zeros_like(unused)[:, :3]


def siamese(self, x):
    first, second = self.encoder(x), self.encoder(x + 0.1)
    return self.head(first) * second.detach()[:, :3]


def straight_through(self, x):
    features = self.encoder(x)
    return self.head(features + (features.round() - features).detach())


def moving_codebook(self, x):
    features, codes = self.encoder(x), self.extra.weight.T
    self.extra.weight.data.lerp_(features.detach().mean(0)[:, None], 0.1)
    return self.head(features + (codes[torch.cdist(features, codes).argmin(1)] - features).detach())


def random_target(self, x):
    features = self.encoder(x)
    with torch.no_grad():
        target = self.extra(x)
    return self.head(features) * F.mse_loss(features, target)


def dropped_layers(self, x):
    return self.head(self.encoder(x) + (self.extra(x) if torch.rand(()) < 0.1 else 0))


def detached_at_first(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    return self.head(self.encoder(x) + (self.extra(x) if self.calls > 6 else self.extra(x).detach()))


@pytest.mark.parametrize(
    "forward",
    [
        logged_only,
        lends_its_shape,
        siamese,
        straight_through,
        moving_codebook,
        random_target,
        dropped_layers,
        detached_at_first,
    ],
)
def test_a_cut_that_is_meant_is_quiet(forward):
    assert_quiet(audit(lambda: train(net(forward, extra=nn.Linear(6, 8)))))


@pytest.mark.parametrize("momentum", [0, 0.1])
def test_a_target_network_inside_the_model_is_quiet(momentum):
    def script():
        model = net(lambda self, x: self.head(self.encoder(x) * self.target(x).detach()))
        model.target = copy.deepcopy(model.encoder)
        pairs = list(zip(model.target.parameters(), model.encoder.parameters(), strict=True))
        return train(model, after=lambda step: [slow.data.lerp_(fast.data, momentum) for slow, fast in pairs])

    assert_quiet(audit(script))


def test_a_backbone_in_eval_mode_under_no_grad_is_a_note():
    def script():
        model = net(without_grad)
        model.encoder.eval()
        return train(model)

    run = audit(script)
    assert_quiet(run)
    assert notes(run) == [NO_GRADIENT]


def test_a_backbone_outside_the_optimizer_is_not_meant_to_learn():
    run = audit(lambda: train(model := net(without_grad), adam(model.head)))
    assert not run.findings
    assert status(run, NO_GRADIENT) == "passed"
