"""What is added to a comparison once the search has ended: the set-up, doubts and notes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from hyperhooks.analysis.compare import setup
from hyperhooks.analysis.compare.result import Divergence, Entry
from hyperhooks.analysis.compare.search import Search
from hyperhooks.analysis.foreign import is_thinned
from hyperhooks.findings import NO_TRAINING
from hyperhooks.phrases import counted
from hyperhooks.records import RECOMPUTED_NOTE
from hyperhooks.store import Run

_LISTED = 10
_ENDINGS = {"failed": "crashed", "running": "has not been closed"}


def conclude(search: Search) -> None:
    result, catalog, reader = search.result, search.catalog, search.reader
    recorded = [side.steps | set(steps) for side, steps in zip(reader.series, reader.own_steps, strict=True)]
    result.depth = search.depth()
    result.setup = setup.differences(*reader.runs, catalog.names)
    if search.first is not None and search.first is search.last and not result.checkpoints:
        result.setup += setup.of_first_step(search.first, result.depth)
    for side, listed in enumerate((result.only_a, result.only_b)):
        if is_thinned(reader.runs[1 - side]):
            continue
        labels = (Entry(0, 0, *catalog.tensor(number, side)).label for number in sorted(search.alone[side]))
        listed += dict.fromkeys(labels)
    if result.checkpoints and result.first_divergence is None and (result.only_a or result.only_b):
        name, holder = (result.only_a[0], "A") if result.only_a else (result.only_b[0], "B")
        entry = Entry(0, 0, "", name, "param", status="first")
        result.first_divergence = Divergence(entry, "weight", f"Only {holder} has {name}.", {}, {})
    result.incomplete = [*_doubts(reader.runs, recorded)]
    result.rows_lost = any(map(_has_lost_rows, reader.runs))
    if not result.related:
        result.first_divergence = None
    if result.equal:  # then neither weights nor data nor dropout came from it
        result.setup = [change for change in result.setup if change[:2] != ("torch", "seed")]
    result.notes = [*_notes(search, recorded)]


def _notes(search: Search, recorded: Sequence[set[int]]) -> Iterator[str]:
    result, reader, names = search.result, search.reader, search.catalog.names
    if not result.steps:
        yield "The runs have no step in common."
    elif not reader.steps:
        yield "No step has statistics in both runs, so only the loss, gradient norm and rate were compared."
    for side, own, other in zip("AB", recorded, recorded[::-1], strict=True):
        if result.equal and (more := own - other):
            yield f"Steps that only {side} has were left out: {len(more):,}, from {min(more)} to {max(more)}."
    if not reader.same_layout and reader.steps:
        yield "The layouts differ: tensors were summed over ranks and micro-batches, and operators left out."
    if reader.lacks_ranks and reader.same_layout:
        yield "Where only one run has statistics of a rank, that rank was left out."
    elif reader.lacks_ranks:
        yield "Where some ranks have no statistics, activations and sharded tensors were left out."
    if left_out := search.catalog.padded_only:
        first = Entry(0, 0, *search.catalog.tensors[min(left_out)]).label
        yield f"Tensors that depend on the padding were left out: {len(left_out):,}, such as the {first}."
    for side, run in zip("AB", reader.runs, strict=True):
        if run.note(RECOMPUTED_NOTE):
            yield f"{side} is compiled: its inner outputs are recomputed, and their gradients not recorded."
    if any(reader.rough):
        yield "msprobe's statistics have no sketch, so values that are merely reordered may not show."
    if search.unread:
        yield "Values were not read, so only names, shapes and dtypes were compared."
    elif result.exact and search.unchecked:
        yield "Some tensors have no checksum in common, so their bits could not be compared."
    for side, prefix in zip("AB", names.prefixes, strict=True):
        if prefix:
            yield f"Names in {side} were matched without their prefix '{prefix}'."
    for rule in list(names.unused)[:10]:
        yield f"The mapping's rule for '{rule}' paired nothing."


def _doubts(runs: Sequence[Run], steps: Sequence[set[int]]) -> Iterator[str]:
    """Why records that agree may not show that their runs are equal. `steps` are those that each has."""
    # A step that was cut off has some numbers too, so the steps that were completed count.
    reached = [min(found, default=0) + run.steps for found, run in zip(steps, runs, strict=True)]
    for side, (run, other) in enumerate((runs, runs[::-1])):
        name, ending = "AB"[side], _ENDINGS.get(run.status, f"was {run.status}")
        if (lapses := run.lapses) != [NO_TRAINING]:  # one pass can be compared
            yield from (f"In {name}, {lapse.message}." for lapse in lapses[:_LISTED])
        stopped_short = reached[side] < reached[1 - side]
        both_broke_off = run.status == "failed" and other.status != "finished"
        if run.status not in ("finished", "unknown") and (stopped_short or both_broke_off):
            yield f"{name} {ending} after {counted(run.steps, 'step')}."


def _has_lost_rows(run: Run) -> bool:
    """Then the rest may be paired or added up wrongly, and so differ for no other reason."""
    return any("/stats-" in file for file in run.damaged)
