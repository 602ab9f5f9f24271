from pathlib import Path

import pytest
from scripts import run_python, run_script

SCRIPT = Path(__file__).with_name("loops.py")
TRAINERS = ["accelerate", "lightning", "transformers"]


def passes(outcome):
    rows = outcome.run.stats(kinds=["output"]).to_pylist()
    return [(row["step"], row["micro"]) for row in rows if row["name"].endswith("text")]


def both_micro_batches_of(steps):
    return [(step, micro) for step in steps for micro in (0, 1)]


@pytest.mark.parametrize("loop", ["plain", *TRAINERS])
def test_the_variable_changes_no_bit_and_counts_the_steps(loop, tmp_path):
    off, default, stats = (
        run_script(SCRIPT, loop, folder=tmp_path / (v or "off"), hyperhooks=v) for v in ("", "1", "stats")
    )
    assert off.final == default.final == stats.final
    assert not off.runs.exists()
    assert (default.alarms, default.run.steps) == ([], 6)
    assert passes(stats) == both_micro_batches_of(range(6))
    assert stats.run.note("setup")["trainer"] == (None if loop == "plain" else loop)


@pytest.mark.parametrize("loop", TRAINERS)
@pytest.mark.parametrize(
    ("variable", "options"), [("", ["callback"]), ("stats", []), ("stats", ["callback"])]
)
def test_each_way_in_follows_the_trainers_count_on_resume(loop, variable, options, tmp_path):
    assert run_script(SCRIPT, loop, folder=tmp_path, hyperhooks="").status == 0
    resumed = run_script(SCRIPT, loop, "resume", *options, folder=tmp_path, hyperhooks=variable)
    assert resumed.alarms == []
    assert passes(resumed) == both_micro_batches_of(range(6, 12))
    assert len(list(resumed.runs.iterdir())) == resumed.stderr.count("Record:") == 1


@pytest.mark.parametrize("loop", TRAINERS)
def test_a_callback_holds_the_batch_against_the_contract(loop, tmp_path):
    (finding,) = run_script(SCRIPT, loop, "callback", "no-images", folder=tmp_path, hyperhooks="").alarms
    assert (finding.code, finding.facts["missing"]) == ("required-field-missing", ["pixel_values"])


def test_under_accelerate_launch_the_launcher_leaves_no_run(tmp_path):
    done = run_python("-m", "accelerate.commands.launch", "--cpu", SCRIPT, "accelerate", folder=tmp_path)
    assert (done.alarms, done.run.steps, len(list(done.runs.iterdir()))) == ([], 6, 1)
