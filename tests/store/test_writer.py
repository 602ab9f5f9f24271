import dataclasses
import errno
import math
import os
import shutil
import threading
import time

import numpy as np
import pytest
from recording import open_writer, record, row

from hyperhooks import load
from hyperhooks.findings import Check, Finding
from hyperhooks.records import ROW_WIDTH, Stats, cells_of
from hyperhooks.store import RawTensor, journal, paths, worker
from hyperhooks.store import writer as writer_module
from hyperhooks.store.writer import RunWriter, new_run_name

FINDING = Finding("no-gradient", "error", "None came.", step=3, rank=0, owner_fqn="tower", facts={"a": [1]})
BYTES = {"x": RawTensor("uint8", (1000,), bytes(1000))}


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_names_sort_by_time_and_are_unique():
    names = [new_run_name() for _ in range(200)]
    assert len(set(names)) == 200
    assert [name[:22] for name in names] == sorted(name[:22] for name in names)


def test_rows_come_back_as_stats_unpack_gives_them(tmp_path):
    rows = [
        row([[1, -2, 0], [math.nan, math.inf, 5]], operator="mm", parent="", source="a.py:1", values="f#k"),
        row([math.nan]),
        row([]),
        row(3.0, name=""),
        row([1e150]),
        row([1e-150], name="层\n'"),
        row(packed=None),
    ]
    found = load(record(tmp_path, [rows])).stats().to_pylist()
    assert len(found) == len(rows)
    for given, stored in zip(rows, found, strict=True):
        stats = dataclasses.asdict(Stats.unpack(given.info, given.packed))
        sketch = stats.pop("sketch")
        assert stored.pop("sketch") == (sketch and pytest.approx(sketch, rel=1.2e-7, abs=0))
        own = {name: value for name, value in given._asdict().items() if name not in ("info", "packed")}
        own |= {"padding": None, "random": None}
        assert stored == {
            **stats,
            **own,
            "rank": 0,
            "shape": list(stats["shape"]),
            "layout": given.info.layout,
        }


def test_a_live_run_can_be_read(tmp_path):
    writer = open_writer(tmp_path)
    writer.add_finding(FINDING)
    assert load(tmp_path).findings == [FINDING]
    writer.add_rows(cells_of([row()]))
    writer.add_series(7, "loss", 0.5)
    writer.set_note("setup", {"lr": math.nan})
    writer.set_checks([Check("a", "passed")])
    writer.set_progress(40_000, "backward", 2)
    writer.flush()
    run = load(tmp_path)
    assert (run.status, run.progress[0].step, run.progress[0].phase) == ("running", 40_000, "backward")
    assert run.series().to_pylist() == [{"step": 7, "rank": 0, "name": "loss", "value": 0.5}]
    assert (len(run.stats()), run.note("setup"), run.checks) == (1, {"lr": "nan"}, [Check("a", "passed")])
    writer.close("failed")
    writer.close("finished")
    assert (load(tmp_path).status, len(run.stats())) == ("failed", 1)


def test_segments_roll_and_other_tools_read_them(tmp_path, monkeypatch):
    import duckdb
    import pandas

    monkeypatch.setitem(journal._SEGMENT_BYTES, "stats", 1)
    monkeypatch.setattr(writer_module, "BATCH_ROWS", 7)
    path = record(tmp_path, [[row(step=step) for step in range(50)]] * 2)
    files = sorted(path.glob("*/stats-*"))
    assert len(files) > 10 and {file.suffix for file in files} == {".parquet"}
    assert load(path).stats(ranks=1)["step"].to_pylist() == list(range(50))
    query = f"select count(*), max(name), max(len(sketch)) from '{path}/*/stats-*.parquet' where rank = 1"
    assert duckdb.sql(query).fetchall() == [(50, "layer", 16)]
    assert pandas.read_parquet(files)["checksum"].dtype == np.uint64


def test_a_restart_overwrites_nothing(tmp_path):
    first = record(tmp_path, [[row(name="old")]] * 2)
    second = record(tmp_path, [[row(name="new")]] * 2)
    assert load(first).stats()["name"].to_pylist() == ["old", "old"]
    assert load(tmp_path).path == second != first
    assert load(second).stats()["name"].to_pylist() == ["new", "new"]


def test_a_folder_that_cannot_be_made_raises(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError):
        RunWriter(tmp_path / "file", "run")


def use(writer):
    writer.add_rows(cells_of([row()]))
    writer.add_series(0, "loss", 1.0)
    writer.add_artifact(new_run_name(), BYTES, {})
    writer.set_note("a", 1)
    writer.add_finding(FINDING)
    writer.close("finished")


