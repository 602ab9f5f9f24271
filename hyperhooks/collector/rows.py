"""Holds a step's rows, and brings those measured on a device across in one transfer."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from operator import itemgetter
from typing import TYPE_CHECKING, Any

from hyperhooks.records import Row, RowKey, Unpadded

if TYPE_CHECKING:
    from hyperhooks.collector.batches import Batches

_MOST_HELD = 20_000
_MOST_IN_FLIGHT = 8
_KIND = itemgetter(2)


def _results(row: Row) -> tuple[Any, ...]:
    return (row.packed, *(row.unpadded or ())[2:])


class Rows:
    def __init__(self, write: Callable[[list[Row]], None]) -> None:
        self.held: dict[RowKey, Row] = {}
        """Until they are flushed, `packed` may be a device's pending result."""
        self.may_be_pending = False
        self.order = 0
        self.event_order = 0
        """`order` when the current event began: a row from here on was measured for another hook just now."""
        self.with_layout: Callable[[Any, RowKey], Any] | None = None
        """Turns a plain local shard back into a distributed tensor, so that its row has a layout."""
        self.batches: Batches | None = None
        """Set in the steps that have statistics."""
        self._write = write
        self._in_flight: deque[tuple[list[Row], list[int], Any]] = deque()

    def retract(self, first: int, last: int) -> None:
        """Drop what a call recorded, since it turned out not to be training."""
        self.held = {
            key: row for key, row in self.held.items() if row.kind == "param" or not first <= row.order < last
        }

    def flush_if_full(self) -> None:
        if len(self.held) > _MOST_HELD:
            self.flush()

    def flush(self, everything: bool = False, wait: bool = False) -> None:
        """Pass rows on. Gradients stay unless `everything`, since a later micro-batch replaces them."""
        if self.held:
            rows, self.held = self.held, {}
            if not everything and "grad" in map(_KIND, rows):
                self.held = {key: rows.pop(key) for key in list(rows) if _KIND(key) == "grad"}
            self._send(list(rows.values()))
            self.may_be_pending &= bool(self.held)
        while self._in_flight:
            sent, on_device, fetch = self._in_flight[0]
            if not (wait or len(self._in_flight) > _MOST_IN_FLIGHT or fetch.ready()):
                return
            self._in_flight.popleft()
            results = iter(fetch.result())
            for index in on_device:
                packed, *halves = (
                    part if type(part) is bytes else next(results) for part in _results(sent[index])
                )
                unpadded = sent[index].unpadded
                sent[index] = sent[index]._replace(
                    packed=packed, unpadded=unpadded and Unpadded(*unpadded[:2], *halves)
                )
            self._write(sent)

    def _send(self, rows: list[Row]) -> None:
        on_device = [
            i
            for i, row in enumerate(rows if self.may_be_pending else ())
            if type(row.packed) is not bytes and row.packed is not None
        ]
        if on_device:
            from hyperhooks.tensors.transfer import Fetch

            pending = [
                part for index in on_device for part in _results(rows[index]) if type(part) is not bytes
            ]
            self._in_flight.append((rows, on_device, Fetch(pending)))
        elif rows:
            self._write(rows)
