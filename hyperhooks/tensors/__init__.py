"""Statistics of one tensor, in one pass. docs/statistics.md defines them.

`measure` takes torch tensors, and `arrays` does the same for NumPy without importing torch.
"""

from __future__ import annotations

import sys
from typing import Any

from hyperhooks.records import Stats
from hyperhooks.tensors.kernel import kernel_name

__all__ = ["kernel_name", "tensor_stats"]


def tensor_stats(tensor: Any) -> Stats:
    """The statistics of a torch tensor or a NumPy array; for a DTensor, of the local shard."""
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch is not None and isinstance(tensor, torch.Tensor):
        from hyperhooks.tensors.measure import measure
        from hyperhooks.tensors.transfer import Fetch

        info, result = measure(tensor)
        if result is None or isinstance(result, bytes):
            return Stats.unpack(info, result)
        return Stats.unpack(info, Fetch([result]).result()[0])
    if numpy is not None and isinstance(tensor, numpy.ndarray | numpy.generic):
        from hyperhooks.tensors.arrays import measure_array

        return Stats.unpack(*measure_array(tensor))
    raise TypeError(f"tensor_stats takes a torch tensor or a NumPy array, not {type(tensor).__name__}")
