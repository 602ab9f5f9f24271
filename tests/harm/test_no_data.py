"""Under default settings the record holds none of the user's values or words."""

import json
import struct

import pytest
from scripts import run_script, write_script

SCRIPT = """
import argparse, sys, torch
from torch import nn

class Padded(nn.Conv1d):
    pass

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix = nn.Embedding(256, 4), Padded(4, 4, 3, padding=1, padding_mode="reflect")
        self.owner, self.mix.label, self.embed.note, self.password = "alice", "bobby", "carol", 48151623
        self.config = argparse.Namespace(activation="gelu", login=sys.argv[2], api_key="swordfish", width=4)

    def forward(self, input_ids, extra, note):
        hidden = self.mix(self.embed(input_ids).mT).mean() + extra * float(sys.argv[1])
        return (hidden.mean() - 1e9 * (step == 2)).abs().mul(1 - 2 * (step == 2)).sqrt()

torch.manual_seed(0)
model = Net()
optimizer = torch.optim.SGD([{"params": model.parameters(), "owner": "daniel"}], 1e-9)
for step in range(4):
    optimizer.zero_grad()
    model(torch.tensor([list(b"CONFIDENTIAL")]), torch.tensor([1e3, 51234.0, 9e4]), note="PRIVATE").backward()
    optimizer.step()
"""
WORDS = ("alice", "bobby", "carol", "daniel", "swordfish", "hunter2", "48151623", "PRIVATE", "51234")
VALUES = (struct.pack("<12q", *b"CONFIDENTIAL"), struct.pack("<f", 51234.0), struct.pack("<d", 51234.0))


def launch(folder, config="1", factor=1):
    if not isinstance(config, str):
        config = str(write_script(folder, json.dumps(config), "config.json"))
    return run_script(write_script(folder, SCRIPT), factor, "hunter2", folder=folder, hyperhooks=config)


def leaks(outcome):
    stored = b"".join(path.read_bytes() for path in outcome.runs.rglob("*") if path.is_file())
    return [secret for secret in (*(word.encode() for word in WORDS), *VALUES) if secret in stored]


@pytest.mark.parametrize("preset", ["1", "nan", "1,stats"])
def test_a_nan_leaves_only_statistics(preset, tmp_path):
    outcome = launch(tmp_path, preset)
    assert [finding.facts["operator"] for finding in outcome.alarms] == ["sqrt"]
    assert (leaks(outcome), outcome.run.artifacts()) == ([], [])


def test_words_of_torch_and_of_the_config_stay(tmp_path):
    (tree,) = launch(tmp_path).run.note("modules")
    assert tree["config"] == {"activation": "gelu", "width": 4}
    assert tree["modules"][2]["settings"]["padding_mode"] == "reflect"


def test_each_saving_is_told_with_its_place(tmp_path):
    outcome = launch(tmp_path, {"overflow_nums": 2})
    assert VALUES[0] in leaks(outcome)
    told = "\n".join(finding.message for finding in outcome.run.findings)
    files = [str(path.relative_to(outcome.run.path)) for path in outcome.runs.rglob("*.safetensors")]
    assert len(files) == 2 and all(file in told for file in files)
    assert "the step's batch" in outcome.stderr


@pytest.mark.parametrize("asked", [{}, {"diff_nums": 1}])
def test_a_live_comparison_saves_only_on_request(asked, tmp_path):
    reference = launch(tmp_path, "stats").run.path
    outcome = launch(tmp_path, {"bench_path": str(reference), **asked}, factor=2)
    finding = next(finding for finding in outcome.alarms if finding.code == "differs-from-reference")
    assert (
        bool(outcome.run.artifacts())
        == ("artifacts/differing-0-0.safetensors" in finding.message)
        == bool(asked)
    )
