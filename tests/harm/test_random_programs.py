"""Random small programs with side effects end exactly as they do without hyperhooks."""

import contextlib
import copy
import queue
import random
import threading
from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import hyperhooks

STEPS, BAD_STEPS = 9, (2, 3, 6)


class World:
    """State outside the model, which nobody could know to put back."""

    def __init__(self):
        self.counts = Counter()
        self.torch, self.numpy = torch.Generator().manual_seed(1), np.random.default_rng(1)
        self.total, self.drawn, self.bad = torch.zeros(()), [], False


def counts(world, layer, x):
    world.counts["effect"] += 1
    return x


def own_torch_generator(world, layer, x):
    return x + 0.1 * torch.randn(x.shape, generator=world.torch)


def own_numpy_generator(world, layer, x):
    return x * float(world.numpy.uniform(0.9, 1.1))


def global_generators(world, layer, x):
    return functional.dropout(x, 0.2) + 0.1 * torch.rand_like(x) + 0.1 * torch.randn(x.shape[-1])


def writes_in_place(world, layer, x):
    world.total.add_(1)
    layer.seen.mul_(0.9).add_(x.detach().nan_to_num(0, 0, 0).mean())
    return x


def momentum_teacher(world, layer, x):
    with torch.no_grad():
        layer.teacher.weight.mul_(0.9).add_(layer.linear.weight, alpha=0.1)
        layer.teacher.bias.data = 0.9 * layer.teacher.bias.data + 0.1 * layer.linear.bias.data
    return x


@torch.compiler.disable
def starts_a_thread(world, layer, x):
    thread = threading.Thread(target=lambda: world.drawn.append(random.random()))
    thread.start()
    thread.join()
    return x


def hooks_the_gradient(world, layer, x):
    if x.requires_grad and not torch.compiler.is_compiling():
        x.register_hook(lambda gradient: world.counts.update(["gradient"]))
    return x


class Counted(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, world):
        ctx.world = world
        world.counts["function"] += 1
        return x * 1.5

    @staticmethod
    def backward(ctx, gradient):
        ctx.world.counts["function backward"] += 1
        return gradient * 1.5, None


@torch.compiler.disable
def custom_function(world, layer, x):
    return Counted.apply(x, world)


@torch.compiler.disable
def tensor_subclass(world, layer, x):
    class Counting(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            world.counts[f"subclass {function.__name__}"] += 1
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **(kwargs or {}))

    return x * torch.full(x.shape, 0.9).as_subclass(Counting)


EFFECTS = [
    *(counts, own_torch_generator, own_numpy_generator, global_generators, writes_in_place),
    *(momentum_teacher, starts_a_thread, hooks_the_gradient, custom_function, tensor_subclass),
]
FAULTS = {
    "forward": lambda x, floor: (x.abs() * floor).sqrt(),
    "backward": lambda x, floor: x + (x - x.detach() + floor.clamp(min=0)).sqrt(),
}


class Layer(nn.Module):
    def __init__(self, world, chance):
        super().__init__()
        self.world, self.effects, self.fault = world, chance.sample(EFFECTS, 3), None
        self.linear = nn.Linear(6, 6)
        self.norm = chance.choice([nn.LayerNorm, nn.BatchNorm1d, nn.Identity])(6)
        self.teacher = copy.deepcopy(self.linear).requires_grad_(False)
        self.register_buffer("seen", torch.zeros(()))

    def forward(self, x, floor):
        x = self.norm(self.linear(x)).tanh()
        for effect in self.effects:
            x = effect(self.world, self, x)
        return self.fault(x, floor) if self.fault else x


class Model(nn.Module):
    def __init__(self, world, chance):
        super().__init__()
        self.layers = nn.ModuleList(Layer(world, chance) for _ in range(2))
        self.reentrant = chance.choice([None, None, True, False])
        # Each of these makes the audit suspect something.
        self.unused = nn.Linear(2, 2) if chance.random() < 0.5 else None
        self.frozen = (
            nn.TransformerEncoderLayer(6, 2, 8).requires_grad_(False) if chance.random() < 0.2 else None
        )

    def forward(self, x, floor):
        x = self.layers[0](x if self.frozen is None else self.frozen.eval()(x), floor)
        if self.reentrant is None:
            return self.layers[1](x, floor)
        return checkpoint(self.layers[1], x, floor, use_reentrant=self.reentrant)


class Careful(torch.optim.SGD):
    def step(self):
        if all(p.grad is None or p.grad.isfinite().all() for p in self.param_groups[0]["params"]):
            super().step()


