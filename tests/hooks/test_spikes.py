import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from scripts import run_ranks, write_script
from support import clean_environment, cli, cli_json
from torch import nn
from toys import codes

import hyperhooks
from hyperhooks.hooks.spikes.hook import RING_STEPS, SpikeHook
from hyperhooks.hooks.spikes.outliers import excess, first_mover

pytestmark = pytest.mark.usefixtures("no_failure_of_ours")

REGRESSION = """
import os, torch
from torch import nn

rank = int(os.environ.get("RANK", 0))
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 1))
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
torch.manual_seed(1 + rank)
for step in range(int(os.environ["STEPS"])):
    x = torch.randn(16, 8)
    y = x[:, :1] + 0.3 * torch.randn(16, 1)
    if step == 3000 and rank == 1:
        y += 10
    nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()
    optimizer.zero_grad()
"""


def regress(steps, meddle, hooks=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-2)
    with hyperhooks.attach(model, optimizer, hooks) as run:
        for step in range(steps):
            x = torch.randn(32, 8)
            y = x[:, :1] + 0.3 * torch.randn(32, 1)
            before = model[2].weight.detach().clone()
            nn.functional.mse_loss(model(meddle(step, x, model)), y).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 2.0)
            optimizer.step()
            optimizer.zero_grad()
    return run, (model[2].weight - before).norm().item()


def test_a_poisoned_batch_is_traced_to_its_step_and_field():
    run, last_update = regress(3001, lambda step, x, model: x * 50 if step == 3000 else x)
    (spike,) = run.findings
    assert (spike.code, spike.severity, spike.step, spike.facts["odd_field"]) == (
        "spike",
        "info",
        3000,
        "input",
    )
    ring = hyperhooks.load(run.path).note("spike-3000")["steps"]
    assert [entry["step"] for entry in ring] == list(range(3001 - RING_STEPS, 3001))
    assert ring[-1]["clipped_grad_norm"] == 2.0 < ring[-1]["grad_norm"]
    assert ring[-1]["update_norms"]["2"] == pytest.approx(last_update, rel=0.5)
    assert len({entry["batch"][0]["checksum"] for entry in ring}) == RING_STEPS


def test_the_layer_that_moved_first_is_named():
    def meddle(step, x, model):
        if step == 0:
            model[0].weight.register_hook(lambda gradient: gradient * model.gain)
        model.gain = {197: 6, 198: 6, 199: 6, 200: 100}.get(step, 1)
        return x

    run, _ = regress(210, meddle, [SpikeHook()])
    assert [finding.owner_fqn for finding in run.findings][-1] == "0"
    assert run.findings[-1].facts["moved_first"]["step"] == 197
    assert codes(run) == []


def test_noise_is_no_spike():
    random = np.random.default_rng(0)
    values = np.exp(0.3 * random.standard_normal(5000)).tolist()
    assert not any(excess(values[i], values[i - 56 : i], 3.0) > 1 for i in range(56, 5000))
    assert excess(20.0, values[:56], 3.0) > 1
    assert first_mover(np.ones((40, 3))) is None


def test_on_two_ranks_it_is_traced_to_its_rank(tmp_path):
    script = write_script(tmp_path, REGRESSION + "torch.distributed.destroy_process_group()")
    done = run_ranks(2, script, forked=True, folder=tmp_path, STEPS=3010)
    assert done.alarms == []
    (spike,) = [finding for finding in done.run.findings if finding.step == 3000]
    assert (spike.rank, spike.facts["ranks"]) == (1, [0, 1])
    assert "rank 1 stood out" in spike.message


def test_a_live_job_records_its_next_steps_on_request(tmp_path):
    runs = tmp_path / "runs"
    environment = clean_environment(HYPERHOOKS="1", HYPERHOOKS_DIR=runs, STEPS=10**9)
    script = write_script(tmp_path, REGRESSION + "    __import__('time').sleep(0.01)")

    def requested_steps():
        return [
            step for step in hyperhooks.load(runs).stat_steps() if step not in (0, 10, 100) and step % 1000
        ]

    with subprocess.Popen([sys.executable, script], env=environment) as job:
        try:
            while job.poll() is None and cli_json("record", runs, "--steps", 5)[0]:
                time.sleep(0.5)
            deadline = time.monotonic() + 120
            while len(requested_steps()) < 4 and time.monotonic() < deadline:
                time.sleep(0.2)
        finally:
            job.terminate()
    steps = requested_steps()
    assert 4 <= len(steps) <= 5
    assert steps[-1] - steps[0] <= 4


def test_a_finished_run_cannot_be_asked():
    run, _ = regress(1, lambda step, x, model: x, [])
    done = cli("record", run.path)
    assert (done.returncode, "not live" in done.stderr) == (2, True)
