"""Ranks side by side, the ranges of narrow formats, and the precision ranking."""

from __future__ import annotations

import math

from hyperhooks.analysis.ranges import RangeUse
from hyperhooks.analysis.rank_spread import RankAccount
from hyperhooks.analysis.survey import Survey
from hyperhooks.phrases import first_few
from hyperhooks.report.html import cells, notes
from hyperhooks.report.html.cells import Cell, Labels, Table
from hyperhooks.store import Run

_MOST_RANKS = 256
_MOST_TENSORS = 1_000
_FAR = 10


def ranks(survey: Survey) -> Table | None:
    if len(survey.run.recorded_ranks) < 2:
        return None
    accounts, labels = survey.ranks.outliers_first(), Labels(survey.catalog)
    numeric = ("Rank", "First NaN at step", "Loss", "Gradient norm", "× median")
    return Table(
        ("Rank", "Own findings", "Last seen", *numeric[1:], "Tensor farthest from the other ranks"),
        [_rank_row(account, survey.run, labels) for account in accounts[:_MOST_RANKS]],
        "Outliers come first. Loss and gradient norm are medians over the steps. Ranks see different batches "
        "and shards, so some distance is normal." + cells.more(len(accounts), _MOST_RANKS, "ranks"),
        numeric,
    )


def _rank_row(account: RankAccount, run: Run, labels: Labels) -> list[Cell]:
    state, far = run.progress.get(account.rank), account.departure
    seen = ""
    if state is not None:
        seen = "finished" if state.status == "finished" else f"step {state.step}, {state.phase}"
    broke = account.first_non_finite
    return [
        Cell(str(account.rank)),
        Cell(cells.short(first_few(dict.fromkeys(account.alarms))), "error"),
        Cell(cells.short(seen), "warning" if account.is_behind else ""),
        cells.number(broke)._replace(style="" if broke is None else "error"),
        *(cells.number(account.medians.get(name)) for name in ("loss", "grad_norm")),
        Cell(f"{far.factor:.3g}", "" if 1 / _FAR < far.factor < _FAR else "warning") if far else Cell("1"),
        Cell(f"{labels.full(far.tensor)}, step {far.step:,}" if far else "", "name"),
    ]


def ranges(survey: Survey) -> Table:
    uses, labels = survey.ranges.fullest_first(), Labels(survey.catalog)
    if not uses:
        return Table(note="No fp16 or fp8 tensor was recorded.")
    numeric = ("Peak", "Of the limit", "Saturated", "Zeros", "NaN or inf")
    return Table(
        ("Tensor", "Format", "Range used", *numeric),
        [_range_row(use, labels) for use in uses[:_MOST_TENSORS]],
        "The track is the format's range on a log scale, from its smallest magnitude to its limit. "
        "The bar runs from the tensor's root mean square to its peak. Figures are of the worst step and rank."
        + cells.more(len(uses), _MOST_TENSORS, "tensors"),
        numeric,
    )


def _range_row(use: RangeUse, labels: Labels) -> list[Cell]:
    def along(value: float) -> float:
        return min(1.0, math.log(max(value, use.smallest) / use.smallest, use.limit / use.smallest))

    return [
        cells.name(labels.full(use.tensor)),
        Cell(use.dtype),
        Cell("", bar=(along(use.lowest_rms), along(use.peak))),
        cells.number(use.peak),
        cells.share(use.peak / use.limit),
        cells.share(use.saturated),
        cells.share(use.zeros),
        cells.share(use.non_finite, "error"),
    ]


def precision(run: Run) -> Table:
    note = notes.read(run, "precision", notes.Precision)
    if note is None or not note.layers:
        return Table(
            note="HYPERHOOKS=precision ranks the layers by what a cast to fp8 or fp16 loses, or would lose."
        )
    several = len({cast.root for cast in note.layers}) > 1
    numeric = ("Step", "Scale", "Flushed to zero", "Saturated", "Rows lost", "SNR (dB)")
    return Table(
        ("Layer", "Operand", "Cast to", *numeric),
        [_cast_row(cast, several) for cast in note.layers[:_MOST_TENSORS]],
        "The worst come first, each at its worst step. A what-if cast was only simulated. A row is lost when "
        "half of its energy is." + cells.more(len(note.layers), _MOST_TENSORS, "casts"),
        numeric,
    )


def _cast_row(cast: notes.Cast, with_root: bool) -> list[Cell]:
    shares = (cast.flushed, cast.saturated, cast.rows_lost)
    return [
        cells.name(".".join(filter(None, [cast.root if with_root or not cast.name else "", cast.name]))),
        Cell(cells.short(cast.operand)),
        Cell(cells.short(cast.format) + (" (what if)" if cast.what_if else "")),
        cells.number(cast.step),
        cells.number(cast.scale),
        *(cells.share(value, "warning" if (value or 0) >= 0.1 else "") for value in shares),
        Cell("–" if cast.snr_db is None else f"{cast.snr_db:.1f}"),
    ]
