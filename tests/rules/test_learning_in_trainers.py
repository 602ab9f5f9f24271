"""The audit of optimizers, gradient flow and modes, under real trainers and on two ranks."""

import json
import tempfile

import lightning
import pytest
import torch
from accelerate import Accelerator
from learning import Net, adam, assert_found, assert_quiet, audit, batch, loss_of, train
from peft import LoraConfig, get_peft_model
from scripts import run_ranks, write_script
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

pytestmark = pytest.mark.filterwarnings("ignore")


def loader(batches=12):
    return DataLoader(TensorDataset(*batch(8 * batches)), batch_size=8, shuffle=True)


def llama(**config):
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **sizes, **config))


def with_lora(model, **options):
    return get_peft_model(model, LoraConfig(r=2, target_modules=["q_proj", "v_proj"], **options))


def fit(model, before=lambda trainer: None, **options):
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(3, 32, (48, 6))]
    with tempfile.TemporaryDirectory() as folder:
        settings = {"use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True}
        settings |= {"per_device_train_batch_size": 4, "num_train_epochs": 1, "learning_rate": 1e-2}
        trainer = Trainer(model, TrainingArguments(folder, **settings | options), train_dataset=rows)
        before(trainer)
        trainer.train()


def refrozen():
    model = with_lora(llama())
    model.enable_input_require_grads()
    fit(model.requires_grad_(False))


def refrozen_beside_a_head():
    model = with_lora(llama()).requires_grad_(False)
    model.get_output_embeddings().requires_grad_(True)
    fit(model)


def reentrant_behind_frozen_inputs():
    model = with_lora(llama(), modules_to_save=["lm_head"])
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model.disable_input_require_grads()
    fit(model)


def head_saved_apart():
    fit(with_lora(llama(tie_word_embeddings=True), modules_to_save=["lm_head"]))


def vocabulary_grown_late():
    model = llama()
    optimizer = adam(model)
    model.set_output_embeddings(nn.Linear(16, 32, bias=False))
    fit(model, lambda trainer: setattr(trainer, "optimizer", optimizer))


def loaded_and_left_in_eval():
    model = llama(attention_dropout=0.1).eval()
    train(model, loss=lambda _: model(ids := torch.randint(3, 32, (4, 6)), labels=ids).loss)


class Module(lightning.LightningModule):
    def __init__(self, fault):
        super().__init__()
        self.fault, self.net = fault, Net(nn.Dropout(0.1))
        self.net.train(fault != "eval")
        self.extras = [nn.Linear(3, 3)] if fault == "list" else []
        self.automatic_optimization = fault not in ("no step", "no zero_grad")

    def training_step(self, data, index):
        with torch.set_grad_enabled(self.fault != "no_grad"):
            features = self.net.encoder(data[0]).relu()
        scores = nn.Sequential(*self.extras)(self.net.head(self.net.between(features)))
        loss = nn.functional.cross_entropy(scores, data[1])
        if self.fault == "clip":
            nn.utils.clip_grad_norm_(self.parameters(), 1.0)
        if not self.automatic_optimization:
            self.manual_backward(loss)
            self.optimizers().zero_grad() if self.fault == "no step" else self.optimizers().step()
        return loss

    def validation_step(self, data, index):
        loss_of(self.net, data)

    def on_before_optimizer_step(self, optimizer):
        if self.fault == "wipe":
            optimizer.zero_grad()

    def configure_optimizers(self):
        return adam(self.net.encoder if self.fault == "left out" else self)


def lightning_fit(fault, **options):
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = lightning.Trainer(max_epochs=2, accelerator="cpu", **quiet, **options)
    trainer.fit(Module(fault), loader(6), loader(2))


def accelerated(zero_first):
    accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=4), Net()
    model, optimizer, batches = accelerator.prepare(model, adam(model), loader(16))
    for data in batches:
        with accelerator.accumulate(model):
            if zero_first:
                optimizer.zero_grad()
            accelerator.backward(loss_of(model, data))
            optimizer.step()
            if not zero_first:
                optimizer.zero_grad()


