"""A small Llama whose vocabulary layer costs as much as several of its blocks, and random text for it."""

from __future__ import annotations

import os

import torch
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

WIDTH = int(os.environ.get("WIDTH", "256"))  # lower it for a quick try
LAYERS, VOCABULARY = 12, 64 * WIDTH
MICRO_BATCH, LENGTH = 2, WIDTH // 2


def build_model() -> LlamaForCausalLM:
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=3 * WIDTH,
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
        use_cache=False,
    )
    return LlamaForCausalLM(config)


def batch(step: int, micro_batches: int) -> tuple[Tensor, Tensor]:
    """Tokens, and the token that follows each."""
    source = torch.Generator().manual_seed(step)
    text = torch.randint(VOCABULARY, (micro_batches * MICRO_BATCH, LENGTH + 1), generator=source)
    return text[:, :-1].contiguous(), text[:, 1:].contiguous()


def loss_of(logits: Tensor, targets: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def accumulate_gradients(model: LlamaForCausalLM, step: int, micro_batches: int) -> None:
    """One step's gradients, in one process."""
    tokens, targets = batch(step, micro_batches)
    for inputs, wanted in zip(tokens.split(MICRO_BATCH), targets.split(MICRO_BATCH), strict=True):
        (loss_of(model(inputs).logits, wanted) / micro_batches).backward()
