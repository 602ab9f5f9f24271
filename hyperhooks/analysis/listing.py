"""Chooses and sorts a run's statistics, holding little more than one step and the result in memory."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import translate

import pyarrow as pa
import pyarrow.compute as pc

from hyperhooks.analysis.groups import distinct_texts, text_codes
from hyperhooks.analysis.merge import STATE_KINDS, STATISTICS, merge
from hyperhooks.analysis.progress import spans
from hyperhooks.files import InputError, suggestion
from hyperhooks.store import Run
from hyperhooks.store.schema import STATS, plain, strings

_KINDS = ("input", "output", "grad_output", *STATE_KINDS)
_COLUMNS = [name for name in STATS.names if name not in ("sketch", "padding", "unpadded", "random")]


class Listing:
    """The arguments are as a user types them; a bad one raises InputError."""

    def __init__(
        self,
        run: Run,
        patterns: Sequence[str],
        steps: str | None,
        ranks: str | None,
        kinds: Sequence[str] | None,
        merged: bool,
        sort: str | None,
        reverse: bool,
    ) -> None:
        self._run, self._patterns, self._merged = run, patterns, merged
        self.header = [*_COLUMNS, "ranks", "merged"] if merged else _COLUMNS
        self.sort = sort and _one_of("--sort", sort, [name for name in self.header if name != "shape"])
        if reverse and not sort:
            raise InputError("--reverse needs --sort.")
        self._descending = (self.sort in (*STATISTICS, "numel")) != reverse
        self._kinds = self._parse_kinds(kinds) if kinds else None
        self._ranks = _within("--rank", ranks, run.recorded_ranks)
        self.steps = _within("--step", steps, run.stat_steps(self._ranks))

    def tables(self) -> Iterator[pa.Table]:
        """The chosen rows of each of `steps`."""
        for _, table in self._run.iter_stats(self.steps, self._ranks, self._kinds, _COLUMNS):
            table = _named(table, self._patterns)
            yield merge(table) if self._merged else table

    def arrange(self, tables: Iterable[pa.Table], limit: int | None) -> Iterator[pa.Table]:
        """The first `limit` rows, in the chosen order."""
        if self.sort:
            tables = self._sorted(filter(len, tables), limit)
        for table in tables:
            yield table.slice(0, limit)
            if limit is not None and (limit := limit - len(table)) <= 0:
                return

    def why_empty(self) -> str:
        if steps := self._run.stat_steps():
            more = ", ..." if spans(steps)[10:] else ""
            return (
                "No tensor matches. --name is a glob over the whole name, as in '*mlp*'. "
                f"The run has statistics at steps {', '.join(spans(steps)[:10])}{more}."
            )
        return "This run has no statistics. HYPERHOOKS=stats records them on every step."

    def _sorted(self, tables: Iterable[pa.Table], limit: int | None) -> list[pa.Table]:
        def best(table: pa.Table) -> pa.Table:
            order = [(self.sort, "descending" if self._descending else "ascending")]
            return table.take(pc.sort_indices(plain(table.select([self.sort])), order)[:limit])

        kept: list[pa.Table] = []
        for table in tables:
            # As plain text, since a dictionary would carry the texts of all the rows that were dropped.
            kept = [*kept, table] if limit is None else [best(pa.concat_tables([*kept, plain(best(table))]))]
        return [best(pa.concat_tables(kept))] if kept else []

    def _parse_kinds(self, texts: Sequence[str]) -> list[str]:
        kinds = [kind.strip() for text in texts for kind in text.split(",")]
        known = dict.fromkeys(_KINDS)
        if not known.keys() >= set(kinds):  # users' own hooks may record other kinds
            for _, table in self._run.iter_stats(ranks=self._run.recorded_ranks[:8], columns=["kind"]):
                known |= dict.fromkeys(distinct_texts(table["kind"]))
        return [_one_of("--kind", kind, list(known)) for kind in kinds]


def _one_of(option: str, word: str, known: list[str]) -> str:
    for spelling in (word, word.lower()):
        if spelling in known:
            return spelling
    raise InputError(f"{option}: '{word}' is not known. {suggestion(word, known)}")


def _within(option: str, text: str | None, available: list[int]) -> list[int]:
    if text is None:
        return available
    from hyperhooks.config import Ranges

    try:
        ranges = Ranges.parse(text)
    except ValueError as error:
        raise InputError(f"{option}: {error}") from None
    return [number for number in available if number in ranges]


def _named(table: pa.Table, patterns: Sequence[str]) -> pa.Table:
    if not patterns:
        return table
    matches = re.compile("|".join(map(translate, patterns))).match
    names = [name for name in text_codes(table["name"])[1].to_pylist() if name in patterns or matches(name)]
    return table.filter(pc.is_in(table["name"], strings(names)))
