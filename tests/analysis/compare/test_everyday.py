"""Changes that people make every day: other padding, another attention kernel, packing, compilation."""

import random

import pytest
import torch
import transformers
from torch import nn

import hyperhooks
from hyperhooks.analysis.compare.text import headline
from hyperhooks.tensors import padding

pytestmark = pytest.mark.usefixtures("no_failure_of_ours")

TEXTS = [[1, *random.Random(row).choices(range(3, 64), k=4 + row * 7 % 17), 2] for row in range(32)]


def padded(side, multiple=1):
    def collate(texts):
        length = -(-max(map(len, texts)) // multiple) * multiple

        def grid(rows, filler):
            gaps = ([filler] * (length - len(row)) for row in rows)
            both = zip(rows, gaps, strict=True)
            return torch.tensor([gap + row if side == "left" else row + gap for row, gap in both])

        return {
            "input_ids": grid(texts, 0),
            "attention_mask": grid([[1] * len(text) for text in texts], 0),
            "labels": grid([[-100, *text[1:]] for text in texts], -100),
        }

    return collate


def packed(texts):
    pytest.importorskip("transformers", "4.54", "an older sdpa does not keep packed texts apart")
    return transformers.DataCollatorWithFlattening()([{"input_ids": text} for text in texts])


def llama(attention="sdpa"):
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        pad_token_id=0,
        initializer_range=0.1,
        use_cache=False,
    )
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def trained(collate, parts=1, attention="sdpa", change=lambda model: None, texts=TEXTS, config="stats"):
    model = llama(attention)
    change(model)
    arguments = transformers.TrainingArguments(
        "out",
        max_steps=3,
        per_device_train_batch_size=8 // parts,
        gradient_accumulation_steps=parts,
        learning_rate=1e-3,
        report_to="none",
        use_cpu=True,
        save_strategy="no",
        disable_tqdm=True,
        remove_unused_columns=False,
    )
    with hyperhooks.attach(config=config) as run:
        transformers.Trainer(model, arguments, data_collator=collate, train_dataset=texts).train()
    return run.path


LEFT, RIGHT = padded("left"), padded("right")
SAME_TRAINING = {
    "right, split": ({"collate": RIGHT}, {"collate": RIGHT, "parts": 4}),
    "left, split": ({"collate": LEFT}, {"collate": LEFT, "parts": 4}),
    "one by one": ({"collate": RIGHT, "parts": 2}, {"collate": RIGHT, "parts": 8}),
    "left, eager": ({"collate": LEFT}, {"collate": LEFT, "attention": "eager"}),
    "right, eager": ({"collate": RIGHT}, {"collate": RIGHT, "attention": "eager"}),
    "left, right": ({"collate": LEFT}, {"collate": RIGHT}),
    "longer": ({"collate": RIGHT}, {"collate": padded("right", 32)}),
    "packed": ({"collate": RIGHT}, {"collate": packed}),
    "packed, split": ({"collate": packed}, {"collate": packed, "parts": 2}),
}


def nudge(model):
    model.model.layers[1].mlp.up_proj.register_forward_hook(lambda module, args, output: output * 1.002)


@pytest.mark.parametrize("case", SAME_TRAINING)
def test_padding_is_no_difference_and_hides_no_fault(case):
    one, other = SAME_TRAINING[case]
    a = trained(**one)
    comparison = hyperhooks.compare(a, trained(**other))
    assert comparison.equal and comparison.tensors > 200, comparison
    assert "<" not in "".join(hyperhooks.load(a).stats()["name"].to_pylist())
    found = hyperhooks.compare(a, trained(**other, change=nudge)).first_divergence
    assert (found.step, found.name, found.cause) == (0, "model.layers.1.mlp.up_proj", "computation")


@pytest.mark.parametrize("config", ["1", "stats"])
@pytest.mark.parametrize("collate", [LEFT, RIGHT, packed], ids=["left", "right", "packed"])
def test_a_loss_that_is_averaged_per_micro_batch_is_found(collate, config):
    def averaged(model):
        forward = model.forward
        model.forward = lambda input_ids, attention_mask=None, position_ids=None, labels=None: forward(
            input_ids, attention_mask, position_ids, labels=labels
        )

    whole = trained(collate, config=config)
    assert hyperhooks.compare(whole, trained(collate, 4, config=config)).equal
    comparison = hyperhooks.compare(whole, trained(collate, 4, change=averaged, config=config))
    found = comparison.first_divergence
    assert (comparison.verdict, found.step, found.name, found.entry.slot) == ("different", 0, "", "loss")


@pytest.mark.parametrize("parts", [1, 4])
def test_other_tokens_are_still_other_batches(parts):
    others = [[*text[:2], text[2] % 63 + 1, *text[3:]] for text in TEXTS]
    comparison = hyperhooks.compare(trained(LEFT), trained(RIGHT, parts, texts=others))
    assert comparison.verdict == "different-data"


