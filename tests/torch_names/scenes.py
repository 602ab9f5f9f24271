"""Short runs that use every probe. `scenes.py NAME` runs them as if torch lacked that private name.

It prints each scene's weights, alarms and checks as JSON. With `bare` it runs without hyperhooks.
"""

import contextlib
import hashlib
import json
import os
import sys
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, RandomSampler, TensorDataset


def take_away(gone):
    for name in [name for name in sys.modules if name.partition(".")[0] == "hyperhooks"]:
        del sys.modules[name]
    from hyperhooks._torch import lookup

    lookup.declare = lambda path: f"{path}_gone" if path == gone else path


class Net(nn.Module):
    def __init__(self, fault=None):
        super().__init__()
        self.text, self.vision = nn.Embedding(10, 8), nn.Linear(6, 8)
        self.block = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.1))
        self.head, self.fault, self.armed = nn.Linear(8, 10), fault, False

    def forward(self, input_ids, pixel_values):
        seen = self.vision(pixel_values)
        hidden = self.text(input_ids).mean(1) + (seen.detach() if self.fault == "detach" else seen)
        hidden = (
            checkpoint(self.block, hidden, use_reentrant=False)
            if self.fault == "none"
            else self.block(hidden)
        )
        scores = self.head(hidden.sqrt() if self.armed else hidden)
        return scores.softmax(1) if self.fault == "softmax" else scores


def train(model, called=None, bad_steps=(), scaled=False, zeroes=True, saves=False):
    rows = TensorDataset(torch.randint(10, (48, 3)), torch.randn(48, 6), torch.randint(10, (48,)))
    optimizer, called = torch.optim.AdamW(model.parameters()), model if called is None else called
    scaler = torch.amp.GradScaler("cpu", enabled=scaled)
    for step, (ids, pixels, labels) in enumerate(DataLoader(rows, 8, sampler=RandomSampler(rows))):
        model.armed = step in bad_steps
        scaler.scale(functional.cross_entropy(called(ids, pixels), labels)).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        scaler.step(optimizer)
        scaler.update()
        if zeroes:
            optimizer.zero_grad()
        if saves and step == 3:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "saved.pt")
            model.load_state_dict(torch.load("saved.pt")["model"])
    with torch.no_grad():
        called.eval()(ids, pixels)
    return model


def compiled():
    model = Net()
    return train(model, torch.compile(model, backend="eager"))


def replicated(bypassed=False):
    model = Net()
    wrapper = nn.parallel.DistributedDataParallel(model)
    torch.manual_seed(dist.get_rank())
    return train(model, model if bypassed else wrapper)


def sharded():
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict
    from torch.distributed.fsdp import fully_shard

    model = Net()
    fully_shard(model.block)
    fully_shard(model)
    torch.manual_seed(dist.get_rank())
    train(model)
    model.reshard()
    state = dict(
        zip(("model", "optimizer"), get_state_dict(model, torch.optim.AdamW(model.parameters())), strict=True)
    )
    dcp.save(state, checkpoint_id="sharded")
    dcp.load(state, checkpoint_id="sharded")
    return model


ALONE = {
    "healthy": ("1", lambda: train(Net("none"), scaled=True, saves=True)),
    "recorded": ("1,stats,ops,profile", lambda: train(Net())),
    "detach": ("1", lambda: train(Net("detach"))),
    "softmax": ("1", lambda: train(Net("softmax"))),
    "no zero_grad": ("1", lambda: train(Net(), zeroes=False)),
    "fatal": ("1", lambda: train(Net(), bad_steps=[4])),
    "traced": ("nan", lambda: train(Net(), bad_steps=[4])),
    "survived": ("1", lambda: train(Net(), bad_steps=[2, 4], scaled=True)),
    "compiled": ("1", compiled),
}
ON_RANKS = {
    "replicated": ("1", replicated),
    "bypassed": ("1", lambda: replicated(bypassed=True)),
    "sharded": ("1,stats", sharded),
}


def play(config, scene, watched):
    torch.manual_seed(0)
    if watched:
        import hyperhooks
    with hyperhooks.attach(config=config) if watched else contextlib.nullcontext() as attached:
        model = scene()
    tensors = [getattr(weight, "to_local", weight.detach)().detach() for weight in model.parameters()]
    digest = hashlib.sha256(b"".join(t.numpy().tobytes() for t in (*tensors, torch.get_rng_state())))
    return {
        "weights": digest.hexdigest(),
        "alarms": sorted({item.code for item in attached.findings if item.is_alarm}) if watched else [],
        "checks": {check.name: [check.status, check.reason] for check in attached.checks} if watched else {},
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    take_away(sys.argv[1])
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    scenes = ON_RANKS if dist.is_initialized() else ALONE
    results = {name: play(*scene, sys.argv[1] != "bare") for name, scene in scenes.items()}
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(results), flush=True)
    if dist.is_initialized():
        dist.destroy_process_group()
