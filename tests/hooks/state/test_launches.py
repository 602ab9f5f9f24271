"""A run that is saved, killed and resumed in a new process, in each of the four loops."""

import signal
from pathlib import Path

import pytest
from scripts import run_script

import hyperhooks
from hyperhooks.analysis.compare import compare

SCRIPT = Path(__file__).with_name("resumable.py")


@pytest.mark.parametrize("loop", ["plain", "accelerate", "transformers", "lightning"])
def test_a_resume_equals_the_unbroken_run_and_what_it_drops_is_named(loop, tmp_path):
    def launch(mode, name):
        runs = tmp_path / f"{name}-runs"
        outcome = run_script(
            SCRIPT,
            loop,
            tmp_path / name,
            mode,
            folder=tmp_path,
            hyperhooks="stats,state",
            HYPERHOOKS_DIR=runs,
        )
        return outcome, hyperhooks.load(runs)

    whole, unbroken = launch("whole", "unbroken")
    assert launch("killed", "broken")[0].status == -signal.SIGKILL
    outcome, resumed = launch("resumed", "broken")
    assert outcome.final == whole.final
    assert resumed.stat_steps() == list(range(5, 12))
    assert compare(unbroken, resumed).equal
    (note,) = [finding for finding in resumed.findings if finding.phase == "resume" or finding.is_alarm]
    assert note.code == "resumed"
    assert [note.facts[part] for part in ("weights", "moments", "schedule", "step")] == ["back"] * 4

    for part in ("moments", "schedule", "data"):
        outcome, run = launch(part, "broken")
        assert outcome.final != whole.final
        (alarm,) = [finding for finding in run.findings if finding.is_alarm]
        assert (alarm.code, alarm.step) == ("resume-mismatch", 5)
        assert [name for name, status in alarm.facts.items() if status == "lost"] == [part]
        assert not compare(unbroken, run).equal
