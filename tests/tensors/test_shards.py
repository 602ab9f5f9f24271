import json
import subprocess
import sys
from pathlib import Path

import pytest
from support import clean_environment


@pytest.fixture(scope="module")
def facts(tmp_path_factory):
    command = [
        sys.executable,
        Path(__file__).with_name("sharded_job.py"),
        tmp_path_factory.mktemp("job") / "store",
    ]
    done = subprocess.run(command, capture_output=True, text=True, env=clean_environment(), timeout=300)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_fingerprints_add_up_over_even_uneven_empty_and_strided_shards(facts):
    assert len(facts["adds_up"]) == 21
    assert [name for name, adds_up in facts["adds_up"].items() if not adds_up] == []


def test_the_layout_names_the_mesh(facts):
    assert facts["strided"]["shape"] == [3, 70]
    assert facts["strided"]["layout"] == {
        "device": "cpu",
        "strides": [70, 1],
        "storage": "strided",
        "mesh_shape": [2, 2],
        "mesh_names": ["dp", "tp"],
        "placements": ["StridedShard(0, 2)", "Shard(0)"],
        "partial": False,
        "ranks": [0, 1, 2, 3],
        "local_shape": [3, 70],
        "global_shape": [12, 70],
    }


def test_one_rank_alone_reads_its_own_part(facts):
    layout = facts["partial"]["layout"]
    assert (layout["placements"], layout["partial"]) == (["Replicate()", "Partial(sum)"], True)
    assert (facts["partial"]["mean"], facts["outside"], facts["norms"]) == (1, 0, [2, 0])


def test_a_collective_under_way_is_read_once_it_has_finished(facts):
    assert facts["collective"] == ["AsyncCollectiveTensor", 10, "Tensor"]
