"""Which rows and columns of a table a reader wants."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

Numbers = int | Iterable[int] | None
Names = str | Iterable[str] | None


@dataclass(frozen=True)
class Query:
    """None stands for all."""

    table: str
    columns: Sequence[str] | None = None
    steps: Sequence[int] | None = None
    """Sorted."""
    kinds: Sequence[str] | None = None

    @classmethod
    def of_stats(cls, steps: Numbers = None, kinds: Names = None, columns: Names = None) -> Query:
        return cls("stats", _listed(columns), sorted_numbers(steps), _listed(kinds))

    def wants_steps(self, first: int, last: int) -> bool:
        """Whether it wants any step from `first` to `last`."""
        if self.steps is None:
            return True
        place = bisect_left(self.steps, first)
        return place < len(self.steps) and self.steps[place] <= last


def sorted_numbers(numbers: Numbers) -> Sequence[int] | None:
    if numbers is None or (isinstance(numbers, range) and numbers.step > 0):
        return numbers
    return sorted(set(numbers)) if isinstance(numbers, Iterable) else [numbers]


def _listed(names: Names) -> list[str] | None:
    return None if names is None else [names] if isinstance(names, str) else list(names)
