import csv
import json
import shutil

import numpy as np
import pytest
import torch
from recording import record, row
from safetensors.torch import save_file

from hyperhooks.cli import main


def run(capsys, *arguments):
    status = main(["compare", *map(str, arguments), "--json"])
    return status, json.loads(capsys.readouterr().out)


@pytest.fixture
def runs(tmp_path):
    def rows(factor):
        names = ("first", "=second\x1b[2J", "third")
        return [
            row([1.0, factor if step and order else 1.0], name, step=step, order=order)
            for step in range(3)
            for order, name in enumerate(names)
        ]

    return record(tmp_path, [rows(1.0)], "a"), record(tmp_path, [rows(1.01)], "b")


def test_json_and_exit_statuses(runs, capsys):
    status, found = run(capsys, *runs)
    place = {name: found["first_divergence"][name] for name in ("step", "rank", "name", "kind")}
    assert (status, found["equal"], found["follows"]) == (1, False, 1)
    assert place == {"step": 1, "rank": 0, "name": "=second\x1b[2J", "kind": "output"}
    status, found = run(capsys, runs[0], shutil.copytree(runs[0], "copy"), "--exact")
    assert (status, found["equal"], found["first_divergence"]) == (0, True, None)
    assert run(capsys, *runs, "--tolerance", "2%")[0] == 0
    assert run(capsys, *runs, "--tolerance", "first=0.02")[0] == 1


@pytest.mark.parametrize(
    "more",
    [
        ["--tolerance=x"],
        ["--tolerance=-1"],
        ["--tolerance=nan"],
        ["--tolerance=1", "--exact"],
        ["--mapping=none"],
    ],
)
def test_bad_options(more, runs, capsys):
    status, found = run(capsys, *runs, *more)
    assert status == 2 and found["error"]


def test_csv_has_every_step_and_names_stay_text(runs, tmp_path, capsys):
    assert main(["compare", *map(str, runs), "--csv", str(tmp_path / "out.csv")]) == 1
    assert "\x1b" not in capsys.readouterr().out
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [line["status"] for line in rows][3:] == [
        "identical",
        "first",
        "follows",
        "identical",
        "follows",
        "follows",
    ]
    assert rows[1]["name"].startswith("'=")


def test_checkpoints(tmp_path, capsys):
    torch.manual_seed(0)
    weights = {f"h.{index}.weight": torch.randn(32, 48) for index in (10, 2, 1)} | {"steps": torch.tensor(7)}

    def against(changed, *options):
        save_file(weights, tmp_path / "a.safetensors")
        save_file({name: value.contiguous() for name, value in changed.items()}, tmp_path / "b.safetensors")
        return run(capsys, tmp_path / "a.safetensors", tmp_path / "b.safetensors", *options)[1]

    assert (
        against({f"module._orig_mod.{name}": value for name, value in weights.items()})["verdict"]
        == "identical"
    )
    for dtype in (torch.bfloat16, torch.float8_e4m3fn):
        narrow = {name: value.to(dtype) if value.ndim else value for name, value in weights.items()}
        assert against(narrow)["verdict"] == "drift" and not against(narrow, "--exact")["equal"]
    flipped = weights | {name: weights[name].flip(1) for name in ("h.10.weight", "h.2.weight")}
    first = against(flipped)["first_divergence"]
    assert first["name"] == "h.2.weight"
    assert first["max_abs_error"] == pytest.approx(
        np.abs((flipped["h.2.weight"] - weights["h.2.weight"]).numpy()).max()
    )
    assert against(weights | {"steps": torch.tensor(8)})["first_divergence"]["name"] == "steps"
    assert (
        against(weights | {"h.1.weight": weights["h.1.weight"].view(48, 32)})["first_divergence"]["name"]
        == "h.1.weight"
    )
    lacking = against({name: value for name, value in weights.items() if name != "h.1.weight"})
    assert (lacking["equal"], lacking["only_a"]) == (False, ["h.1.weight"])
    assert against({"other": torch.ones(1)})["verdict"] == "nothing-in-common"


@pytest.mark.parametrize("content", [None, b"", b"version https://git-lfs"])
def test_what_is_no_checkpoint_is_named(content, tmp_path, capsys):
    if content is not None:
        (tmp_path / "a.safetensors").write_bytes(content)
    status, found = run(capsys, tmp_path / "a.safetensors", tmp_path / "a.safetensors")
    assert status == 2 and "a.safetensors" in found["error"]
