import json
import shlex
from types import SimpleNamespace

import pytest
import yaml
from pipelines import CASES, group, profile, sizes
from support import needs_shared

from hyperhooks.files import InputError
from hyperhooks.plan.pipeline import ModuleNames, export, plan_pipeline

ALL_KINDS = profile(group(memory_select_rec=40, memory_select_comm=30, memory_both_comm_select=20))


def plan_of(split, document=ALL_KINDS, **options):
    return plan_pipeline(document, evaluate=split, **{"stages": 2, "micro_batches": 4, **options})


def with_kinds(*chunks):
    runs = [[{"group": "block", "count": 1, "recompute": kind} for kind in chunk.split()] for chunk in chunks]
    return {"chunks": [{"stage": cell % 2, "layers": layers} for cell, layers in enumerate(runs)]}


def test_torchtitan_gets_the_modules_of_each_part():
    written = export(plan_of([1, 3, 4, 0]), "torchtitan", ModuleNames(tail=["norm", "output"]))
    settings = SimpleNamespace()
    exec(written.text, {"parallelism": settings})
    assert vars(settings) == {
        "pipeline_parallel_degree": 2,
        "pipeline_parallel_schedule": "Interleaved1F1B",
        "num_pp_microbatches": 4,
        "pipeline_parallel_module_fqns_per_model_part": [
            ["tok_embeddings", "layers.0"],
            ["layers.1", "layers.2", "layers.3"],
            ["layers.4", "layers.5", "layers.6", "layers.7"],
            ["norm", "output"],
        ],
    }
    assert written.notes == []


def test_megatron_gets_a_layout_that_reads_back():
    flags = shlex.split(export(plan_of([1, 3, 4, 0]), "megatron").text)
    assert flags == [
        "--pipeline-model-parallel-size",
        "2",
        "--pipeline-model-parallel-layout",
        "Et|t*3|t*4|L",
    ]
    assert sizes(plan_of(flags[-1])) == [1, 3, 4, 0]
    assert sizes(plan_of("Et|(t*3|)*2,tL")) == [1, 3, 3, 1]
    everything = export(plan_of({"offset": 0, "recompute": True}), "megatron")
    assert "--recompute-granularity full" in everything.text and not everything.notes


def test_mindformers_gets_offsets_and_nested_counts_that_read_back():
    plan = plan_of(with_kinds("full", "full both slct", "both comm none", "none"))
    written = export(plan, "mindformers")
    config = yaml.safe_load(written.text)
    assert config["model"]["model_config"] == {"offset": [[-1, 1], [1, -1]], "pp_interleave_num": 2}
    assert config["recompute_config"] == {
        "recompute": [[1, 1], [0, 0]],
        "select_recompute": [[1, 3], [1, 0]],
        "select_comm_recompute": [[1, 2], [2, 0]],
    }
    assert plan_of(config).chunks == plan.chunks and written.notes == []


def test_what_mindformers_cannot_hold_is_said_and_errs_towards_less_memory():
    plan = plan_of(with_kinds("slct comm none none", "none none none none"))
    written = export(plan, "mindformers")
    assert "cannot hold the recompute of chunk 0" in written.notes[0]
    assert plan_of(yaml.safe_load(written.text)).peak_memory[0] < plan.peak_memory[0]


def test_split_points_use_measured_names_also_in_a_scaled_profile():
    document = profile(group("dense", 1, modules=["net.h.0"]), group("moe", 1, modules=["net.h.1"]))
    document["layers_description"][-1]["modules"] = ["net.ln", "out"]
    plan = plan_of([1, 2, 3, 0], document, layers={"dense": 2, "moe": 4})
    assert json.loads(export(plan, "torch").text)["split_points"] == ["net.h.1", "net.h.3", "net.ln"]


@pytest.mark.parametrize(
    ("format", "split", "options", "note"),
    [
        ("torchtitan", {"offset": 0, "recompute": [1, 0]}, {}, "cannot hold the plan's recompute (1 of 8"),
        ("megatron", {"offset": 0, "recompute": [1, 0]}, {}, "cannot hold the plan's recompute (1 of 8"),
        ("torch", {"offset": 0, "recompute": [1, 0]}, {}, "cannot hold recompute"),
        ("torch", [4, 0, 2, 2], {}, "empty chunk"),
        ("torch", [4, 4], {"micro_batches": 1}, "at least 2 micro-batches"),
        ("torch", [2] * 4, {"micro_batches": 5}, "unless 2 divides"),
        ("torchtitan", [2] * 4, {"less_memory": True}, "no less-memory schedule"),
        ("megatron", [4, 4], {"schedule": "gpipe"}, "cannot hold the schedule"),
        ("mindformers", [2] * 4, {"dualpipe_v": True}, "cannot hold the schedule"),
    ],
)
def test_a_format_says_what_it_cannot_hold(format, split, options, note):
    [said] = export(plan_of(split, **options), format).notes
    assert note in said


@needs_shared
def test_the_peers_manual_file_has_each_plan_scored():
    plan = plan_pipeline(
        CASES / "demo.json", stages=16, micro_batches=32, evaluate=CASES / "manual_demo.yaml"
    )
    found = [(each.label, each.schedule.interleave, each.status) for each in plan.evaluated]
    assert found == [("manual1", 3, "over_limit"), ("manual2", 1, "over_limit")]
    assert sizes(plan.evaluated[1])[:5] == [7, 7, 7, 7, 5]


def test_a_scaled_profile_numbers_its_layers_from_the_first_measured_one():
    document = profile(group(count=2, modules=["1", "2"]))
    document["layers_description"][0]["modules"] = ["0"]
    modules = json.loads(export(plan_of([2, 2], document, layers=4), "torch").text)["modules"]
    assert modules == [["0", "1", "2"], ["3", "4"]]


def test_a_plan_is_not_scored_with_its_chunks_on_other_stages():
    plan = plan_of([1, 3, 3, 1], schedule="dualpipev")
    assert plan_of(plan.to_json(), schedule="dualpipev").peak_memory == plan.peak_memory
    with pytest.raises(InputError, match=r"chunk 2 is on stage 1.*--schedule"):
        plan_of(plan.to_json())


def test_a_mindformers_file_without_lists_still_gives_its_stages():
    config = {"model": {"model_config": {"offset": 0}}, "parallel_config": {"pipeline_stage": 8}}
    assert sizes(plan_of(config, stages=None)) == [1] * 8
