"""hyperhooks looks at the script's objects without running their code."""

import pytest
from scripts import run_script, write_script

SCRIPT = """
import collections, copy, dataclasses, sys, weakref
import numpy as np, torch
from torch import nn

heard = collections.Counter()

def loud(*names):
    def method(name):
        def call(self, *args):
            heard[name] += 1
            raise RuntimeError(name)
        return call
    return {name: method(name) for name in names}

SPECIAL = "__iter__ __len__ __getitem__ __bool__ __repr__ __copy__ __reduce_ex__ items values".split()
Proxy = type("Proxy", (), loud("__getattribute__", "__eq__", *SPECIAL))
FAKED = {name: property(method) for name, method in loud("__class__", "__dict__").items()}
Lazy = type("Lazy", (), {**loud("__getattr__"), **FAKED})
Table, Rows = type("Table", (dict,), loud(*SPECIAL)), type("Rows", (list,), loud(*SPECIAL))
Record = dataclasses.make_dataclass("Record", ["size"], namespace=loud("__copy__", "__reduce_ex__"))
np.savez("arrays.npz", a=np.ones(2))

def odd():
    others = [weakref.proxy(nn.Identity()), np.load("arrays.npz").f]
    return [Proxy(), Lazy(), Table(a=1), Rows([1]), Record(1), *others]

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.idle = nn.Linear(4, 4), nn.Linear(4, 4)
        vars(self).update(zip("abcdefg", odd()), config=Proxy(), things=odd())

    def forward(self, x, *extras):
        return self.body(x)

def main():
    torch.manual_seed(0)
    a, b, c, d, e, f, g = things = odd()
    model = Net()
    average = copy.deepcopy(model.body).requires_grad_(False)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 5)
    if sys.argv[2:]:
        import hyperhooks
        hyperhooks.attach(model)
    for step in range(40):
        optimizer.zero_grad()
        model(torch.randn(3, 4), *(things if sys.argv[1] == "passed" else ())).square().mean().backward()
        optimizer.step()
        schedule.step()
        average.weight.lerp_(model.body.weight.detach(), 0.1)
        if step == 20:
            torch.save(model.state_dict(), "model.pt")

a, b, c, d, e, f, g = odd()
main()
print(sorted(heard))
"""


@pytest.mark.parametrize("preset", ["1", "1,stats"])
@pytest.mark.parametrize("manner", ["in scope", "passed"])
def test_none_of_their_methods_is_called(manner, preset, tmp_path):
    script = write_script(tmp_path, SCRIPT)
    outcome = run_script(script, manner, folder=tmp_path, hyperhooks=preset)
    assert "Training goes on" not in outcome.stderr, outcome.stderr
    assert outcome.final == run_script(script, manner, folder=tmp_path, hyperhooks="").final
    assert outcome.run.steps == 40


def test_nor_by_the_search_for_what_was_made_before_attach(tmp_path):
    script = write_script(tmp_path, SCRIPT)
    outcome = run_script(script, "in scope", "attach", folder=tmp_path, hyperhooks="")
    assert "Training goes on" not in outcome.stderr, outcome.stderr
    assert outcome.final == run_script(script, "in scope", folder=tmp_path, hyperhooks="").final
    assert outcome.run.steps == 40
