"""Tells whether weights have moved, without keeping a copy of any."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from hyperhooks.events import Param
from hyperhooks.sampling import spread
from hyperhooks.tensors import tensor_stats


def checksum(tensor: Tensor | None) -> object:
    """Of the local shard. None for a tensor that is gone or has no values."""
    return None if tensor is None else tensor_stats(tensor).checksum


class Checksums:
    """Those of a few of the parameters. Versions would not do: fused optimizers and `.data` bump none."""

    def __init__(self, parameters: Sequence[Param], most: int = 6) -> None:
        self._before = {param: checksum(param.tensor) for param in spread(parameters, most)}

    def moved(self) -> bool:
        """False for a model that has been freed since."""
        return any(
            (tensor := param.tensor) is not None and checksum(tensor) != before
            for param, before in self._before.items()
        )
