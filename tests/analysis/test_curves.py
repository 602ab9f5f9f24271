import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from hyperhooks.analysis import curves
from hyperhooks.analysis.curves import Curve, thin

STEPS = 20_011
places = st.sets(st.integers(0, STEPS - 1), max_size=4)


@given(spikes=places, dips=places, gaps=places, marked=places)
def test_thinning_keeps_spikes_dips_gaps_and_marked_steps(spikes, dips, gaps, marked):
    values = np.random.default_rng(0).normal(size=STEPS)
    values[list(spikes)], values[list(dips)], values[list(gaps)] = 50, -50, np.nan
    kept = thin(np.arange(STEPS) + 7, values, {place + 7 for place in marked})
    assert (spikes | dips | marked) - gaps <= set(kept)
    assert np.isnan(values[kept]).any() == bool(gaps)
    assert len(kept) < STEPS / 5


@given(broken=st.lists(st.booleans(), min_size=1, max_size=40))
def test_spans_cover_exactly_the_steps_that_are_not_finite(broken):
    curve = Curve()
    curve.add(np.arange(len(broken)), np.where(broken, np.inf, 1.0))
    covered = [step for first, last in curve.broken_spans() for step in range(first, last + 1)]
    assert covered == np.flatnonzero(broken).tolist()


def test_too_many_spans_are_joined_at_their_smallest_gaps(monkeypatch):
    monkeypatch.setattr(curves, "MOST_SPANS", 2)
    curve = Curve()
    curve.add(np.arange(20), np.where(np.isin(np.arange(20), [1, 3, 15, 18]), np.nan, 1.0))
    assert curve.broken_spans() == [(1, 3), (15, 18)]


def test_ranks_may_have_different_steps():
    curve = Curve()
    curve.add(np.array([1, 2]), np.array([1.0, 2.0]))
    curve.add(np.array([0, 1, 2]), np.array([5.0, 3.0, np.nan]))
    assert (curve.mean.tolist(), curve.peak.tolist()) == ([5, 2, 2], [5, 3, 2])
    assert curve.broken_spans() == [(2, 2)]
