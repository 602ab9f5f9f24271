"""In every strategy a watched run is the same run, is recorded rightly, and raises no alarm."""

import pytest
import torch
import torch.distributed as dist
from distributed.models import Net, spread, train, train_pipeline

import hyperhooks
from hyperhooks.analysis.merge import merge

STEPS = 4
ON_TWO = ["ddp", "ddp-views", "fsdp2", "fsdp1", "fsdp1-original", "tp", "sp"]
PIPELINES = ["ScheduleGPipe", "Schedule1F1B", "ScheduleInterleavedZeroBubble"]


def collectives():
    return {group: group._get_sequence_number_for_group() for group in dist.distributed_c10d._world.pg_map}


def healthy(rank, strategy):
    before = collectives()
    if strategy in PIPELINES:
        weights = train_pipeline(Net(), rank, strategy, STEPS)
    else:
        weights = train(*spread(Net(), strategy), STEPS)
    return weights, sum(count - before.get(group, 0) for group, count in collectives().items())


@pytest.fixture
def job(request, strategy):
    return request.getfixturevalue("four_ranks" if strategy in ("2d", "hsdp") else "two_ranks")


@pytest.mark.parametrize("strategy", [*ON_TWO, *PIPELINES, "2d", "hsdp"])
def test_the_weights_and_the_collectives_are_those_of_an_unwatched_run(job, strategy):
    bare = job(healthy, config=None, strategy=strategy)
    for config in ("1", "stats"):
        watched = job(healthy, config=config, strategy=strategy)
        assert watched.results == bare.results
        assert watched.alarms == []
        assert watched.run.recorded_ranks == list(range(job.size))
        assert {state.steps for state in watched.run.progress.values()} == {STEPS}
        assert watched.stderr.count("Record:") == 1
    names = set(watched.run.stats(kinds="output")["name"].to_pylist())
    assert {"", "embed", "blocks.0.up", "blocks.1", "head"} <= names
    assert set(watched.run.stats(kinds="grad")["step"].to_pylist()) == set(range(STEPS))


def merged_rows(run, kinds):
    rows = merge(run.stats(kinds=kinds)).to_pylist()
    return {(row["step"], row["name"], row["kind"]): row for row in rows}


def assert_alike(rows, references):
    assert rows.keys() == references.keys()
    for key, reference in references.items():
        assert rows[key]["shape"] == reference["shape"], key
        for column in ("min", "max", "mean", "norm", "sketch"):
            assert rows[key][column] == pytest.approx(reference[column], abs=2e-5), (key, column)


@pytest.fixture
def single_run(tmp_path):
    import torch

    torch.manual_seed(0)
    with hyperhooks.attach(config="stats", dir=tmp_path / "single") as watched:
        train(Net(), steps=STEPS)
    return hyperhooks.load(watched)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2", "tp", "2d", "hsdp"])
def test_merged_weights_and_gradients_are_a_single_process_s(job, strategy, single_run):
    if torch.__version__ < "2.9" and strategy not in ("ddp", "tp"):
        pytest.skip("this torch's gloo sums where FSDP asks it to average")
    kinds = ["param", "grad"]
    rows, references = (
        merged_rows(job(healthy, config="stats", strategy=strategy).run, kinds),
        merged_rows(single_run, kinds),
    )
    assert_alike(rows, references)
    first_weights = [key for key in rows if key[0] == 0 and key[2] == "param"]
    assert all(rows[key]["checksum"] == references[key]["checksum"] for key in first_weights)


def test_tensor_parallel_activations_merge_by_their_layout(two_ranks, single_run):
    kinds = ["output", "grad_output"]
    rows = merged_rows(two_ranks(healthy, config="stats", strategy="tp").run, kinds)
    assert_alike(rows, merged_rows(single_run, kinds))
    for kind in kinds:
        outcomes = [rows[0, f"blocks.1.{name}", kind]["merged"] for name in ("up", "act", "down")]
        assert outcomes == ["shards", "shards", "replicas"]


def test_sequence_parallel_marks_partial_gradients_and_joins_the_sequence(two_ranks):
    rows = merged_rows(two_ranks(healthy, config="stats", strategy="sp").run, ["grad", "output"])
    partial = rows[0, "blocks.0.norm.weight", "grad"]
    assert (partial["merged"], partial["norm"]) == ("partial", None)
    assert (rows[0, "blocks.0", "output"]["merged"], rows[0, "blocks.0", "output"]["shape"]) == (
        "shards",
        [8, 4, 8],
    )
