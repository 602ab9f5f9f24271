"""`resumable.py LOOP FOLDER MODE`: twelve steps in one of the four loops, with a save after the fifth.

MODE is `whole`, `killed` (right after the save), `resumed`, or what a resume drops: `moments`, `schedule`
or `data`.
"""

import hashlib
import itertools
import os
import signal
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

LOOP, FOLDER, MODE = sys.argv[1:]
STEPS, SAVE = 12, 5
RESUMES = MODE not in ("whole", "killed")
FILE = os.path.join(FOLDER, "last.ckpt")
os.makedirs(FOLDER, exist_ok=True)

torch.manual_seed(0)
DATA = torch.randn(STEPS * 4, 8)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 8))

    def forward(self, x):
        return {"loss": (self.layers(x) - x).square().mean()}


def optimize(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / 16)


def saved():
    if MODE == "killed":
        os.kill(os.getpid(), signal.SIGKILL)


def plain(model):
    optimizer, scheduler = optimize(model)
    start = 0
    if RESUMES:
        state = torch.load(FILE)
        model.load_state_dict(state["model"])
        start = state["step"]
        if MODE != "moments":
            optimizer.load_state_dict(state["optimizer"])
        if MODE != "schedule":
            scheduler.load_state_dict(state["scheduler"])
    batches = itertools.islice(DataLoader(DATA, batch_size=4), 0 if MODE == "data" else start, None)
    for step, x in zip(range(start, STEPS), batches, strict=False):
        model(x)["loss"].backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if step + 1 == SAVE:
            parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
            torch.save({name: part.state_dict() for name, part in parts.items()} | {"step": SAVE}, FILE)
            saved()


def accelerate(model):
    from accelerate import Accelerator, skip_first_batches

    accelerator = Accelerator(cpu=True)
    model, optimizer, scheduler, loader = accelerator.prepare(model, *optimize(model), DataLoader(DATA, 4))
    if RESUMES:
        fresh = optimizer.state_dict(), scheduler.state_dict()
        accelerator.load_state(FOLDER)
        if MODE == "moments":
            optimizer.optimizer.state.clear()
        if MODE == "schedule":
            scheduler.load_state_dict(fresh[1])
        loader = loader if MODE == "data" else skip_first_batches(loader, SAVE)
    for step, x in zip(range(SAVE * RESUMES, STEPS), loader, strict=False):
        accelerator.backward(model(x)["loss"])
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        if step + 1 == SAVE:
            accelerator.save_state(FOLDER)
            saved()


def transformers(model):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    optimizers = optimize(model)
    fresh = optimizers[1].state_dict()

    class Mishaps(TrainerCallback):
        def on_save(self, *_, **__):
            saved()

        def on_train_begin(self, *_, **__):
            if MODE == "moments":
                optimizers[0].state.clear()
            if MODE == "schedule":
                optimizers[1].load_state_dict(fresh)

    arguments = TrainingArguments(
        FOLDER, use_cpu=True, report_to=[], disable_tqdm=True, max_steps=STEPS, save_steps=SAVE,
        per_device_train_batch_size=4, ignore_data_skip=MODE == "data",
    )  # fmt: skip
    rows = [{"x": row} for row in DATA]
    trainer = Trainer(model, arguments, train_dataset=rows, optimizers=optimizers, callbacks=[Mishaps()])
    trainer.train(resume_from_checkpoint=RESUMES and os.path.join(FOLDER, f"checkpoint-{SAVE}"))


def lightning(model):
    from lightning import LightningModule, Trainer

    class Task(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, x):
            return self.model(x)

        def configure_optimizers(self):
            optimizer, scheduler = optimize(self)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

        def train_dataloader(self):
            return DataLoader(DATA[4 * SAVE * (RESUMES and MODE != "data") :].repeat(2, 1), batch_size=4)

        def on_load_checkpoint(self, checkpoint):
            if MODE == "moments":
                checkpoint["optimizer_states"][0]["state"] = {}
            if MODE == "schedule":
                checkpoint["lr_schedulers"] = []

        def on_train_batch_end(self, *_):
            if self.global_step == SAVE:
                self.trainer.save_checkpoint(FILE)
                saved()

    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    Trainer(accelerator="cpu", max_steps=STEPS, **quiet).fit(Task(), ckpt_path=FILE if RESUMES else None)


network = Model()
globals()[LOOP](network)
print(hashlib.sha256(b"".join(p.detach().numpy().tobytes() for p in network.parameters())).hexdigest())
