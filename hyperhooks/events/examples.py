"""What a dataset gives its collator."""

from __future__ import annotations

from dataclasses import dataclass

from hyperhooks.events.loop import Event


@dataclass(frozen=True, slots=True)
class Examples(Event):
    """A collator is about to join these examples. Only for a pass's first batches, and not in workers."""

    count: int
    names: frozenset[str]
    """The keys that hold a value in any of them."""
