"""Wraps torch's functions so that it can be undone, and so that `torch.compile` does not notice."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from hyperhooks._torch.tracing import is_being_traced, is_compiling, transparent

if TYPE_CHECKING:
    from hyperhooks.runtime.core import Runtime


def replace(runtime: Runtime, owner: Any, name: str, replacement: Any) -> None:
    """Set an attribute until the runtime stops."""
    original = getattr(owner, name)

    def undo() -> None:
        # If someone has wrapped our wrapper since, it has to stay; a stopped runtime's wrappers only pass on.
        if getattr(owner, name) is replacement:
            setattr(owner, name, original)

    setattr(owner, name, replacement)
    runtime.on_stop(undo)


def observe(
    runtime: Runtime,
    owner: Any,
    name: str,
    before: Callable[..., Any] | None = None,
    after: Callable[[Any, Any], None] | None = None,
    failed: Callable[[Any], None] | None = None,
) -> None:
    """Watch calls of `owner.name`, but not those that hyperhooks makes itself.

    `before` gets the call's arguments. Unless it returns None, `after` gets what it returned and the
    call's result, or `failed` gets what it returned. None of them can raise into the user's code.
    """
    original = getattr(owner, name)

    @functools.wraps(original)
    @transparent
    def observed(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or runtime.replaying or not runtime.listens():
            return original(*args, **kwargs)
        token = runtime.shield(_call_before, before, args, kwargs)
        if token is None:
            return original(*args, **kwargs)
        try:
            result = original(*args, **kwargs)
        except BaseException:
            if failed is not None:
                runtime.shield(failed, token)
            raise
        if after is not None:
            runtime.shield(after, token, result)
        return result

    replace(runtime, owner, name, observed)


def _call_before(before: Callable[..., Any] | None, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if is_being_traced():
        return None
    try:
        return True if before is None else before(*args, **kwargs)
    except TypeError as error:
        if error.__traceback__ is not None and error.__traceback__.tb_next is None:
            return None  # the user's call has the wrong arguments, and torch is about to say so
        raise
