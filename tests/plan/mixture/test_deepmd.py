import json
from fractions import Fraction

import numpy as np
import pytest

from hyperhooks import InputError
from hyperhooks.plan.mixture import plan_mixture

SYSTEMS = {"water/a": (6, [50, 11]), "water/b": (40, [30]), "metal": (10, [100])}


@pytest.fixture
def plan(tmp_path):
    for name, (atoms, sets) in SYSTEMS.items():
        for index, frames in enumerate(sets):
            (tmp_path / name / f"set.{index:03}").mkdir(parents=True)
            np.save(tmp_path / name / f"set.{index:03}/coord.npy", np.zeros((frames, atoms * 3), "f4"))
        (tmp_path / name / "type.raw").write_text("0\n" * atoms)

    def plan(**training):
        (tmp_path / "input.json").write_text(json.dumps({"model": {}, "training": training}))
        return plan_mixture(tmp_path / "input.json")

    return plan


def sources(plan, key, **data):
    result = plan(training_data={"systems": list(SYSTEMS), **data}, numb_steps=100)
    return [getattr(source, key) for source in result.tasks["Default"].sources]


TASKS = {
    "_comment": "two tasks",
    "water": {"training_data": {"systems": "water", "batch_size": 1}},
    "metal": {"training_data": {"systems": ["metal"], "batch_size": 10}},
}


@pytest.mark.parametrize(
    ("rule", "batches"),
    [
        ("auto", [11, 30, 25]),
        ("auto:60", [7, 15, 17]),
        ("max:32", [13, 30, 34]),
        ("filter:32", [13, 34]),
        (4, [16, 8, 25]),
        ([1, 2, 3], [61, 15, 34]),
    ],
)
def test_batch_size_rules(plan, rule, batches):
    assert sources(plan, "batches", batch_size=rule) == batches


@pytest.mark.parametrize(
    ("data", "shares"),
    [
        ({}, ["11/66", "30/66", "25/66"]),
        ({"auto_prob": "prob_uniform"}, ["1/3"] * 3),
        ({"auto_prob_style": "prob_sys_size; 0:1:0.45; 1:3:0.55"}, ["0.45", "0.3", "0.25"]),
        ({"sys_probs": [0.45, -1, -1], "auto_prob": "prob_uniform"}, ["0.45", "0.3", "0.25"]),
        ({"sys_weights": [0.5, 0.5, 0]}, ["0.5", "0.5", "0"]),
    ],
)
def test_system_probabilities(plan, data, shares):
    assert sources(plan, "probability", **data) == list(map(Fraction, shares))


def test_tasks_follow_their_number_of_systems_unless_told_otherwise(plan):
    assert plan(data_dict=TASKS, stop_batch=90).tasks["water"].steps == 60
    assert (
        plan(data_dict=TASKS, numb_steps=90, model_prob={"water": 1, "metal": 2}).tasks["water"].steps == 30
    )
    assert plan(data_dict=TASKS, num_epoch_dict={"water": 2, "metal": 1.1}).steps == 193
    assert plan(training_data={"systems": "metal"}, num_epochs=2.2).steps == 55


@pytest.mark.parametrize(
    ("training", "message"),
    [
        ({"data_dict": TASKS, "model_prob": {"water": 1, "metl": 1}}, "model_prob.*lacks 'metal'"),
        ({"data_dict": TASKS, "num_epoch_dict": {"water": 1}, "numb_steps": 5}, "does not go with"),
        ({"data_dict": {"x": {"training_data": {"systems": "gone"}}}}, "data_dict.x.*'gone'"),
        ({"training_data": {"systems": "metal", "sys_probs": [0.5]}}, "sys_probs.*add up to 1"),
        ({"training_data": {"systems": "metal", "batch_size": "auto:0"}}, "batch_size"),
        ({"training_data": {"systems": "metal", "auto_prob": "prob_sys_size;0:1"}}, "start:end:weight"),
        ({"training_data": {"systems": "data.hdf5#/a"}}, "HDF5"),
    ],
)
def test_bad_input_names_the_key(plan, training, message):
    with pytest.raises(InputError, match=message):
        plan(**training)
