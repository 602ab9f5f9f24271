"""Any damage to any file gives the right values or a named loss."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from recording import open_writer, row

import hyperhooks
from hyperhooks.findings import Check, Finding
from hyperhooks.records import cells_of
from hyperhooks.store import RawTensor, journal, verify
from hyperhooks.store.rank_files import json_line

STEPS = 6


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """One that was closed, and a copy from just before: what a kill leaves."""
    folder = tmp_path_factory.mktemp("runs")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(journal._SEGMENT_BYTES, "stats", 18_000)
        writer = open_writer(folder, "closed")
        for step in range(STEPS):
            if step == STEPS - 1:
                patch.undo()  # so that the last segment stays open
            writer.add_rows(cells_of([row([step, 1.5], name=name, step=step) for name in "ab"]))
            writer.add_series(step, "loss", 1 / (step + 1))
            writer.add_finding(Finding("odd", "error", f"At {step}.", step=step))
            writer.set_progress(step, "between", step + 1)
            writer.flush()
    writer.set_checks([Check("odd", "failed", "At 0.")])
    writer.set_note("setup", {"seed": 12345})
    writer.add_artifact("values", {"x": RawTensor("float32", (64,), np.arange(64, dtype="f4"))}, {"k": "v"})
    writer.flush()
    shutil.copytree(writer.path, folder / "killed")
    writer.close()
    assert list(folder.glob("killed/*/stats-*.parquet")) and list(folder.glob("killed/*/stats-*.arrow"))
    return folder


def contents(run):
    try:
        saved = [bytes(run.values("values#x").data), run.artifact("values").metadata]
    except hyperhooks.InputError:
        saved = []
    return {
        "stats-": run.stats().to_pylist(),
        "series-": run.series().to_pylist(),
        "findings": run.findings,
        "checks": run.checks,
        "notes": list(filter(None, [run.note("setup")])),
        "artifacts": saved,
        "progress": list(run.progress.values()),
    }


def flip(path, place):
    data = bytearray(path.read_bytes())
    index, bit = divmod(place % (8 * len(data)), 8)
    data[index] ^= 1 << bit
    path.write_bytes(data)


def cut(path, place):
    path.write_bytes((data := path.read_bytes())[: place % len(data)])


def cut_whole_lines(path, place):
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(lines[: place % len(lines)]))


def zero_a_stretch(path, place):
    data = path.read_bytes()
    start = max(0, place % len(data) - 300)
    path.write_bytes(data[:start] + bytes(len(data[start : start + 600])) + data[start + 600 :])


def delete(path, place):
    path.unlink()


@pytest.mark.parametrize("name", ["closed", "killed"])
@pytest.mark.parametrize("harm", [flip, cut, cut_whole_lines, zero_a_stretch, delete])
@settings(max_examples=12)
@given(place=st.integers(0, 2**32), from_end=st.integers(0, 300))
def test_any_damage_is_named_and_costs_only_its_file(runs, name, harm, place, from_end):
    whole = contents(hyperhooks.load(runs / name))
    assert hyperhooks.load(runs / name).damaged == {}
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copytree(runs / name, Path(folder, "run"))
        for path in sorted(path for path in copy.rglob("*") if path.is_file()):
            sound, file = path.read_bytes(), path.relative_to(copy).as_posix()
            harm(path, -1 - from_end if place % 3 == 0 else place * 2654435761)
            assert list(hyperhooks.load(copy).damaged) == [file]
            run = hyperhooks.load(copy)
            for part, items in contents(run).items():
                assert all(item in whole[part] for item in items), (file, part)
                assert part in file or items == whole[part], (file, part)
            assert run.verdict != "clean" and run.lapses
            path.write_bytes(sound)


@pytest.mark.parametrize("file", ["findings.jsonl", "series-00000.arrow"])
@pytest.mark.parametrize("share", [0.02, 0.5, 0.99])
def test_a_flipped_bit_costs_one_entry(runs, file, share, tmp_path):
    path = shutil.copytree(runs / "killed", tmp_path / "run") / "rank-00000" / file
    flip(path, int(8 * share * path.stat().st_size))
    run = hyperhooks.load(tmp_path / "run")
    assert len(run.findings) + len(run.series()) == 2 * STEPS - 1


@pytest.mark.parametrize("file", ["findings.jsonl", "contents.jsonl", "series-00000.arrow"])
def test_a_write_that_a_kill_broke_off_is_no_damage(runs, file, tmp_path):
    path = shutil.copytree(runs / "killed", tmp_path / "run") / "rank-00000" / file
    whole = path.read_bytes()
    for torn in (1, 20, 40):
        path.write_bytes(whole + whole[:torn])
        assert hyperhooks.load(tmp_path / "run").damaged == {}


def test_past_the_limit_a_file_is_checked_when_it_is_used(runs, tmp_path, monkeypatch):
    monkeypatch.setattr(verify, "MOST_BYTES", 0)
    flip(shutil.copytree(runs / "closed", tmp_path / "run") / "rank-00000/artifacts/values.safetensors", -9)
    run = hyperhooks.load(tmp_path / "run")
    assert run.damaged == {} and run.unread_files > 0
    with pytest.raises(hyperhooks.InputError, match="checksum"):
        run.values("values#x")
    assert run.damaged


@pytest.mark.parametrize("one_piece", [0, 2**20])
def test_a_segment_is_opened_only_for_its_own_steps(runs, tmp_path, monkeypatch, one_piece):
    monkeypatch.setattr(verify, "MOST_BYTES", 0)
    monkeypatch.setattr("hyperhooks.store.folder._ONE_PIECE_BYTES", one_piece)
    flip(shutil.copytree(runs / "closed", tmp_path / "run") / "rank-00000/stats-00000.parquet", 999)
    run = hyperhooks.load(tmp_path / "run")
    assert (run.stat_steps(), len(run.stats(STEPS - 1)), run.damaged) == (list(range(STEPS)), 2, {})
    assert (len(run.stats(0)), list(run.damaged)) == (0, ["rank-00000/stats-00000.parquet"])


@pytest.mark.parametrize("steps", [["0"], [[0]], [2**70], [True], 3])
def test_a_listing_with_impossible_steps_costs_no_row(runs, tmp_path, steps):
    path = shutil.copytree(runs / "closed", tmp_path / "run") / "rank-00000/contents.jsonl"
    entries = map(json.loads, path.read_bytes().splitlines())
    path.write_bytes(b"".join(json_line({**e, "steps": steps} if "steps" in e else e) for e in entries))
    run = hyperhooks.load(tmp_path / "run")
    assert (run.stat_steps(), len(run.stats(range(STEPS)))) == (list(range(STEPS)), 2 * STEPS)
    assert list(run.damaged) == ["rank-00000/contents.jsonl"]


@pytest.mark.parametrize("keep", [500, 0, None])
def test_format_1_shows_that_its_findings_are_lost(keep, tmp_path):
    run = shutil.copytree(Path(__file__).with_name("format1") / "sealed", tmp_path / "run")
    path = run / "rank-00000/findings.jsonl"
    path.unlink() if keep is None else path.write_bytes(path.read_bytes()[:keep])
    assert hyperhooks.load(run).verdict == "incomplete"


def test_format_1_shows_a_cut_segment_by_its_footer(tmp_path, monkeypatch):
    monkeypatch.setattr(verify, "_PARSED_SEGMENTS", 0)
    run = shutil.copytree(Path(__file__).with_name("format1") / "sealed", tmp_path / "run")
    cut(run / "rank-00000/stats-00000.parquet", 999)
    assert list(hyperhooks.load(run).damaged) == ["rank-00000/stats-00000.parquet"]
