"""The closing line, `show`, the report, `assert_healthy` and the exit status all say the same."""

import re
import shutil

import pytest
import torch
from scripts import run_python, run_ranks, run_script, write_script
from support import cli, cli_json
from torch import nn

import hyperhooks
from hyperhooks.testing import assert_healthy, assert_same

SCRIPT = """
    import os, sys, torch
    from torch import nn
    case, rank = sys.argv[1], os.environ.get("RANK")
    torch.manual_seed(0)
    model = called = nn.Sequential(nn.Embedding(9, 8), nn.Flatten(), nn.Linear(24, 9))
    if case == "compiled":
        # With random numbers in it, a graph cannot be held against its recomputation.
        called = torch.compile(model.insert(1, nn.Dropout(0.1)), backend="aot_eager")
    if rank:
        torch.distributed.init_process_group("gloo")
        called = nn.parallel.DistributedDataParallel(model)
        torch.manual_seed(int(rank))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(12):
        if case == "crash" and step == 1:
            raise KeyError("boom")
        if case == "failure" and step == 4 and rank != "0":
            from hyperhooks.hooks.guard import Guard
            Guard._check_loss = None
        try:
            optimizer.zero_grad()
            ids = torch.randint(9, (8, 3))
            loss = nn.functional.cross_entropy(called(ids), ids[:, 0]) * (1 + (case == "bug" and step > 5))
            (loss / (step != 3) if case == "caught" else loss).backward()
            optimizer.step()
        except RuntimeError:
            pass
    print("finished")
    """


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    folder, done = tmp_path_factory.mktemp("verdicts"), {}
    script = write_script(folder, SCRIPT)

    def launch(case):
        return done.get(case) or done.setdefault(case, run_script(script, case, folder=folder))

    launch.script = script
    return launch


@pytest.mark.parametrize(
    ("case", "verdict", "status", "words"),
    [
        ("healthy", "clean", 0, "no faults found"),
        ("caught", "faults", 1, "1 error"),
        ("failure", "incomplete", 3, "incomplete (a part of hyperhooks failed)"),
        ("crash", "clean", 0, "the script crashed after 1 step"),
    ],
)
def test_one_verdict_everywhere(launch, case, verdict, status, words, tmp_path):
    outcome = launch(case)
    line = re.findall(r"^hyperhooks: (.*)", outcome.stderr, re.MULTILINE)[-1]
    assert line.startswith(words) and ("no faults found" in line) == (case == "healthy")
    shown = cli("show", outcome.runs)
    assert shown.returncode == status and f"hyperhooks: {line}\n" in shown.stdout
    assert ("crashed" in shown.stdout.splitlines()[0]) == (case == "crash")
    assert cli_json("show", outcome.runs)[1]["verdict"] == outcome.run.verdict == verdict
    assert cli("report", outcome.runs, "-o", tmp_path / "page.html").returncode == status
    assert f"<title>{line} " in (tmp_path / "page.html").read_text()
    if case == "healthy":
        assert_healthy(outcome.runs)
    else:
        with pytest.raises(AssertionError, match="not healthy"):
            assert_healthy(outcome.runs)


def test_blind_checks_are_counted_and_change_no_verdict(launch):
    assert not [check for check in launch("healthy").run.checks if check.blind]
    outcome = launch("compiled")
    blind = [check for check in outcome.run.checks if check.blind]
    assert outcome.run.verdict == "clean" and {check.status for check in blind} == {"skipped"}
    assert re.search(rf"no faults found, {len(blind)} checks? blind\n  Blind.*compiled", outcome.stderr)
    shown = cli("show", outcome.runs).stdout
    assert shown.index("Blind checks:") < shown.index("Other checks:") and "GradScaler" not in shown


def test_a_failure_on_another_rank_is_in_the_closing_line(launch, tmp_path):
    outcome = run_ranks(2, launch.script, "failure", forked=True, folder=tmp_path)
    assert outcome.run.verdict == "incomplete" and "hyperhooks: incomplete" in outcome.stderr


@pytest.mark.parametrize(("case", "status"), [("healthy", 0), ("caught", 1), ("failure", 1)])
def test_strict_has_the_last_word(launch, case, status, tmp_path):
    outcome = run_python(launch.script, case, folder=tmp_path, hyperhooks="strict")
    assert (outcome.status, outcome.stdout) == (status, "finished\n")


def test_a_block_whose_loop_caught_the_fault_raises_it_at_its_end():
    model = nn.Linear(2, 1)
    optimizer, finished = torch.optim.SGD(model.parameters(), 0.1), []
    with pytest.raises(hyperhooks.TrainingFault, match="nonfinite"), hyperhooks.attach(model, strict=True):
        with pytest.raises(hyperhooks.TrainingFault):
            model(torch.full((2, 2), torch.nan)).sum().backward()
            optimizer.step()
        finished.append(True)
    assert finished


