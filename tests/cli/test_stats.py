import csv
import json
import os
import sys

import pytest
from recording import record, row

from hyperhooks.cli import main


@pytest.fixture
def stats(tmp_path, capsys):
    rows = [
        row([step * 10.0 + layer], f"layers.{layer}.mlp", kind, step)
        for step in range(4)
        for layer in range(10)
        for kind in ("output", "grad")
    ]
    record(tmp_path, [[*rows, row(name="unread", kind="mine", step=3, packed=None)]] * 2)

    def run(*arguments, status=0):
        assert main(["stats", str(tmp_path), *map(str, arguments)]) == status
        captured = capsys.readouterr()
        return json.loads(captured.out) if "--json" in arguments else captured.out + captured.err

    return run


def test_choosing(stats):
    rows = stats("--name", "*.[12].*", "--step", "0, 2-99999999999", "--kind", "Grad", "--rank", 1, "--json")[
        "rows"
    ]
    assert [item["norm"] for item in rows] == [1, 2, 21, 22, 31, 32]
    assert len(stats("--kind", "mine", "--json")["rows"]) == 2
    assert stats("--name", "absent", "--merged", "--sort", "norm", "--json") == {"rows": []}
    assert "steps 0-3" in stats("--step", 9)


def test_sorting(stats):
    def norms(*arguments):
        return [
            item["norm"] for item in stats("--merged", "--kind", "grad,mine", "--json", *arguments)["rows"]
        ]

    assert norms("--sort", "norm") == [*range(39, -1, -1), None]
    assert norms("--sort", "norm", "--limit", 2) == [39, 38]
    assert norms("--sort", "norm", "--reverse", "--limit", 2) == [0, 1]
    assert norms("--sort", "name", "--limit", 3) == [0, 10, 20]


def test_the_table_says_when_it_is_cut(stats):
    assert len(stats().splitlines()) == 53 and "--limit 0" in stats()
    assert len(stats("--limit", 0).splitlines()) == 2 + 162


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--sort", "nrom"], "Did you mean 'norm'"),
        (["--kind", "grads"], "Did you mean 'grad'"),
        (["--step", "3-1"], "ends before it starts"),
        (["--csv", "-"], "Give --csv a file"),
        (["--csv", "absent/a.csv"], "No such file"),
    ],
)
def test_bad_options(stats, arguments, message):
    assert message in stats(*arguments, "--json", status=2)["error"]


def test_csv_holds_no_formula(tmp_path):
    names = {"=1+1": "'=1+1", " @a": "' @a", "a;-2": "a;'-2", "\t=1": "\\t=1", 'a,"b"': 'a,"b"'}
    path = record(tmp_path, [[row([-1.5], name) for name in names]])
    assert main(["stats", str(path), "--csv", str(tmp_path / "a.csv")]) == 0
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    assert [item["name"] for item in rows] == list(names.values())
    assert rows[0]["min"] == "-1.5" and rows[0]["checksum"].startswith("0x")


@pytest.mark.parametrize("options", [["--csv", "-"], ["--limit", "1"], ["--step", "9"]])
def test_a_closed_pipe_is_no_fault_and_no_success(options, stats, tmp_path, monkeypatch, capsys):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        patch.setattr(sys, "stderr", sys.stderr)  # typer replaces it
        assert main(["stats", str(tmp_path), *options]) == 141
    assert capsys.readouterr().err == ""