@pytest.mark.parametrize(
    ("script", "code", "culprit"),
    [
        (refrozen, "adapter-refrozen", "lora_A"),
        (refrozen_beside_a_head, "adapter-refrozen", "lora_B"),
        (reentrant_behind_frozen_inputs, "no-gradient", "use_reentrant=False"),
        (head_saved_apart, "tied-weights-untied", "lm_head"),
        (vocabulary_grown_late, "param-not-in-optimizer", "lm_head"),
        (loaded_and_left_in_eval, "train-in-eval-mode", "self_attn"),
        (lambda: fit(llama(), learning_rate=0.0), "lr-stuck-at-zero", "LlamaForCausalLM"),
        (lambda: lightning_fit("eval"), "train-in-eval-mode", "net of Module"),
        (lambda: lightning_fit("list"), "unregistered-module", "extras[0]"),
        (lambda: lightning_fit("no_grad"), "no-gradient", "net.encoder"),
        (lambda: lightning_fit("clip"), "clip-misplaced", "Module"),
        (lambda: lightning_fit("wipe"), "gradients-wiped", "Module"),
        (lambda: lightning_fit("no step"), "missing-optimizer-step", "Module"),
        (lambda: lightning_fit("no zero_grad"), "missing-zero-grad", "Module"),
        (lambda: lightning_fit("left out"), "param-not-in-optimizer", "net.head"),
        (lambda: accelerated(zero_first=True), "gradients-wiped", "only the last pass"),
    ],
)
def test_the_fault_is_named(script, code, culprit):
    assert_found(audit(script, defaults=True), code, culprit)


@pytest.mark.parametrize(
    "script",
    [
        lambda: fit(with_lora(llama(tie_word_embeddings=True)), gradient_checkpointing=True, warmup_steps=4),
        lambda: fit(llama(tie_word_embeddings=True), gradient_accumulation_steps=5, optim="adafactor"),
        lambda: lightning_fit(None, accumulate_grad_batches=4, gradient_clip_val=1.0),
        lambda: accelerated(zero_first=False),
    ],
)
def test_a_correct_recipe_is_quiet(script):
    assert_quiet(audit(script, defaults=True))


ON_TWO_RANKS = """
    import json, sys, torch, hyperhooks
    from learning import Net, adam, batch, loss_of, net, train
    from torch import distributed, nn
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.nn.parallel import DistributedDataParallel as DDP

    def shard(model):
        fully_shard(model.encoder, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    def accumulate(model, wipe=False, sync=True):
        optimizer = adam(model, 2e-2)
        for index in range(1, 25):
            model.set_requires_gradient_sync(sync or index % 2 == 0)
            loss_of(model).backward()
            if index % 2 == 0:
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
            if wipe or index % 2 == 0:
                optimizer.zero_grad()

    def made_too_early():
        optimizer = adam(model := Net())
        train(shard(model), optimizer)

    def detached(self, x):
        return self.head(self.encoder(x).detach())

    cases = {
        "sharded": lambda: accumulate(shard(Net(nn.LayerNorm(8), head=nn.Linear(8, 3)).bfloat16())),
        "sharded without sync": lambda: accumulate(shard(Net()), sync=False),
        "wiped": lambda: accumulate(shard(Net()), wipe=True),
        "made too early": made_too_early,
        "detached": lambda: train(shard(net(detached))),
        "rounded": lambda: train(model := shard(Net(nn.LayerNorm(8)).bfloat16()), adam(model, 1e-4)),
        "left out": lambda: train(model := shard(Net()), adam(model.encoder)),
        "replicated": lambda: train(DDP(Net(), gradient_as_bucket_view=True)),
        "replicated, detached": lambda: train(DDP(net(detached), find_unused_parameters=True)),
    }
    distributed.init_process_group("gloo")
    mesh, found = init_device_mesh("cpu", (2,)), {}
    for name, case in cases.items():
        torch.manual_seed(0)
        torch.randn(100 * distributed.get_rank())
        with hyperhooks.attach(optimizer=torch.optim.SGD([torch.zeros(1)])) as run:
            case()
        found[name] = [finding.code for finding in run.findings if finding.is_alarm]
    if distributed.get_rank() == 0:
        print(json.dumps(found))
    distributed.destroy_process_group()
"""


def test_sharded_and_replicated_models(tmp_path):
    script = write_script(tmp_path, ON_TWO_RANKS)
    outcome = run_ranks(2, script, forked=True, folder=tmp_path, hyperhooks="")
    assert "Training goes on" not in outcome.stderr, outcome.stderr
    assert json.loads(outcome.final) == {
        "sharded": [],
        "sharded without sync": [],
        "wiped": ["gradients-wiped"],
        "made too early": ["optimizer-detached-by-wrapper"],
        "detached": ["no-gradient"],
        "rounded": ["update-rounds-away"],
        "left out": ["param-not-in-optimizer"],
        "replicated": [],
        "replicated, detached": ["no-gradient"],
    }
