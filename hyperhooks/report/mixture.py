"""A planned mixture in the terminal."""

from __future__ import annotations

from collections.abc import Iterator
from fractions import Fraction

from hyperhooks.findings import printable
from hyperhooks.plan.mixture.plan import MixturePlan, plain
from hyperhooks.report.table import print_table

_HEADER = ("Task", "Epoch length", "Probability", "Steps", "Epochs")


def _figure(value: Fraction) -> str:
    return f"{plain(round(value, 2)):,}" if value >= 1 else f"{plain(value):.3g}"


def _rows(plan: MixturePlan) -> Iterator[list[str]]:
    for name, task in plan.tasks.items():
        yield [name, *map(_figure, (Fraction(task.epoch_length), task.probability, task.steps, task.epochs))]
        for source in task.sources if len(task.sources) > 1 else ():
            figures = (source.batches, task.probability * source.probability, source.steps, source.epochs)
            yield [f"  {source.name}", *map(_figure, figures)]


def print_mixture(plan: MixturePlan) -> None:
    print_table(_HEADER, _rows(plan), numeric=_HEADER[1:])
    print(f"\n{plan.steps:,} steps in all.")
    print(f"datasets: interleave_datasets(sources, probabilities={plan.interleave_probabilities})")
    print(f"Megatron: --data-path {printable(plan.megatron_data_path)}")
    for finding in plan.findings:
        print(f"\n{finding}")
