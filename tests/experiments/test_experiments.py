"""Each fault is named with its line, and neither its twin nor an odd but correct training gets an alarm."""

import linecache

import experiment_cases
import pytest
import torch
from experiment_cases import CORRECT, FAULTS

import hyperhooks
from hyperhooks.experiments import fit


@pytest.fixture(autouse=True)
def _short_fits(monkeypatch):
    monkeypatch.setattr(fit, "_STEPS", 2)


def checked(case, *arguments, seed=0):
    torch.manual_seed(seed)
    model, batch, loss, *options = case(*arguments)
    result = hyperhooks.check(model, batch, loss, **dict(*options))
    assert not [check for check in result.checks if "could not be set up" in check.reason], str(result)
    return result


@pytest.mark.parametrize("name", FAULTS)
def test_the_fault_is_named_with_its_line(name):
    code, case = FAULTS[name]
    result = checked(case, True)
    alarms = [finding for finding in result.findings if finding.is_alarm]
    assert [finding.code for finding in alarms] == [code], str(result)
    line = int(alarms[0].facts["source"].rpartition(":")[2])
    assert "# here" in linecache.getline(experiment_cases.__file__, line), str(result)


@pytest.mark.parametrize("name", FAULTS)
def test_the_twin_is_quiet(name):
    result = checked(FAULTS[name][1], False)
    assert result.verdict == "clean", str(result)


@pytest.mark.parametrize("name", ["gradient_is_reversed", "rounding_by_detach"])
def test_a_gradient_that_is_meant_to_differ_gives_an_info(name):
    assert "gradient-estimated" in [finding.code for finding in checked(CORRECT[name]).findings]


@pytest.mark.parametrize("name", CORRECT)
def test_an_odd_but_correct_training_is_quiet(name):
    result = checked(CORRECT[name])
    assert result.verdict == "clean", str(result)
