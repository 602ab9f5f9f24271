"""Watches the examples that a DataLoader hands to its collator. It fetches none of its own."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from threading import get_ident
from typing import TYPE_CHECKING, Any

from torch.utils.data import get_worker_info

from hyperhooks._torch.tracing import transparent
from hyperhooks._torch.training import NEW_FETCHER
from hyperhooks.events.examples import Examples
from hyperhooks.events.loop import TRAIN
from hyperhooks.objects import first_items
from hyperhooks.runtime.patching import observe

if TYPE_CHECKING:
    from hyperhooks.runtime.core import Runtime

_FIRST_BATCHES = 16
_MOST_EXAMPLES = 64


def _announce(runtime: Runtime, examples: Any) -> None:
    if isinstance(examples, list) and runtime.dispatcher.subscribers[Examples.handler, TRAIN]:
        fields = {
            str(name): value
            for example in examples[:_MOST_EXAMPLES]
            if issubclass(type(example), Mapping)
            for name, value in first_items(example, _MOST_EXAMPLES)
            if value is not None
        }
        runtime.emit(Examples(*runtime.steps.upcoming(), len(examples), fields))


def install(runtime: Runtime) -> None:
    def before(fetcher: Any, *args: Any, **kwargs: Any) -> Any:
        return fetcher if get_worker_info() is None else None

    def after(fetcher: Any, _: None) -> None:
        if not fetcher.auto_collation:
            return
        collate, owner, left = fetcher.collate_fn, weakref.ref(fetcher), _FIRST_BATCHES

        @transparent
        def watched(examples: Any) -> Any:
            nonlocal left
            left -= 1
            if left == 0 and (alive := owner()) is not None:
                alive.collate_fn = collate
            if not runtime.busy and get_ident() == runtime.thread:
                runtime.shield(_announce, runtime, examples)
            return collate(examples)

        # The fetcher is torch's own and lasts one pass, so the user's loader is left as it is.
        fetcher.collate_fn = watched

    with runtime.needed_for(Examples):
        observe(runtime, *NEW_FETCHER.place(), before, after)
