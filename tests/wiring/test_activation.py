"""The variable alone, in real processes."""

import signal
import subprocess
import sys
import time

import pytest
from scripts import run_python, run_script, write_script
from support import clean_environment, cli

import hyperhooks

LOOP = """
import torch
from torch import nn

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

def train(steps=3):
    for _ in range(steps):
        model(torch.randn(6, 4)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
"""


def loop(tmp_path, ending="train()", start=""):
    return write_script(tmp_path, f"{start}\n{LOOP}\n{ending}\n")


@pytest.mark.parametrize("value", ["", "0"])
def test_with_the_variable_off_nothing_is_imported(value, tmp_path):
    code = "import sys; print([name for name in sys.modules if name.startswith('hyperhooks')])"
    assert run_python("-c", code, folder=tmp_path, hyperhooks=value).final == "[]"


def test_it_waits_for_torch_and_imports_nothing_heavy_until_then(tmp_path):
    code = "import sys; print({'torch', 'numpy', 'pydantic', 'pyarrow'} & set(sys.modules))"
    assert run_python("-c", code, folder=tmp_path).final == "set()"


def test_variables_that_the_script_sets_first_count_and_our_own_import_may_come_first(tmp_path):
    start = """
import importlib.util, os
importlib.util.find_spec("torch")
os.environ.update(HYPERHOOKS="stats", HYPERHOOKS_STEPS="1", HYPERHOOKS_DIR="elsewhere")
from hyperhooks import attach
"""
    done = run_python(loop(tmp_path, start=start), folder=tmp_path)
    assert "Training goes on" not in done.stderr
    assert set(hyperhooks.load(tmp_path / "elsewhere").stats()["step"].to_pylist()) == {1}


def test_a_misspelt_preset_stops_the_start(tmp_path):
    done = run_python(loop(tmp_path, "print('trained')"), folder=tmp_path, hyperhooks="stats,strickt")
    assert (done.status, done.stdout) == (2, "")
    assert done.stderr.strip().endswith("Did you mean 'strict'?")
    assert "Traceback" not in done.stderr


def test_the_run_command_keeps_the_scripts_arguments_and_status(tmp_path):
    script = loop(tmp_path, "import sys; train(); print(sys.argv[1:]); sys.exit(7)")
    done = cli("run", script, "--json", "--config", "x", cwd=tmp_path)
    assert (done.returncode, done.stdout.strip()) == (7, "['--json', '--config', 'x']")
    assert hyperhooks.load(tmp_path / "hyperhooks_runs").steps == 3
    assert cli("run", "absent.py").returncode == 2


def test_workers_and_other_children_leave_no_run(tmp_path):
    ending = """
import multiprocessing, os, subprocess, sys

class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        x = torch.randn(4, requires_grad=True)
        model(x).sum().backward()
        return x.grad

def infer():
    model(torch.randn(2, 4))

if __name__ == "__main__":
    train(1)
    for method in ("fork", "spawn"):
        for x in torch.utils.data.DataLoader(Data(), 4, num_workers=1, multiprocessing_context=method):
            train(1)
    child = multiprocessing.get_context("fork").Process(target=infer)
    child.start()
    child.join()
    if not os.fork():
        sys.exit()
    os.wait()
    train(1)
"""
    done = run_python(loop(tmp_path, ending), folder=tmp_path)
    assert done.alarms == []
    assert (len(list(done.runs.iterdir())), done.run.steps, done.stderr.count("Record:")) == (1, 6, 1)


def test_a_forked_child_that_trains_gets_its_own_run(tmp_path):
    ending = "import multiprocessing as m; train(2); p = m.Process(target=train); p.start(); p.join()"
    done = run_script(loop(tmp_path, ending), folder=tmp_path)
    runs = [hyperhooks.load(path) for path in done.runs.iterdir()]
    assert sorted((run.steps, run.status) for run in runs) == [(2, "finished"), (3, "finished")]


def test_several_models_and_optimizers_are_found_by_themselves(tmp_path):
    ending = """
parts = nn.ModuleDict({"encoder": nn.Linear(4, 4), "decoder": nn.Linear(4, 4)})
second = torch.optim.Adam(parts.parameters())
for _ in range(3):
    nn.MSELoss()(model(parts["decoder"](parts["encoder"](torch.randn(6, 4)))), torch.randn(6, 1)).backward()
    for each in (optimizer, second):
        each.step()
        each.zero_grad()
"""
    done = run_script(loop(tmp_path, ending), folder=tmp_path, hyperhooks="stats")
    names = {(row["root"], row["name"]) for row in done.run.stats(kinds=["grad"]).to_pylist()}
    assert {("Sequential", "0.weight"), ("ModuleDict", "decoder.bias")} < names
    assert (len(names), done.run.steps, done.alarms) == (8, 3, [])