def test_a_deleted_directory_is_reported_once_and_not_made_again(tmp_path):
    writer = open_writer(tmp_path)
    shutil.rmtree(writer.path)
    writer.set_progress(1, "data", 1)
    eventually(lambda: writer.failures)
    use(writer)
    assert len(writer.failures) == 1 and not writer.active and not writer.path.exists()


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_refuses_is_reported_once(tmp_path, monkeypatch, code):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    writer = open_writer(tmp_path)
    writer.add_finding(FINDING)
    monkeypatch.setattr(paths, "_write", refuse)
    use(writer)
    assert len(writer.failures) == 1 and os.strerror(code) in writer.failures[0]
    assert load(tmp_path).findings == [FINDING]


def test_a_slow_disk_holds_the_caller_back(tmp_path, monkeypatch):
    monkeypatch.setattr(writer_module, "MAX_WAITING_ROWS", 100)
    monkeypatch.setattr(worker, "QUEUE_BYTES", 3000)
    write = paths._write
    monkeypatch.setattr(
        paths, "_write", lambda *arguments, **options: (time.sleep(0.01), write(*arguments, **options))
    )
    writer = open_writer(tmp_path)
    for step in range(20):
        writer.add_rows(cells_of([row(step=step)] * 60))
        assert writer.add_artifact(f"step-{step}", BYTES, {})
        assert len(writer._waiting["stats"]) <= 100 * ROW_WIDTH
        assert len(load(tmp_path).artifacts()) >= step - 1
    writer.close("finished")
    assert (len(load(tmp_path).stats()), len(load(tmp_path).artifacts())) == (1200, 20)


def test_a_disk_that_hangs_is_given_up(tmp_path, monkeypatch):
    writer, release = open_writer(tmp_path), threading.Event()
    monkeypatch.setattr(worker, "PATIENCE", 0.05)
    monkeypatch.setattr(paths, "publish", lambda *_: release.wait())
    writer.add_artifact("a", BYTES, {})
    writer.close("finished")
    release.set()
    assert "has not answered" in writer.failures[0]


def test_artifacts_keep_to_their_budget_and_their_folder(tmp_path):
    writer = open_writer(tmp_path)
    writer.artifact_budget = 2500
    assert [writer.add_artifact(name, BYTES, {}) for name in ("../../a", "../../a", "长" * 200, "c")] == [
        True,
        False,
        True,
        False,
    ]
    assert writer.add_artifact("nan", BYTES, {"why": "inf"}, required=True)
    assert load(tmp_path).artifact("nan").metadata == {"why": "inf"}
    writer.close("finished")
    run = load(tmp_path)
    assert {path.parent.name for path in tmp_path.rglob("*.safetensors")} == {"artifacts"}
    assert all(run.values(f"{name}#x").shape == (1000,) for name in [*run.artifacts(), "长" * 200])


def test_the_safetensors_library_opens_every_dtype(tmp_path):
    import safetensors

    widths = {
        "bool": 1,
        "bfloat16": 2,
        "float8_e4m3fn": 1,
        "float8_e5m2fnuz": 1,
        "int64": 8,
        "complex128": 16,
    }
    tensors = {dtype: RawTensor(dtype, (1, 3), b"\1" * 3 * width) for dtype, width in widths.items()}
    tensors["empty"] = RawTensor("float32", (0, 6), np.zeros((0, 6), np.float32))
    tensors["scalar"] = RawTensor("float32", (), np.array(2, np.float32))
    writer = open_writer(tmp_path)
    writer.add_artifact("all", tensors, {})
    writer.close("finished")
    pytest.importorskip("safetensors", "0.7", "an older one lacks some of these dtypes")
    theirs = dict(safetensors.deserialize(next(tmp_path.rglob("*.safetensors")).read_bytes()))
    assert (theirs["bfloat16"]["dtype"], theirs["float8_e4m3fn"]["dtype"]) == ("BF16", "F8_E4M3")
    ours = load(tmp_path).artifact("all").tensors
    for key, (dtype, shape, data) in tensors.items():
        assert (ours[key].dtype, ours[key].shape) == (dtype, shape)
        assert bytes(ours[key].data) == bytes(theirs[key]["data"]) == memoryview(data).tobytes()


def test_long_series_stay_small(tmp_path):
    writer = open_writer(tmp_path)
    for index, value in enumerate(np.random.default_rng(0).random(200_000).tolist()):
        writer.add_series(index // 4, "abcd"[index % 4], value)
    writer.close("finished")
    assert len(load(tmp_path).series()) == 200_000
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.parquet")) < 2_000_000
