"""A run of each format. Never make them anew: each later release has to open them whole."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from support import cli_json

import hyperhooks

RUNS = Path(__file__).with_name("format1")


@pytest.mark.parametrize(("name", "status"), [("sealed", "finished"), ("killed", "running")])
def test_a_run_of_format_1_opens_whole(name, status):
    run = hyperhooks.load(RUNS / name)
    assert (run.format, run.steps, run.ranks, run.damaged) == (1, 3, 1, {})
    assert run.progress[0].status == status
    (finding,) = run.findings
    assert (finding.code, finding.step, finding.facts["source"]) == ("nan-in-forward", 2, "train.py:4")
    assert {check.status for check in run.checks} == {"passed", "failed", "skipped"}
    assert run.note("trained") == [{"root": "Sequential", "part": "0", "trainable": 6, "total": 6}]
    assert "loss" in run.series()["name"].to_pylist()

    rows = run.stats().to_pylist()
    (bias,) = [row for row in rows if (row["step"], row["name"], row["kind"]) == (0, "0.bias", "param")]
    values = np.frombuffer(run.values(bias["values"]).data, np.float32)
    assert values.tolist() == [5, 5]
    today = hyperhooks.tensor_stats(values)
    assert (bias["checksum"], bias["sketch"]) == (today.checksum, list(today.sketch))
    assert [row["nan"] for row in rows if (row["name"], row["kind"]) == ("1", "output")] == [0, 0, 1]


def test_the_commands_read_format_1(tmp_path):
    runs = shutil.copytree(RUNS, tmp_path / "runs")
    assert cli_json("show", runs / "killed")[0] == 1
    assert cli_json("compare", runs / "sealed", runs / "killed", "--exact")[1]["equal"]
    assert "sqrt" in str(cli_json("replay", runs / "sealed")[1])


@pytest.mark.parametrize("name", ["sealed", "killed"])
def test_a_run_of_format_2_opens_whole(name):
    run = hyperhooks.load(RUNS.with_name("format2") / name)
    assert (run.format, run.steps, run.damaged, run.verdict) == (2, 3, {}, "faults")
    assert [(item.code, item.facts["operator"]) for item in run.findings if item.is_alarm] == [
        ("nan-in-forward", "sqrt")
    ]
    assert run.series().to_pylist()[0] == {"step": 0, "rank": 0, "name": "loss", "value": 30.0}
    (root,) = [row for row in run.stats(steps=0, kinds="output").to_pylist() if row["name"] == "root"]
    assert (root["padding"], root["unpadded"][:5]) == (2, pytest.approx([4, 8, 0, 0, 50**0.5]))
    assert np.frombuffer(run.values(root["values"]).data, np.float32)[:2].tolist() == [2, 4]
