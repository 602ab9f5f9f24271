"""The patterns in which a loader's batches repeat by mistake, told from their fingerprints."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, TensorDataset

from hyperhooks.findings import Severity

REPEATS = 4
ROUNDS = 3
_FEWEST_VALUES = 8

Print = frozenset[tuple[Any, ...]]
"""One mark for each tensor of a batch, starting with its number of elements."""


@dataclass
class Drawn:
    index: int
    marks: Print
    source: str | None
    by_next: bool
    """The user's own code asked for it with `next`, and not in a `for` loop or through a trainer."""
    evaluated: bool = False


class Fault(NamedTuple):
    message: str
    fix: str
    severity: Severity = Severity.ERROR


def _may_repeat_on_purpose(loader: DataLoader[Any]) -> bool:
    """What repeats in a plain container was put there, and a sampler such as GRPO's repeats by design."""
    dataset = loader.dataset
    if isinstance(dataset, (list, tuple, Tensor, TensorDataset, Subset, ConcatDataset)):
        return True
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    while sampler is not None:
        if not type(sampler).__module__.startswith(("torch.", "accelerate.", "lightning.", "transformers.")):
            return True
        inner = [vars(sampler).get(name) for name in ("batch_sampler", "sampler")]
        sampler = next((item for item in inner if item is not None), None)
    return type(dataset).__module__ == "datasets.arrow_dataset"


def _current_pass(batches: list[Drawn]) -> list[Print]:
    starts = [number for number, drawn in enumerate(batches) if drawn.index == 0]
    return [drawn.marks for drawn in batches[starts[-1] :]] if starts else []


def workers_repeat(loader: DataLoader[Any], batches: list[Drawn]) -> Fault | None:
    workers, marks = loader.num_workers, _current_pass(batches)
    if workers < 2 or _may_repeat_on_purpose(loader):
        return None
    rounds = [marks[start : start + workers] for start in range(0, len(marks) - workers + 1, workers)]
    if len({group[0] for group in rounds}) < (ROUNDS if workers == 2 else 2):
        return None
    if any(len(set(group)) > 1 for group in rounds):
        return None
    return Fault(
        f"Every batch comes {workers} times, since each worker yields the same data (num_workers={workers}).",
        "split the stream by torch.utils.data.get_worker_info(), and seed each worker's generators apart.",
    )


def restarts(loader: DataLoader[Any], batches: list[Drawn]) -> Fault | None:
    starts = [number for number, drawn in enumerate(batches) if drawn.index == 0][-REPEATS:]
    if len(starts) < REPEATS or len({batches[start].marks for start in starts}) > 1:
        return None
    length = 1 + max(drawn.index for drawn in batches[starts[0] :])
    # Accelerate's loader reads one batch ahead.
    if length > 2 or not all(batches[start].by_next for start in starts) or not _has_more(loader, length):
        return None
    return Fault(
        "The loader's iterator is started anew for every step, so only its first batch is trained on.",
        "call iter(loader) once, outside the loop, and next() on that iterator.",
    )


def _has_more(loader: DataLoader[Any], drawn: int) -> bool:
    if isinstance(loader.dataset, IterableDataset):
        return drawn == 1 and loader.batch_size is not None
    try:
        return len(loader) > drawn
    except TypeError:
        return True


def stands_still(loader: DataLoader[Any], batches: list[Drawn]) -> Fault | None:
    marks = _current_pass(batches)
    if len(marks) < 2 * max(REPEATS, loader.num_workers) or len(set(marks)) > 1:
        return None
    if sum(mark[0] for mark in marks[0]) < _FEWEST_VALUES or _may_repeat_on_purpose(loader):
        return None
    return Fault(
        "All batches of this pass have been the same so far.",
        "see whether the dataset ignores its index, restarts its source, or resets a seed for each batch.",
        # With no batching, the dataset may be handing out the whole data set each time.
        Severity.INFO if loader.batch_sampler is None else Severity.WARNING,
    )


def goes_stale(batches: list[Drawn], inputs: list[Print]) -> Fault | None:
    """`inputs` are what the model was given in the latest passes."""
    recent, inputs = batches[-REPEATS:], inputs[-REPEATS:]
    if len(inputs) < REPEATS or len(set(inputs)) > 1 or len({drawn.marks for drawn in recent}) < REPEATS:
        return None
    if any(drawn.marks & inputs[0] for drawn in recent) or not any(
        drawn.marks & inputs[0] for drawn in batches
    ):
        return None
    return Fault(
        "The loader hands out new batches, but the model is given one old batch every time.",
        "call the model with the loop's own batch, and not with an older variable.",
    )
