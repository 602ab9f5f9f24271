"""A plan in the words of the trainers that run it, with a note for all that a format cannot hold."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

from hyperhooks.files import InputError, suggestion
from hyperhooks.plan.pipeline.profile import Group
from hyperhooks.plan.pipeline.result import Chunk, Plan
from hyperhooks.plan.pipeline.schedules import DUALPIPE_V, GPIPE, LESS_MEMORY, ONE_F_ONE_B, Schedule
from hyperhooks.plan.pipeline.splits import RECOMPUTE_KEYS, layer_kind


@dataclass(frozen=True)
class Export:
    text: str
    notes: list[str]
    """Where running `text` differs from the plan, so that its step time and memory may not hold."""


@dataclass(frozen=True)
class ModuleNames:
    """Those that are not given come from a measured profile, or else are torchtitan's."""

    head: Sequence[str] | None = None
    layers: str | None = None
    """The container of the body's layers: `layers` for `layers.0`, `layers.1` and so on."""
    tail: Sequence[str] | None = None


def export(plan: Plan, format: str, names: ModuleNames | None = None) -> Export:
    write = writer(format)
    if not plan.chunks:
        raise InputError("There is no plan to write: no split fits the memory limit.")
    return write(plan, names or ModuleNames())


def writer(format: str) -> Callable[[Plan, ModuleNames], Export]:
    writers = {"torchtitan": _torchtitan, "megatron": _megatron, "mindformers": _mindformers, "torch": _torch}
    if format.lower() not in writers:
        raise InputError(f"format: there is none called '{format}'. {suggestion(format, writers)}")
    return writers[format.lower()]


def _kinds(chunk: Chunk) -> list[str]:
    return [layers.recompute for layers in chunk.layers for _ in range(layers.count)]


def _layer_names(plan: Plan, names: ModuleNames) -> list[list[str]]:
    """For each chunk, the modules of its body layers."""
    body = plan.problem.profile.body
    if names.layers is None and all(len(group.modules) == group.count for group in body):
        flat = [module for group in body for module in group.modules]
    else:
        flat = _numbered(body, names.layers)
    modules = iter(flat)
    return [list(islice(modules, chunk.size)) for chunk in plan.chunks]


def _numbered(body: Sequence[Group], container: str | None) -> list[str]:
    """Groups in one container are numbered on from each other, which also serves a scaled profile."""
    flat, used = [], dict[str, int]()
    for group in body:
        measured = (
            re.fullmatch(r"(.*\.|)(\d+)", group.modules[0]) if group.modules and not container else None
        )
        prefix = measured[1] if measured else f"{container or 'layers'}."
        start = used.get(prefix, int(measured[2]) if measured else 0)
        flat += [f"{prefix}{index}" for index in range(start, start + group.count)]
        used[prefix] = start + group.count
    return flat


def _modules(plan: Plan, names: ModuleNames) -> list[list[str]]:
    """For each chunk, all its modules."""
    profile, parts = plan.problem.profile, _layer_names(plan, names)
    head, tail = (
        [name for group in ends for name in group.modules] for ends in (profile.heads, profile.tails)
    )
    measured = any(group.modules for group in profile.body)
    parts[0][:0] = names.head or (head if measured else ["tok_embeddings"])
    parts[-1] += names.tail or (tail if measured else ["norm", "lm_head"])
    return parts


def _torch_schedule(schedule: Schedule) -> tuple[str, list[str]]:
    """Its name in torch.distributed.pipelining, and where that one differs."""
    stages, batches, looped = schedule.stages, schedule.micro_batches, schedule.interleave > 1
    if schedule.name == DUALPIPE_V:
        few = batches < schedule.cells
        return "DualPipeV", [f"torch's DualPipeV needs at least {schedule.cells} micro-batches."] * few
    if schedule.name == GPIPE:
        return "LoopedBFS" if looped else "GPipe", []
    if not looped:
        few = batches < stages
        return "1F1B", [f"torch's 1F1B needs at least {stages} micro-batches. Its GPipe takes fewer."] * few
    notes = []
    if schedule.name == LESS_MEMORY:
        notes.append("torch has no less-memory schedule: its interleaved 1F1B holds more activations.")
    if batches % stages:
        notes.append(
            f"torch orders the work otherwise, or refuses, unless {stages} divides the micro-batches."
        )
    return "Interleaved1F1B", notes


def _lost_recompute(plan: Plan, why: str) -> list[str]:
    kinds = [kind for chunk in plan.chunks for kind in _kinds(chunk)]
    recomputed = len(kinds) - kinds.count("none")
    note = f"This format cannot hold the plan's recompute ({recomputed} of {len(kinds)} layers): {why}"
    return [note] if recomputed else []


