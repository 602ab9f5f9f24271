"""The same faults under trainers that hide the call of the model or its loss."""

import datasets
import lightning
import pytest
import torch
import trl
from data_runs import (
    STOP,
    Decoder,
    compiled,
    expect,
    padded,
    pretrained,
    text,
    token_loss,
    train,
    watch,
)
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, models
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerFast

LABELS = {
    None: lambda ids: ids,
    "labels-shifted-twice": lambda ids: torch.cat([ids[:, 1:], torch.full_like(ids[:, :1], -100)], 1),
    "all-labels-ignored": lambda ids: torch.full_like(ids, -100),
    "eos-never-trained": lambda ids: ids.masked_fill(ids == STOP, -100),
}


def batch_with(code):
    ids, mask = padded(STOP, STOP, tight=False)
    return {
        "input_ids": ids,
        "attention_mask": mask,
        "labels": LABELS[code](ids.masked_fill(mask == 0, -100)),
    }


@pytest.mark.parametrize("code", LABELS)
def test_the_fused_loss_of_trl(code, tmp_path):
    vocabulary = {f"w{number}": number for number in range(40)}
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel(vocabulary, "w0")), eos_token="w2"
    )
    settings = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no", "max_steps": 4}
    trainer = trl.SFTTrainer(
        pretrained("Llama", pad_token_id=STOP),
        trl.SFTConfig(tmp_path, **settings, dataset_kwargs={"skip_prepare_dataset": True}),
        data_collator=lambda _: batch_with(code),
        train_dataset=datasets.Dataset.from_dict(
            {"input_ids": text(32).tolist(), "labels": text(32).tolist()}
        ),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=2),
    )
    expect(watch(trainer.train), code)


@pytest.mark.parametrize("code", ["labels-shifted-twice", "eos-never-trained"])
def test_a_compiled_model_of_transformers(code):
    model = pretrained("Llama", pad_token_id=STOP, use_cache=False)
    # Layers would only make it slower to compile.
    model.model.layers = model.model.layers[:0]
    expect(train(compiled(model), lambda m, _: m(**batch_with(code)).loss), code)


def test_lora_with_a_loss_of_ones_own():
    model = get_peft_model(pretrained("Llama"), LoraConfig(r=2, task_type="CAUSAL_LM"))
    model.gradient_checkpointing_enable()
    expect(train(model, lambda m, _: token_loss(m(ids := text()).logits, ids)), "labels-not-shifted")


class Module(lightning.LightningModule):
    def __init__(self, model, loss_of):
        super().__init__()
        self.model, self.loss_of = model, loss_of

    def training_step(self, batch, index):
        return self.loss_of(self.model, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def fit(module, loader, **settings):
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = lightning.Trainer(accelerator="cpu", max_steps=6, **quiet, **settings)
    return watch(lambda: trainer.fit(module, loader))


@pytest.mark.parametrize("code", [None, "batch-field-dropped"])
def test_a_training_step_that_leaves_the_mask_out(code):
    def loss_of(model, batch):
        return model(batch["ids"], None if code else batch["attention_mask"], labels=text()).loss

    loader = DataLoader([dict(zip(("ids", "attention_mask"), padded(), strict=True)) for _ in range(6)], None)
    expect(fit(Module(pretrained("T5", "ForConditionalGeneration"), loss_of), loader), code)


def test_a_training_step_that_calls_the_layers():
    def loss_of(model, ids):
        return token_loss(model.head(model.mix(model.embed(ids[:, :-1])))[:, :-1], ids[:, 2:])

    expect(fit(Module(Decoder(), loss_of), DataLoader(text(36), 6)), "labels-shifted-twice")


def test_lightning_may_overfit_one_batch():
    module = Module(Decoder(), lambda model, ids: token_loss(model(ids[:, :-1]), ids[:, 1:]))
    expect(fit(module, DataLoader(text(36), 6), limit_train_batches=1))
