"""`hyperhooks plan pipeline`. The flags with underscores are SAPP-PPB's."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from hyperhooks.cli._output import FAULT, FINE, JsonFlag, print_json
from hyperhooks.commas import split_items
from hyperhooks.files import InputError


def command(
    profile: Annotated[Path, typer.Argument(help="A layer profile, or a run made with HYPERHOOKS=profile.")],
    config: Annotated[
        Path | None, typer.Option(help="YAML with `pipeline_config`. Flags override it.")
    ] = None,
    stages: Annotated[
        str | None, typer.Option("-s", "--stage", "--stages", metavar="N", help="Stages.")
    ] = None,
    micro_batches: Annotated[
        str | None, typer.Option("-mb", "--micro_batch", "--micro-batches", metavar="N", help="In one step.")
    ] = None,
    interleave: Annotated[
        str | None,
        typer.Option("-i", "--interleave_degree", "--interleave", metavar="N", help="Chunks a stage."),
    ] = None,
    memory_limit: Annotated[
        float | None,
        typer.Option("-mem", "--max_memory", "--memory-limit", metavar="MB", help="For each stage."),
    ] = None,
    constant_memory: Annotated[
        float | None,
        typer.Option(
            "-mc", "--constant_memory", "--constant-memory", metavar="MB", help="Added to each stage."
        ),
    ] = None,
    time_limit: Annotated[
        float | None,
        typer.Option("-t", "--time_limit", "--time-limit", metavar="SECONDS", help="Default 10."),
    ] = None,
    schedule: Annotated[
        str | None, typer.Option(help="1f1b (default), less-memory, gpipe or dualpipev.")
    ] = None,
    less_memory: Annotated[
        str | None, typer.Option("-lm", "--less_memory", metavar="BOOL", help="As --schedule less-memory.")
    ] = None,
    dualpipe_v: Annotated[
        str | None, typer.Option("-dual", "--dualpipe_v", metavar="BOOL", help="As --schedule dualpipev.")
    ] = None,
    _level: Annotated[
        int | None, typer.Option("-O", "--optimization_level", min=0, max=2, hidden=True)
    ] = None,
    transfer_time: Annotated[float | None, typer.Option(help="From one stage to the next.")] = None,
    layers: Annotated[
        list[str] | None, typer.Option(metavar="[GROUP=]N", help="Plan for this many layers in a body group.")
    ] = None,
    sweep: Annotated[
        bool, typer.Option("--sweep", help="Rank several shapes. -s, -i and -mb then take lists: -s 4,8.")
    ] = False,
    evaluate: Annotated[
        str | None,
        typer.Option(
            "--evaluate",
            "-manual",
            "--manual_config",
            metavar="SPLIT",
            help="Score a file, 8,8,7 or a layout.",
        ),
    ] = None,
    format: Annotated[str | None, typer.Option(help="torchtitan, megatron, mindformers or torch.")] = None,
    head_modules: Annotated[str | None, typer.Option(metavar="A,B", help="Names for --format.")] = None,
    layer_modules: Annotated[str | None, typer.Option(metavar="NAME", help="The layers' container.")] = None,
    tail_modules: Annotated[str | None, typer.Option(metavar="A,B", help="Names for --format.")] = None,
    svg: Annotated[Path | None, typer.Option(help="Draw the schedule and each stage's memory here.")] = None,
    as_json: JsonFlag = False,
) -> int:
    """Choose each stage's layers and their recompute, for the shortest step within a memory limit."""
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the search's products are too small for threads
    from hyperhooks.plan.pipeline import ModuleNames, export, formats, plan_pipeline
    from hyperhooks.report.pipeline import print_export, print_plan

    if format is not None:
        formats.writer(format)  # a misspelt name should not cost a search
    switches: dict[str, Any] = {"less_memory": less_memory, "dualpipe_v": dualpipe_v}
    plan = plan_pipeline(
        profile,
        config,
        stages=_counts(stages, "--stage"),
        micro_batches=_counts(micro_batches, "--micro_batch"),
        interleave=_counts(interleave, "--interleave_degree"),
        schedule=schedule,
        memory_limit=memory_limit,
        constant_memory=constant_memory,
        transfer_time=transfer_time,
        time_limit=time_limit,
        layers=_layer_counts(layers) if layers else None,
        sweep=sweep,
        evaluate=evaluate,
        **switches,
    )
    if svg is not None and plan.chunks:
        from hyperhooks.report.output_files import refuse_to_replace_another_kind
        from hyperhooks.report.pipeline_timeline import timeline_svg

        refuse_to_replace_another_kind(svg, "timeline")
        svg.write_text(timeline_svg(plan), encoding="utf-8")
    names = ModuleNames(_names(head_modules), layer_modules, _names(tail_modules))
    written = export(plan, format, names) if format is not None and plan.chunks else None
    if as_json:
        print_json(plan.to_json() | ({"export": vars(written)} if written else {}))
    elif written:
        print_export(plan, written)
    else:
        print_plan(plan)
    return FINE if plan.fits else FAULT


def _counts(text: str | None, flag: str) -> int | list[int] | None:
    if text is None:
        return None
    try:
        counts = [int(part.removesuffix(".0")) for part in split_items(text) or [text]]
    except ValueError:
        raise InputError(f"{flag}: expected a whole number, but found '{text}'.") from None
    return counts if len(counts) > 1 else counts[0]


def _layer_counts(texts: list[str]) -> int | dict[str, int]:
    pairs = [text.rpartition("=") for text in texts]
    if not all(count.strip().isdecimal() and (name or len(pairs) == 1) for name, _, count in pairs):
        raise InputError(f"--layers: expected one N, or GROUP=N for each group, but found {' '.join(texts)}.")
    counts = {name: int(count) for name, _, count in pairs}
    return counts.get("", counts)


def _names(text: str | None) -> list[str] | None:
    return None if text is None else [name.strip() for name in text.split(",")]