def _torchtitan(plan: Plan, names: ModuleNames) -> Export:
    name, notes = _torch_schedule(plan.schedule)
    notes += _lost_recompute(plan, "torchtitan sets activation checkpointing for the whole model.")
    parts = "".join(f"    {json.dumps(part, ensure_ascii=False)},\n" for part in _modules(plan, names))
    lines = [
        f"parallelism.pipeline_parallel_degree = {plan.schedule.stages}",
        f'parallelism.pipeline_parallel_schedule = "{name}"',
        f"parallelism.num_pp_microbatches = {plan.schedule.micro_batches}",
        f"parallelism.pipeline_parallel_module_fqns_per_model_part = [\n{parts}]",
    ]
    return Export("\n".join(lines), notes)


def _torch(plan: Plan, names: ModuleNames) -> Export:
    name, notes = _torch_schedule(plan.schedule)
    modules, layers = _modules(plan, names), _layer_names(plan, names)
    if not all(modules[1:]):
        notes.append("Split points cannot hold an empty chunk. Build the stages from `modules` instead.")
    recompute = {
        module: kind
        for chunk, own in zip(plan.chunks, layers, strict=True)
        for module, kind in zip(own, _kinds(chunk), strict=True)
        if kind != "none"
    }
    if recompute:
        notes.append("Split points cannot hold recompute. Wrap the modules under `recompute` yourself.")
    fields = {
        "schedule": f"Schedule{name}",
        "micro_batches": plan.schedule.micro_batches,
        "split_points": [part[0] for part in modules[1:] if part],
        "ranks": [chunk.stage for chunk in plan.chunks],
        "modules": modules,
        "recompute": recompute,
    }
    lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in fields.items()]
    return Export("{\n" + ",\n".join(lines) + "\n}", notes)


def _megatron(plan: Plan, names: ModuleNames) -> Export:
    schedule, notes = plan.schedule, []
    cells = ["t" * chunk.size if chunk.size < 3 else f"t*{chunk.size}" for chunk in plan.chunks]
    flags = f"--pipeline-model-parallel-size {schedule.stages}"
    flags += f' --pipeline-model-parallel-layout "E{"|".join(cells)}L"'
    if {kind for chunk in plan.chunks for kind in _kinds(chunk)} == {"full"}:
        flags += " --recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
    else:
        notes += _lost_recompute(plan, "Megatron takes one recompute setting for all chunks.")
    if schedule.name != ONE_F_ONE_B and (schedule.name != LESS_MEMORY or schedule.interleave > 1):
        notes.append(f"This format cannot hold the schedule: Megatron runs 1F1B, not {schedule.title}.")
    elif schedule.interleave > 1 and schedule.micro_batches % schedule.stages:
        notes.append(f"Megatron refuses to interleave unless {schedule.stages} divides the micro-batches.")
    if len(plan.problem.profile.body) > 1:
        notes.append("The layout cannot tell body groups apart: it writes every layer as a decoder layer.")
    return Export(flags, notes)


def _mindformers(plan: Plan, names: ModuleNames) -> Export:
    import yaml

    schedule, chunks, notes = plan.schedule, plan.chunks, []

    def matrix(values: Sequence[int]) -> list:
        rows = [list(values[at : at + schedule.stages]) for at in range(0, len(values), schedule.stages)]
        return rows if schedule.interleave > 1 else rows[0]

    kinds = [_kinds(chunk) for chunk in chunks]
    counts = [_covering_counts(own) for own in kinds]
    inexact = [
        c for c, own in enumerate(kinds) if own != [layer_kind(i, *counts[c]) for i in range(len(own))]
    ]
    if inexact:
        notes.append(
            f"This format cannot hold the recompute of chunk {', '.join(map(str, inexact))}: each count "
            "covers a chunk's first layers. As written, more is recomputed than planned, which is slower."
        )
    scheduler = "gpipe" if schedule.name == GPIPE else "1f1b"
    if schedule.name in (LESS_MEMORY, DUALPIPE_V):
        notes.append(f"This format cannot hold the schedule: it asks for 1F1B, not {schedule.title}.")
    base = plan.problem.profile.layers // schedule.cells
    config = {
        "model": {
            "model_config": {
                "offset": matrix([chunk.size - base for chunk in chunks]),
                "pp_interleave_num": schedule.interleave,
            }
        },
        "parallel_config": {"pipeline_stage": schedule.stages, "micro_batch_num": schedule.micro_batches},
        "parallel": {
            "pipeline_config": {
                "pipeline_interleave": schedule.interleave > 1,
                "pipeline_scheduler": scheduler,
            }
        },
        "recompute_config": dict(zip(RECOMPUTE_KEYS, map(matrix, zip(*counts, strict=True)), strict=True)),
    }
    return Export(
        yaml.safe_dump(config, default_flow_style=None, sort_keys=False, width=4000).rstrip(), notes
    )


def _covering_counts(kinds: Sequence[str]) -> tuple[int, ...]:
    """The smallest counts under which every layer recomputes at least what the plan has it recompute."""
    covered = ({"full"}, {"full", "both", "slct"}, {"full", "both", "comm"})
    return tuple(
        max((at + 1 for at, kind in enumerate(kinds) if kind in wanted), default=0) for wanted in covered
    )
