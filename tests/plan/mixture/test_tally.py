import random

import pytest

from hyperhooks.plan.mixture.tally import Tally

PLANNED = {"a": 0.7, "b": 0.29, "c": 0.01}


def first_alarm(weights, steps, seed=0, stay=1):
    generator, tally = random.Random(seed), Tally(PLANNED)
    for name in generator.choices(list(PLANNED), weights, k=steps // stay):
        for _ in range(stay):
            tally.add({name: 1})
            if tally.steps % 100 == 0 and (tasks := tally.off_plan()):
                return tasks
    return None


@pytest.mark.parametrize("stay", [1, 4, 10])
def test_honest_sampling_never_alarms(stay):
    assert not any(first_alarm(list(PLANNED.values()), 1000, seed, stay) for seed in range(100))


def test_drift_is_found_and_the_worst_task_comes_first():
    assert set(first_alarm([29, 70, 1], 100)) == {"a", "b"}
    assert first_alarm([60, 39, 1], 2000)
    assert first_alarm([70, 30, 0], 3000) == ["c"]


def test_a_small_gap_is_no_alarm_however_sure():
    assert first_alarm([71, 28.5, 1], 50_000) is None
