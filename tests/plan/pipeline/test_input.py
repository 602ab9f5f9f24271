import pytest
from pipelines import group, profile, sizes

from hyperhooks.files import InputError
from hyperhooks.plan.pipeline import plan_pipeline

SHAPE = {"pipeline_num": 2, "micro_batch_num": 4, "memory_limit": 5000}
RECOMPUTED = {"offset": 0, "recompute": True}


def config(**keys):
    return {"pipeline_config": SHAPE | keys}


def test_what_the_peer_refuses_without_need_is_planned():
    body = group("max_stage_time", 3), group("other", 3, memory_recompute=None, memory_select_comm=9)
    plan = plan_pipeline(profile(*body), config(pipeline_num="4", micro_batch_num=2, vpp_less_memory="no"))
    assert plan.status == "optimal" and sum(sizes(plan)) == 6


@pytest.mark.parametrize("key", ["recompute_time", "recompute_time ", "RECOMPUTE_TIME"])
def test_recompute_time_counts_in_any_spelling(key):
    document = {"layers_description": [group(count=1, **{key: 77})]}
    assert plan_pipeline(document, stages=1, micro_batches=1, evaluate=RECOMPUTED).step_time == 10 + 77


def test_head_and_tail_count_once_are_never_recomputed_and_unknown_entries_are_skipped():
    ends = [group("a", 5, type="HEAD"), group("b", 0, type="tail"), {"type": "UNKNOWN"}]
    document = {"layers_description": [*ends, group(count=1)]}
    plan = plan_pipeline(document, stages=1, micro_batches=1, evaluate=RECOMPUTED)
    assert (plan.step_time, plan.peak_memory) == (30 + 40 + 30, [305])


def test_backward_times_count_as_given_if_the_config_or_else_the_profile_says_so():
    def step_time(in_profile, **keys):
        document = {"layers_description": [group(count=1, backward_time=12)], **in_profile}
        return plan_pipeline(
            document, config(pipeline_num=1, micro_batch_num=1, **keys), evaluate=[1]
        ).step_time

    measured = {"use_backward_time": True}
    assert step_time({}) == step_time(measured, use_backward_time=False) == 30
    assert step_time(measured) == step_time({}, use_backward_time=1) == 22


def test_arguments_override_the_config_and_scale_the_profile():
    plan = plan_pipeline(
        profile(group(count=2)), config(num_layer=12, vpp_less_memory=True), stages=3, layers=12
    )
    assert (plan.schedule.stages, plan.schedule.name, sum(sizes(plan))) == (3, "less-memory", 12)


def test_doubtful_keys_get_a_note():
    document = profile(group(memory_recompte=1, memory_parameter=None, model_name="x"))
    notes = " ".join(plan_pipeline(document, config(colour="red"), evaluate=[4, 4]).notes)
    assert all(word in notes for word in ("'colour' is ignored", "mean 'memory_recompute'", "count as 0 MB"))
    assert "model_name" not in notes


def test_tail_activations_that_the_cost_model_leaves_out_get_a_note():
    document = {"layers_description": [group(), group("loss", type="TAIL", memory_activation=700)]}
    assert not plan_pipeline(document, config(), evaluate=[4, 4]).notes
    assert "2,100 MB more" in plan_pipeline(document, config(), schedule="gpipe", evaluate=[4, 4]).notes[0]


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (profile(group(time=-1)), "group 'block': time: .*greater than or equal to 0"),
        (profile(tail=float("nan")), "group 'tail': time: .*finite"),
        (profile(group(memory_recompute=-5)), "group 'block': memory_recompute"),
        (profile(group(**{"recompute_time ": -5})), "group 'block': recompute_time"),
        (profile(group(time=True)), "group 'block': time: expected a number"),
        (profile(group(count=2.5)), "group 'block': nb_layer: expected a whole number"),
        (profile(group(count=0)), "group 'block': nb_layer: the group has no layers"),
        (profile(group(count=10**9)), "limits are 10,000 layers"),
        (profile(group(type="BOYD")), "group 'block': type"),
        (profile(group(), group()), "group 'block': name: 2 BODY groups"),
        (profile(group(memory_activation=None, memory_recompute=None)), "'memory_activation' is missing"),
        (profile(group(backward_time=90, recompute_time=1)), "group 'block': recompute_time: .*negative"),
        ({"layers_description": []}, "no layers"),
        ({"layers_description": [group(type="HEAD")]}, "no layers"),
        ({"layers_description": [3]}, "layers_description.0: expected keys and values"),
        ({}, "'layers_description' is missing"),
    ],
)
def test_a_bad_profile_is_refused_by_group_and_key(document, message):
    with pytest.raises(InputError, match=message):
        plan_pipeline(document, config())


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        (config(num_layer=9), {}, "num_layer is 9, but .* 8 layers"),
        (config(pipeline_num=0), {}, "pipeline_num"),
        (config(pipeline_num=2.5), {}, "pipeline_num: expected a whole number"),
        (config(micro_batch_num=True), {}, "micro_batch_num: expected a number"),
        (config(micro_batch_num=None), {}, "'micro_batch_num' is missing"),
        (config(memory_limit=0), {}, "memory_limit: give"),
        (config(sim_comm_time=-1), {}, "sim_comm_time"),
        (config(optimization_level=3), {}, "optimization_level"),
        (config(num_of_interleve=2), {}, "Did you mean 'num_of_interleave'"),
        (SHAPE, {}, "expected the key 'pipeline_config'"),
        (config(), {"stages": 10**9}, "too large"),
        (config(), {"stages": [2, 4]}, "needs --sweep"),
        (config(), {"time_limit": 0}, "time_limit"),
        (config(), {"schedule": "zero-bubble"}, "schedule"),
        (config(), {"schedule": "gpipe", "less_memory": True}, "cannot be both"),
        (config(num_of_interleave=3), {"dualpipe_v": True}, "2 chunks a stage"),
        (config(), {"layers": {"blocks": 3}}, "no body group 'blocks'"),
        (config(), {"evaluate": [4, 5]}, "places 9 layers, but the profile has 8"),
        (config(), {"evaluate": [3, 3, 2]}, "3 chunks, which does not go with 2 stages"),
        (config(), {"evaluate": "E(t*9999)*9999L"}, "over 10,000 layers"),
        (config(), {"evaluate": {"a": {"offset": [1, 0]}}}, "a: offset: .*add up to 0"),
        (config(), {"evaluate": {"a": {"offset": [0, 0], "recompute": [5, 0]}}}, "chunk 0 has 4 layers"),
        (config(), {"evaluate": {"a": {"offset": [0, 0], "recompute": [1]}}}, "recompute: expected 1 row"),
        (config(), {"evaluate": {"a": {"offset": 0, "select_recompute": True}}}, "'slct', but .* none, full"),
        (config(), {"evaluate": {"a": {"offset": 0, "recompte": True}}}, "Did you mean 'recompute'"),
    ],
)
def test_bad_options_are_refused(settings, arguments, message):
    with pytest.raises(InputError, match=message):
        plan_pipeline(profile(), settings, **arguments)
