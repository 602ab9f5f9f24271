"""Watches DataLoaders hand out batches."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.utils.data.dataloader import DataLoader, _BaseDataLoaderIter

from hyperhooks.events import Batch, LoaderStart
from hyperhooks.runtime.patching import observe

if TYPE_CHECKING:
    from hyperhooks.runtime.core import Runtime


def install(runtime: Runtime) -> None:
    loaders: weakref.WeakKeyDictionary[Any, Callable[[], DataLoader[Any] | None]] = (
        weakref.WeakKeyDictionary()
    )

    def starting(loader: DataLoader[Any]) -> DataLoader[Any]:
        runtime.calls.close_lenses()
        runtime.forking_loader_workers = True
        return loader

    def stopped_forking(_: Any) -> None:
        runtime.forking_loader_workers = False

    def started(loader: DataLoader[Any], iterator: Any) -> None:
        stopped_forking(loader)
        if isinstance(iterator, _BaseDataLoaderIter):
            # In `for batch in DataLoader(...)` nothing else holds it. A persistent one holds its iterator.
            loaders[iterator] = weakref.ref(loader) if loader.persistent_workers else lambda: loader
        runtime.emit(LoaderStart(*runtime.steps.upcoming(), loader))

    def before_batch(iterator: _BaseDataLoaderIter) -> _BaseDataLoaderIter:
        runtime.calls.close_lenses()
        runtime.steps.show_phase("data")
        return iterator

    def handed_out(iterator: _BaseDataLoaderIter, batch: Any) -> None:
        loader = loaders[iterator]() if iterator in loaders else None
        runtime.emit(Batch(*runtime.steps.upcoming(), loader, iterator._num_yielded - 1, batch))

    observe(runtime, DataLoader, "__iter__", starting, started, stopped_forking)
    observe(
        runtime,
        _BaseDataLoaderIter,
        "__next__",
        before_batch,
        handed_out,
        lambda _: runtime.steps.show_phase("between"),
    )
