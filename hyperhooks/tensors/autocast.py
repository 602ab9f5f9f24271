"""Reading autocast's settings, and running code under other ones."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from hyperhooks._torch.modes import has_any_autocast

AutocastState = tuple[tuple[str, torch.dtype], ...]
_DEVICES = ("cpu", "cuda", "xpu", "mps")


def autocast_state() -> AutocastState:
    if not has_any_autocast():
        return ()
    enabled = filter(torch.is_autocast_enabled, _DEVICES)
    return tuple((device, torch.get_autocast_dtype(device)) for device in enabled)


@contextlib.contextmanager
def autocast_as(state: AutocastState) -> Iterator[None]:
    wanted: dict[str, torch.dtype | None] = {kind: None for kind, _ in autocast_state()}
    with contextlib.ExitStack() as stack:
        for kind, dtype in {**wanted, **dict(state)}.items():
            stack.enter_context(torch.autocast(kind, dtype, enabled=dtype is not None))
        yield


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return int(torch.autocast_decrement_nesting())


@contextlib.contextmanager
def autocast_restored() -> Iterator[None]:
    """A graph that stops half way leaves its `autocast` blocks open."""
    accelerator = torch.accelerator.current_accelerator()
    kinds = filter(
        torch.amp.is_autocast_available, {"cpu", "cuda", accelerator.type if accelerator else "cpu"}
    )
    settings = [(kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in kinds]
    caches, depth = torch.is_autocast_cache_enabled(), _autocast_depth()
    try:
        yield
    finally:
        for kind, enabled, dtype in settings:
            torch.set_autocast_enabled(kind, enabled)
            torch.set_autocast_dtype(kind, dtype)
        torch.set_autocast_cache_enabled(caches)
        while _autocast_depth() > depth:
            torch.autocast_decrement_nesting()
        while _autocast_depth() < depth:
            torch.autocast_increment_nesting()
