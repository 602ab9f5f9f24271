"""Reads a DataLoader's samplers without running one that the user wrote."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from hyperhooks.objects import attributes, class_attribute

_KNOWN_PACKAGES = ("builtins", "torch", "accelerate", "transformers")
_MOST_SAMPLERS = 8


def samplers_of(loader: DataLoader[Any]) -> list[Any]:
    """The loader's samplers and those inside them, the outermost first."""
    found: list[Any] = [loader]
    for holder in found:
        for inner in map(attributes(holder).get, ("batch_sampler", "sampler")):
            if inner is not None and len(found) < _MOST_SAMPLERS and all(inner is not seen for seen in found):
                found.append(inner)
    return found[1:]


def _has_known_length(sampler: Any) -> bool:
    method = class_attribute(sampler, "__len__")
    package = getattr(method, "__module__", "builtins").partition(".")[0]
    return method is not None and package in _KNOWN_PACKAGES


def batch_count(loader: DataLoader[Any]) -> int | None:
    """None for a stream, and for a sampler with a `__len__` of the user's own.

    Such a method often counts by going through a whole pass, which draws random numbers.
    """
    samplers = samplers_of(loader)
    if issubclass(type(loader.dataset), IterableDataset) or not all(map(_has_known_length, samplers)):
        return None
    try:
        return len(samplers[0])
    except Exception:  # a dataset need not have a length
        return None
