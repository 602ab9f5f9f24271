import datasets
import pytest
import torch
from data_runs import PICTURE, expect, llava, text, train, watch
from torch import nn
from torch.utils.data import DataLoader, default_collate
from transformers import Trainer, TrainingArguments

DROPPED = "batch-field-dropped"


def captions():
    ids = text(20).index_fill(1, torch.arange(4), PICTURE)
    labels = ids.masked_fill(ids == PICTURE, -100)
    return [
        {"input_ids": a, "labels": b, "pixel_values": torch.randn(3, 8, 8)}
        for a, b in zip(ids, labels, strict=True)
    ]


def without(name):
    return lambda examples: default_collate([{k: v for k, v in row.items() if k != name} for row in examples])


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = llava()

    def forward(self, input_ids, labels, **more):
        return self.inner(input_ids, labels=labels)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_collator_loses_the_images(workers):
    loader = DataLoader(captions(), 2, collate_fn=without("pixel_values"), num_workers=workers)
    expect(train(llava(), lambda m, batch: m(**batch).loss, loader), DROPPED, "pixel_values", "collated")


def test_the_call_leaves_the_images_out():
    run = train(llava(), lambda m, b: m(b["input_ids"], labels=b["labels"]).loss, DataLoader(captions(), 2))
    expect(run, DROPPED, "pixel_values", "the call leaves it out")


def test_forward_swallows_the_images():
    expect(
        train(Wrapper(), lambda m, b: m(**b).loss, DataLoader(captions(), 2)),
        DROPPED,
        "pixel_values",
        "never uses",
    )


def test_the_trainer_removes_the_column(tmp_path):
    rows = datasets.Dataset.from_list([{k: v.tolist() for k, v in row.items()} for row in captions()])
    arguments = TrainingArguments(tmp_path, use_cpu=True, report_to=[], save_strategy="no", max_steps=3)
    expect(
        watch(Trainer(Wrapper(), arguments, train_dataset=rows).train),
        DROPPED,
        "pixel_values",
        "remove_unused_columns",
    )


class Fusion(nn.Module):
    def __init__(self, uses=True):
        super().__init__()
        self.uses = uses
        self.table, self.sensor = nn.Linear(4, 1), nn.Linear(6, 1)

    def forward(self, features, readings=None, labels=None, **more):
        return self.table(features) + (self.sensor(readings) if self.uses and readings is not None else 0)


def records():
    return [
        {"features": torch.randn(4), "readings": torch.randn(6), "labels": torch.randn(1), "weight": 1.0}
        for _ in range(40)
    ]


@pytest.mark.parametrize(
    "code, uses, lost",
    [(None, True, "labels"), (None, True, "weight"), (DROPPED, True, "readings"), (DROPPED, False, "")],
)
def test_a_model_with_no_config(code, uses, lost):
    loader = DataLoader(records(), 4, collate_fn=without(lost))
    expect(
        train(Fusion(uses), lambda m, b: m(**b).square().mean(), loader),
        code,
        *(["readings"] if code else []),
    )


@pytest.mark.parametrize("removes", [True, False])
def test_the_trainer_removes_a_keyword_that_forward_looks_up(tmp_path, removes):
    class Keywords(Fusion):
        def forward(self, features, labels, **more):
            return {"loss": (super().forward(features, more.get("readings")) - labels).square().mean()}

    arguments = TrainingArguments(
        tmp_path, use_cpu=True, report_to=[], save_strategy="no", max_steps=10, remove_unused_columns=removes
    )
    run = watch(Trainer(Keywords(), arguments, train_dataset=records()).train)
    expect(run, *([DROPPED, "readings"] if removes else []))


def test_a_modality_may_be_dropped_at_random():
    steps = enumerate(DataLoader(records(), 4))
    run = train(
        Fusion(),
        lambda m, s: m(s[1]["features"], s[1]["readings"] if s[0] % 4 == 3 else None).square().mean(),
        steps,
    )
    expect(run)


def test_watching_the_collator_fetches_nothing_and_leaves_the_loader_alone():
    class Counting(list):
        fetched = 0

        def __getitem__(self, index):
            self.fetched += 1
            return super().__getitem__(index)

    loader = DataLoader(Counting(records()), 2)
    train(Fusion(), lambda m, b: m(**b).square().mean(), loader)
    assert (loader.dataset.fetched, loader.collate_fn) == (40, default_collate)
