import json
import os
import pickle
import random
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from recording import open_writer, record, row

from hyperhooks import InputError, load
from hyperhooks.cli import main
from hyperhooks.findings import Check, Finding
from hyperhooks.records import cells_of
from hyperhooks.store import RawTensor, journal, tables
from hyperhooks.store.checksums import with_trailer


@pytest.fixture
def full_run(tmp_path):
    """Two ranks with every kind of file. Rank 1 also has a journal that was never sealed."""
    for rank in range(2):
        writer = open_writer(tmp_path, "run", rank, 2)
        writer.add_rows(
            cells_of([row(step=step, kind=kind) for step in range(3) for kind in ("output", "grad")])
        )
        writer.add_series(0, "loss", 1.0)
        writer.add_finding(Finding("odd", "warning", "Odd.", step=1))
        writer.set_checks([Check("odd", "failed")])
        writer.set_note("trained", [{"root": "model", "part": "a", "trainable": 1, "total": 2}])
        writer.add_artifact("saved", {"x": RawTensor("uint8", (2,), b"ab")}, {})
        writer.close("finished")
    unsealed = journal.Journal(writer._files, "stats", 1, 2)
    unsealed._segment = 1
    for step in (3, 4):
        unsealed.append(list(row(step=step)))
    writer._write_progress()
    return writer.path


def test_filters(full_run):
    run = load(full_run)
    chosen = run.stats(steps=[4, 1], ranks=1, kinds="output", columns=["step", "name"])
    assert chosen.to_pydict() == {"step": [1, 4], "name": ["layer", "layer"]}
    assert chosen.schema.field("name").type == pa.string()
    assert len(run.stats(steps=range(2, 10**12))) == 6
    assert run.stats(steps=[]).schema == run.stats(ranks=9).schema == run.stats().schema
    assert (run.stat_steps(), run.stat_steps(kinds="grad")) == ([0, 1, 2, 3, 4], [0, 1, 2])
    with pytest.raises(InputError, match="Did you mean 'norm'"):
        run.stats(columns=["nrom"])


def test_ranks_share_a_decoded_column_only_if_its_bytes_are_the_same(tmp_path):
    names = ["aa", "aa", "ab", "aa"]
    rows = [[row([rank, 1.0], name=name, step=step) for step in range(2)] for rank, name in enumerate(names)]
    run = load(record(tmp_path, rows))
    tables = [run.stats(ranks=rank, encoded=True) for rank in range(4)]
    assert [table.to_pylist() for table in tables] == [
        load(tmp_path).stats(ranks=r).to_pylist() for r in range(4)
    ]
    assert [table["name"][0].as_py() for table in tables] == names
    assert len({table["step"].chunk(0).buffers()[1].address for table in tables}) == 1
    assert run.stats(steps=1, columns="step")["step"].to_pylist() == [1] * 4


@pytest.mark.parametrize("window", [1, 2500, 10**6])
def test_going_step_by_step_gives_every_row_once(tmp_path, monkeypatch, window):
    monkeypatch.setattr(tables, "WINDOW_ROWS", window)
    monkeypatch.setattr(journal, "_ROWS_ACROSS_RANKS", 1)
    sample = row()
    rows = [sample._replace(step=step, order=order) for step in (5, 0, 7, 5) for order in range(600)]
    run = load(record(tmp_path, [rows, rows[:700]]))
    found = [(step, table.to_pydict()) for step, table in run.iter_stats(columns=["rank", "order"])]
    assert found == [(step, run.stats(step, columns=["rank", "order"]).to_pydict()) for step in (0, 5, 7)]
    assert sum(len(table["rank"]) for _, table in found) == 3100


def test_nodes_copied_together_merge_their_findings_and_checks(tmp_path):
    for rank, status in enumerate(["passed", "skipped", "passed"]):
        writer = open_writer(tmp_path / f"node{rank}", "run", rank, 4)
        writer.add_finding(Finding("shared", "error", f"The norm is {rank}.5e-3.", step=2, rank=rank))
        for _ in range(2 * (rank == 2)):
            writer.add_finding(Finding("own", "info", "Twice.", step=1))
        writer.set_checks([Check("a", status, status), Check("b", "skipped" if rank else "failed")])
        writer.close("finished")
        shutil.copytree(tmp_path / f"node{rank}", tmp_path / "all", dirs_exist_ok=True)
    run = load(tmp_path / "all")
    assert (run.ranks, run.recorded_ranks) == (4, [0, 1, 2])
    summary = [(finding.code, finding.rank, finding.facts) for finding in run.findings]
    assert summary == [("own", 2, {}), ("own", 2, {}), ("shared", 0, {"ranks": [0, 1, 2]})]
    assert run.checks == [Check("a", "skipped", "skipped"), Check("b", "failed")]


def test_the_newest_run_is_told_by_its_start(tmp_path):
    record(tmp_path, [[]], "z")
    newest = record(tmp_path, [[]], "a")
    (tmp_path / "notes.txt").touch()
    assert load(tmp_path).path == newest


def test_what_is_no_run_is_refused(full_run, tmp_path):
    for path, message in [
        (tmp_path / "absent", "No such file"),
        (full_run / "rank-00000/rank.json", "Not a directory"),
        (full_run / "rank-00000/notes", "no run here"),
        (full_run / "rank-00000", "its parent"),
    ]:
        with pytest.raises(InputError, match=message):
            load(path)
    (full_run / "rank-00001/rank.json").write_text('{"format": 3}')
    with pytest.raises(InputError, match="format 3"):
        load(full_run)


