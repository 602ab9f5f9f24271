import subprocess
import sys

from recording import open_writer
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
            writer.add_finding(ERROR)
        finally:
            writer.close("finished")
        rest = process.stdout.read()
        assert process.stderr.read() == ""
    assert (process.returncode, rest.count("[early]"), rest.count("[no-gradient]")) == (1, 0, 1)
