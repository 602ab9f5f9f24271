"""From a mixture file to each task's probability, steps and epochs."""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Mapping
from fractions import Fraction
from pathlib import Path
from typing import Any

from hyperhooks.files import InputError, read_document
from hyperhooks.findings import Code, Finding, Severity
from hyperhooks.plan.mixture import deepmd
from hyperhooks.plan.mixture.plan import MixturePlan, SourcePlan, TaskPlan, plain
from hyperhooks.plan.mixture.spec import Mixture, Task
from hyperhooks.validation import validate

MAX_STEPS = 2**63 - 1

REPEATED = Code("source-repeated", Severity.WARNING, "a model learns often repeated data by heart.")
UNFINISHED = Code("source-unfinished", Severity.WARNING, "the model never sees the rest of that data.")
CAPPED = Code("mixture-capped", Severity.INFO)
INFEASIBLE = Code("mixture-infeasible", Severity.ERROR, "no mixture fills the run and keeps to the caps.")

PerTask = dict[str, Fraction]


def plan_mixture(mixture: str | os.PathLike[str] | Mapping[str, Any], **overrides: Any) -> MixturePlan:
    """Plan a mixture file, a DeePMD-kit input file, or the same data as a mapping.

    `overrides` replace keys at the top of the file, such as `steps` or `temperature`.
    """
    if isinstance(mixture, Mapping):
        source, folder, data = "mixture", Path(), dict(mixture)
    else:
        source = os.path.expanduser(mixture)  # a config file names it, so no shell has done that
        folder, data = Path(source).parent, read_document(source)
    if deepmd.is_input(data):
        data = deepmd.as_mixture(data, folder, source)
    if isinstance(data, dict):
        given = {key: value for key, value in overrides.items() if value is not None}
        data = {key: value for key, value in data.items() if str(key).lower() not in given} | given
    spec = validate(Mixture, data, source)
    wanted = _wanted_steps(spec)
    if sum(wanted.values()) > MAX_STEPS:
        raise InputError(f"{source}: the plan is over the limit of {MAX_STEPS:,} steps. Check the weights.")
    return _plan(spec, wanted)


def _plan(spec: Mixture, wanted: PerTask) -> MixturePlan:
    steps = _within_caps(spec, wanted)
    total = sum(steps.values())
    tasks = {
        name: _task_plan(name, task, steps[name], steps[name] / total) for name, task in spec.tasks.items()
    }
    findings = list(_cap_findings(spec, wanted, tasks))
    for name, task in tasks.items():
        findings += _source_findings(name, task, spec.warn_epochs)
    return MixturePlan(math.ceil(total), tasks, tuple(findings))


def _normalised(weights: list[Fraction]) -> list[Fraction]:
    total = sum(weights)
    return [weight / total for weight in weights]


def _draws_to_finish(sizes: list[Fraction], probabilities: list[Fraction]) -> Fraction:
    return max(size / share for size, share in zip(sizes, probabilities, strict=True) if share)


def _exact_length(task: Task) -> Fraction:
    return _draws_to_finish(task.sizes, _normalised(task.source_weights or task.sizes))


def _epoch_length(task: Task) -> int:
    return math.ceil(_exact_length(task))


def _weight(task: Task, weight_by: str) -> Fraction:
    if task.weight is not None:
        return task.weight
    return Fraction(len(task.sizes) if weight_by == "sources" else sum(task.sizes))


def _wanted_steps(spec: Mixture) -> PerTask:
    """Each task's steps, before any cap."""
    tasks = spec.tasks.values()
    if by_epochs := {
        name: task.epochs * _epoch_length(task) for name, task in spec.tasks.items() if task.epochs
    }:
        return by_epochs
    weights = [_weight(task, spec.weight_by) for task in tasks]
    tempered = spec.temperature is not None and spec.temperature != 1
    if spec.temperature and tempered:
        largest, power = max(weights), plain(1 / spec.temperature)
        weights = [Fraction(float(weight / largest) ** power) for weight in weights]
    probabilities = _normalised(weights)
    one_epoch = _draws_to_finish([_exact_length(task) for task in tasks], probabilities)
    if tempered:  # a root is not exact, and its last bit must not add a step
        one_epoch *= 1 - Fraction(1, 10**14)
    total = spec.steps or math.ceil(one_epoch)
    return {name: total * share for name, share in zip(spec.tasks, probabilities, strict=True)}


