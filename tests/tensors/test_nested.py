import itertools
from collections import UserDict, namedtuple
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch

from hyperhooks.tensors.nested import flatten

X = torch.ones(1)


def slots(value, **options):
    return [slot for slot, _ in flatten(value, **options)]


def test_paths():
    @dataclass(slots=True)
    class Batch:
        pixels: object
        unset: object = field(init=False)

    assert flatten(X) == [("", X)]
    assert slots(torch.nn.Parameter(X)) == [""]
    assert slots((X, None, [1, X])) == ["0", "2.1"]
    assert slots(namedtuple("Pair", "left right")(X, Batch(X))) == ["left", "right.pixels"]
    assert slots(UserDict(ids=X, more={3: X})) == ["ids", "more.3"]
    assert slots(Batch) == slots("text") == slots(None) == []


def test_a_transformers_output():
    from transformers.utils import ModelOutput

    @dataclass
    class Output(ModelOutput):
        loss: object = None
        logits: object = None
        hidden_states: object = None

    assert slots(Output(logits=X, hidden_states=(X, X))) == ["logits", "hidden_states.0", "hidden_states.1"]


def test_iterators_are_not_used_up():
    iterator = iter([X])
    assert slots([iterator, X]) == ["1"]
    assert next(iterator) is X


def test_cycles_depth_and_endless_containers():
    class Endless(Mapping):
        __len__ = None

        def __iter__(self):
            return itertools.count()

        def __getitem__(self, key):
            return Endless()

    cycle, deep = [X], X
    cycle += [cycle, {"back": cycle}]
    for _ in range(5000):
        deep = [deep]
    assert slots(cycle) == ["0"]
    assert slots(deep) == slots(Endless()) == []


def test_limits():
    assert slots([X] * 10, limit=3) == ["0", "1", "2"]
    assert slots({"tokens": [[0] * 5000] * 64, "texts": ["a"] * 10**5, "labels": X}) == ["labels"]
