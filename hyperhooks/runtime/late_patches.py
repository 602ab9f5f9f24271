"""Patches a module once the script has imported it, so that hyperhooks imports none itself."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from hyperhooks._torch import Unavailable
from hyperhooks.runtime.imports import ImportWatcher

if TYPE_CHECKING:
    from hyperhooks.runtime.core import Runtime


def when_imported(runtime: Runtime, patches: Mapping[str, Callable[[Any], None]], *events: type[Any]) -> None:
    """`events` are lost if a patch finds nothing to hold on to."""

    def patch(name: str) -> None:
        # Not `shield`: any thread may import, and a renamed function must not end the other checks.
        with runtime.needed_for(*events):
            try:
                if not runtime.stopped:
                    patches[name](sys.modules[name])
            except AttributeError as error:
                raise Unavailable(f"{name}.{error.name}") from None

    def around(name: str, load: Callable[[], None]) -> None:
        load()
        patch(name)

    waiting = patches.keys() - sys.modules.keys()
    for name in patches.keys() - waiting:
        patch(name)
    if waiting:
        runtime.on_stop(ImportWatcher(waiting.__contains__, around).remove)
