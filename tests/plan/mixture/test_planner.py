import json
import shlex
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import SHARED, cli, cli_json, needs_shared

from hyperhooks import InputError
from hyperhooks.plan.mixture import plan_mixture

EXAMPLE = """
tasks:
  captions: {batches: 1000, epochs: 2}
  speech: {batches: [400, 90], source_weights: [1, 1], epochs: 5e-1}
"""


def plan(top=None, **tasks):
    return plan_mixture({"tasks": tasks, **(top or {})})


def column(result, key):
    return [getattr(task, key) for task in result.tasks.values()]


def codes(result):
    return [(finding.code, finding.owner_fqn) for finding in result.findings]


@needs_shared
def test_the_reference_values_are_met_exactly():
    reference = json.loads((SHARED / "mixture/reference.json").read_text())
    for case in reference["epoch_length"]:
        task = {"batches": case["batches"], "source_weights": case["weights"], "epochs": 1}
        assert plan(a=task).steps == case["exact"]
    for case in reference["from_epochs"]:
        pairs = zip(case["batches"], case["epochs"], strict=True)
        result = plan(
            **{f"t{n}": {"batches": size, "epochs": epochs} for n, (size, epochs) in enumerate(pairs)}
        )
        assert result.steps == case["exact"]
        assert list(map(float, column(result, "probability"))) == pytest.approx(
            case["probabilities"], rel=1e-15
        )


@given(st.lists(st.integers(1, 10**9), min_size=1, max_size=8))
def test_a_size_weighted_epoch_is_the_sum_of_the_sizes(sizes):
    assert plan(a={"batches": sizes, "epochs": 1}).steps == sum(sizes)


def test_weights_sizes_and_sources():
    weighted = plan({"steps": 10}, a={"batches": 5, "weight": 3}, b={"batches": 1, "weight": 1})
    assert column(weighted, "steps") == [7.5, 2.5]
    assert column(weighted, "epochs") == [1.5, 2.5]
    tasks = {"a": {"batches": [10, 10, 5]}, "b": {"batches": 75}}
    assert column(plan(**tasks), "steps") == [25, 75]
    assert plan(**tasks).findings == ()
    assert column(plan({"weight_by": "sources"}, **tasks), "probability") == [0.75, 0.25]


def test_samples_and_tokens_become_batches():
    result = plan(
        {"batch_size": 8},
        a={"samples": 81, "epochs": 1},
        b={"tokens": 8192, "sequence_length": 128, "epochs": 1},
        c={"tokens": 8192, "batch_size": 2048, "epochs": 1},
    )
    assert column(result, "epoch_length") == [11, 8, 4]


def test_temperature_flattens_the_weights():
    result = plan({"temperature": 2}, a={"batches": 900}, b={"batches": 100})
    assert column(result, "probability") == pytest.approx([0.75, 0.25])
    assert result.steps == 1200


def test_a_cap_hands_its_steps_to_the_others_until_they_are_full_too():
    tasks = {name: {"batches": size, "weight": 1} for name, size in {"a": 1000, "b": 170, "c": 10}.items()}
    result = plan({"steps": 900, "max_epochs": 2}, **tasks)
    assert column(result, "steps") == [540, 340, 20]
    assert ("mixture-capped", "c") in codes(result)
    too_long = plan({"steps": 2361, "max_epochs": 2}, **tasks)
    assert not too_long.ok
    assert (too_long.findings[0].code, too_long.findings[0].facts["room"]) == ("mixture-infeasible", 2360)
    assert plan({"max_epochs": 2}, a={"batches": 10, "epochs": 5}).steps == 20


def test_repeated_and_unfinished_sources_are_named():
    result = plan(
        a={"batches": [1000, 10], "source_weights": [1, 1], "epochs": 0.5, "paths": ["big", "small"]}
    )
    assert codes(result) == [("source-repeated", "a"), ("source-unfinished", "a")]
    assert [finding.facts["epochs"] for finding in result.findings] == [{"small": 50}, {"big": 0.5}]


