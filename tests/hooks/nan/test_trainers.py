"""The origin is found in unchanged scripts of each trainer, and on the rank that made it."""

import pytest
from scripts import run_script, write_script
from support import free_port

MODEL = """
import torch
from torch import nn

torch.manual_seed(0)

class Root(nn.Module):
    def forward(self, x, floor):
        return (x - x.detach() + floor).sqrt() + x

x, y, floor = torch.randn(32, 4), torch.randn(32, 1), torch.ones(32, 1)
floor[21] = 0
"""
LIGHTNING = """
import lightning

class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.body, self.root, self.head = nn.Linear(4, 8), Root(), nn.Linear(8, 1)

    def training_step(self, batch, index):
        x, y, floor = batch
        hidden = nn.functional.dropout(self.body(x).relu(), 0.2)
        loss = nn.functional.mse_loss(self.head(self.root(hidden, floor)), y)
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())

trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False,
                            accumulate_grad_batches=2, precision="bf16-mixed", gradient_clip_val=1.0)
trainer.fit(Task(), torch.utils.data.DataLoader(list(zip(x, y, floor)), batch_size=4))
"""
NET = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.root, self.head = nn.Linear(4, 8), Root(), nn.Linear(8, 1)

    def forward(self, x, floor, labels):
        return {"loss": nn.functional.mse_loss(self.head(self.root(self.body(x), floor)), labels)}
"""
TRAINER = """
import transformers

arguments = transformers.TrainingArguments(
    "out", use_cpu=True, report_to=[], save_strategy="no", num_train_epochs=1, bf16=True,
    per_device_train_batch_size=4, gradient_accumulation_steps=2)

class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *args):
        return torch.utils.data.SequentialSampler(self.train_dataset)

rows = [{"x": a, "labels": b, "floor": c} for a, b, c in zip(x, y, floor)]
InOrder(Net(), arguments, train_dataset=rows).train()
"""
COMPILED = """
model = Net()
compiled, optimizer = torch.compile(model, backend="eager"), torch.optim.Adam(model.parameters())
for rows in torch.arange(32).split(8):
    optimizer.zero_grad()
    compiled(x[rows], floor[rows], y[rows])["loss"].backward()
    optimizer.step()
"""
TWO_RANKS = """
import os, sys
import torch.distributed as dist

def train(rank, port):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2", MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    dist.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(Net(), find_unused_parameters=True)
    if sys.argv[2] == "talks":
        model.module.head.register_forward_hook(lambda *_: dist.all_reduce(torch.ones(1)))
    optimizer = torch.optim.Adam(model.parameters())
    for rows in torch.arange(32).view(4, 2, 4)[:, rank]:
        optimizer.zero_grad()
        model(x[rows], floor[rows], y[rows])["loss"].backward()
        optimizer.step()
    del model  # torch can deadlock where DDP outlives its group
    dist.destroy_process_group()

torch.multiprocessing.start_processes(train, (sys.argv[1],), 2, start_method="fork")
"""
LINE = f"train.py:{MODEL.splitlines().index('        return (x - x.detach() + floor).sqrt() + x') + 1}"


def place(finding):
    facts = finding.facts
    return finding.code, finding.step, finding.owner_fqn, facts["operator"], facts["source"]


@pytest.mark.parametrize("preset", ["1", "nan"])
@pytest.mark.parametrize(
    "loop", [LIGHTNING, NET + TRAINER, NET + COMPILED], ids=["lightning", "trainer", "compiled"]
)
def test_one_finding_with_the_line(loop, preset, tmp_path):
    outcome = run_script(write_script(tmp_path, MODEL + loop), folder=tmp_path, hyperhooks=preset)
    assert [place(finding) for finding in outcome.alarms] == [("nan-in-backward", 2, "root", "sqrt", LINE)]


def on_two_ranks(folder, preset, manner):
    script = write_script(folder, MODEL + NET + TWO_RANKS)
    return run_script(script, free_port(), manner, folder=folder, hyperhooks=preset, timeout=120)


@pytest.mark.parametrize(("preset", "manner"), [("1", "quiet"), ("nan", "talks")])
def test_only_the_rank_of_birth_has_an_origin(preset, manner, tmp_path):
    outcome = on_two_ranks(tmp_path, preset, manner)
    (finding,) = [finding for finding in outcome.alarms if finding.facts.get("operator")]
    assert (*place(finding), finding.rank) == ("nan-in-backward", 2, "root", "sqrt", LINE, 1)
    assert [outcome.run.note("nan", rank) is not None for rank in (0, 1)] == [False, True]


def test_a_replay_starts_no_collective(tmp_path):
    alarms = on_two_ranks(tmp_path, "1", "talks").alarms
    assert alarms and not any(finding.facts.get("operator") for finding in alarms)