def _within_caps(spec: Mixture, wanted: PerTask) -> PerTask:
    """Hold tasks to their caps. With weights, the others share what is freed, in proportion."""
    caps = {
        name: task.max_epochs * _epoch_length(task) for name, task in spec.tasks.items() if task.max_epochs
    }
    if any(task.epochs for task in spec.tasks.values()):
        return {name: min(steps, caps.get(name, steps)) for name, steps in wanted.items()}
    held: PerTask = {}
    steps_left = weight_left = sum(wanted.values())
    for name in sorted(filter(wanted.get, caps), key=lambda name: caps[name] / wanted[name]):
        if wanted[name] * steps_left > caps[name] * weight_left:
            held[name] = caps[name]
            steps_left -= caps[name]
            weight_left -= wanted[name]
    scale = Fraction(steps_left) / weight_left if weight_left else 0
    return {name: held.get(name, steps * scale) for name, steps in wanted.items()}


def _task_plan(name: str, task: Task, steps: Fraction, probability: Fraction) -> TaskPlan:
    sizes = task.sizes
    names = task.paths or ([name] if len(sizes) == 1 else [f"{name}.{index}" for index in range(len(sizes))])
    shares = _normalised(task.source_weights or sizes)
    sources = map(SourcePlan, names, sizes, shares, [steps * share for share in shares])
    return TaskPlan(probability, steps, _epoch_length(task), tuple(sources))


def _cap_findings(spec: Mixture, wanted: PerTask, tasks: dict[str, TaskPlan]) -> Iterator[Finding]:
    room = sum(task.steps for task in tasks.values())
    if spec.steps and room < spec.steps:
        yield INFEASIBLE.finding(
            f"The caps leave room for {math.floor(room):,} steps, but the run has {spec.steps:,}.",
            facts={"steps": spec.steps, "room": math.floor(room)},
            remediation="raise max_epochs, lower steps, or add data.",
            related_config=("max_epochs", "steps"),
        )
        return
    for name, task in tasks.items():
        if task.steps < wanted[name]:
            uncapped = plain(wanted[name] / task.epoch_length)
            yield CAPPED.finding(
                f"{name} is held to {plain(task.epochs):g} epochs. Uncapped, it gets {uncapped:.4g}.",
                owner_fqn=name,
                facts={"epochs": plain(task.epochs), "uncapped_epochs": uncapped},
                related_config=("max_epochs",),
            )


def _is_unfinished(source: SourcePlan) -> bool:
    """Less than a batch left over is rounding."""
    return not source.steps or source.batches - source.steps >= 1


def _source_findings(name: str, task: TaskPlan, many: Fraction) -> Iterator[Finding]:
    def finding(code: Code, sources: list[SourcePlan], what: str, fix: str) -> Finding:
        others = f" The same goes for {len(sources) - 1:,} more of the task's sources." if sources[1:] else ""
        facts = {"epochs": {source.name: plain(source.epochs) for source in sources}}
        return code.finding(
            f"{sources[0].name} {what}.{others}", owner_fqn=name, facts=facts, remediation=fix
        )

    by_epochs = sorted(
        (source for source in task.sources if source.batches), key=lambda source: source.epochs
    )
    if repeated := [source for source in reversed(by_epochs) if source.epochs > many]:
        what = f"is repeated {plain(round(repeated[0].epochs, 2)):,} times"
        yield finding(
            REPEATED, repeated, what, "lower its weight or set max_epochs. If meant, raise warn_epochs."
        )
    if unfinished := [source for source in by_epochs if _is_unfinished(source)]:
        seen = math.floor(unfinished[0].epochs * 1000) / 10
        what = f"is never finished: the run draws {seen:g}% of it"
        yield finding(UNFINISHED, unfinished, what, "raise its weight or its epochs, or run longer.")
