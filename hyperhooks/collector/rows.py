"""Holds a step's rows, and brings those measured on a device across in one transfer."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, count
from typing import TYPE_CHECKING, Any

from hyperhooks.records import ROW_WIDTH, Cells, Row, RowKey, Unpadded, column

if TYPE_CHECKING:
    from hyperhooks.collector.batches import Batches

_MOST_HELD = 20_000
_MOST_IN_FLIGHT = 8
_KIND, _PACKED, _UNPADDED = map(column, ("kind", "packed", "unpadded"))
_KEY = slice(Row._fields.index("root"), Row._fields.index("slot") + 1)
_AT_HAND = (bytes, type(None))


def _pending_in(cells: Cells) -> list[Any]:
    halves = (half for unpadded in filter(None, cells[_UNPADDED]) for half in unpadded[2:])
    return [part for part in chain(cells[_PACKED], halves) if type(part) not in _AT_HAND]


def _fill_in(cells: Cells, results: Iterator[bytes]) -> None:
    """The results come in the order of `_pending_in`."""

    def settled(parts: Iterable[Any]) -> list[Any]:
        return [part if type(part) in _AT_HAND else next(results) for part in parts]

    cells[_PACKED] = settled(cells[_PACKED])
    cells[_UNPADDED] = [found and Unpadded(*found[:2], *settled(found[2:])) for found in cells[_UNPADDED]]


class Rows:
    def __init__(self, write: Callable[[Cells], None]) -> None:
        self.cells: Cells = []
        """Until they are flushed, `packed` may be a device's pending result."""
        self.starts: dict[int, int] = {}
        """Where each row starts, by the hash of its key: the keys themselves would be objects again."""
        self.may_be_pending = False
        self.order = 0
        self.event_order = 0
        """`order` when the current event began: a row from here on was measured for another hook just now."""
        self.with_layout: Callable[[Any, RowKey], Any] | None = None
        """Turns a plain local shard back into a distributed tensor, so that its row has a layout."""
        self.batches: Batches | None = None
        """Set in the steps that have statistics."""
        self._write = write
        self._in_flight: deque[tuple[Cells, Any]] = deque()

    def _row_at(self, start: int) -> Row:
        return Row(*self.cells[start : start + ROW_WIDTH])

    def get(self, key: Sequence[Any]) -> Row | None:
        start = self.starts.get(hash(key))
        return row if start is not None and (row := self._row_at(start))[_KEY] == key else None

    def put(self, row: Sequence[Any]) -> None:
        """Add a row, in place of any earlier one with its key."""
        key = row[_KEY]
        if (code := hash(key)) in self.starts and self.get(key):
            self.cells[self.starts[code] : self.starts[code] + ROW_WIDTH] = row
        else:
            self.starts[code] = len(self.cells)
            self.cells += row

    def add_new(self, hashes: list[int], cells: Cells) -> None:
        """Rows whose keys have these hashes, none of which is in `starts`."""
        self.starts.update(zip(hashes, count(len(self.cells), ROW_WIDTH)))
        self.cells += cells

    def clear(self) -> None:
        self.cells, self.starts = [], {}

    def _take_out(self, chosen: Callable[[Row], bool]) -> Cells:
        rows = list(map(self._row_at, range(0, len(self.cells), ROW_WIDTH)))
        self.clear()
        taken: Cells = []
        for row in rows:
            if chosen(row):
                taken += row
            else:
                self.put(row)
        return taken

    def retract(self, first: int, last: int) -> None:
        """Drop what a call recorded, since it turned out not to be training."""
        self._take_out(lambda row: row.kind != "param" and first <= row.order < last)

    def flush_if_full(self) -> None:
        if len(self.starts) > _MOST_HELD:
            self.flush()

    def flush(self, everything: bool = False, wait: bool = False) -> None:
        """Pass rows on. Gradients stay unless `everything`, since a later micro-batch replaces them."""
        if cells := self.cells:
            if everything or "grad" not in cells[_KIND]:
                self.clear()
            else:
                cells = self._take_out(lambda row: row.kind != "grad")
            self._send(cells)
            self.may_be_pending &= bool(self.cells)
        while self._in_flight:
            cells, fetch = self._in_flight[0]
            if not (wait or len(self._in_flight) > _MOST_IN_FLIGHT or fetch.ready()):
                return
            self._in_flight.popleft()
            _fill_in(cells, iter(fetch.result()))
            self._write(cells)

    def _send(self, cells: Cells) -> None:
        if self.may_be_pending and (pending := _pending_in(cells)):
            from hyperhooks.tensors.transfer import Fetch

            self._in_flight.append((cells, Fetch(pending)))
        elif cells:
            self._write(cells)
