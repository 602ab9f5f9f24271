"""The dotted names of a model's modules and parameters, such as `encoder.layers.3.weight`."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import lru_cache


@lru_cache(maxsize=16384)
def ancestors(name: str) -> tuple[str, ...]:
    """The paths that hold a name, outermost first: from the empty one to the name itself."""
    return (*ancestors(name.rpartition(".")[0]), name) if name else ("",)


def is_under(name: str, ancestor: str) -> bool:
    return not ancestor or name == ancestor or name.startswith(ancestor + ".")


def common_module(names: Iterable[str]) -> str:
    """The deepest module that holds all these tensors; empty if that is the whole model."""
    return ".".join(os.path.commonprefix([name.split(".")[:-1] for name in names]))


def trunk_of(names: list[str]) -> str:
    """The modules that all parameters lie under, with a final dot."""
    paths = [name.split(".")[:-2] for name in names]
    shared = []
    for segments in zip(*paths, strict=False):
        if len(set(segments)) > 1:
            break
        shared.append(segments[0] + ".")
    return "".join(shared)


def top_part(name: str, trunk: str) -> str:
    """The top-level part that holds a parameter or module, below a trunk such as `base_model.model.`."""
    trunk = trunk if name.startswith(trunk) else ""
    return trunk + name[len(trunk) :].partition(".")[0]


def in_words(name: str) -> str:
    """For a message. A child of `nn.Sequential` is named by a number, which alone would read as a count."""
    return f"layer {name}" if name.replace(".", "").isdecimal() else name
