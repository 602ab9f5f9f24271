import subprocess
import sys

import pytest
import torch
from comparing import batch, build, train

import hyperhooks
from hyperhooks.testing import assert_healthy, assert_same
from hyperhooks.testing.fixture import BaselineCheck

pytest_plugins = ["pytester"]

SUITE = """
import pytest, torch

@pytest.mark.parametrize("width", [8])
def test_training(hyperhooks_baseline, width):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.GELU({!r}), torch.nn.Linear(width, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with hyperhooks_baseline(model, optimizer):
        for _ in range({}):
            model(torch.randn(16, 4)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
"""


def test_assert_healthy(tmp_path):
    healthy = train(tmp_path, build("conv"), config="1")
    assert_healthy(healthy)
    assert_healthy(hyperhooks.load(healthy))
    model = build("conv")
    model.head.bias.data[0] = torch.nan
    with pytest.raises(AssertionError, match=r"hyperhooks error \["):
        assert_healthy(train(tmp_path, model, config="1"))
    with hyperhooks.attach(build("conv"), dir=tmp_path) as idle:
        pass
    with pytest.raises(AssertionError, match="No check ran"):
        assert_healthy(idle)


def test_assert_same_names_the_first_divergence(tmp_path):
    clean, model = train(tmp_path, build("conv")), build("conv")
    assert_same(clean, hyperhooks.load(train(tmp_path, build("conv"), parts=2)))
    model.body[1].eps = 0.01
    with pytest.raises(AssertionError, match=r"^First divergence \[computation\]: step 0, output of body.1"):
        assert_same(clean, train(tmp_path, model))


def test_the_life_of_a_baseline(pytester):
    def run(approximate="none", steps=3, *flags):
        pytester.makepyfile(test_model=SUITE.format(approximate, steps))
        result = pytester.runpytest_inprocess(
            "-p", "hyperhooks.testing.plugin", "--disable-plugin-autoload", "--assert=plain", *flags
        )
        return result.ret, result.stdout.str()

    status, text = run()
    assert status == 1 and "There is no baseline" in text and "--hyperhooks-update" in text
    assert run("none", 3, "--hyperhooks-update")[0] == 0
    [file] = (pytester.path / "baselines/test_model").iterdir()
    written = file.read_bytes()
    assert run()[0] == 0
    status, text = run("tanh")
    assert status == 1 and "step 0, output of 1" in text
    assert "The baseline has the steps 0-2, and this run 0-1" in run(steps=2)[1]
    assert run("none", 3, "--hyperhooks-update")[0] == 0 and file.read_bytes() == written
    file.write_bytes(written[:-20])
    assert "damaged" in run()[1]


def test_a_baseline_of_a_real_model_is_small_and_takes_rounding(tmp_path):
    def check(model, update=False, parts=1):
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
        with BaselineCheck(tmp_path / "baselines", "test", tmp_path / "runs", update)(model, optimizer):
            for step in range(3):
                for tokens in batch(step).chunk(parts):
                    (model(input_ids=tokens, labels=tokens).loss / parts).backward()
                optimizer.step()
                optimizer.zero_grad()

    check(build("llama"), update=True)
    assert (tmp_path / "baselines/test.json.gz").stat().st_size < 8000
    check(build("llama"), parts=2)
    model = build("llama")
    weight = model.model.layers[1].mlp.up_proj.weight
    weight.data = weight.data.flip(1)
    with pytest.raises(pytest.fail.Exception, match=r"step 0, model.layers.1.mlp.up_proj.weight"):
        check(model)


def test_the_plugin_imports_nothing():
    code = (
        "import sys, pytest; before = set(sys.modules); import hyperhooks.testing.plugin;"
        "print(*sorted(set(sys.modules) - before))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["hyperhooks", "hyperhooks.testing", "hyperhooks.testing.plugin"]