def update(manner, loss, model, optimizer, scaler):
    if manner == "checks the loss" and not loss.isfinite():
        return
    scaler.scale(loss).backward()
    gradients = [weight.grad for weight in model.parameters() if weight.grad is not None]
    if manner == "cleans":
        for gradient in gradients:
            gradient.nan_to_num_(0, 0, 0)
    sound = manner in ("scaler", "optimizer") or torch.stack([g.norm() for g in gradients]).isfinite().all()
    if sound and manner == "by hand":
        for weight in (weight for weight in model.parameters() if weight.grad is not None):
            weight.data -= 0.01 * weight.grad
    elif sound:
        scaler.step(optimizer)
        scaler.update()


def batches():
    """A prefetch thread, the only user of NumPy's global generator."""
    ready = queue.Queue(2)

    def feed():
        for _ in range(STEPS):
            ready.put(np.random.randn(5, 6).tolist())

    thread = threading.Thread(target=feed, daemon=True)
    thread.start()
    yield from (torch.tensor(ready.get()) for _ in range(STEPS))
    thread.join()


def run(seed, compiled, with_nan, watch, monkeypatch):
    chance, world = random.Random(seed), World()
    torch.manual_seed(seed), np.random.seed(seed), random.seed(seed), torch.compiler.reset()
    model = Model(world, chance)
    manner = chance.choice(
        ["scaler", "checks the loss", "checks the gradients", "cleans", "optimizer", "by hand"]
    )
    fault, place, in_loss = (
        chance.choice(list(FAULTS.values())),
        chance.randrange(3),
        chance.sample(EFFECTS, 2),
    )
    if place < 2:
        model.layers[place].fault = fault
    if compiled:
        model.reentrant = None  # Dynamo refuses side effects under a checkpoint
    else:
        model.layers[0].register_forward_hook(lambda *_: world.counts.update(["forward hook"]))
    model.layers[0].linear.weight.register_hook(lambda _: world.counts.update(["weight hook"]))
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = (Careful if manner == "optimizer" else torch.optim.Adam)(trained, lr=0.01)
    scaler = torch.amp.GradScaler("cpu", enabled=manner == "scaler")
    called = torch.compile(model, backend=chance.choice(["eager", "aot_eager"])) if compiled else model

    def spy(owner, name):
        original = getattr(owner, name)
        patch.setattr(owner, name, lambda state: (world.counts.update([name]), original(state))[1])

    with monkeypatch.context() as patch, watch() as attached:
        setters = [(np.random, "set_state"), (torch, "set_rng_state"), (random, "setstate")]
        for setter in setters[: 1 if compiled else 3]:  # Dynamo sets the others, unless its cache is warm
            spy(*setter)
        for step, x in enumerate(batches()):
            floor = torch.tensor(-1.0 if with_nan and step in BAD_STEPS else 1.0)
            model.zero_grad()
            errors = called(x, floor) - x
            for effect in in_loss:
                errors = effect(world, model.layers[0], errors)
            update(
                manner,
                (fault(errors, floor) if place == 2 else errors).square().mean(),
                model,
                optimizer,
                scaler,
            )
    assert all(weight.isfinite().all() for weight in model.parameters())
    tensors = (*model.state_dict().values(), world.total, world.torch.get_state(), torch.get_rng_state())
    generators = (random.getstate(), np.random.rand(), world.numpy.random(), world.drawn)
    return attached, (world.counts, [tensor.numpy().tobytes() for tensor in tensors], generators)


def seeds(quick, everything, *fixed):
    marks = [() if seed < quick else pytest.mark.slow for seed in range(everything)]
    return [pytest.param(seed, *fixed, marks=mark) for seed, mark in enumerate(marks)]


@pytest.mark.parametrize("with_nan", [False, True], ids=["sound", "survived-nan"])
@pytest.mark.parametrize(("seed", "compiled"), [*seeds(30, 200, False), *seeds(3, 20, True)])
def test_all_state_equals_a_bare_runs(seed, compiled, with_nan, tmp_path, monkeypatch, no_failure_of_ours):
    _, bare = run(seed, compiled, with_nan, contextlib.nullcontext, monkeypatch)
    attached, watched = run(seed, compiled, with_nan, lambda: hyperhooks.attach(dir=tmp_path), monkeypatch)
    assert watched == bare
    assert any(finding.code.startswith("nan-in") for finding in attached.findings) == with_nan