def test_packed_texts_that_attend_to_each_other_are_found():
    def leaking(texts):
        batch = packed(texts)
        return {**batch, "attention_mask": torch.ones_like(batch["input_ids"])}

    found = hyperhooks.compare(trained(RIGHT), trained(leaking)).first_divergence
    assert found.name.startswith("model.layers.0.self_attn")


class Encoder(nn.Module):
    def __init__(self, dropout=0.0, batch_first=True, scale=1.0):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.head, self.scale = nn.Embedding(64, 16), nn.Linear(16, 3), scale
        self.words.register_forward_hook(lambda module, args, output: output * scale)
        self.layer = nn.TransformerEncoderLayer(16, 2, 24, dropout, batch_first=batch_first)
        self.batch_first = batch_first

    def forward(self, ids, pad_mask):
        hidden = self.words(ids)
        hidden = hidden if self.batch_first else hidden.transpose(0, 1)
        hidden = self.layer(hidden, src_key_padding_mask=pad_mask)
        hidden = hidden if self.batch_first else hidden.transpose(0, 1)
        return self.head(hidden.masked_fill(pad_mask[..., None], 0).sum(1))


def by_hand(model, collate=RIGHT, parts=1, seed=0, called=None, config="stats"):
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    torch.manual_seed(seed)
    with hyperhooks.attach(config=config) as run:
        for step in range(2):
            for part in range(parts):
                batch = collate(TEXTS[step * 8 : step * 8 + 8][part::parts])
                scores = (model if called is None else called)(
                    batch["input_ids"], batch["attention_mask"] == 0
                )
                (scores.square().sum() / 8).backward()
            optimizer.step()
            optimizer.zero_grad()
    return run.path


@pytest.mark.parametrize("batch_first", [True, False])
def test_a_mask_of_any_name_and_a_pooled_output(batch_first):
    a = by_hand(Encoder(batch_first=batch_first))
    for collate, parts in ((LEFT, 1), (RIGHT, 2)):
        comparison = hyperhooks.compare(a, by_hand(Encoder(batch_first=batch_first), collate, parts))
        assert comparison.equal, comparison


@pytest.mark.parametrize("on_device", [False, True])
def test_real_tokens_measure_the_same_in_pieces(monkeypatch, on_device):
    a = by_hand(Encoder())
    if on_device:  # this sends them down the path of torch operators
        monkeypatch.setattr(torch.Tensor, "is_cpu", property(lambda tensor: False), raising=False)
        monkeypatch.setattr(torch.cpu, "get_rng_state", lambda device: torch.get_rng_state(), raising=False)
    monkeypatch.setattr(padding, "_PIECE_ELEMENTS", 100)
    assert hyperhooks.compare(a, by_hand(Encoder(), LEFT)).equal


def compiled_with_own_masks():
    model = Encoder(0.1)
    return by_hand(model, called=torch.compile(model, backend="aot_eager"), seed=1)


@pytest.mark.parametrize(
    "other",
    [lambda: by_hand(Encoder(0.1), seed=1), lambda: by_hand(Encoder(0.1), parts=2), compiled_with_own_masks],
    ids=["seed", "split", "compiled"],
)
def test_other_dropout_masks_are_nobodys_fault(other):
    comparison = hyperhooks.compare(by_hand(Encoder(0.1)), other())
    assert (comparison.equal, comparison.first_divergence.cause) == (False, "dropout")
    assert "Different dropout masks: step 0" in str(comparison) and "layer." not in headline(comparison)


def test_operators_show_padding_and_other_masks_too():
    comparison = hyperhooks.compare(*(by_hand(Encoder(), collate, config="ops") for collate in (LEFT, RIGHT)))
    assert comparison.equal, str(comparison)
    runs = [by_hand(Encoder(0.1), seed=seed, config="ops") for seed in (0, 1)]
    assert hyperhooks.compare(*runs).first_divergence.cause == "dropout"


def test_dropout_excuses_neither_what_comes_before_it_nor_the_same_masks():
    a = by_hand(Encoder(0.1))
    assert hyperhooks.compare(a, by_hand(Encoder(0.1, scale=1.01), seed=1)).first_divergence.name == "words"
    changed = Encoder(0.1)
    changed.layer.dropout2.register_forward_hook(lambda module, args, output: output * 1.01)
    found = hyperhooks.compare(a, by_hand(changed)).first_divergence
    assert (found.name, found.cause) == ("layer.dropout2", "computation")


def test_the_optimizer_of_a_closed_run_is_no_part_of_the_next():
    def run(model, optimizer):
        with hyperhooks.attach() as attached:
            for _ in range(2):
                model(torch.ones(2, 2)).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        return [found["groups"][0]["lr"] for found in hyperhooks.load(attached).note("setup")["optimizers"]]

    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    old = torch.optim.SGD(first.parameters(), 0.5)
    assert 0.5 in run(first, old)
    assert 0.5 not in run(second, torch.optim.SGD(second.parameters(), 0.1))
    assert 0.5 not in run(first, torch.optim.SGD(first.parameters(), 0.2))
    assert 0.5 in run(first, old)
