import pytest
import torch
from torch import nn
from toys import check, codes, sgd, train

import hyperhooks
from hyperhooks.hooks.precision.losses import Loss, cast_as_if, measure_cast

pytestmark = pytest.mark.usefixtures("no_failure_of_ours")


class Outlier(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.size = size

    def forward(self, x):
        planted = torch.zeros_like(x)
        planted[0, 0] = self.size
        return x + planted


def stack(outlier, fp8):
    torch.manual_seed(0)
    layers = {"up": nn.Linear(32, 64), "act": nn.GELU(), "plant": Outlier(outlier), "down": nn.Linear(64, 32)}
    model = nn.Sequential()
    for name, layer in {**layers, "norm": nn.LayerNorm(32), "head": nn.Linear(32, 16)}.items():
        model.add_module(name, layer)
    if fp8:
        pytest.importorskip("torchao")
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        convert_to_float8_training(model, config=Float8LinearConfig(emulate=True))
    return model


def work(model):
    torch.manual_seed(1)
    train(
        model,
        sgd(model),
        3,
        lambda m: nn.functional.cross_entropy(m(torch.randn(32, 32)), torch.randint(16, (32,))),
    )
    return list(model.parameters())


def watch(model):
    with hyperhooks.attach(model, hooks=[], config="precision") as run:
        work(model)
    return run, hyperhooks.load(run.path).note("precision")["layers"]


def test_the_figures_of_a_known_cast():
    tensor = torch.tensor([[448e3, 1e3, 0.0, 0.0], [0.1, 0.2, 0.3, 0.0]])
    loss = Loss.of(measure_cast(tensor, *cast_as_if(tensor, torch.float8_e4m3fn), False).tolist())
    assert (loss.scale, loss.flushed, loss.saturated, loss.rows_lost) == pytest.approx((1e-3, 0.6, 0, 0.5))
    assert loss.snr_db == pytest.approx(10 * torch.tensor(448e3**2 / 0.14).log10().item(), abs=0.5)
    assert (
        Loss.of(measure_cast(tensor, *cast_as_if(tensor, torch.float16), False).tolist()).saturated == 1 / 8
    )


def test_a_healthy_fp8_run_is_quiet_unchanged_and_recorded_at_each_cast():
    model = stack(0.0, fp8=True)
    run, layers = watch(model)
    assert all(map(torch.equal, model.parameters(), work(stack(0.0, fp8=True))))
    assert (codes(run), check(run, "fp8-underflow").status) == ([], "passed")
    formats = {"input": "float8_e4m3fn", "weight": "float8_e4m3fn", "grad_output": "float8_e5m2"}
    assert {(entry["name"], entry["operand"], entry["format"], entry["what_if"]) for entry in layers} == {
        (name, *pair, False) for name in ("up", "down", "head") for pair in formats.items()
    }
    assert all(15 < entry["snr_db"] < 45 for entry in layers)


def test_the_layer_with_a_planted_outlier_is_named():
    run, layers = watch(stack(1e7, fp8=True))
    (finding,) = [finding for finding in run.findings if finding.is_alarm]
    assert (finding.code, finding.owner_fqn, finding.facts["operand"]) == ("fp8-underflow", "down", "input")
    assert finding.facts["flushed"] > 0.9
    assert (layers[0]["name"], layers[0]["saturated"]) == ("down", 0)


def test_without_fp8_it_is_a_what_if_that_ranks_the_layers():
    run, layers = watch(stack(1e7, fp8=False))
    assert (codes(run), check(run, "fp8-underflow").status) == ([], "skipped")
    assert all(entry["what_if"] for entry in layers)
    assert {finding.facts["format"] for finding in run.findings} == {"float8", "float16"}
    assert {finding.code for finding in run.findings} == {"precision-ranking"}
    assert run.findings[0].facts["keep_in_higher_precision"][0] == "down"
    (fp16,) = [e for e in layers if (e["name"], e["operand"], e["format"]) == ("down", "input", "float16")]
    assert fp16["saturated"] == 1 / (32 * 64)
