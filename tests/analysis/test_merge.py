import itertools
import math

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from recording import record, row

from hyperhooks import load
from hyperhooks.analysis.merge import STATISTICS, merge
from hyperhooks.records import Layout, cells_of
from hyperhooks.store.encoding import encode_stats

WHOLE = np.random.default_rng(0).normal(size=(4, 6))


def table_of(rows_by_rank):
    return pa.Table.from_batches(
        [encode_stats(cells_of(rows), rank) for rank, rows in enumerate(rows_by_rank) if rows]
    )


def merged(*rows):
    """The one merged row of one row on each rank; None stands for a rank without."""
    (result,) = merge(table_of([[item] if item else [] for item in rows])).to_pylist()
    return result


def distribute(values, mesh_shape, placements, first_rank=0, **fields):
    """Each rank's row, cut as torch.chunk cuts."""
    ranks = tuple(range(first_rank, first_rank + math.prod(mesh_shape)))
    layout = Layout(mesh_shape=mesh_shape, placements=placements, ranks=ranks, global_shape=values.shape)
    for coordinate in itertools.product(*map(range, mesh_shape)):
        local = values
        for placement, size, index in zip(placements, mesh_shape, coordinate, strict=True):
            if "Shard" in placement:
                axis = int(placement.partition("(")[2][0])
                width = -(-local.shape[axis] // size)
                local = local.take(np.arange(local.shape[axis])[index * width : (index + 1) * width], axis)
        yield row(local, layout=layout, **fields)


def assert_describes(result, values, skip=()):
    (expected,) = table_of([[row(values)]]).to_pylist()
    for name in {*STATISTICS, "shape", "numel", "sketch"} - set(skip):
        exact = name in ("checksum", "shape") or expected[name] is None
        assert result[name] == (
            expected[name] if exact else pytest.approx(expected[name], rel=1e-5, abs=1e-3)
        ), name


PLACEMENTS = st.sampled_from(["Replicate()", "Shard(0)", "Shard(1)", "StridedShard(0, 2)"])


@given(
    st.tuples(st.integers(1, 7), st.integers(1, 5)),
    st.lists(st.tuples(st.integers(1, 4), PLACEMENTS), min_size=1, max_size=2),
    st.sampled_from([0.0, math.nan, -math.inf]),
    st.sampled_from(["param", "output"]),
)
def test_any_cut_merges_into_the_whole(shape, cuts, special, kind):
    values = np.random.default_rng(1).normal(size=shape)
    values[-1, 0] = special
    result = merged(*distribute(values, *zip(*cuts, strict=True), kind=kind))
    assert_describes(result, values)
    assert result["merged"] in ("single", "replicas", "shards")
    assert result["ranks"] == math.prod(size for size, _ in cuts)


def test_equal_shards_are_not_taken_for_replicas():
    assert_describes(merged(*distribute(np.ones((4, 2)), (2,), ("Shard(0)",))), np.ones((4, 2)))


@pytest.mark.parametrize("kind", ["param", "grad", "output"])
def test_equal_plain_tensors_count_once(kind):
    result = merged(*[row(WHOLE, kind=kind)] * 3)
    assert_describes(result, WHOLE)
    assert (result["merged"], result["ranks"]) == ("replicas", 3)


def test_activations_of_different_data_form_the_global_batch():
    result = merged(row(WHOLE[:1]), row(WHOLE[:1]), row(WHOLE[1:], values="f#k"), row(WHOLE[1:]))
    assert_describes(result, WHOLE, skip=["checksum"])
    assert (result["merged"], result["checksum"], result["values"]) == ("batches", None, None)
    assert merged(row(WHOLE), row(WHOLE[:, :5]))["shape"] == [44]
    losses = merged(row(1.0), row(3.0))
    assert (losses["mean"], losses["shape"]) == (2, [2])


def test_tensor_parallel_groups_under_data_parallel():
    def groups(first, second, kind):
        cut = {"mesh_shape": (2,), "placements": ("Shard(1)",), "kind": kind}
        return merged(*distribute(first, **cut), *distribute(second, first_rank=2, **cut))

    assert_describes(groups(WHOLE, WHOLE, "param"), WHOLE)
    assert_describes(groups(WHOLE[:2], WHOLE[2:], "output"), WHOLE, skip=["checksum"])
    assert groups(WHOLE, WHOLE + 1, "param")["merged"] == "diverged"


def test_replicas_that_differ_are_marked_and_a_nan_is_not_hidden():
    result = merged(row(WHOLE, kind="grad"), row(WHOLE + 1, kind="grad"))
    assert_describes(result, WHOLE)
    assert result["merged"] == "diverged"
    for layout in (
        None,
        Layout(mesh_shape=(2,), placements=("Replicate()",), ranks=(0, 1), global_shape=(1,)),
    ):
        result = merged(*(row([value], kind="grad", layout=layout) for value in (1, math.nan)))
        assert (result["merged"], result["nan"], result["rank"]) == ("diverged", 1, 1)


def test_no_number_is_given_for_a_partial_or_incomplete_tensor():
    partial = merged(*distribute(WHOLE, (2, 2), ("Shard(0)", "Partial(sum)")))
    short = merged(next(distribute(WHOLE, (2,), ("Shard(0)",))), None)
    assert (partial["merged"], short["merged"]) == ("partial", "incomplete")
    for result in (partial, short):
        assert all(result[name] is None for name in (*STATISTICS, "sketch"))
        assert (result["shape"], result["numel"]) == ([4, 6], 24)
    assert_describes(merged(*distribute(WHOLE, (1, 2), ("Partial(sum)", "Shard(0)"))), WHOLE)


def test_unread_tensors_and_senseless_layouts():
    unread = merged(*distribute(WHOLE, (2,), ("Shard(0)",), packed=None))
    assert (unread["merged"], unread["shape"], unread["norm"], unread["nan"]) == (
        "shards",
        [4, 6],
        None,
        None,
    )
    senseless = Layout(mesh_shape=(1,), placements=("Shard(0)",), ranks=(0, 1, 2), global_shape=(4, 6))
    assert_describes(merged(row(WHOLE, layout=senseless)), WHOLE)


def test_stages_steps_and_repeats_stay_apart(tmp_path):
    stages = [[row(name=name, step=step) for step in (0, 1)] + [row(name="both")] * 2 for name in ("b", "a")]
    run = load(record(tmp_path, stages))
    for table in (run.stats(), run.stats(encoded=True)):
        found = [(item["name"], item["step"], item["ranks"]) for item in merge(table).to_pylist()]
        assert found == [("b", 0, 1), ("b", 1, 1), ("both", 0, 2), ("both", 0, 2), ("a", 0, 1), ("a", 1, 1)]
    assert merge(run.stats(steps=9)).schema == merge(run.stats()).schema


def test_real_dtensor_shards_match_the_single_process_tensor():
    import torch
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    from hyperhooks.tensors.measure import measure

    def measured(tensor, name):
        info, packed = measure(tensor)
        return row(name=name, kind="param", info=info, packed=packed)

    whole = torch.randn(3, 1501, generator=torch.Generator().manual_seed(0))
    cuts = [(Shard(0), Shard(1)), (Replicate(), Shard(0)), (Shard(0), Shard(0)), (Replicate(), Replicate())]
    rows_by_rank = []
    for rank in range(4):  # cutting a tensor needs no peer, so one process can be each rank in turn
        torch.distributed.init_process_group("fake", rank=rank, world_size=4, store=FakeStore())
        try:
            mesh = init_device_mesh("cpu", (2, 2))
            shards = [distribute_tensor(whole, mesh, cut, src_data_rank=None) for cut in cuts]
            rows_by_rank.append([measured(shard, str(index)) for index, shard in enumerate(shards)])
        finally:
            torch.distributed.destroy_process_group()
    (expected,) = table_of([[measured(whole, "")]]).to_pylist()
    results = merge(table_of(rows_by_rank)).to_pylist()
    assert [result["merged"] for result in results] == ["shards", "shards", "shards", "replicas"]
    for result in results:
        assert (result["checksum"], result["shape"]) == (expected["checksum"], [3, 1501])
        for name in ("min", "max", "mean", "norm", "sketch"):
            assert result[name] == pytest.approx(expected[name], abs=1e-4)
