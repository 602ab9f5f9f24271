"""What people type gives what they meant, or a message that names the cause."""

import pytest
from scripts import run_python, write_script

import hyperhooks
from hyperhooks.config import Ranges
from hyperhooks.files import read_document
from hyperhooks.plan.mixture.spec import Mixture
from hyperhooks.validation import validate
from hyperhooks.wiring.settings import load_settings

AMBIGUOUS = "thousands separators"


def typed(text, ending, folder):
    (path := folder / f"typed.{ending}").write_text(text)
    return path


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("1,000", "1000"),
        ("10,100", "10,100"),
        ("0,1,000,2,000", "0,1000,2000"),
        ("0-3, 1,000-2,000", "0-3,1000-2000"),
        ("1,000,000-", "1000000-"),
        ("10,100,1,000", "10,100,1000"),
        ("000,001", "0,1"),
        ("5.0", "5"),
    ],
)
def test_steps(text, meant, tmp_path):
    assert str(Ranges.parse(text)) == meant
    assert str(load_settings(typed(f"steps: {text}", "yaml", tmp_path)).steps) == meant


@pytest.mark.parametrize("text", ["10,100,000", "1,000,100", "12,500, 3,250", "[1,000]", "[1,500, 2,500]"])
def test_steps_that_could_be_either(text, tmp_path):
    with pytest.raises(hyperhooks.InputError, match=AMBIGUOUS):
        load_settings(typed(f"steps: {text}", "yaml", tmp_path))


@pytest.mark.parametrize(
    ("ending", "text"),
    [
        ("yaml", "tasks:\n  a:\n    batches: [12,500, 3,250]"),
        ("yaml", "tasks:\n  a:\n    batches: [\n      12,500,\n      800\n    ]"),
        ("yaml", "tasks:\n  a: {batches: 12,500}"),
        ("json", '{"tasks": {"a": {"batches": [12,500, 3,250]}}}'),
        ("toml", "[tasks.a]\nbatches = [12,500, 3,250]"),
    ],
)
def test_grouped_numbers_in_a_list(ending, text, tmp_path):
    with pytest.raises(hyperhooks.InputError, match=rf"line \d.*{AMBIGUOUS}"):
        read_document(typed(text, ending, tmp_path))


@pytest.mark.parametrize(
    ("text", "meant"),
    [("[100,200,300]", [100, 200, 300]), ("1,000", [1000]), ("12, 3", [12, 3]), ("[1]  # [1,000]", [1])],
)
def test_sizes(text, meant, tmp_path):
    data = read_document(typed(f"steps: 12,500\ntasks:\n  a:\n    batches: {text}", "yaml", tmp_path))
    mixture = validate(Mixture, data, "mixture")
    assert (mixture.steps, mixture.tasks["a"].batches) == (12500, meant)


def test_one_size_with_a_comma_is_not_two_sources():
    with pytest.raises(hyperhooks.InputError, match="12,500"):
        validate(Mixture, {"tasks": {"a": {"batches": "12,500"}}}, "mixture")


def test_a_comma_in_an_amount_may_be_a_decimal_point():
    assert load_settings({"disk_budget_mb": "20,000"}).disk_budget_mb == 20000
    with pytest.raises(hyperhooks.InputError, match=r"1500 or 1\.500"):
        load_settings({"disk_budget_mb": "1,500"})


def test_names(tmp_path):
    text = "names: h.[0,1].*, head\nfirst_step: 1.0\ncontract:\n  required_forward_fields: input_ids, labels"
    settings = load_settings(typed(text, "yaml", tmp_path))
    assert (settings.names, settings.first_step) == (["h.[0,1].*", "head"], 1)
    assert settings.contract.contract() == hyperhooks.Contract("input_ids, labels")
    assert settings.contract.required_forward_fields == ["input_ids", "labels"]


@pytest.mark.parametrize(("value", "on"), [("false", False), ("Off", False), ("true", True), ("ON", True)])
def test_the_switch(value, on, tmp_path):
    source = "import sys, torch; print('hyperhooks.wiring.session' in sys.modules)"
    assert run_python(write_script(tmp_path, source), folder=tmp_path, hyperhooks=value).final == str(on)


def test_steps_may_overlap_and_come_in_any_order():
    ranges = Ranges.parse("20-, 3-4, 0-9, 12, 30")
    assert str(ranges) == "0-9,12,20-"
    assert [step for step in range(-1, 23) if step not in ranges] == [-1, 10, 11, *range(13, 20)]


def test_one_entry_reads_as_it_would_in_a_list():
    entry = {"Code": "no-gradient", "Severity": "Info", "names": "a, b"}
    [rule] = load_settings({"findings": entry}).findings
    assert (rule.code, rule.severity, rule.names) == ("no-gradient", "info", ["a", "b"])


def test_names_that_look_like_numbers_or_dates(tmp_path):
    text = "names: [0, 2]\ngradients: 4\ntolerances: {1.10: 1e-3}\nbench_path: 2024-05-01"
    settings = load_settings(typed(text, "yaml", tmp_path))
    assert (settings.names, settings.gradients, settings.tolerances) == (["0", "2"], ["4"], {"1.10": 1e-3})
    assert settings.bench_path.name == "2024-05-01"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("strict: warn", "strict: expected true, false, error or warning"),
        ("names: [1.10]", "may need quotes"),
        ("names: [*.attn]", "quotes around a glob"),
        ("dir: a\n---\ndir: b", "expected a single document"),
    ],
)
def test_a_slip_is_named(text, cause, tmp_path):
    with pytest.raises(hyperhooks.InputError, match=cause):
        load_settings(typed(text, "yaml", tmp_path))
