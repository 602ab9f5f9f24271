"""A fault planted at a random module, step and direction of a real architecture is placed exactly."""

import random

import pytest
import torch
import transformers

import hyperhooks

TEXT = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
ARCHITECTURES = {
    "gpt2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(**TEXT, bos_token_id=0, eos_token_id=0)
    ),
    "llama": lambda: transformers.LlamaForCausalLM(transformers.LlamaConfig(**TEXT, intermediate_size=32)),
    "bert": lambda: transformers.BertForMaskedLM(transformers.BertConfig(**TEXT, intermediate_size=32)),
    "resnet": lambda: transformers.ResNetForImageClassification(
        transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], num_labels=3)
    ),
}


def overflow(x):
    return (x.abs() + 1) * 1e30 * 1e30


def overflow_in_backward(x):
    return x + (x - x.detach()) * 1e30 * 1e30


FAULTS = {
    ("forward", "domain"): (lambda x: (-1 - x.abs()).log(), "log"),
    ("forward", "overflow"): (overflow, "mul"),
    ("backward", "domain"): (lambda x: x + (x - x.detach()).sqrt(), "sqrt"),
    ("backward", "overflow"): (overflow_in_backward, "mul"),
}


def batch_for(architecture):
    if architecture == "resnet":
        return {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.randint(3, (4,))}
    tokens, mask = torch.randint(3, 40, (2, 6)), torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(mask == 0, -100)}


def modules_on_the_path(model, batch):
    """Those whose output is one tensor that the loss depends on."""
    reached = []

    def watch(name):
        def hook(module, args, output):
            if isinstance(output, torch.Tensor) and output.requires_grad:
                output.register_hook(lambda gradient: reached.append(name))

        return hook

    handles = [module.register_forward_hook(watch(name)) for name, module in model.named_modules()]
    model(**batch).loss.backward()
    for handle in handles:
        handle.remove()
    return sorted(set(reached))


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_exact_place_is_named(architecture, seed, tmp_path):
    chance = random.Random(f"{architecture}{seed}")
    torch.manual_seed(seed)
    model = ARCHITECTURES[architecture]().train()
    name = chance.choice(modules_on_the_path(model, batch_for(architecture)))
    bad_step, (direction, cause) = chance.randrange(4), list(FAULTS)[seed % 4]
    fault, operator = FAULTS[direction, cause]
    if architecture != "resnet" and chance.random() < 0.5:
        model.gradient_checkpointing_enable({"use_reentrant": chance.random() < 0.5})
    model.get_submodule(name).register_forward_hook(lambda _, args, x: fault(x) if step == bad_step else x)
    optimizer = torch.optim.AdamW(model.parameters())
    low_precision = chance.random() < 0.3

    with hyperhooks.attach(
        model, optimizer, config="1" if seed // 4 % 2 else "nan", dir=tmp_path
    ) as attached:
        for step in range(bad_step + 2):  # noqa: B007
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=low_precision):
                loss = model(**batch_for(architecture)).loss
            loss.backward()
            optimizer.step()

    (finding,) = [finding for finding in attached.findings if finding.is_alarm]
    assert (finding.code, finding.step, finding.owner_fqn) == (f"nan-in-{direction}", bad_step, name)
    assert (finding.facts["cause"], finding.facts["operator"]) == (cause, operator)
    assert "test_architectures.py" in finding.facts["source"]
