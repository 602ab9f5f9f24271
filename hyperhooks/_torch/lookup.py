"""The ways to declare a private name. Nothing here imports torch."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

DECLARED: list[str] = []


class Unavailable(Exception):
    """This version of torch, or of another package, lacks a name, or has changed what it does."""

    def __init__(self, path: str) -> None:
        package = path.partition(".")[0]
        version = getattr(sys.modules.get(package), "__version__", "")
        super().__init__(
            f"hyperhooks uses {path}, which is missing or has changed in {package} {version}".rstrip()
        )
        self.path = path


def declare(path: str) -> str:
    """Every name passes through here, so that the tests can list them and take each one away."""
    DECLARED.append(path)
    return path


class Name:
    """A dotted name, looked up when it is needed. Its module is never imported for that."""

    def __init__(self, path: str) -> None:
        self.path = declare(path)

    def place(self) -> tuple[Any, str]:
        """Its owner and its name there, as a patch needs them."""
        module, *inner = self.path.rsplit(".", 1)
        while module not in sys.modules and "." in module:
            module, _, part = module.rpartition(".")
            inner.insert(0, part)
        owner: Any = sys.modules.get(module)
        for part in inner[:-1]:
            owner = getattr(owner, part, None)
        if not hasattr(owner, inner[-1]):
            raise Unavailable(self.path)
        return owner, inner[-1]

    def get(self) -> Any:
        return getattr(*self.place())

    def exists(self) -> bool:
        try:
            return bool(self.place())
        except Unavailable:
            return False


class _Missing:
    def __init__(self, path: str) -> None:
        self.path = path

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise Unavailable(self.path)


def function(
    path: str, fallback: Callable[..., Any] | None = None, trial: Callable[[Any], Any] | None = None
) -> Callable[..., Any]:
    """torch's function itself, since most of these run for every module or operator.

    If it is missing, or `trial` raises when given it, this is `fallback`, or else raises when it is called.
    """
    name = Name(path)
    try:
        found: Callable[..., Any] = name.get()
        if trial is not None:
            trial(found)
    except Exception:
        return fallback or _Missing(name.path)
    return found


def query(path: str, fallback: Callable[[], Any] | None = None) -> Callable[[], Any]:
    """A function that takes nothing and changes nothing, and so can be tried as it is."""
    return function(path, fallback, lambda found: found())


def require(*functions: Callable[..., Any]) -> None:
    """Raise now for a function that would raise later, at a worse moment."""
    for found in functions:
        if isinstance(found, _Missing):
            found()


def is_available(found: Callable[..., Any]) -> bool:
    return not isinstance(found, _Missing)


def attribute(path: str, fallback: Callable[[Any], Any] | None = None) -> Callable[[Any], Any]:
    """A reader of the attribute that ends `path`. What comes before that only says whose it is."""
    path = declare(path)
    name = path.rpartition(".")[2]

    def read(holder: Any) -> Any:
        try:
            return getattr(holder, name)
        except AttributeError:
            if fallback is None:
                raise Unavailable(path) from None
            return fallback(holder)

    read.__name__ = name
    return read


def read_all(read: Callable[[Any], Any], holders: Sequence[Any]) -> list[Any]:
    """What an `attribute` gives for each holder, with no Python call for each where all have it."""
    try:
        return list(map(attrgetter(read.__name__), holders))
    except AttributeError:
        return list(map(read, holders))
