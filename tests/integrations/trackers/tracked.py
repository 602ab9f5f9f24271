"""Trains in one of four loops, logging to all three trackers in that loop's own way. Offline."""

import os
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader

from hyperhooks.wiring import session, trackers

trackers.PATIENCE_SECONDS = 60  # for a busy machine

STEPS = 12
MLRUNS = f"file://{os.path.abspath('mlruns')}"
os.environ.update(MLFLOW_TRACKING_URI=MLRUNS, MLFLOW_ALLOW_FILE_STORE="true", WANDB_MODE="offline")


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.vision = nn.Linear(4, 4)
        self.head = nn.Linear(4, 2)

    def forward(self, x, labels):
        return {"loss": nn.functional.cross_entropy(self.head(self.vision(x).detach()), labels)}


def plain(model, optimizer, data):
    import mlflow
    import wandb
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter("board") as writer, mlflow.start_run(), wandb.init():
        for step, batch in enumerate(DataLoader(data, 4)):
            loss = model(**batch)["loss"]
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            writer.add_scalar("loss", loss.item(), step)
            mlflow.log_metric("loss", loss.item(), step)
            wandb.log({"loss": loss.item()})


def accelerate(model, optimizer, data):
    from accelerate import Accelerator

    accelerator = Accelerator(log_with=["tensorboard", "wandb", "mlflow"], project_dir="board")
    accelerator.init_trackers("project")
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(data, 4))
    for step, batch in enumerate(loader):
        loss = model(**batch)["loss"]
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        accelerator.log({"loss": loss.item()}, step=step)
    accelerator.end_training()


def lightning(model, optimizer, data):
    from lightning.pytorch import LightningModule, Trainer, loggers

    class Task(LightningModule):
        def __init__(self):
            super().__init__()
            self.net = model

        def training_step(self, batch):
            loss = self.net(**batch)["loss"]
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return optimizer

    chosen = [
        loggers.TensorBoardLogger("board"),
        loggers.WandbLogger(),
        loggers.MLFlowLogger(tracking_uri=MLRUNS),
    ]
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    Trainer(logger=chosen, max_epochs=1, log_every_n_steps=1, **quiet).fit(Task(), DataLoader(data, 4))


def transformers(model, optimizer, data):
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "board",
        per_device_train_batch_size=4,
        max_steps=STEPS,
        logging_steps=1,
        save_strategy="no",
        use_cpu=True,
        report_to=["tensorboard", "wandb", "mlflow"],
    )
    Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, None)).train()


def wait_for_the_trackers(*_):
    """Twelve tiny steps could be over, and W&B's run finished, before our threads get a turn."""
    for listener in session.current().collector.listeners:
        for courier in getattr(listener, "_couriers", {}).values():
            courier.flush().wait(60)


torch.manual_seed(0)
net = Net()
net.head.register_forward_hook(wait_for_the_trackers)
rows = [{"x": torch.randn(4), "labels": index % 2} for index in range(4 * STEPS)]
globals()[sys.argv[1]](net, torch.optim.SGD(net.parameters(), lr=0.1), rows)
