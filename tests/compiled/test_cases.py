"""Compiling a script's model changes none of its findings, and watching it changes none of its bits."""

import pytest
from scripts import run_script
from support import PROJECT, needs_shared
from test_shared_cases import labels_of, scripts_in

pytestmark = [needs_shared, pytest.mark.slow]


def single_process(folder):
    return [case for case in scripts_in(folder) if labels_of(case.values[0])["RANKS"] == 1]


def run_compiled(script, folder, hyperhooks="1", backend="aot_eager"):
    runner = PROJECT / "tests" / "compiling_runner.py"
    outcome = run_script(runner, backend, script, folder=folder, hyperhooks=hyperhooks)
    if backend == "aot_eager" and "does not currently support double backward" in outcome.stderr:
        return run_compiled(script, folder, hyperhooks, "eager")
    assert outcome.final != "0 compilations"
    return outcome


def places(alarms):
    return [(item.code, item.severity, item.owner_fqn, item.facts.get("source")) for item in alarms]


@pytest.mark.parametrize("script", single_process("cases"))
def test_a_fault_has_the_same_finding_owner_and_line(script, tmp_path):
    expected = places(run_script(script, folder=tmp_path).alarms)
    assert expected
    assert places(run_compiled(script, tmp_path).alarms) == expected


@pytest.mark.parametrize("script", single_process("healthy"))
def test_a_correct_script_is_quiet_and_keeps_its_bits(script, tmp_path):
    watched = run_compiled(script, tmp_path)
    assert watched.alarms == []
    assert (
        watched.stdout.splitlines()[-2:]
        == run_compiled(script, tmp_path, hyperhooks="").stdout.splitlines()[-2:]
    )
