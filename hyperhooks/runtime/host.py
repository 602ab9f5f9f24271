"""What the parts of the runtime may use of it. They are handed each other, and never reach through it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

from hyperhooks.collector import Collector
from hyperhooks.events import Event, RunState
from hyperhooks.runtime.dispatch import Dispatcher
from hyperhooks.runtime.models import Models


class Host(Protocol):
    collector: Collector
    run: RunState
    dispatcher: Dispatcher
    models: Models
    busy: bool
    replaying: bool
    stopping: bool
    given_optimizers: set[int]

    @property
    def emit(self) -> Callable[[Event], None]: ...

    def shield(self, function: Callable[..., Any], *args: Any) -> Any: ...

    def listens(self) -> bool: ...

    def open_record(self) -> None: ...
