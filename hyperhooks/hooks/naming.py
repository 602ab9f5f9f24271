"""Words for a set of parameters, so that one finding can speak of them all."""

from __future__ import annotations

import os
from collections.abc import Collection

from hyperhooks.events import Param


def common_module(parameters: Collection[Param]) -> str:
    """The deepest module that holds them all; empty if that is the whole model."""
    return ".".join(os.path.commonprefix([param.name.split(".")[:-1] for param in parameters]))


def count_of(parameters: Collection[Param]) -> str:
    return "1 parameter" if len(parameters) == 1 else f"{len(parameters):,} parameters"
