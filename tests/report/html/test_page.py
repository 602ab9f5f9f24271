"""What the page says, read without a browser."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import toys
from recording import row
from reports import Page, faulty_run, report, write_run
from support import cli_json

import hyperhooks
from hyperhooks.cli import main
from hyperhooks.findings import Finding
from hyperhooks.records import Layout, TensorInfo

pytest.importorskip("plotly")


def test_the_command_reports_its_file_and_the_runs_errors(tmp_path):
    faulty_run(tmp_path / "hyperhooks_runs")
    status, answer = cli_json("report", "-o", "new/page.html")
    size = (tmp_path / "new/page.html").stat().st_size
    assert (status, answer["errors"], answer["charts"], answer["bytes"]) == (1, 1, True, size)
    assert str(tmp_path) not in (tmp_path / "new/page.html").read_text(encoding="utf-8")


def test_it_imports_no_torch(tmp_path):
    code = "import sys, hyperhooks.cli as cli; cli.main(sys.argv[1:]); assert 'torch' not in sys.modules"
    run = str(faulty_run(tmp_path))
    subprocess.run([sys.executable, "-c", code, "report", run, run], check=True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nowhere"], "Expected a run directory"),
        (["run", "nowhere"], "Expected a run directory"),
        (["run", "-o", "run"], "this is a folder"),
        (["run", "-o", "run/rank-00000/rank.json/x"], "cannot be written"),
        (["run", "--mapping", "names.yaml"], "Give the other run too"),
    ],
)
def test_bad_input_is_named(arguments, cause, tmp_path, capsys):
    write_run(tmp_path)
    assert main(["report", *arguments, "--json"]) == 2
    assert cause in json.loads(capsys.readouterr().out)["error"]


def test_it_does_not_write_through_a_link(tmp_path):
    (tmp_path / "precious").write_text("mine")
    (tmp_path / "report.html").symlink_to("precious")
    assert main(["report", str(write_run(tmp_path))]) == 2
    assert (tmp_path / "precious").read_text() == "mine"


def test_without_plotly_the_tables_stay_and_the_page_says_how_to_get_charts(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "plotly.offline", None)
    page = Page(report(faulty_run(tmp_path)))
    assert "hyperhooks[report]" in page.text and "hyperhooks[report]" in capsys.readouterr().err
    assert "First bad cell: step 4, blocks.1 (output), with 1 NaN" in page.text
    assert page.records("curve-table")[0]["from step"] == "4"


def test_an_empty_run_claims_no_health(tmp_path):
    assert "no training step was seen" in Page(report(write_run(tmp_path), status=3)).text


def test_a_damaged_file_is_named(tmp_path):
    run = faulty_run(tmp_path)
    next(run.glob("*/stats-*")).write_bytes(b"PAR1 no more")
    text = Page(report(run)).text
    assert "stats-00000.parquet" in text and "nan-in-forward" in text


@pytest.mark.parametrize("junk", [7, "<i>", [[]], [{"modules": 3}], {"layers": [1], "inputs": 2, "torch": 1}])
def test_notes_of_any_shape_leave_the_rest(junk, tmp_path):
    notes = dict.fromkeys(("modules", "trained", "contract", "setup", "precision"), junk)
    odd = Finding(
        "{{ 7*7 }}", "warning", "\ud800\u202e\0<!--<script>", 2**62, facts={"ranks": junk, "root": junk}
    )
    broken = TensorInfo("float16", (0,), 0, json.dumps(junk))
    rows = [row(name="<i>." * 500), row(info=broken, packed=None)]
    page = Page(report(write_run(tmp_path, rows, [(0, "loss", np.inf)], [odd], notes=notes)))
    assert "{{ 7*7 }}" in page.text and r"\ud800\u202e\x00<!--<script>" in page.text


def test_a_real_run_shows_its_cut_tower_its_inputs_and_its_tree(tmp_path):
    model = toys.Towers(torch.Tensor.detach)
    model.vision[0].weight.data = model.vision[0].weight.data.t().contiguous().t()
    optimizer = toys.sgd(model)
    config = {
        "presets": "stats",
        "contract": {"required_forward_fields": ["pixel_values"], "modality_fields": "audio"},
    }
    with hyperhooks.attach(model, optimizer, config=config) as run:
        toys.train(model, optimizer, 4, lambda model: model(**toys.batch()))
    page = Page(report(run.path, status=1))

    described, gradients = page.heat_map("Gradient norm")
    assert list(gradients) == ["text.weight", "vision.0.weight", "vision.0.bias", "head.weight", "head.bias"]
    assert np.isnan(gradients["vision.0.weight"]).all() and (gradients["head.weight"] > 0).all()
    assert described["mark"]["rows"] == [1, 2]
    as_they_ran = ["text", "vision.0", "vision.1", "vision", "head", "Towers"]
    assert list(page.heat_map("Activation size")[1]) == as_they_ran

    described, updates = page.heat_map("Update / weight")
    exact = 0.1 * gradients["head.weight"][:3] / model.head.weight.norm().item()
    assert "An estimate" in described["note"] and (updates["vision.0.weight"][:3] == 0).all()
    assert (np.abs(np.log2(updates["head.weight"][:3] / exact)) < 1).all()

    inputs = {record["Field"]: list(record.values())[1:5] for record in page.records("input-table")}
    assert inputs["pixel_values"] == ["required", "Tensor", "4 × 6", "float32"]
    assert inputs["audio"] == ["modality", "missing", "", ""]
    assert ["weight", "parameter", "8 × 6", "float32", "cpu, strides 1, 8", "48"] in page.tables["tree"]


def test_recorded_updates_give_the_exact_ratio(tmp_path):
    rows = [row([3.0, 4.0], "w", "param"), row([0.0, 0.05], "w", "update"), row([1.0], "other", "update")]
    described, updates = Page(report(write_run(tmp_path, rows))).heat_map("Update / weight")
    assert updates == {"w": pytest.approx([0.01])} and "estimate" not in described["note"]


def test_neither_a_mask_nor_a_scaled_gradient_is_a_bad_cell(tmp_path):
    rows = [row([-np.inf, 0.0], "mask", step=step) for step in range(3)] + [row([np.nan], "w", "grad", 1)]
    page = Page(report(write_run(tmp_path, rows, [(0, "loss_scale", 2.0**16)])))
    assert "First bad cell" not in page.text
    assert page.heat_map("NaN and inf")[1]["mask (output)"].tolist() == [1, 1, 1]


def test_a_fault_between_recorded_steps_gets_a_column_of_its_own(tmp_path):
    fault = Finding("nan-in-forward", "error", "It broke.", 57, owner_fqn="layer")
    run = write_run(tmp_path, [row(step=step) for step in (0, 10, 100)], findings=[fault])
    described, rows = Page(report(run)).heat_map("Activation size")
    assert described["columns"][described["mark"]["column"]] == [57, 57]
    assert np.isnan(rows["layer"]).tolist() == [False, False, True, False]


def test_a_long_run_stays_small_and_keeps_each_spike_and_nan(tmp_path, monkeypatch):
    monkeypatch.setattr("hyperhooks.analysis.tensors._WINDOW_ROWS", 700)
    losses = np.random.default_rng(0).normal(2, 0.1, 100_000)
    losses[[500, 503, 70_001]], losses[41_234] = [9, 5, 4], np.nan
    sizes = {1234: 1e6, 2345: np.nan}
    rows = [row([sizes.get(step, 1.0)], step=step) for step in range(3000)]
    file = report(write_run(tmp_path, rows, [(step, "loss", loss) for step, loss in enumerate(losses)]))
    assert file.stat().st_size < 10**7
    page = Page(file)
    (line,) = page.data["curves"][0]["lines"]
    assert {step: loss for step, loss in zip(line["x"], line["y"], strict=True) if (loss or 0) > 3} == {
        500: 9,
        503: 5,
        70_001: 4,
    }
    assert page.data["curves"][0]["broken"] == [[41_234, 41_234]]
    described, values = page.heat_map("Activation size")
    unusual = {
        tuple(steps): value
        for steps, value in zip(described["columns"], values["layer"], strict=True)
        if value != 1
    }
    assert unusual == {(1232, 1239): 1e6, (2344, 2351): np.inf}


def test_a_huge_model_stays_small_and_keeps_its_worst_tensor(tmp_path):
    template = row([1.0], kind="grad")
    rows = [template._replace(name=f"experts.{index}.weight") for index in range(9000)]
    rows[4001] = row([1e5], rows[4001].name, "grad")
    page = Page(report(write_run(tmp_path, rows)))
    assert page.heat_map("Gradient norm")[1]["experts.4000.weight"] == [1e5]


def test_ranks_stand_side_by_side_with_outliers_first(tmp_path):
    mesh = {"mesh_shape": (5,), "mesh_names": ("dp",), "placements": ("Shard(0)",), "ranks": tuple(range(5))}
    layout = Layout(**mesh, local_shape=(2,), global_shape=(10,))
    for rank, size in enumerate([1.0, 1.1, 500.0, 0.9, np.nan]):
        rows = [row([size, size]), row([2.0, 0.0], "w", "grad", layout=layout)]
        rows.append(row([1.0, 1.0], "w", "param", layout=layout))
        run = write_run(tmp_path, rows, [(0, "loss", 1 + rank / 100)], rank=rank, ranks=5)
    page = Page(report(run))
    first, second, *_ = page.records("rank-table")
    assert (first["Rank"], first["First NaN at step"]) == ("4", "0")
    assert (second["Rank"], second["× median"]) == ("2", "500")
    assert page.heat_map("Gradient norm")[1]["w"] == pytest.approx([20**0.5])
    assert [line["y"] for line in page.data["curves"][0]["lines"]] == [[1.02], [1.04]]
    assert "Shard(0) on a mesh of 5 (dp)" in page.text


def test_narrow_tensors_are_ranked_by_the_range_they_use(tmp_path):
    def typed(values, name, dtype, step=0):
        made = row(values, name, step=step)
        return made._replace(info=made.info._replace(dtype=dtype))

    rows = [typed([0.0, 655.04], "half", "float16"), typed([1e9], "wide", "float32")]
    rows += [typed([-224.0], "quarter", "float8_e4m3fn", 1), typed([1.0], "quarter", "float8_e4m3fn", 2)]
    cast = {
        "name": "fc",
        "operand": "weight",
        "format": "float16",
        "what_if": True,
        "flushed": 0.25,
        "snr_db": "inf",
    }
    page = Page(report(write_run(tmp_path, rows, notes={"precision": {"layers": [cast]}})))
    used = [
        (record["Tensor"], record["Of the limit"], record["Zeros"]) for record in page.records("range-table")
    ]
    assert used == [("quarter (output)", "50%", "0%"), ("half (output)", "1%", "50%")]
    (record,) = page.records("cast-table")
    assert (record["Cast to"], record["Flushed to zero"]) == ("float16 (what if)", "25%")


def test_equal_runs_have_no_divergence(tmp_path):
    runs = [write_run(tmp_path, [row(), row(kind="param")], name=name) for name in "ab"]
    page = Page(report(*runs, status=0))
    assert "The two runs are identical" in page.text and str(tmp_path) not in page.text
    assert {point["status"] for point in page.data["depth"]} == {"identical"}
