"""Gathers tensors into safetensors files, within a disk budget."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hyperhooks.collector.context import Context
from hyperhooks.findings import Code, Severity
from hyperhooks.store import paths
from hyperhooks.store.artifacts import RawTensor
from hyperhooks.tensors.raw import size_in_bytes, to_bytes

if TYPE_CHECKING:
    from torch import Tensor

CHECK = "saved-values"
BUDGET_SPENT = Code("disk-budget-spent", Severity.INFO)
_FILE_BYTES = 32 * 2**20
_HEADER_BYTES = 256


def raw_tensor(tensor: Tensor) -> RawTensor | None:
    """A copy of the local values that `context.save` takes; None if there are none."""
    fields = to_bytes(tensor)
    return None if fields is None else RawTensor(*fields)


def saved_sentence(what: str, artifact: str, context: Context) -> str:
    """Every finding that saves values says so, since people attach run directories to bug reports."""
    place = f"{paths.rank_folder(context.run.rank)}/{paths.artifact_file(artifact)}"
    return f"Saved: the values of {what}, in {place} of the run directory."


class Values:
    """A row points to its values before their file is written, so the budget has to be kept here."""

    def __init__(self, prefix: str, budget_mb: float) -> None:
        self._prefix = prefix
        self._budget_mb = budget_mb
        self._left = budget_mb * 2**20
        self._tensors: dict[str, RawTensor] = {}
        self._bytes = 0
        self._file = ""
        self._files = 0
        self._told = False

    def add(self, context: Context, tensor: Tensor, key: str) -> str | None:
        """What goes into a row's `values`. None if the tensor has no values, or the budget is spent."""
        size = size_in_bytes(tensor) + _HEADER_BYTES + 2 * len(key)
        if size > self._left:
            self._left = 0  # so that what is saved has no gaps
            self._tell_budget(context)
            return None
        if (raw := raw_tensor(tensor)) is None:
            return None
        if not self._tensors:
            self._file = f"{self._prefix}-{context.run.step}-{self._files}"
            self._files += 1
        while key in self._tensors:
            key += "+"
        self._tensors[key] = raw
        self._left -= size
        self._bytes += size
        reference = f"{self._file}#{key}"
        if self._bytes >= _FILE_BYTES:
            self.flush(context)
        return reference

    def flush(self, context: Context) -> None:
        tensors, self._tensors, self._bytes = self._tensors, {}, 0
        if tensors and not context.save(self._file, tensors):
            self._tell_budget(context)

    def _tell_budget(self, context: Context) -> None:
        if not self._told:
            message = f"No more values are saved, since disk_budget_mb ({self._budget_mb:g}) is spent."
            context.report(BUDGET_SPENT.finding(message, related_config=("disk_budget_mb",)))
            context.blind("the disk budget was spent", CHECK)
            self._told = True
