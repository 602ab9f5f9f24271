"""A small change at a random place in a real architecture has to be named exactly, and rounding never."""

import functools
import random

import pytest
import torch
from comparing import build, train

from hyperhooks.analysis.compare import compare

ARCHITECTURES = ("llama", "gpt2", "bert", "conv")


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return functools.cache(lambda name: train(tmp_path_factory.mktemp(name), build(name)))


def nudged(tensor, dice):
    """Scaled by a thousandth, or with noise of that size, which leaves the norm as it was."""
    if dice.random() < 0.5:
        return tensor * 1.001
    noise = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(0))
    return tensor + noise * (2e-3 * tensor.detach().square().mean().sqrt())


def plant(model, kind, step, dice):
    """The name of the place, and what to call before each step."""
    layers = [(name, module) for name, module in model.named_modules() if type(module).__name__ in LAYERS]
    name, module = dice.choice(layers)
    now = [None]

    def change(tensor):
        return nudged(tensor, dice) if now[0] >= step else tensor

    def before(number):
        now[0] = number
        if kind == "param" and number == step:
            module.weight.data = change(module.weight.data)

    if kind == "output":
        module.register_forward_hook(lambda _, __, output: change(output))
    elif kind == "grad_output":
        module.register_forward_hook(lambda _, __, output: tapped(output, change))
    elif kind == "grad":
        module.weight.register_hook(change)
    if kind in ("param", "grad"):
        name = next(name for name, weight in model.named_parameters() if weight is module.weight)
    return name, before


def tapped(output, change):
    output = output.clone()
    output.register_hook(change)
    return output


LAYERS = ("Linear", "Conv1D", "Conv1d", "LayerNorm", "LlamaRMSNorm")
CAUSES = {"output": "computation", "grad_output": "gradient", "grad": "gradient", "param": "weight"}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("kind", CAUSES)
@pytest.mark.parametrize("seed", range(2))
def test_the_exact_place_is_named(architecture, kind, seed, clean, tmp_path):
    dice = random.Random(f"{architecture} {kind} {seed}")
    model, step = build(architecture), dice.randrange(3)
    name, before = plant(model, kind, step, dice)
    found = compare(clean(architecture), train(tmp_path, model, step + 1, before=before)).first_divergence
    assert (found.step, found.name, found.kind, found.cause) == (step, name, kind, CAUSES[kind])


@pytest.mark.parametrize("architecture", ARCHITECTURES[:3])
@pytest.mark.parametrize("seed", range(2))
def test_a_change_shows_through_the_drift_of_a_split_batch(architecture, seed, clean, tmp_path):
    dice = random.Random(f"{architecture} {seed}")
    model, step = build(architecture), dice.randrange(3)
    name, before = plant(model, "output", step, dice)
    faulty = train(tmp_path, model, step + 1, parts=2, before=before)
    found = compare(clean(architecture), faulty).first_divergence
    assert (found.step, found.name, found.kind) == (step, name, "output")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("change", [{"parts": 4}, {"autocast": torch.bfloat16}], ids=["split", "bf16"])
def test_rounding_is_called_drift(architecture, change, clean, tmp_path):
    found = compare(clean(architecture), train(tmp_path, build(architecture), **change))
    assert (found.equal, found.verdict, found.first_divergence) == (True, "drift", None)
    assert found.sensitivity[0].distance < (1e-4 if "parts" in change else 0.1)


def test_identical_runs_are_equal_bit_for_bit(clean, tmp_path):
    found = compare(clean("llama"), train(tmp_path, build("llama")), exact=True)
    assert (found.verdict, found.steps, found.setup, found.only_a) == ("identical", [0, 1, 2], [], [])


def test_reordered_columns_are_found_without_values(clean, tmp_path):
    model = build("llama")
    weight = model.model.layers[1].mlp.up_proj.weight
    weight.data = weight.data.flip(1)
    found = compare(clean("llama"), train(tmp_path, model, 1))
    assert found.first_divergence.name == "model.layers.1.mlp.up_proj.weight"
    assert "another order" in found.first_divergence.message
    assert [change.topic for change in found.setup] == ["initial weights"]
    assert found.follows > 10


def test_an_epsilon_is_named_in_the_set_up_and_found_under_bf16(clean, tmp_path):
    model = build("llama")
    model.model.layers[0].input_layernorm.variance_epsilon = 1e-5
    found = compare(clean("llama"), train(tmp_path, model, 1, autocast=torch.bfloat16))
    assert found.setup == [("module", "model.layers.0.input_layernorm.variance_epsilon", 1e-6, 1e-5)]
    assert found.first_divergence.name == "model.layers.0.input_layernorm"


def test_with_other_batches_the_models_are_not_compared(clean, tmp_path):
    found = compare(clean("llama"), train(tmp_path, build("llama"), 1, seed=1))
    assert (found.equal, found.verdict, found.first_divergence.kind) == (False, "different-data", "input")
    assert "could not be compared" in found.first_divergence.message
    assert [change.topic for change in found.setup] == ["batch"]
