import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from pipelines import group, profile

from hyperhooks.cli import main


@pytest.fixture
def plan(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")
    (tmp_path / "profile.json").write_text(json.dumps(profile(group("<b>[red]"), tail=40)))
    (tmp_path / "config.yaml").write_text(
        "pipeline_config: {pipeline_num: 2, micro_batch_num: 8, memory_limit: 1e3}"
    )

    def run(*arguments):
        status = main(["plan", "pipeline", "profile.json", "--config", "config.yaml", *arguments])
        out, err = capsys.readouterr()
        return status, json.loads(out) if "--json" in arguments else out, err

    return run


def test_the_json_scores_the_same_when_it_is_handed_back(plan, tmp_path):
    status, result, _ = plan("--json")
    assert (status, result["status"], len(result["peak_memory"])) == (0, "optimal", 2)
    assert result["chunks"][1] == {
        "stage": 1,
        "layers": [{"group": "<b>[red]", "count": 3, "recompute": "none"}],
    }
    (tmp_path / "plan.json").write_text(json.dumps(result))
    again = plan("--evaluate", "plan.json", "--json")[1]
    assert all(again[key] == result[key] for key in ("step_time", "peak_memory", "chunks"))


def test_the_table_tells_the_gain_and_the_bound(plan):
    out = plan()[1]
    assert all(
        text in out for text in ("head + 5", "3 + tail", "(optimal)", "than the even split", "lower bound")
    )


def test_the_peers_flags_override_the_config(plan):
    flags = "-s 3 -mb 6 -i 2 -mem 4000 -mc 10 -t 30 -lm true -O 2 -dual false --evaluate 2,2,1,1,1,1 --json"
    result = plan(*flags.split())[1]
    keys = ("stages", "micro_batches", "interleave", "memory_limit", "schedule")
    assert [result[key] for key in keys] == [3, 6, 2, 4000, "less-memory"]


def test_no_fit_exits_with_1_and_names_a_limit_that_does(plan):
    status, out, _ = plan("-mem", "500", "--format", "megatron")
    assert status == 1 and "smallest limit that would do is 590 MB" in out
    assert plan("-mem", "590")[0] == 0
    status, out, _ = plan("--evaluate", "8,0")
    assert status == 1 and "Over the memory limit on stage 0" in out


@pytest.mark.parametrize(
    "flags", ["-s x", "-mem -1", "-lm maybe", "--format deepspeed", "--layers a=", "--svg no/a.svg"]
)
def test_bad_flags_exit_with_2(plan, flags):
    status, result, err = plan(*flags.split(), "--json")
    assert (status, result["ok"]) == (2, False) and err.startswith("hyperhooks: ")


def test_a_format_is_alone_on_standard_output(plan):
    _, out, err = plan("--format", "torch", "--layer-modules", "model.h", "-mem", "700")
    assert (
        json.loads(out)["split_points"] == ["model.h.5"] and "Note: Split points cannot hold recompute" in err
    )


def test_a_sweep_lists_each_shape(plan):
    out = plan("--sweep", "-s", "2,4", "--layers", "6")[1]
    assert [line.split()[0] for line in out.splitlines()[2:4]] == ["2", "4"] and "6 layers on 2 stages" in out


def test_the_timeline_draws_every_block_and_each_stages_memory(plan, tmp_path):
    result = plan("--svg", "plan.svg", "--json")[1]
    svg = ElementTree.parse(tmp_path / "plan.svg").getroot()
    rows = [row.findall("{*}rect") for row in svg.findall(".//{*}g[@class='work']")]
    assert [len(row) for row in rows] == [16, 16] and len(svg.findall(".//{*}path[@class='memory']")) == 2
    assert float(rows[1][0].get("x")) == pytest.approx(
        float(rows[0][0].get("x")) + float(rows[0][0].get("width"))
    )
    assert all(f"peak {peak:,.0f} MB" in "".join(svg.itertext()) for peak in result["peak_memory"])


def test_planning_imports_no_torch(plan):
    script = "from hyperhooks.cli import main; import sys; sys.exit(main() or 'torch' in sys.modules)"
    arguments = ["plan", "pipeline", "profile.json", "--svg", "a.svg", "--format", "torch"]
    assert subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True).returncode == 0
