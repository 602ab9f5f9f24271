"""The planner's one entry: read the input, then solve, sweep or evaluate."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from hyperhooks.files import InputError, read_document
from hyperhooks.plan.pipeline.budget import Budget
from hyperhooks.plan.pipeline.options import Options, checked, parse_options
from hyperhooks.plan.pipeline.problem import Problem, cuts_of
from hyperhooks.plan.pipeline.profile import Profile, parse_profile, scaled
from hyperhooks.plan.pipeline.recompute import Menus
from hyperhooks.plan.pipeline.result import Baseline, Plan, Status
from hyperhooks.plan.pipeline.schedules import DUALPIPE_V, Schedule
from hyperhooks.plan.pipeline.simulator import Simulator
from hyperhooks.plan.pipeline.splits import GivenSplit, read_splits
from hyperhooks.plan.pipeline.sweep import ranked, sweep_shapes

Source = str | os.PathLike[str] | Mapping[str, Any]
Counts = int | Sequence[int] | None

# The work that a second of the time limit buys. The rest is room for a slow or busy machine, on which the
# search then still ends by its work and so gives the same plan.
WORK_PER_SECOND = 0.24
DEFAULT_WORK = 10 * WORK_PER_SECOND
SEARCH_SHARE = 0.75  # of the time limit; starting up and reporting take the rest


def plan_pipeline(
    profile: Source,
    config: Source | None = None,
    *,
    stages: Counts = None,
    micro_batches: Counts = None,
    interleave: Counts = None,
    schedule: str | None = None,
    less_memory: bool | None = None,
    dualpipe_v: bool | None = None,
    memory_limit: float | None = None,
    constant_memory: float | None = None,
    transfer_time: float | None = None,
    use_backward_time: bool | None = None,
    time_limit: float | None = None,
    layers: int | Mapping[str, int] | None = None,
    sweep: bool = False,
    evaluate: Source | Sequence[int] | None = None,
) -> Plan:
    """The split of a profile's layers with the shortest step within the memory limit.

    `profile` and `config` are files or their content, and keyword arguments override the config.
    `layers` scales body groups. With `sweep`, the best of several shapes is returned, and all are ranked in
    its `sweep`; the three counts may then be lists. With `evaluate`, the given split is scored instead.
    Raises `InputError` for bad input. Where no split fits, the plan's status says so.
    """
    start = time.monotonic()
    axes = {"stages": stages, "interleave": interleave, "micro_batches": micro_batches}
    lists = {name: list(counts) for name, counts in axes.items() if isinstance(counts, (list, tuple, range))}
    if sweep and evaluate is not None:
        raise InputError("Choose one of sweep and evaluate.")
    for name, counts in lists.items():
        if not sweep or not counts or any(type(count) is not int or count < 1 for count in counts):
            raise InputError(f"{name}: a list needs --sweep, and whole numbers from 1 up. Found {counts}.")
    overrides = {
        **axes,
        **{name: counts[0] for name, counts in lists.items()},
        "schedule": schedule,
        "less_memory": less_memory,
        "dualpipe_v": dualpipe_v,
        "memory_limit": memory_limit,
        "constant_memory": constant_memory,
        "transfer_time": transfer_time,
        "use_backward_time": use_backward_time,
        "time_limit": time_limit,
    }
    settings, settings_source = (None, "options") if config is None else _load(config, "config")
    options = parse_options(settings, settings_source, overrides)
    model = parse_profile(*_load_profile(profile), options.use_backward_time)
    model = model if layers is None else scaled(model, layers)
    if options.num_layer not in (None, model.layers):
        raise InputError(
            f"{settings_source}: num_layer is {options.num_layer}, but the profile's BODY groups have "
            f"{model.layers} layers. Correct it, or scale the profile with --layers."
        )
    if evaluate is not None:
        return _evaluate(model, options, evaluate, stated_stages=config is not None or stages is not None)
    if math.isinf(options.memory_limit):
        raise InputError(
            f"{settings_source}: memory_limit: give the MB a stage may use, above 0, or pass -mem."
        )
    work = max(options.time_limit * WORK_PER_SECOND, DEFAULT_WORK)
    deadline = start + options.time_limit * SEARCH_SHARE
    if sweep:
        return _sweep(model, options, lists, work, deadline)
    return _solve(
        _problem(model, options, options.schedule), options, Budget(work, deadline - time.monotonic())
    )


def _load(source: Source, name: str) -> tuple[Any, str]:
    if isinstance(source, (str, os.PathLike)):
        data = read_document(source)
        return {} if data is None else data, str(source)
    return source, name


def _load_profile(profile: Source) -> tuple[Any, str]:
    if not isinstance(profile, (str, os.PathLike)) or not os.path.isdir(profile):
        return _load(profile, "profile")
    from hyperhooks.store import load

    run = load(profile)
    measured = run.note("profile")
    if measured is None:
        raise InputError(f"{run.path}: this run has no layer profile. Measure one with HYPERHOOKS=profile.")
    return measured, str(run.path)


def _problem(profile: Profile, options: Options, schedule: Schedule) -> Problem:
    simulator = Simulator(checked(schedule), options.transfer_time)
    return Problem(profile, simulator, options.memory_limit, options.constant_memory)


def _baseline(problem: Problem) -> Baseline:
    split = Menus(problem, Budget(0, 0)).fitted(cuts_of(problem.even_sizes()))
    return Baseline(problem.step_time(split), problem.peak_memory(split), problem.fits(split))


def _notes(problem: Problem, options: Options) -> tuple[str, ...]:
    """On the input, and on memory that the profile knows of and the cost model leaves out."""
    notes = [*options.notes, *problem.profile.notes]
    stage = problem.schedule.stage_of(problem.schedule.cells - 1)
    held = int(problem.simulator.in_flight[stage][:, -1].max())
    saved = sum(group.kinds["none"].activation for group in problem.profile.tails)
    if held > 1 and saved:
        notes.append(
            f"The tail saves {saved:,.0f} MB a micro-batch, and stage {stage} holds {held} at once. Only its "
            f"memory_parameter is counted, so leave {(held - 1) * saved:,.0f} MB more there."
        )
    return tuple(notes)


def _solve(problem: Problem, options: Options, budget: Budget) -> Plan:
    from hyperhooks.plan.pipeline.program import GAP
    from hyperhooks.plan.pipeline.solver import solve

    even, notes = _baseline(problem), _notes(problem, options)
    outcome = solve(problem, budget)
    status: Status
    if outcome.fits:
        step_time = problem.step_time(outcome.split)
        proven = step_time * (1 - GAP) <= outcome.bound
        status = "time_limit" if budget.was_cut else "optimal" if proven else "feasible"
        return Plan(status, problem, outcome.split, even, step_time if proven else outcome.bound, notes=notes)
    peak = max(problem.peak_memory(outcome.split))
    smallest = peak * (1 - GAP) <= outcome.bound
    if not smallest:
        notes += (f"A lower limit may do too, though none below {math.floor(outcome.bound):,} MB.",)
    proven = smallest or outcome.bound > problem.limit
    status = "time_limit" if budget.was_cut and not proven else "infeasible" if proven else "not_found"
    return Plan(status, problem, None, even, smallest_limit=peak, notes=notes)


def _sweep(
    profile: Profile, options: Options, lists: Mapping[str, list[int]], work: float, deadline: float
) -> Plan:
    """A short search for each shape, then a longer one for the best."""
    shapes, left_out, untried = sweep_shapes(options.schedule, lists, profile.layers), [], 0
    plans: list[Plan] = []
    for shape in shapes:
        budget = Budget(work * 2 / 3 / len(shapes), deadline - time.monotonic())
        if plans and not budget.in_time():
            untried += 1
            continue
        try:
            plans.append(_solve(_problem(profile, options, shape), options, budget))
        except InputError as error:
            left_out.append(str(error))
    if not plans:
        raise InputError(left_out[0])
    leader, budget = ranked(plans)[0], Budget(work / 2, deadline - time.monotonic())
    if leader.status != "optimal" and budget.in_time():
        plans[plans.index(leader)] = ranked([_solve(leader.problem, options, budget), leader])[0]
    best, *_ = ranking = ranked(plans)
    left_out += [f"{untried} shapes for which no time was left. Raise --time_limit."] * bool(untried)
    was_cut = budget.was_cut or untried or any(plan.status == "time_limit" for plan in plans)
    notes = (*best.notes, *(f"Left out: {why}" for why in left_out))
    return replace(best, status="time_limit" if was_cut else best.status, sweep=ranking, notes=notes)


def _evaluate(profile: Profile, options: Options, given: Any, stated_stages: bool) -> Plan:
    plans = []
    for split in read_splits(given, profile.layers, options.schedule.stages):
        problem = _problem(profile, options, _schedule_for(split, options.schedule, stated_stages))
        array = split.as_array(profile)
        status: Status = "evaluated" if problem.fits(array) else "over_limit"
        plans.append(
            Plan(
                status, problem, array, _baseline(problem), label=split.label, notes=_notes(problem, options)
            )
        )
    return replace(ranked(plans)[0], evaluated=tuple(plans) if len(plans) > 1 else ())


def _schedule_for(split: GivenSplit, asked: Schedule, stated_stages: bool) -> Schedule:
    """The split sets the number of chunks, and the number of stages too where the options do not."""
    cells = len(split.cells)
    stages = asked.stages if stated_stages else split.stages or cells // asked.interleave
    if not cells or not stages or cells % stages or split.stages not in (None, stages):
        shape = f"{cells} chunks" + (f" on {split.stages} stages" if split.stages else "")
        raise InputError(f"{split.place}: it has {shape}, which does not go with {stages} stages.")
    if asked.name == DUALPIPE_V and cells != 2 * stages:
        raise InputError(
            f"{split.place}: it has {cells} chunks, but DualPipeV has 2 on each of {stages} stages."
        )
    schedule = replace(asked, stages=stages, interleave=cells // stages)
    for cell, stage in enumerate(split.stage_of):
        if stage != schedule.stage_of(cell):
            raise InputError(
                f"{split.place}: chunk {cell} is on stage {stage}, but {schedule.title} runs it on stage "
                f"{schedule.stage_of(cell)}. List the chunks in model order, and give the plan's --schedule."
            )
    return schedule
