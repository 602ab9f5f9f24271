"""Watches DataLoaders hand out batches."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch.utils.data import DataLoader

from hyperhooks._torch.training import NEXT_BATCH, batches_handed_out
from hyperhooks.events import Batch, LoaderEnd, LoaderStart
from hyperhooks.runtime.patching import observe

if TYPE_CHECKING:
    from hyperhooks.runtime.core import Runtime


def install(runtime: Runtime) -> None:
    loaders: weakref.WeakKeyDictionary[Any, Callable[[], DataLoader[Any] | None]] = (
        weakref.WeakKeyDictionary()
    )
    iterators: Any = ()

    def starting(loader: DataLoader[Any]) -> DataLoader[Any]:
        runtime.calls.close_lenses()
        runtime.forking_loader_workers = True
        return loader

    def stopped_forking(_: Any) -> None:
        runtime.forking_loader_workers = False

    def started(loader: DataLoader[Any], iterator: Any) -> None:
        stopped_forking(loader)
        if issubclass(type(iterator), iterators):
            # In `for batch in DataLoader(...)` nothing else holds it. A persistent one holds its iterator.
            loaders[iterator] = weakref.ref(loader) if loader.persistent_workers else lambda: loader
        runtime.emit(LoaderStart(*runtime.steps.upcoming(), loader))

    def loader_of(iterator: Any) -> DataLoader[Any] | None:
        return loaders[iterator]() if iterator in loaders else None

    def before_batch(iterator: Any) -> Any:
        runtime.calls.close_lenses()
        runtime.steps.show_phase("data")
        return iterator

    def handed_out(iterator: Any, batch: Any) -> None:
        loader = loader_of(iterator)
        with runtime.needed_for(Batch):
            runtime.emit(
                Batch(*runtime.steps.upcoming(), loader, batches_handed_out(iterator) - 1, batch, iterator)
            )

    def gave_none(iterator: Any) -> None:
        runtime.steps.show_phase("between")
        loader = loader_of(iterator)
        if loader is not None and sys.exc_info()[0] is StopIteration:
            runtime.emit(LoaderEnd(*runtime.steps.upcoming(), loader))

    observe(runtime, DataLoader, "__iter__", starting, started, stopped_forking)
    with runtime.needed_for(Batch):
        iterators, name = NEXT_BATCH.place()
        observe(runtime, iterators, name, before_batch, handed_out, gave_none)
