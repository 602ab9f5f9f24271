"""Fine-tunes distilgpt2 on Python's own reference manual with Accelerate. It knows nothing of hyperhooks.

HYPERHOOKS=1 python examples/finetune.py
"""

from pydoc_data.topics import topics

import torch
from accelerate import Accelerator
from huggingface_hub import snapshot_download
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer, GPT2Config, GPT2LMHeadModel

MODEL = "distilbert/distilgpt2"
STEPS, BATCH, LENGTH = 12, 2, 64


def load(text: str) -> tuple[torch.nn.Module, list[int]]:
    try:
        folder = snapshot_download(
            MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"], ignore_patterns="*/*"
        )
        tokenizer = AutoTokenizer.from_pretrained(folder)
        return AutoModelForCausalLM.from_pretrained(folder), tokenizer(text, verbose=False).input_ids
    except Exception as error:  # the hub's client has many errors for a network that is not there
        print(
            f"Could not load {MODEL} ({type(error).__name__}), so this trains a small random model on bytes."
        )
        config = GPT2Config(vocab_size=256, n_embd=64, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0)
        return GPT2LMHeadModel(config), list(text.encode())


def main() -> None:
    torch.manual_seed(0)
    model, ids = load(" ".join(" ".join(topics.values()).split())[:20_000])
    rows = torch.tensor(ids[: STEPS * BATCH * LENGTH]).view(-1, LENGTH)
    loader = DataLoader(list(rows), batch_size=BATCH, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    accelerator = Accelerator()
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    model.train()
    for step, input_ids in enumerate(loader):
        loss = model(input_ids=input_ids, labels=input_ids).loss
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        accelerator.print(f"step {step:2}  loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
