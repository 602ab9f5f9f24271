"""What a dataset gives its collator."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from hyperhooks.events.loop import Event


@dataclass(slots=True)
class Examples(Event):
    """A collator is about to join these examples. Only for a pass's first batches, and not in workers."""

    count: int
    fields: dict[str, Any]
    """For each key that holds a value in any of them, one such value."""
