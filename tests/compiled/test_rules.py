"""A fault has the same finding and line, however the run is compiled."""

import pytest
import torch
from data_runs import expect, status_of, watch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


class Block(nn.Linear):
    def __init__(self, after):
        super().__init__(6, 6)
        self.after = after

    def forward(self, x):
        return self.after(super().forward(x))


class Net(nn.Module):
    def __init__(self, fault, form):
        super().__init__()
        self.form = form
        self.first = Block((lambda x: x.detach()) if fault == "no-gradient" else torch.tanh)
        self.second = Block(torch.tanh)
        self.last = Block(
            (lambda x: x.softmax(1)) if fault == "softmax-before-cross-entropy" else torch.clone
        )

    def forward(self, x):
        x = self.first(x)
        if self.form == "graph break":
            torch._dynamo.graph_break()
        x = checkpoint(self.second, x, use_reentrant=False) if self.form == "checkpoint" else self.second(x)
        return self.last(x)


def criterion(scores, labels):
    return F.cross_entropy(scores, labels)


def train(fault, form, backend="aot_eager"):
    torch.manual_seed(0)
    model = Net(fault, form)
    optimizer, call, loss = torch.optim.SGD(model.parameters(), 0.1), model, criterion

    def step(x, labels):
        loss(call(x), labels).backward()

    if form == "blocks":
        for block in model.children():
            block.compile(backend=backend)
    elif form == "loss":
        loss = torch.compile(criterion, backend=backend)
    elif form == "step":
        step = torch.compile(step, backend=backend)
    elif form != "eager":
        call = torch.compile(model, backend=backend, dynamic=form == "dynamic")
    for index in range(10):
        rows = 8 + index * (form == "dynamic")
        optimizer.zero_grad()
        step(torch.randn(rows, 6), torch.arange(rows) % 6)
        optimizer.step()


def places(run):
    return [(item.code, item.owner_fqn, item.facts["source"]) for item in run.findings if item.is_alarm]


FORMS = [(form, "aot_eager") for form in ("blocks", "loss", "step", "graph break", "dynamic", "checkpoint")]


@pytest.mark.parametrize("fault", ["no-gradient", "softmax-before-cross-entropy", None])
@pytest.mark.parametrize(
    ("form", "backend"), [*FORMS, pytest.param("model", "inductor", marks=pytest.mark.slow)]
)
def test_the_finding_is_that_of_eager_code(fault, form, backend):
    run = watch(lambda: train(fault, form, backend))
    expect(run, fault)
    assert places(run) == places(watch(lambda: train(fault, "eager")))
    assert not [check for check in run.checks if check.blind]


class Looping(nn.Module):
    def __init__(self, between):
        super().__init__()
        self.between, self.blocks = between, nn.ModuleList(Block(torch.tanh) for _ in range(2))

    def forward(self, x):
        for index, block in enumerate(self.blocks):
            torch._dynamo.graph_break()
            x = block(getattr(x, self.between)() if index else x)
        return x


@pytest.mark.parametrize(("between", "check"), [("sin", "samples-apart"), ("detach", "no-gradient")])
def test_code_that_runs_eagerly_between_graphs_makes_a_check_blind(between, check):
    def run():
        model = torch.compile(Looping(between), backend="aot_eager")
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(10):
            optimizer.zero_grad()
            criterion(model(torch.randn(6, 6)), torch.arange(6)).backward()
            optimizer.step()

    found = status_of(watch(run), check)
    assert found.blind and "between its graphs" in found.reason


@pytest.mark.parametrize(("rate", "code"), [(0.1, None), (0.0, "missing-optimizer-step")])
def test_a_compiled_optimizer_of_ones_own_makes_its_checks_blind(rate, code):
    def run():
        model = Net(None, "eager")
        optimizer = type("OwnAdam", (torch.optim.Adam,), {})(model.parameters(), rate)
        update = torch.compile(lambda: optimizer.step(), backend="aot_eager")
        for _ in range(12):
            optimizer.zero_grad()
            criterion(model(torch.randn(6, 6)), torch.arange(6)).backward()
            update()

    attached = watch(run)
    expect(attached, code, *(["steps in compiled code"] if code else []))
    for name in ("missing-zero-grad", "clip-misplaced", "lr-stuck-at-zero", "zero-gradient"):
        check = status_of(attached, name)
        assert check.blind and "step is compiled" in check.reason, check


def train_in_one_function(code, backend):
    """Returns the weights, and the graphs that the backend was given."""
    graphs = []

    def noting(graph, inputs):
        graphs.append([str(node.target) for node in graph.graph.nodes])
        return torch._dynamo.lookup_backend(backend)(graph, inputs)

    torch.compiler.reset()
    torch.manual_seed(0)
    model = Net(None, "eager")
    optimizer = torch.optim.AdamW(
        model.parameters(), torch.tensor(0.0 if code == "lr-stuck-at-zero" else 0.01)
    )
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)

    @torch.compile(backend=noting)
    def step(x):
        criterion(model(x), torch.arange(6)).backward()
        if code == "gradients-wiped":
            optimizer.zero_grad()
        optimizer.step()
        if code != "missing-zero-grad":
            optimizer.zero_grad()

    for _ in range(12):
        step(torch.randn(6, 6))
        schedule.step()
    return [weight.tolist() for weight in model.parameters()], graphs


@pytest.mark.parametrize(
    ("code", "backend"),
    [
        *((code, "aot_eager") for code in (None, "missing-zero-grad", "gradients-wiped", "lr-stuck-at-zero")),
        pytest.param(None, "inductor", marks=pytest.mark.slow),
    ],
)
def test_an_optimizer_inside_a_compiled_step_is_checked_and_no_graph_changes(code, backend):
    results = [train_in_one_function(code, backend)]
    run = watch(lambda: results.append(train_in_one_function(code, backend)))
    expect(run, code)
    assert results[0] == results[1]
    assert code or status_of(run, "missing-zero-grad").status == "passed"
