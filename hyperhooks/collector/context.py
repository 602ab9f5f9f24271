"""What a hook acts through."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import count, repeat
from typing import TYPE_CHECKING, Any, Protocol

from hyperhooks._torch import Unavailable
from hyperhooks.collector.batches import Batches
from hyperhooks.events import Hook, RootCall
from hyperhooks.events.source import describe_failure
from hyperhooks.findings import Finding
from hyperhooks.records import REAL, Row, Stats, Unpadded, cells_of
from hyperhooks.tensors import tensor_stats
from hyperhooks.tensors.gpu.launch import launch_waiting
from hyperhooks.tensors.measure import describe, measure, measure_piece

if TYPE_CHECKING:
    from torch import Tensor

    from hyperhooks.collector import Collector
    from hyperhooks.store.writer import RawTensor
    from hyperhooks.tensors.shards import FlatPiece

_PER_SAMPLE_KINDS = frozenset({"input", "output", "grad_output"})
_RANDOM_KINDS = frozenset({"input", "output", "grad"})
_NO_BATCH: tuple[int, Unpadded | None, int] = (0, None, 0)


class Rerunner(Protocol):
    def replay(self, listener: Hook | None) -> AbstractContextManager[None]: ...

    def aside(self, listener: Hook | None) -> AbstractContextManager[None]: ...


class Context:
    def __init__(
        self,
        collector: Collector,
        hook: Hook,
        on_sleep: Callable[[], None],
        rerunner: Rerunner,
    ) -> None:
        self.run = collector.run
        self.hook = hook
        self.asleep = False
        self.records_together = False
        """If set, a GPU reads all that a handler records in one launch, once the handler has returned."""
        self._collector = collector
        self._rows = collector.rows
        self._on_sleep = on_sleep
        self._rerunner = rerunner

    def report(self, finding: Finding, check: str | None = None) -> None:
        """An alarm fails `check`: by default the one named like its code, else the hook's first.

        It is printed when the update is due, unless its cause has been reported by then.
        """
        if check is None and self.hook.checks:
            check = finding.code if finding.code in self.hook.checks else self.hook.checks[0]
        self._collector.report(finding, check or finding.code)

    def announce(self) -> None:
        """Print what has been reported now, not when the update is due: the run may be about to crash."""
        self._collector.release()

    def would_stop(self, finding: Finding) -> bool:
        """Whether `strict` would end the run at this finding."""
        return self._collector.would_stop(finding)

    def passed(self, check: str | None = None) -> None:
        """The check, or all of the hook's, looked and found nothing. A later finding still fails it."""
        for name in (check,) if check else self.hook.checks:
            self._collector.ledger.passed(name)

    def skip(self, reason: str, check: str | None = None) -> None:
        """The check, or all of the hook's, does not apply to this run. It undoes no pass or failure."""
        for name in (check,) if check else self.hook.checks:
            self._collector.ledger.skip(name, reason)

    def blind(self, reason: str, check: str | None = None) -> None:
        """As `skip`, for a check that applies but cannot see. The closing line counts these."""
        for name in (check,) if check else self.hook.checks:
            self._collector.ledger.blind(name, reason)

    def withdraw(self, reason: str, check: str | None = None) -> None:
        """The check, or all of the hook's, has missed something, so it no longer counts as passed."""
        for name in (check,) if check else self.hook.checks:
            self._collector.ledger.withdraw(name, reason)

    def give_up(self, what: str, error: Exception, *checks: str) -> None:
        """`what` has raised. Its checks no longer vouch for the run, and training goes on."""
        lacking = isinstance(error, Unavailable)
        reason = str(error) if lacking else f"{what} failed ({describe_failure(error)})"
        for check in checks:
            self._collector.ledger.abandon(check, reason)
        if lacking:
            self._collector.tell_once(reason, f"{reason}. The checks that need it are skipped.")
        else:
            self._collector.own_failure(what, f"{reason}, so it is off and its checks are skipped")

    def sleep(self) -> None:
        """Hear nothing more, and cost nothing, until the next `Wake` or `RunEnd`."""
        self.asleep = True
        self._on_sleep()

    def measure(self, tensor: Tensor) -> Stats:
        """Statistics, at once. On an accelerator this waits for the device; `record` does not."""
        return tensor_stats(tensor)

    def record(
        self,
        tensor: Tensor,
        name: str,
        kind: str,
        root: str = "",
        micro: int = 0,
        call: int = 0,
        slot: str = "",
        parent: str | None = None,
        *,
        operator: str | None = None,
        source: str | None = None,
        values: str | None = None,
        read: bool = True,
        piece: FlatPiece | None = None,
    ) -> None:
        """Add a row to the statistics table; without `read`, only its name, shape and dtype."""
        rows = self._rows
        key = (root, name, kind, micro, call, slot)
        row = rows.get(key) if rows.order > rows.event_order else None
        if row and row.order >= rows.event_order and (row.packed is not None or not read):
            return rows.put(row._replace(source=source or row.source, values=values or row.values))
        recomputation, per_sample = self.run.recomputation, kind in _PER_SAMPLE_KINDS
        origin = REAL if recomputation is None or kind == "param" else recomputation.origin_of(tensor)
        if rows.with_layout is not None and per_sample:
            tensor = rows.with_layout(tensor, key)
        if not read:
            info, packed = describe(tensor), None
        elif piece is None:
            info, packed = measure(tensor, per_sample, True, True)
        else:
            info, packed = measure_piece(tensor, piece)
        padding, unpadded, random = _NO_BATCH
        if (batches := rows.batches) is not None and packed is not None:
            if kind in _RANDOM_KINDS:
                random = batches.random_state(rows.event_order, operator, recomputation)
            if batches.have_tokens and per_sample:
                padding, unpadded = batches.padding_of(tensor, key, operator)
        # fmt: off
        rows.put((
            self.run.step, root, name, kind, micro, call, slot, rows.order, info, packed,
            operator, parent, source, values, padding, unpadded, random, origin,
        ))
        # fmt: on
        rows.order += 1
        if type(packed) is not bytes:
            self._expect_from_device()

    def recorded(
        self, name: str, kind: str, root: str = "", micro: int = 0, call: int = 0, slot: str = "", *_: object
    ) -> Row | None:
        """The row that `record` has made for these arguments, until it is written."""
        return self._rows.get((root, name, kind, micro, call, slot))

    def record_all(self, tensors: Sequence[Tensor], names: Sequence[str], kind: str, root: str) -> None:
        """As `record` for each of a model's weights or gradients, but column by column."""
        rows = self._rows
        keys = [repeat(root), names, *map(repeat, (kind, 0, 0, ""))]
        hashes = list(map(hash, zip(*keys, strict=False)))
        if self.run.recomputation is not None or not rows.starts.keys().isdisjoint(hashes):
            for tensor, name in zip(tensors, names, strict=True):  # another hook may have measured some
                self.record(tensor, name, kind, root)
            return
        measured = cells_of(map(measure, tensors, repeat(False), repeat(True), repeat(True)))
        infos, results = measured[::2], measured[1::2]
        random = 0
        if rows.batches is not None and kind in _RANDOM_KINDS:
            random = rows.batches.random_state(rows.event_order, None, None)
        rest = map(repeat, (None, None, None, None, 0, None, random, REAL))
        columns = zip(repeat(self.run.step), *keys, count(rows.order), infos, results, *rest, strict=False)
        rows.add_new(hashes, cells_of(columns))
        rows.order += len(tensors)
        if set(map(type, results)) != {bytes}:
            self._expect_from_device()

    def _expect_from_device(self) -> None:
        self._rows.may_be_pending = True
        if not self.records_together:
            launch_waiting()

    @property
    def next_row(self) -> int:
        """The `order` that the next row of this step will have."""
        return self._rows.order

    def follow_batch(self, event: RootCall) -> None:
        """From here to the end of the step, rows also tell of this call's padding and random state."""
        self._rows.batches = self._rows.batches or Batches()
        self._rows.batches.begin(event)

    def series(self, name: str, value: float, step: int | None = None) -> None:
        """One number for this step."""
        self._collector.add_series(self.run.step if step is None else step, name, value)

    def note(self, name: str, value: Any) -> None:
        """Put a JSON document into the record, in place of any earlier one of that name."""
        self._collector.outlet.set_note(name, value)

    def save(
        self,
        name: str,
        tensors: dict[str, RawTensor],
        metadata: dict[str, str] | None = None,
        required: bool = False,
    ) -> bool:
        """Write a safetensors file in the background. False if over the disk budget and not `required`."""
        return self._collector.outlet.add_artifact(name, tensors, metadata or {}, required)

    def replay(self, listener: Hook | None = None) -> AbstractContextManager[None]:
        """A block in which the user's code can be run again, with grad on. Only `listener` hears its events.

        Gradients, buffers, modules' attributes and global random state are put back afterwards. Other state
        is not, so the default hooks use it only on a model that is already lost.
        """
        return self._rerunner.replay(listener)

    def aside(self, listener: Hook | None = None) -> AbstractContextManager[None]:
        """As `replay`, for torch calls on copies: it puts nothing back, and so touches no global state."""
        return self._rerunner.aside(listener)
