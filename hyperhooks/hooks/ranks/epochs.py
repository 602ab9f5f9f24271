"""Finds a shuffling sampler whose epoch is never set."""

from __future__ import annotations

from hyperhooks.collector.context import Context
from hyperhooks.events import BackwardEnd, Batch, Hook, LoaderEnd, Mode, RootCall, Wake
from hyperhooks.events.source import source_line
from hyperhooks.hooks.ranks.codes import SAME_ORDER
from hyperhooks.hooks.ranks.loaders import LoaderPass, LoaderTracker

_MOST_PASSES = 8


def _same_order(one: LoaderPass, other: LoaderPass) -> bool:
    same_data = one.dataset() is not None and one.dataset() is other.dataset()
    return same_data and (one.settings, one.first_batch) == (other.settings, other.first_batch)


class EpochHook(Hook):
    checks = (SAME_ORDER.slug,)
    modes = (Mode.TRAIN, Mode.EVAL)

    def __init__(self) -> None:
        self._loaders = LoaderTracker()
        self._earlier: list[LoaderPass] = []
        self._source: str | None = None

    def on_wake(self, event: Wake, context: Context) -> None:
        if event.reasons & {"model", "optimizer"}:
            self._earlier = []  # another training may well start from epoch 0

    def on_batch(self, event: Batch, context: Context) -> None:
        current = self._loaders.add_batch(event)
        if current is not None and current.sampler and event.index == 0:
            self._source = source_line(own_code=True)

    def on_loader_end(self, event: LoaderEnd, context: Context) -> None:
        self._loaders.add_end(event)

    def on_root_call(self, event: RootCall, context: Context) -> None:
        self._loaders.add_call(event)

    def on_backward_end(self, event: BackwardEnd, context: Context) -> None:
        current = self._loaders.add_backward(event)
        if current is None or current.trained != 2:
            return
        if not current.settings.get("shuffle"):
            context.skip("the training loader has no shuffling sampler with an epoch to set")
            return
        repeats = [earlier for earlier in self._earlier if _same_order(earlier, current)]
        # One short pass before the real one is a warm-up.
        if len(repeats) > 1 or any(earlier.complete for earlier in repeats):
            self._report(current, context)
        elif self._earlier:
            context.passed()
        else:
            context.skip("the training loader has made only one pass")
        # Only the latest passes count: a schedule may come back to an epoch much later.
        self._earlier = [*repeats, current][-_MOST_PASSES:]

    def _report(self, current: LoaderPass, context: Context) -> None:
        epoch = current.settings["epoch"]
        finding = SAME_ORDER.finding(
            f"The shuffling {current.sampler} has started another pass with epoch {epoch}, "
            "so it repeats the order of the last one.",
            phase="data",
            owner_fqn=current.sampler,
            facts={"epoch": epoch, "source": self._source},
            remediation="call sampler.set_epoch(epoch) on every rank before each pass"
            + (f", which starts at {self._source}." if self._source else "."),
        )
        context.report(finding)
