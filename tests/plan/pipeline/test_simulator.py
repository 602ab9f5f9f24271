import json
import random
from types import SimpleNamespace

import numpy as np
import pytest
from pipelines import CASES, group, profile, random_profile, scored, shared_cases
from support import needs_shared, needs_torch_2_9

from hyperhooks.files import InputError
from hyperhooks.plan.pipeline import plan_pipeline
from hyperhooks.plan.pipeline.profile import KIND_KEYS
from hyperhooks.plan.pipeline.schedules import SCHEDULES, Phase, Schedule
from hyperhooks.plan.pipeline.simulator import HELD, Simulator


def random_chunks(draw, document, stages, cells):
    layers = [entry for entry in document["layers_description"][1:-1] for _ in range(entry["nb_layer"])]
    chunks = [{"stage": cell % stages, "layers": []} for cell in range(cells)]
    for entry, cell in zip(layers, sorted(draw.choices(range(cells), k=len(layers))), strict=True):
        kinds = [kind for kind, keys in KIND_KEYS.items() if entry.get(keys.memory) is not None]
        chunks[cell]["layers"].append({"group": entry["name"], "count": 1, "recompute": draw.choice(kinds)})
    return chunks


@needs_shared
def test_random_plans_score_as_the_independent_scorer_has_it():
    draw, deadlocks = random.Random(0), 0
    for _ in range(200):
        document = random_profile(
            draw, [draw.randint(1, 12) for _ in range(draw.randint(1, 3))], draw.randint(0, 4)
        )
        document["layers_description"][1] |= draw.choice(
            [{}, {"forward_time": 3}, {"backward_time": 2.5, "recompute_time ": 31}, {"select_rec_coef": 0.3}]
        )
        options = {
            "stages": draw.randint(1, 7),
            "micro_batches": draw.randint(1, 20),
            "interleave": draw.randint(1, 4),
            "less_memory": draw.random() < 0.4,
            "use_backward_time": draw.random() < 0.5,
            "constant_memory": draw.randint(0, 50),
        }
        chunks = random_chunks(draw, document, options["stages"], options["stages"] * options["interleave"])
        try:
            expected = scored(document, options, chunks)
        except ValueError:
            deadlocks += 1
            with pytest.raises(InputError, match=r"deadlocks.*multiple of"):
                plan_pipeline(document, evaluate={"chunks": chunks}, **options)
            continue
        plan = plan_pipeline(document, evaluate={"chunks": chunks}, **options)
        assert plan.step_time == pytest.approx(expected["step_time"], rel=1e-12)
        assert plan.peak_memory == pytest.approx(expected["peak_memory"], abs=1e-6)
    assert 0 < deadlocks < 30


@needs_shared
def test_the_peers_own_output_scores_as_in_the_peers_simulator():
    case = shared_cases()["llama2_70b_s16_v2"]
    peer = case["results"]["peer"]
    document = json.loads((CASES / case["profile"]).read_text())
    plan = plan_pipeline(document, evaluate=peer["output_yaml"], **case["options"])
    assert (plan.step_time, plan.peak_memory) == (peer["sim_step_time"], peer["sim_peak_memory"])


@pytest.mark.parametrize(
    ("schedule", "chunks", "slots", "held"),
    [
        ("1f1b", 1, 8 + 3, 4),
        ("gpipe", 1, 8 + 3, 8),
        ("1f1b", 2, 8 + 3 / 2, 11 / 2),
        ("less-memory", 2, 8 + 3 / 2, 4),
    ],
)
def test_equal_stages_give_the_textbook_bubble_and_memory(schedule, chunks, slots, held):
    document = {"layers_description": [group(count=8)]}
    plan = plan_pipeline(
        document, stages=4, micro_batches=8, schedule=schedule, evaluate=[2 // chunks] * 4 * chunks
    )
    assert plan.step_time == slots * 2 * 30
    assert plan.peak_memory[0] == 2 * (100 + held * 50)


def test_a_transfer_delays_each_hop_between_stages():
    def step_time(schedule, split):
        options = {"stages": 4, "micro_batches": 1, "transfer_time": 7, "schedule": schedule}
        return plan_pipeline({"layers_description": [group()]}, evaluate=split, **options).step_time

    assert step_time("1f1b", [2] * 4) == 8 * 30 + 6 * 7
    # The V turns round on one stage, and its last four backward passes hand on after half their time.
    assert step_time("1f1b", [1] * 8) - 14 * 7 == 8 * 30 > step_time("dualpipev", [1] * 8) - 12 * 7


def test_dualpipe_v_has_head_and_tail_on_the_first_stage():
    document = profile(group(memory_activation=0))
    plan = plan_pipeline(document, stages=2, micro_batches=4, dualpipe_v=True, evaluate=[2] * 4)
    assert [chunk.stage for chunk in plan.chunks] == [0, 1, 1, 0]
    assert plan.peak_memory == [4 * 100 + 2 * 150, 4 * 100]


@needs_torch_2_9
def test_the_orders_are_those_that_torch_runs():
    from torch.distributed.pipelining import schedules

    phases = {"F": Phase.FORWARD, "B": Phase.BACKWARD, "I": Phase.INPUT_GRADIENT, "W": Phase.WEIGHT_GRADIENT}
    for stages, batches in [(2, 4), (3, 9), (4, 8), (5, 15)]:
        state = SimpleNamespace(
            pp_group_size=stages, _n_microbatches=batches, n_local_stages=2, microbatches_per_round=stages
        )
        for name, theirs in [
            ("dualpipev", schedules.ScheduleDualPipeV),
            ("1f1b", schedules.ScheduleInterleaved1F1B),
        ]:
            for rank in range(stages):
                actions = filter(None, theirs._calculate_single_rank_operations(state, rank))
                flat = [part for action in actions for part in action.sub_actions or [action]]
                expected = [
                    (phases[a.computation_type.value], a.microbatch_index, a.stage_index) for a in flat
                ]
                assert Schedule(name, stages, 2, batches).order(rank) == expected


@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.parametrize(("stages", "batches"), [(1, 3), (4, 2), (4, 12), (7, 14)])
def test_paths_bound_every_step_and_the_kept_moments_hold_every_peak(name, stages, batches):
    simulator = Simulator(Schedule(name, stages, 2 if name == "dualpipev" else 3, batches), transfer_time=0.3)
    draw, cells = np.random.default_rng(0), simulator.schedule.cells
    paths = simulator.stage_paths()
    for _ in range(20):
        durations, activations = draw.random(2 * cells) ** 4, draw.random(cells) ** 4
        step_time, path = simulator.longest_path(durations)
        paths.append(path)
        assert (np.array(paths) @ np.append(durations, 1)).max() == pytest.approx(step_time)
        for stage, order in enumerate(simulator.orders):
            held = np.cumsum([HELD[block.phase] * activations[block.cell] for block in order])
            kept = simulator.in_flight[stage] @ activations[simulator.schedule.cells_of(stage)]
            assert (kept.max(), held[-1]) == pytest.approx((held.max(), 0), abs=1e-9)
