import json

import pytest
import torch
from torch import nn
from toys import check, mlp, rows, sgd, train

import hyperhooks
from hyperhooks import InputError, StatsHook

pytestmark = pytest.mark.usefixtures("no_failure_of_ours")


def watch(*hooks, steps=6):
    model = mlp()
    optimizer = sgd(model)
    with hyperhooks.attach(model, optimizer, hooks) as run:
        train(model, optimizer, steps)
    return run


def test_steps_names_and_kinds_choose_the_rows():
    run = watch(StatsHook(every=2, steps="1-4", names="2", kinds=["output", "grad"]))
    expected = [("2", "output"), ("2.weight", "grad"), ("2.bias", "grad")]
    assert [(r["step"], r["name"], r["kind"]) for r in rows(run)] == [
        (s, *e) for s in (2, 4) for e in expected
    ]


def test_order_is_that_of_execution():
    ordered = sorted(
        rows(watch(StatsHook(kinds=["output", "grad_output"]), steps=1)), key=lambda row: row["order"]
    )
    assert [row["name"] for row in ordered if row["kind"] == "output"] == ["0", "1", "2", ""]
    assert [row["kind"] for row in ordered] == ["output"] * 4 + ["grad_output"] * 4
    assert ordered[-1]["name"] == "0"


def test_all_weights_at_once_give_the_rows_that_one_by_one_gives():
    at_once, one_by_one = (rows(watch(StatsHook(names=names), steps=2)) for names in (None, "*"))
    assert at_once == one_by_one and {row["kind"] for row in at_once} >= {"param", "grad"}


def test_two_hooks_record_a_tensor_once():
    assert len(rows(watch(StatsHook(), StatsHook(names="0")))) == len(rows(watch(StatsHook())))


def test_nested_values_and_odd_dtypes_keep_their_slot_dtype_and_layout():
    class Casts(nn.Linear):
        def forward(self, x):
            small = torch.tensor([0.0, 1.0, 448, -448]).to(torch.float8_e4m3fn)
            return {"y": super().forward(x).T, "more": (small, [x > 0, x[:0]])}

    model = Casts(4, 2)
    with hyperhooks.attach(model, hooks=[StatsHook()]) as run:
        model(torch.randn(3, 4))["y"].sum().backward()
    outputs = {row["slot"]: row for row in rows(run, kind="output")}
    assert {slot: row["dtype"] for slot, row in outputs.items()} == {
        "y": "float32",
        "more.0": "float8_e4m3fn",
        "more.1.0": "bool",
        "more.1.1": "float32",
    }
    assert [outputs["more.0"][column] for column in ("max", "saturated", "zeros")] == [448, 2, 1]
    assert json.loads(outputs["y"]["layout"])["strides"] == [1, 2]


def test_names_that_match_nothing_are_said_to():
    assert check(watch(StatsHook(names="encoder.*")), "statistics").status == "skipped"


@pytest.mark.parametrize("arguments", [{"every": 0}, {"steps": "3-1"}, {"kinds": ["grads"]}])
def test_bad_arguments_are_refused_at_once(arguments):
    with pytest.raises(InputError):
        StatsHook(**arguments)
