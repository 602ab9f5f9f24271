"""Tiny real architectures, trained for a few steps under hyperhooks, for the tests of comparing."""

import copy
import functools

import torch
from torch import nn

import hyperhooks

VOCABULARY, BATCH, LENGTH = 64, 4, 12


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, 16)
        self.body = nn.Sequential(
            nn.Conv1d(16, 32, 3),
            nn.GroupNorm(32, 32),
            nn.ReLU(),
            nn.MaxPool1d(2),
            nn.Conv1d(32, 32, 3),
            nn.ReLU(),
        )
        self.head = nn.Linear(32, VOCABULARY)

    def forward(self, input_ids, labels):
        logits = self.head(self.body(self.embed(input_ids).transpose(1, 2)).mean(-1))
        return {"loss": nn.functional.cross_entropy(logits.float(), labels[:, 0])}


@functools.cache
def _built(architecture, seed, width, layers):
    torch.manual_seed(seed)
    if architecture == "conv":
        return ConvNet()
    import transformers

    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
    }
    if architecture == "gpt2":
        quiet = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
        return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **quiet, n_positions=LENGTH))
    sizes["intermediate_size"] = 2 * width
    if architecture == "bert":
        quiet = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
        return transformers.BertForMaskedLM(transformers.BertConfig(**sizes, **quiet))
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))


def build(architecture="llama", seed=0, width=32, layers=2):
    return copy.deepcopy(_built(architecture, seed, width, layers))


def batch(step, seed=0):
    return torch.randint(
        1, VOCABULARY, (BATCH, LENGTH), generator=torch.Generator().manual_seed(1000 * seed + step)
    )


def train(
    folder, model, steps=3, *, config="stats", parts=1, autocast=None, seed=0, before=None, optimizer=None
):
    """The run's path. `before(step)` is called ahead of each step, and `parts` splits each batch."""
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), 1e-3)
    with hyperhooks.attach(model, optimizer, config=config, dir=folder) as attached:
        for step in steps if isinstance(steps, range) else range(steps):
            if before:
                before(step)
            for tokens in batch(step, seed).chunk(parts):
                with torch.autocast("cpu", autocast, enabled=autocast is not None):
                    loss = model(input_ids=tokens, labels=tokens)["loss"]
                (loss / parts).backward()
            optimizer.step()
            optimizer.zero_grad()
    return attached.path
