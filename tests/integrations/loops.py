"""One small fine-tune in each kind of loop: `loops.py LOOP [callback] [resume] [no-images]`."""

import hashlib
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

LOOP, *OPTIONS = sys.argv[1:]
torch.manual_seed(0)
ROWS = [
    {"input_ids": torch.randint(20, (5,)), "labels": torch.randint(3, ()), "pixel_values": torch.randn(6)}
    for _ in range(48)
]
if "no-images" in OPTIONS:
    ROWS = [{"input_ids": row["input_ids"], "labels": row["labels"]} for row in ROWS]


def hooks():
    from hyperhooks import Contract, ContractHook, GradientHook, StatsHook

    return [ContractHook(Contract(["labels", "pixel_values"])), GradientHook("*text.*"), StatsHook()]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.text, self.vision = nn.EmbeddingBag(20, 8), nn.Linear(6, 8)
        self.head = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 3))

    def forward(self, input_ids, labels, pixel_values=None):
        hidden = self.text(input_ids) + (0 if pixel_values is None else self.vision(pixel_values).tanh())
        return {"loss": nn.functional.cross_entropy(self.head(hidden), labels)}


def plain(model):
    optimizer = torch.optim.AdamW(model.parameters())
    for index, batch in enumerate(DataLoader(ROWS, batch_size=4, shuffle=True)):
        model(**batch)["loss"].backward()
        if index % 2:
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()


def accelerate(model):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    loader = DataLoader(ROWS, batch_size=4, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    if "callback" in OPTIONS:
        from hyperhooks.integrations.accelerate import attach

        attach(accelerator, hooks())
    if "resume" in OPTIONS:
        accelerator.load_state("saved")
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
    accelerator.save_state("saved")


def lightning(model):
    import lightning as L

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = model

        def training_step(self, batch, index):
            return self.net(**batch)["loss"]

        validation_step = training_step

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    callbacks = []
    if "callback" in OPTIONS:
        from hyperhooks.integrations.lightning import HyperhooksCallback

        callbacks.append(HyperhooksCallback(hooks()))
    trainer = L.Trainer(
        max_epochs=2 if "resume" in OPTIONS else 1,
        accumulate_grad_batches=2,
        gradient_clip_val=1.0,
        val_check_interval=4,
        callbacks=callbacks,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    loaders = DataLoader(ROWS, batch_size=4, shuffle=True), DataLoader(ROWS[:6], batch_size=6)
    trainer.fit(Module(), *loaders, ckpt_path="saved.ckpt" if "resume" in OPTIONS else None)
    trainer.save_checkpoint("saved.ckpt")


def transformers(model):
    from transformers import Trainer, TrainingArguments

    callbacks = []
    if "callback" in OPTIONS:
        from hyperhooks.integrations.transformers import HyperhooksCallback

        callbacks.append(HyperhooksCallback(hooks()))
    arguments = TrainingArguments(
        "saved",
        num_train_epochs=2 if "resume" in OPTIONS else 1,
        lr_scheduler_type="constant",
        optim="sgd",
        learning_rate=0.1,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        eval_strategy="steps",
        eval_steps=2,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = Trainer(model, arguments, train_dataset=ROWS, eval_dataset=ROWS[:6], callbacks=callbacks)
    trainer.train(resume_from_checkpoint="resume" in OPTIONS)


trained = Model()
globals()[LOOP](trained)
print(
    hashlib.sha256(b"".join(value.numpy().tobytes() for value in trained.state_dict().values())).hexdigest()
)
