import itertools
import json
import random

import pytest
from pipelines import CASES, group, profile, random_profile, scored, shared_cases, sizes
from support import needs_shared

from hyperhooks.plan.pipeline import plan_pipeline


@pytest.fixture(autouse=True)
def patient_clock(monkeypatch):
    """The same work as by default, however busy the machine is."""
    monkeypatch.setattr("hyperhooks.plan.pipeline.planner.SEARCH_SHARE", 50)


def every_split(problem):
    """The step time and the highest peak of each, by brute force."""
    groups = [index for index, each in enumerate(problem.profile.body) for _ in range(each.count)]
    for cells in itertools.combinations_with_replacement(range(problem.schedule.cells), len(groups)):
        runs = [(place, len(list(run))) for place, run in itertools.groupby(zip(cells, groups, strict=True))]
        mixes = [
            itertools.combinations_with_replacement(problem.kinds[place[1]], count) for place, count in runs
        ]
        for mix in itertools.product(*mixes):
            split = problem.empty_split()
            for (place, _), kinds in zip(runs, mix, strict=True):
                for kind in kinds:
                    split[(*place, kind)] += 1
            yield problem.step_time(split), max(problem.peak_memory(split))


SHAPES = [
    ("1f1b", 3, 1),
    ("1f1b", 2, 2),
    ("less-memory", 2, 2),
    ("gpipe", 3, 1),
    ("dualpipev", 2, 2),
    ("1f1b", 2, 1),
]


@pytest.mark.parametrize("seed", range(18))
def test_small_cases_equal_brute_force(seed):
    draw = random.Random(seed)
    schedule, stages, chunks = SHAPES[seed % len(SHAPES)]
    counts, kinds = draw.choice([([6], 1), ([3, 2], 1), ([2, 1, 2], 1), ([4], 2)])
    document = random_profile(draw, counts, 4 if stages * chunks == 2 else kinds)
    options = {"schedule": schedule, "stages": stages, "interleave": chunks, "transfer_time": seed % 3 / 2}
    options["micro_batches"] = 4 if schedule == "less-memory" else draw.randint(1, 7)
    roomy = plan_pipeline(document, memory_limit=1e6, **options)
    splits = list(every_split(roomy.problem))
    least = min(peak for _, peak in splits)
    for limit in (1e6, (least + max(roomy.peak_memory)) / 2, least):
        plan = plan_pipeline(document, memory_limit=limit, **options)
        assert plan.step_time == pytest.approx(min(time for time, peak in splits if peak <= limit), rel=1e-9)
        assert (plan.status, plan.gap) == ("optimal", 0) and max(plan.peak_memory) <= limit
    refused = plan_pipeline(document, memory_limit=least - 0.001, **options)
    assert (refused.status, refused.smallest_limit, refused.chunks) == ("infeasible", least, [])


@needs_shared
@pytest.mark.parametrize("name", ["llama2_70b_s16_v2", "tight_memory_s8_v2_m20", "vision_language_s4_v1"])
def test_shared_cases_fit_and_match_the_best_known_plan(name):
    case = shared_cases()[name]
    document = json.loads((CASES / case["profile"]).read_text())
    plan = plan_pipeline(document, **case["options"])
    score = scored(document, case["options"], plan.to_json()["chunks"])
    assert plan.lower_bound <= plan.step_time == pytest.approx(score["step_time"])
    assert max(score["peak_memory"]) <= case["options"]["memory_limit"]
    assert score["step_time"] <= case["best_known_step_time"] * (1 + 1e-9)


def test_a_search_that_ends_by_its_work_repeats_itself_and_claims_no_proof(monkeypatch):
    monkeypatch.setattr("hyperhooks.plan.pipeline.planner.WORK_PER_SECOND", 0.0005)
    monkeypatch.setattr("hyperhooks.plan.pipeline.planner.DEFAULT_WORK", 0.3)
    document = random_profile(random.Random(1), [30, 20], 4)
    options = {"stages": 6, "interleave": 3, "micro_batches": 12, "memory_limit": 2500, "time_limit": 600}
    first, second = (plan_pipeline(document, **options).to_json() for _ in range(2))
    assert first == second
    assert first["status"] == "feasible" and first["gap"] > 0 < first["gain_over_even"]


def test_a_search_that_the_clock_cuts_says_so_and_still_fits():
    document = profile(group(count=512))
    plan = plan_pipeline(
        document, stages=64, interleave=4, micro_batches=64, memory_limit=9000, time_limit=1e-6
    )
    assert plan.status == "time_limit" and max(plan.peak_memory) <= 9000
    assert (len(plan.chunks), sum(sizes(plan))) == (256, 512)


def test_a_heavy_tail_takes_layers_off_the_last_stage_and_nothing_is_recomputed_needlessly():
    plan = plan_pipeline(profile(tail=40), stages=2, micro_batches=8, memory_limit=1e4)
    assert sizes(plan) == [6, 2]
    assert {run.recompute for chunk in plan.chunks for run in chunk.layers} == {"none"}
    assert (
        plan.gain_over_even == pytest.approx(1 - plan.step_time / plan.even.step_time)
        and plan.gain_over_even > 0.1
    )


def test_costs_of_zero_and_fewer_layers_than_chunks_are_planned():
    free = group(count=2, time=0, memory_parameter=0, memory_activation=0)
    plan = plan_pipeline({"layers_description": [free]}, stages=4, interleave=2, memory_limit=1)
    assert (plan.status, plan.step_time, sum(sizes(plan)), len(plan.chunks)) == ("optimal", 0, 2, 8)


def test_a_sweep_ranks_by_device_time_and_puts_what_cannot_fit_last():
    plan = plan_pipeline(profile(), stages=[1, 2, 4], micro_batches=[4, 8], memory_limit=900, sweep=True)
    shapes = [(each.schedule.stages, each.schedule.micro_batches) for each in plan.sweep]
    assert shapes[:4] == [(2, 8), (2, 4), (4, 8), (4, 4)] and plan.schedule == plan.sweep[0].schedule
    assert [each.status for each in plan.sweep[4:]] == ["infeasible"] * 2