def test_a_journal_cut_anywhere_gives_its_whole_batches(full_run):
    path = full_run / "rank-00001/stats-00001.arrow"
    content, counts = path.read_bytes(), []
    for size in [*range(12), *range(12, len(content), 61), len(content)]:
        path.write_bytes(content[:size])
        run = load(full_run)
        counts.append(len(run.stats(ranks=1, steps=[3, 4], columns="step")))
        assert bool(run.damaged) == (size < len(content)), size
    assert counts == sorted(counts) and set(counts) == {0, 1, 2}


def test_each_damaged_file_is_named_and_the_rest_opens(full_run):
    files = [path for path in (full_run / "rank-00001").rglob("*") if path.is_file()]
    assert len(files) == 10
    for path in files:
        content = path.read_bytes()
        path.write_bytes(b"garbage " * 40)
        run = load(full_run)
        assert list(run.damaged) == [path.relative_to(full_run).as_posix()]
        assert (len(run.stats(ranks=0)), len(run.findings), run.ranks) == (6, 1, 2)
        path.write_bytes(content)


def test_random_damage_never_ends_in_a_traceback(full_run, capsys):
    chance = random.Random(0)
    files = sorted(path for path in (full_run / "rank-00001").rglob("*") if path.is_file())
    for path in files * 4 + [path for path in files if path.name.startswith("stats")] * 20:
        content = path.read_bytes()
        changed = bytearray(content)
        for _ in range(chance.choice([1, 5])):
            changed[chance.randrange(len(changed))] = chance.randrange(256)
        path.write_bytes(changed)
        assert main(["show", str(full_run)]) in (0, 2, 3)
        assert main(["stats", str(full_run), "--merged", "--json"]) in (0, 2)
        path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rank.json", '{"format": 1, "world_size": 1000000000000, "started": 0}'),
        (
            "progress.json",
            '{"step": 1, "phase": "a", "steps": 1, "status": "running", "moved": NaN, "alive": 1}',
        ),
        ("checks.json", '[{"name": 1}]'),
        ("notes/trained.json", "[" * 500 + "]" * 500),
        ("findings.jsonl", json.dumps({**Finding("a", "error", "").to_json(), "message": 5}) + "\n"),
    ],
)
def test_json_of_the_wrong_shape_is_damage(full_run, name, content):
    (full_run / "rank-00000" / name).write_bytes(with_trailer(content.strip().encode().ljust(400)))
    (run := load(full_run)).note("trained")
    assert list(run.damaged) == [f"rank-00000/{name}"] and "checksum" not in str(run.damaged)
    assert main(["show", str(full_run)]) == 3


def test_a_table_of_the_wrong_shape_is_damage(tmp_path):
    full_run = shutil.copytree(Path(__file__).with_name("format1") / "sealed", tmp_path / "run")
    path = full_run / "rank-00000/stats-00000.parquet"
    table = pq.read_table(path)
    for name, value in [("sketch", [1.0]), ("norm", "text"), ("step", None)]:
        column = pa.array([value] * len(table), None if value else pa.int64())
        pq.write_table(table.set_column(table.column_names.index(name), name, column), path)
        assert list(load(full_run).damaged) == ["rank-00000/stats-00000.parquet"]


def test_links_and_pipes_are_not_opened(full_run, tmp_path):
    outside = shutil.copytree(full_run / "rank-00000", tmp_path / "outside")
    shutil.rmtree(full_run / "rank-00000/artifacts")
    (full_run / "rank-00000/artifacts").symlink_to(outside / "artifacts")
    (full_run / "rank-00002").symlink_to(outside)
    (full_run / "rank-00000/notes/secret.json").symlink_to(outside / "rank.json")
    os.mkfifo(full_run / "rank-00000/stats-00007.arrow")
    run = load(full_run)
    assert (run.note("secret"), run.note("../rank"), run.artifacts(), len(run.stats(ranks=[0, 2]))) == (
        None,
        None,
        [],
        6,
    )
    for name, rank in [("saved", 0), ("saved", 2), ("../../../outside/artifacts/saved", 1)]:
        with pytest.raises(InputError):
            run.artifact(name, rank)
    assert {"rank-00002", "rank-00000/artifacts", "rank-00000/stats-00007.arrow"} <= set(run.damaged)


def test_a_segment_is_not_opened_again_for_steps_that_it_lacks(tmp_path, monkeypatch):
    monkeypatch.setitem(journal._SEGMENT_BYTES, "stats", 1)
    writer = open_writer(tmp_path)
    for step in range(4):
        writer.add_rows(cells_of([row(step=step)]))
        writer.flush()
    writer.close()
    run, opened, parse = load(tmp_path), [], pq.ParquetFile
    assert run.stat_steps() == [0, 1, 2, 3]
    monkeypatch.setattr(
        pq, "ParquetFile", lambda source, **how: opened.append(source) or parse(source, **how)
    )
    assert [run.stats(step)["step"].to_pylist() for step in range(5)] == [[0], [1], [2], [3], []]
    assert len(opened) == 4


def test_a_file_of_values_is_parsed_once_for_all_its_tensors(tmp_path, monkeypatch):
    writer = open_writer(tmp_path)
    for file in "ab":
        writer.add_artifact(file, {key: RawTensor("uint8", (2,), (file + key).encode()) for key in "xy"}, {})
    writer.close()
    run, parsed = load(tmp_path), []
    artifact = run.artifact
    monkeypatch.setattr(run, "artifact", lambda name, rank: parsed.append(name) or artifact(name, rank))
    found = [bytes(run.values(f"{file}#{key}").data) for file in "ab" for key in "xy"]
    assert (found, parsed) == ([b"ax", b"ay", b"bx", b"by"], ["a", "b"])
    run = load(tmp_path)
    run.values("a#x")
    assert bytes(pickle.loads(pickle.dumps(run)).values("b#x").data) == b"bx"
