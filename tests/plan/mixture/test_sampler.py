import json
import subprocess
import sys
from collections import Counter
from itertools import islice

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import clean_environment

from hyperhooks import InputError
from hyperhooks.plan.mixture import MixtureSampler, plan_mixture

MIXTURE = {
    "tasks": {
        "a": {"batches": 701, "epochs": 1},
        "b": {"batches": [200, 30], "source_weights": [2, 1], "epochs": 0.77},
    }
}
PLAN = plan_mixture(MIXTURE)


def assert_on_quota(draws, shares):
    counts = Counter()
    for step, draw in enumerate(draws, 1):
        counts[draw] += 1
        assert all(abs(counts[key] - step * float(share)) < 1 - 1e-9 for key, share in shares.items())


@given(st.lists(st.tuples(st.integers(1, 90), st.integers(1, 20)), min_size=1, max_size=9), st.integers())
def test_no_task_is_ever_a_batch_off_its_quota(tasks, seed):
    plan = plan_mixture({"tasks": {n: {"batches": b, "epochs": e / 10} for n, (b, e) in enumerate(tasks)}})
    draws = list(MixtureSampler(plan, seed))
    assert len(draws) == plan.steps
    assert_on_quota(draws, {name: task.probability for name, task in plan.tasks.items()})
    assert all(abs(draws.count(name) - task.steps) < 1 for name, task in plan.tasks.items())


def test_sources_keep_their_quota_and_a_weight_of_zero_is_never_drawn():
    of_b = [source for task, source in MixtureSampler(PLAN).with_sources() if task == "b"]
    assert_on_quota(of_b, {0: 2 / 3, 1: 1 / 3})
    plan = plan_mixture({"tasks": {"a": {"batches": 9, "weight": 0}, "b": {"batches": 9, "weight": 1}}})
    assert list(MixtureSampler(plan)) == ["b"] * 9


def test_the_seed_alone_decides_the_order():
    assert len({tuple(MixtureSampler(PLAN, seed)) for seed in range(5)}) == 5
    script = f"from hyperhooks.plan.mixture import *; print(*MixtureSampler(plan_mixture({MIXTURE}), 3))"
    environment = clean_environment(RANK=1, PYTHONHASHSEED=99)
    other_rank = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert other_rank.split() == list(MixtureSampler(PLAN, 3))


@pytest.mark.parametrize("stop", [0, 1, 255, 256, 700, PLAN.steps])
def test_a_resumed_sampler_goes_on_where_it_stopped(stop):
    whole = list(MixtureSampler(PLAN, 7).with_sources())
    first, second = MixtureSampler(PLAN, 7), MixtureSampler(PLAN)
    before = list(islice(first.with_sources(), stop))
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert len(second) == PLAN.steps - stop
    assert before + list(second.with_sources()) == whole
    assert list(MixtureSampler(PLAN, 7, start=stop).with_sources()) == whole[stop:]


def test_the_state_of_another_plan_is_refused():
    other = MixtureSampler(plan_mixture({"tasks": {"a": {"batches": 5}}}))
    with pytest.raises(InputError, match="another plan"):
        other.load_state_dict(MixtureSampler(PLAN).state_dict())