ATTACHED = """
    import contextlib, multiprocessing, sys, torch, hyperhooks

    def train(model, value):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with contextlib.suppress(hyperhooks.TrainingFault):
            for _ in range(3):
                optimizer.zero_grad()
                model(torch.full((2, 2), value)).sum().backward()
                optimizer.step()

    def two_trials():
        for value in (torch.nan, 1.0):
            model = torch.nn.Linear(2, 1)
            hyperhooks.attach(model, strict=True)
            train(model, value)
        print("finished")

    case = sys.argv[1]
    if case == "worker":
        worker = multiprocessing.get_context("fork").Process(target=two_trials)
        worker.start()
        worker.join()
        sys.exit(worker.exitcode)
    if case == "notebook":
        sys.ps1 = "In : "
    if case in ("script", "notebook"):
        two_trials()
        sys.exit()
    model = torch.nn.Linear(2, 1)
    try:
        with hyperhooks.attach(model, strict=True):
            train(model, torch.nan if case == "caught" else 1.0)
            for _ in range(20 * (case == "unseen")):
                for tensor in model.parameters():
                    tensor.detach().add_(0.1)
    except hyperhooks.TrainingFault:
        print("raised")
    """


@pytest.mark.parametrize(("case", "status"), [("script", 1), ("worker", 1), ("notebook", 0)])
def test_a_later_attach_does_not_clear_a_caught_fault(case, status, tmp_path):
    outcome = run_python(write_script(tmp_path, ATTACHED), case, folder=tmp_path, hyperhooks="")
    assert (outcome.status, outcome.stdout) == (status, "finished\n"), outcome.stderr


@pytest.mark.parametrize(("case", "raises"), [("healthy", False), ("caught", True), ("unseen", True)])
def test_a_strict_block_that_joined_the_variables_run_raises_at_its_end(case, raises, tmp_path):
    outcome = run_python(write_script(tmp_path, ATTACHED), case, folder=tmp_path, hyperhooks="1")
    assert (outcome.status, outcome.stdout) == (int(raises), "raised\n" * raises), outcome.stderr


def test_compare_is_incomplete_over_a_crash_or_damage(launch, tmp_path):
    healthy, copy = launch("healthy").run.path, shutil.copytree(launch("bug").run.path, tmp_path / "copy")
    assert hyperhooks.compare(healthy, copy).verdict == "different"
    (copy / "rank-00000/series-00000.parquet").unlink()
    (copy / "rank-00000/stats-00000.parquet").unlink()
    for other, words in ((launch("crash").runs, "crashed after 1 step"), (copy, "it is missing")):
        status, answer = cli_json("compare", healthy, other, "--exact")
        assert (status, answer["verdict"], answer["equal"]) == (3, "incomplete", False)
        with pytest.raises(AssertionError, match=words):
            assert_same(other, healthy)
    assert cli("compare", healthy, copy).stdout == f"{hyperhooks.compare(healthy, copy)}\n"


def test_one_run_twice_is_bad_input(launch):
    status, answer = cli_json("compare", launch("healthy").runs, launch("healthy").run.path)
    assert status == 2 and "given twice" in answer["error"]


@pytest.mark.parametrize("steps", [20, 2])
def test_the_twelfth_model_of_a_sweep_is_audited_or_not_vouched_for(steps):
    with hyperhooks.attach() as run:
        for trial in range(12):
            model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 1))
            if trial == 11:
                model[0].register_forward_hook(lambda module, args, output: output.detach())
            optimizer = torch.optim.SGD(model.parameters(), 0.01)
            for _ in range(steps):
                optimizer.zero_grad()
                model(torch.randn(8, 4)).square().mean().backward()
                optimizer.step()
    (check,) = [check for check in run.checks if check.name == "no-gradient"]
    assert (check.status, check.blind) == (("failed", False) if steps == 20 else ("skipped", True))


@pytest.mark.parametrize("command", [["report", "-o"], ["stats", "--csv"], ["compare", "other", "--csv"]])
def test_only_a_file_of_the_same_kind_is_replaced(launch, command, tmp_path):
    runs = launch("healthy").runs
    words = [launch("bug").runs if word == "other" else word for word in command]
    ours = tmp_path / "ours"
    assert (
        cli(words[0], runs, *words[1:], ours).returncode
        == cli(words[0], runs, *words[1:], ours).returncode
        != 2
    )
    for content in (b"PK\x03\x04weights", b"<!doctype html><title>Mine</title>", b"step,rank,loss\n0,0,1\n"):
        ours.write_bytes(content)
        done = cli(words[0], runs, *words[1:], ours)
        assert (done.returncode, ours.read_bytes()) == (2, content) and "left as it is" in done.stderr
