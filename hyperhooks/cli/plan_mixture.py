from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from hyperhooks.cli._output import FAULT, FINE, JsonFlag, print_json


def command(
    file: Annotated[Path, Argument(help="A mixture in YAML, JSON or TOML, or a DeePMD-kit input.json.")],
    steps: Annotated[int | None, Option(help="The length of the run. Not with epochs.")] = None,
    batch_size: Annotated[int | None, Option(help="For tasks sized in samples or tokens.")] = None,
    temperature: Annotated[float | None, Option(help="Above 1 flattens the weights.")] = None,
    max_epochs: Annotated[float | None, Option(help="A cap on any task's epochs.")] = None,
    weight_by: Annotated[str | None, Option(help="Without weights or epochs: size or sources.")] = None,
    warn_epochs: Annotated[float | None, Option(help="Warn of more repeats than this (10).")] = None,
    as_json: JsonFlag = False,
) -> int:
    """Work out each task's probability, steps and epochs. Options replace the file's keys."""
    from hyperhooks.plan.mixture import plan_mixture
    from hyperhooks.report.mixture import print_mixture

    plan = plan_mixture(
        file,
        steps=steps,
        batch_size=batch_size,
        temperature=temperature,
        max_epochs=max_epochs,
        weight_by=weight_by,
        warn_epochs=warn_epochs,
    )
    if as_json:
        print_json(plan)
    else:
        print_mixture(plan)
    return FINE if plan.ok else FAULT
