import json
import random
import subprocess
import sys

import pytest
import torch
from support import clean_environment, cli_json
from torch.utils.data import DataLoader

import hyperhooks
from hyperhooks.hooks.mixture import MixtureHook
from hyperhooks.plan.mixture import MixtureSampler, plan_mixture

MIXTURE = {"tasks": {"text": {"batches": 96}, "speech": {"batches": 24}}}
PLAN = plan_mixture(MIXTURE)
ON_PLAN = list(MixtureSampler(PLAN))
SWAPPED = ["text" if task == "speech" else "speech" for task in ON_PLAN]
X = torch.ones(2, 2)


class Model(torch.nn.Linear):
    def forward(self, x, task=None):
        return super().forward(x).sum()


def loader(tasks):
    return DataLoader([{"x": X, "task": task} for task in tasks], batch_size=None)


@pytest.fixture
def watch(tmp_path, monkeypatch):
    monkeypatch.setenv("HYPERHOOKS_DIR", str(tmp_path))

    def watch(loop):
        """`loop` yields losses, and each is a step."""
        model, hook = Model(2, 1), MixtureHook(PLAN)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        with hyperhooks.attach(model, optimizer, hooks=[hook]) as collector:
            for loss in loop(model, hook):
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        (check,) = [check for check in collector.checks if check.name == "mixture-off-plan"]
        return check, collector.findings, hook.counts

    return watch


LOOPS = {
    "input": lambda tasks: lambda model, hook: (model(X, task) for task in tasks),
    "index": lambda tasks: (
        lambda model, hook: (model(X, torch.tensor([task == "speech"] * 2).long()) for task in tasks)
    ),
    "loader": lambda tasks: lambda model, hook: (model(batch["x"]) for batch in loader(tasks)),
    "call": lambda tasks: lambda model, hook: (hook.count(task) or model(X) for task in tasks),
}


@pytest.mark.parametrize("way", LOOPS)
def test_the_plan_passes_and_swapped_weights_are_reported_once(watch, way):
    check, findings, counts = watch(LOOPS[way](ON_PLAN))
    assert (check.status, findings, counts) == ("passed", [], {"text": 96, "speech": 24})
    check, (finding,), _ = watch(LOOPS[way](SWAPPED))
    assert (check.status, finding.step) == ("failed", 100)
    assert "speech got 80.0%, planned 20.0%" in finding.message


def test_randomly_mixed_batches_pass(watch):
    generator = random.Random(0)
    batches = [generator.choices(["text", "speech"], [4, 1], k=4) for _ in range(120)]
    check, _, counts = watch(LOOPS["input"](batches))
    assert (check.status, counts["speech"]) == ("passed", sum(batch.count("speech") for batch in batches) / 4)


def test_validation_and_a_look_at_the_data_are_not_counted(watch):
    def loop(model, hook):
        training = loader(ON_PLAN)
        list(training)
        for step, batch in enumerate(training):
            yield model(batch["x"])
            if step % 30 == 0:
                with torch.no_grad():
                    for held_out in loader(["speech"] * 20):
                        model(**held_out)

    assert watch(loop)[2] == {"text": 96, "speech": 24}


def test_a_task_outside_the_plan_is_reported_without_its_name(watch):
    _, (finding,), _ = watch(LOOPS["input"](ON_PLAN[:50] + ["private"] * 10))
    assert "not in the plan" in finding.message
    assert "private" not in json.dumps(finding.to_json())


def one_of_two_loaders(model, hook):
    for text, speech, task in zip(loader(["text"] * 120), loader(["speech"] * 120), ON_PLAN, strict=True):
        yield model((text if task == "text" else speech)["x"])


@pytest.mark.parametrize(
    ("loop", "reason"),
    [
        (LOOPS["input"]([None] * 30), "no training batch had the field"),
        (LOOPS["input"]([1, 2] * 15), "neither the plan's task names"),
        (LOOPS["input"](ON_PLAN[:5]), "only 5 steps"),
        (one_of_two_loaders, "several loaders"),
    ],
)
def test_what_cannot_be_judged_is_skipped(watch, loop, reason):
    check, findings, _ = watch(loop)
    assert (check.status, findings) == ("skipped", [])
    assert reason in check.reason


SCRIPT = """
import torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
rows = [{"x": torch.randn(2), "source": "speech"} for _ in range(120)]
for batch in torch.utils.data.DataLoader(rows, batch_size=2, shuffle=True):
    model(batch["x"]).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def test_from_the_config_with_the_script_unchanged(tmp_path):
    (tmp_path / "mixture.json").write_text(json.dumps(MIXTURE))
    (tmp_path / "config.yaml").write_text("mixture: {plan: mixture.json, field: source}")
    (tmp_path / "train.py").write_text(SCRIPT)
    environment = clean_environment(HYPERHOOKS="config.yaml")
    subprocess.run([sys.executable, "train.py"], cwd=tmp_path, env=environment, check=True, timeout=300)
    _, run = cli_json("show", tmp_path / "hyperhooks_runs")
    assert "mixture-off-plan" in [finding["code"] for finding in run["findings"]]