def test_bare_tensors_are_guarded_too(tmp_path):
    source = """
        import torch
        w = torch.ones(3, requires_grad=True)
        optimizer = torch.optim.SGD([w], lr=1.0)
        for _ in range(4):
            optimizer.zero_grad()
            w.sqrt().sum().backward()
            optimizer.step()
    """
    done = run_script(write_script(tmp_path, source), folder=tmp_path)
    assert ([finding.step for finding in done.alarms], done.run.steps) == ([2], 4)


def test_attach_and_the_variable_make_one_run(tmp_path):
    ending = "import hyperhooks as h\nwith h.attach(model, optimizer, [h.StatsHook()]): train()\ntrain(2)"
    done = run_script(loop(tmp_path, ending), folder=tmp_path, hyperhooks="stats")
    outputs = [row["step"] for row in done.run.stats(kinds=["output"]).to_pylist() if row["name"] == "0"]
    assert (outputs, len(list(done.runs.iterdir()))) == ([0, 1, 2, 3, 4], 1)


@pytest.mark.parametrize(("preset", "status"), [("1", 0), ("strict", 1)])
def test_only_strict_changes_the_exit_status(preset, status, tmp_path):
    ending = "model[0].bias.register_hook(lambda gradient: gradient / 0); train()"
    done = run_script(loop(tmp_path, ending), folder=tmp_path, hyperhooks=preset)
    assert (done.status, "TrainingFault" in done.stderr) == (status, bool(status))
    assert [finding.severity for finding in done.run.findings if finding.is_alarm] == ["error"]


def test_an_exception_keeps_its_traceback_and_leaves_a_record(tmp_path):
    done = run_python(loop(tmp_path, "train(); model(torch.randn(2, 5))"), folder=tmp_path)
    assert done.status == 1
    assert "mat1 and mat2 shapes cannot be multiplied" in done.stderr
    assert "During handling" not in done.stderr
    assert (done.run.status, done.run.steps) == ("failed", 3)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_keeps_its_status_and_leaves_a_record(stop, tmp_path):
    script = loop(
        tmp_path, "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\ntrain(10**9)"
    )
    environment = clean_environment(HYPERHOOKS="1", HYPERHOOKS_DIR=tmp_path / "runs")
    with subprocess.Popen(
        [sys.executable, script], env=environment, stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            while process.poll() is None and steps_so_far(tmp_path / "runs") < 20:
                time.sleep(0.1)
            process.send_signal(stop)
            told = process.communicate(timeout=120)[1]
        finally:
            process.kill()
    assert process.returncode == -stop
    assert ("KeyboardInterrupt" in told) == (stop == signal.SIGINT)
    run = hyperhooks.load(tmp_path / "runs")
    assert run.steps >= 20
    assert run.stats().num_rows


def steps_so_far(folder):
    try:
        return hyperhooks.load(folder).steps
    except hyperhooks.InputError:
        return 0


@pytest.mark.parametrize(
    "ending",
    [
        "open(os.environ['HYPERHOOKS_DIR'], 'w').close(); train(300)",
        "train(); shutil.rmtree(os.environ['HYPERHOOKS_DIR']); time.sleep(1); train(297)",
        "train(); resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)); train(297)",
    ],
    ids=["cannot-be-made", "deleted", "full"],
)
def test_a_record_that_cannot_be_written_warns_once_and_changes_nothing(ending, tmp_path):
    script = loop(tmp_path, f"{ending}; print(model[0].bias.tolist())", "import os, resource, shutil, time")
    done = run_script(script, folder=tmp_path, hyperhooks="stats")
    bare = run_script(
        loop(tmp_path, "train(300); print(model[0].bias.tolist())"), folder=tmp_path, hyperhooks=""
    )
    assert done.final == bare.final
    assert done.stderr.count("Training goes on") == 1


def test_the_record_holds_no_secret(tmp_path):
    ending = (
        "import os, sys; model.api_key = model.mode = os.environ['TOKEN']; model.path = sys.argv[1]; train()"
    )
    done = run_script(loop(tmp_path, ending), "--password=hunter2two", folder=tmp_path, TOKEN="swordfish")
    stored = b"".join(path.read_bytes() for path in done.runs.rglob("*") if path.is_file())
    assert b"Linear" in stored
    assert b"swordfish" not in stored
    assert b"hunter2two" not in stored
