import contextlib
import json
import os
import pty
import signal
import subprocess
import sys

from recording import open_writer
from reports import write_run
from support import clean_environment, cli_json

from hyperhooks.cli import main
from hyperhooks.findings import Check, Finding
from hyperhooks.store import run as run_module

ERROR = Finding(
    "no-gradient", "error", "None came.", step=0, rank=0, owner_fqn="tower", remediation="Undo it."
)


def test_an_error_gives_status_1_and_skips_give_their_reasons(tmp_path, capsys):
    writer = open_writer(tmp_path)
    writer.add_finding(ERROR)
    writer.set_checks([Check(name, "skipped", "it is compiled", blind=True) for name in "ab"])
    writer.set_progress(40_002, "between", 3)
    writer.close("finished")
    status, shown = cli_json("show", HYPERHOOKS_DIR=tmp_path)
    assert (status, shown["format"], shown["steps"], shown["ranks"]) == (1, 2, 3, 1)
    assert shown["findings"] == [ERROR.to_json()] and len(shown["checks"]) == 2
    assert main(["show", str(writer.path)]) == 1
    text = capsys.readouterr().out
    assert str(ERROR) in text and "a, b: it is compiled" in text and "last seen" not in text


def test_no_run_is_bad_input(tmp_path):
    status, shown = cli_json("show", tmp_path)
    assert status == 2 and "no run here" in shown["error"]


def test_a_killed_job_of_many_ranks_is_told_in_few_lines(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(run_module, "SILENCE_SECONDS", -1)
    for rank in range(60):
        writer = open_writer(tmp_path, "run", rank, 1024)
        writer.add_finding(Finding("odd", "warning", "Odd.", step=rank))
        writer.set_progress(7, "data" if rank == 41 else "backward", 7)
        writer.close("running")
    assert main(["show", str(tmp_path)]) == 3
    text = capsys.readouterr().out
    for part in (
        "7 steps, 1,024 ranks, killed",
        "rank 41: step 7, data",
        "ranks 0-40, 42-59: step 7, backward",
        "ranks 60-1023: never wrote",
        "Behind the others: rank 41.",
        "57 more of [odd]",
    ):
        assert part in text
    assert len(text.splitlines()) < 30


def test_follow_prints_each_finding_once_and_ends_with_the_run(tmp_path):
    writer = open_writer(tmp_path)
    writer.add_finding(Finding("early", "warning", "First."))
    command = [sys.executable, "-m", "hyperhooks", "show", tmp_path, "--follow"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, env=clean_environment(), **pipes) as process:
        try:
            assert "[early]" in process.stdout.readline()
            assert any("not closed yet" in line for line in process.stdout)
            writer.add_finding(ERROR)
        finally:
            writer.close("finished")
        rest = process.stdout.read()
        assert process.stderr.read() == ""
    assert (process.returncode, rest.count("[early]"), rest.count("[no-gradient]")) == (1, 0, 1)


def test_follow_in_a_terminal_draws_a_live_screen_and_leaves_it_at_ctrl_c(tmp_path):
    writer = open_writer(tmp_path)
    writer.add_finding(ERROR)
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "hyperhooks", "show", tmp_path, "--follow"]
    environment = clean_environment(TERM="xterm", COLUMNS=100, LINES=30, PYTHONIOENCODING="utf-8")
    with subprocess.Popen(command, stdout=theirs, env=environment) as process, open(ours, "rb") as terminal:
        os.close(theirs)
        try:
            assert any(b"So far: 1 error" in line for line in terminal)
            for step in range(20):
                writer.add_series(step, "loss", 20.0 - step)
            assert any("█".encode() in line for line in terminal)
        finally:
            process.send_signal(signal.SIGINT)
        assert any(b"\x1b[?1049l" in line for line in terminal)  # back on the shell's own screen
        assert any(b"Fix: Undo it." in line for line in terminal)
        with contextlib.suppress(OSError):  # it must have the terminal until its last line
            terminal.read()
    writer.close()
    assert process.returncode == 1


def test_the_vital_signs_stand_in_the_text_and_in_json(tmp_path, capsys):
    series = [(step, name, 10.0 - step) for step in range(8) for name in ("loss", "grad_norm", "trainer/kl")]
    series += [(0, "chance_loss", 9.0), (0, "update_ratio", 0.01), (5, "update_ratio", 0.002)]
    trained = [
        {"root": "M", "part": part, "trainable": 6 * (part == "head"), "total": 6}
        for part in ("head", "tower")
    ]
    run = str(write_run(tmp_path, series=series, notes={"trained": trained}))
    main(["show", run])
    text = capsys.readouterr().out
    assert "The trainer logged:\n  kl: from 10 to 3\n" in text
    assert text.splitlines()[-7:-2] == [
        "  Loss: from 10 to 3 (chance is 9), falling over the last 8 steps",
        "  Gradient norm: from 10 to 3",
        "  Update / weight: from 0.01 to 0.002",
        "  Trained: 6 of 12 parameters (head: 6)",
        "  Frozen: tower: 6",
    ]
    main(["show", run, "--json"])
    shown = json.loads(capsys.readouterr().out)
    assert shown["vitals"]["loss"] == {"first": 10, "last": 3, "non_finite_from": None}
    assert shown["vitals"]["trend"] == {"direction": "falling", "steps": 8}
    assert shown["frozen"] == [{"name": "tower", "parameters": 6}]


def test_follow_does_not_wait_for_a_run_that_is_in_the_home_folder(tmp_path, monkeypatch, capsys):
    open_writer(tmp_path / "runs").close("finished")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HYPERHOOKS_DIR", "~/runs")
    main(["show", "--follow"])
    printed = capsys.readouterr()
    assert "finished" in printed.out and "Waiting" not in printed.err
