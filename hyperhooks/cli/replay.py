"""`hyperhooks replay`: the operator that made a NaN, run again as it was and in float64."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from typer import Option

from hyperhooks.cli._output import FINE, JsonFlag, print_json
from hyperhooks.cli.show import DEFAULT_RUN, RunArgument
from hyperhooks.findings import printable

if TYPE_CHECKING:
    from hyperhooks.analysis.replay import Replay

_NUMBERS = ("min", "max", "zeros", "nan", "inf")


def command(
    path: RunArgument = DEFAULT_RUN,
    step: Annotated[int | None, Option(min=0, help="The event of this step. Default: the earliest.")] = None,
    rank: Annotated[int | None, Option(min=0, help="The event of this rank.")] = None,
    as_json: JsonFlag = False,
) -> int:
    """Say whether precision or the mathematics is at fault for a NaN."""
    from hyperhooks.analysis import open_run
    from hyperhooks.analysis.replay import replay

    result = replay(open_run(path), step, rank)
    if as_json:
        print_json(result)
    else:
        _print(result)
    return FINE


def _print(result: Replay) -> None:
    from hyperhooks.analysis.replay import Trial
    from hyperhooks.report.table import print_table

    event, trial = result.event, result.trial or Trial()
    place = [f"step {result.step}", f"rank {result.rank}", event.get("owner_fqn"), event.get("source")]
    what = trial.call or event.get("operator") or "No operator"
    print(printable(f"{what}{' of ' + event['node'] if event.get('node') else ''}: "), end="")
    print(printable(", ".join(filter(None, place))), end="\n\n")
    tensors = [(f"input {name}", stats) for name, stats in trial.inputs.items()]
    tensors += [("result as run", stats) for stats in trial.as_run]
    tensors += [("result in float64", stats) for stats in trial.float64]
    rows = [
        [title, stats.dtype, list(stats.shape), *(_number(getattr(stats, name)) for name in _NUMBERS)]
        for title, stats in tensors
    ]
    if rows:
        print_table(("tensor", "dtype", "shape", *_NUMBERS), rows, _NUMBERS)
        print()
    print(printable(result.explanation))


def _number(value: float | None) -> str:
    return "" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:.4g}"