def test_exports_are_per_source_and_quoted():
    result = plan(a={"batches": [1, 3, 0], "paths": ["x y", "$(z)", "empty"]}, b={"batches": 4})
    assert result.interleave_probabilities == [0.125, 0.375, 0, 0.5]
    assert shlex.split(result.megatron_data_path) == ["0.125", "x y", "0.375", "$(z)", "0.5", "b"]


@pytest.mark.parametrize(
    ("task", "key"),
    [
        ({"batches": 5}, "epochs"),
        ({"batches": 5, "weight": 1}, "weight"),
        ({"batches": 5, "epochs": 0}, "epochs"),
        ({"batches": 5, "epochs": True}, "epochs"),
        ({"batches": 5, "weight": -1}, "weight"),
        ({"batches": 5, "weight": float("nan")}, "weight"),
        ({"batches": float("inf"), "epochs": 1}, "batches"),
        ({"batches": [0, 0], "epochs": 1}, "batches"),
        ({"batches": [1, "000"], "epochs": 1}, "batches"),
        ({"batches": [1, 2], "source_weights": [1], "epochs": 1}, "source_weights"),
        ({"batches": [1, 2], "source_weights": [0, 0], "epochs": 1}, "source_weights"),
        ({"batches": [0, 2], "source_weights": [1, 0], "epochs": 1}, "source_weights"),
        ({"samples": 5, "epochs": 1}, "batch_size"),
        ({"batches": 5, "epoch": 1}, "Did you mean 'epochs'"),
    ],
)
def test_an_error_names_the_task_and_key(task, key):
    with pytest.raises(InputError, match=rf"tasks\.odd.*{key}"):
        plan(good={"batches": 5, "epochs": 1}, odd=task)


def test_steps_do_not_go_with_epochs_and_weights_need_a_sum():
    with pytest.raises(InputError, match="'steps' goes only with weights"):
        plan({"steps": 5}, a={"batches": 5, "epochs": 1})
    with pytest.raises(InputError, match="positive sum"):
        plan(a={"batches": 5, "weight": 0})


NUMBERS = st.sampled_from([0, 1, 3, 0.1, 1e-320, 1e308, 10**400, "2", None]) | st.integers(1, 99)
TASKS = st.fixed_dictionaries(
    {"batches": NUMBERS | st.lists(NUMBERS, min_size=2, max_size=2)},
    optional={"weight": NUMBERS, "max_epochs": NUMBERS, "source_weights": st.tuples(NUMBERS, NUMBERS)},
)


@settings(max_examples=200)
@given(TASKS, TASKS, st.dictionaries(st.sampled_from(["steps", "temperature", "max_epochs"]), NUMBERS))
def test_any_numbers_give_a_plan_that_adds_up_or_an_input_error(a, b, top):
    try:
        result = plan(top, a=a, b=b)
    except InputError:
        return
    assert sum(column(result, "probability")) == Fraction(1)
    json.dumps(result.to_json(), allow_nan=False)


def test_the_command_takes_a_file_as_windows_saves_it_and_never_imports_torch(tmp_path):
    path = tmp_path / "mixture.yaml"
    path.write_bytes(EXAMPLE.replace("epochs", "Epochs").replace("\n", "\r\n").encode("utf-8-sig"))
    status, result = cli_json("plan", "mixture", path)
    assert (status, result["steps"]) == (0, 2400)
    speech = result["tasks"]["speech"]
    assert (speech["probability"], speech["steps"], speech["epochs"]) == (1 / 6, 400, 0.5)
    done = cli("plan", "mixture", path, "--max-epochs", 1, PYTHONPROFILEIMPORTTIME=1)
    assert "1,400 steps" in done.stdout
    assert "--data-path" in done.stdout
    assert " torch" not in done.stderr


def test_the_file_may_lie_in_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "mixture.yaml").write_text("tasks: {a: {batches: 7}}")
    assert plan_mixture("~/mixture.yaml").steps == 7
