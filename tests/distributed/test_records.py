"""What a job leaves behind: on nodes with disks of their own, when it hangs, and under other frameworks."""

import shutil
import time
from pathlib import Path

import pytest
import torch.distributed as dist
from distributed.models import Net, spread, train
from scripts import run_script, write_script
from torch.nn.parallel import DistributedDataParallel as DDP

import hyperhooks
from hyperhooks.analysis.progress import behind


def on_own_disks(rank, folder):
    with hyperhooks.attach(dir=Path(folder) / f"node{rank}"):
        train(DDP(Net()), steps=20)


def test_nodes_that_share_no_disk_are_copied_together(two_ranks, tmp_path):
    outcome = two_ranks(on_own_disks, config=None, folder=str(tmp_path))
    for node in ("node0", "node1"):
        shutil.copytree(tmp_path / node, tmp_path / "all", dirs_exist_ok=True)
    run = hyperhooks.load(tmp_path / "all")
    assert run.recorded_ranks == [0, 1]
    assert [finding.code for finding in run.findings if finding.is_alarm] == ["ranks-same-data"]
    assert outcome.stderr.count("[ranks-same-data]") == 1


def stuck_in_the_loader(rank, folder):
    """Rank 1 stands still before step 2 until the record shows rank 0 waiting for it."""
    seen = []

    def stall(step):
        while (rank, step) == (1, 2) and not seen:
            time.sleep(0.1)
            progress = hyperhooks.load(folder).progress
            places = [(state.step, state.phase) for state in progress.values()]
            if places == [(2, "backward"), (1, "between")]:
                seen.append(behind(progress))

    with hyperhooks.attach(dir=folder):
        train(DDP(Net()), rank, 2, before_step=stall)
    return seen


def test_a_hanging_job_names_the_rank_that_is_behind(two_ranks, tmp_path):
    assert two_ranks(stuck_in_the_loader, config=None, folder=str(tmp_path)).results[1] == [[1]]


def under_strict(rank, folder):
    from distributed.test_births import with_nan

    with pytest.raises(hyperhooks.TrainingFault) as stopped, hyperhooks.attach(strict=True, dir=folder):
        with_nan(rank, "fsdp2", "backward")
    return stopped.value.finding.rank, stopped.value.finding.step


def test_strict_stops_every_rank_before_a_nan_update(two_ranks, tmp_path):
    assert two_ranks(under_strict, config=None, folder=str(tmp_path)).results == [(1, 2), (1, 2)]


def watched_from_code(rank, folder):
    model, place, places = spread(Net(), "ddp")
    with hyperhooks.attach(model, dir=folder) as watched:
        train(model.module, place, places)
        dist.barrier()  # nothing else ties these ranks, and one that ends first does not wait for long
    return [finding.code for finding in watched.findings if finding.is_alarm], watched.path


def test_each_attach_of_a_job_is_one_run(two_ranks, tmp_path):
    first, second = (
        two_ranks(watched_from_code, config=None, folder=str(tmp_path)).results for _ in range(2)
    )
    assert first[0] == first[1] != second[0] == second[1]
    assert first[0][0] == ["replicas-drift"]


def test_a_single_process_loads_none_of_this(tmp_path):
    script = """
        import sys, torch
        model = torch.nn.Linear(2, 2)
        for batch in torch.utils.data.DataLoader(torch.randn(4, 2)):
            model(batch).sum().backward()
        ours = [name for name in sys.modules if name.startswith("hyperhooks")]
        print([name for name in ours if "ranks" in name or "peers" in name])
    """
    assert (
        run_script(write_script(tmp_path, script), folder=tmp_path).final
        == "['hyperhooks.wiring.features.ranks']"
    )
