"""Profiles for the pipeline planner's tests, and the independent scorer from the shared data."""

import functools
import json
import runpy

from support import SHARED

CASES = SHARED / "pipeline"
MEMORY_KEYS = ["memory_select_rec", "memory_select_comm", "memory_both_comm_select", "memory_recompute"]


def group(name="block", count=8, **keys):
    costs = {"time": 10, "memory_parameter": 100, "memory_activation": 50, "memory_recompute": 5}
    return {"name": name, "type": "BODY", "nb_layer": count, **costs, **keys}


def profile(*body, head=1, tail=25):
    def end(kind, time):
        return {"name": kind.lower(), "type": kind, "nb_layer": 1, "time": time, "memory_parameter": 150}

    return {"layers_description": [end("HEAD", head), *(body or [group()]), end("TAIL", tail)]}


def random_profile(random, counts, extra_kinds):
    body = []
    for index, count in enumerate(counts):
        activation = random.randint(20, 90)
        kinds = {key: random.randint(1, activation) for key in random.sample(MEMORY_KEYS, extra_kinds)}
        costs = {"time": random.randint(10, 90) / 10, "memory_parameter": random.randint(10, 90)}
        keys = {"memory_activation": activation, "memory_recompute": None, **costs, **kinds}
        body.append(group(f"group{index}", count, **keys))
    return profile(*body, head=random.randint(0, 5), tail=random.randint(1, 15))


def sizes(plan):
    return [chunk.size for chunk in plan.chunks]


@functools.cache
def scorer():
    return runpy.run_path(str(CASES / "evaluate_plan.py"))["evaluate"]


def shared_cases():
    return {case["id"]: case for case in json.loads((CASES / "reference_results.json").read_text())["cases"]}


def scored(document, options, chunks):
    """What the independent scorer says of a plan's JSON `chunks`."""
    stages, grids = options["stages"], {}
    for cell, chunk in enumerate(chunks):
        for run in chunk["layers"]:
            empty = [[0] * stages for _ in range(len(chunks) // stages)]
            grid = grids.setdefault(run["group"], {}).setdefault(run["recompute"].upper(), empty)
            grid[cell // stages][chunk["stage"]] += run["count"]
    return scorer()(document, options, grids)
