"""The mode that is on around the loss code of every step changes nothing there."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode
from toys import mlp, sgd, train

import hyperhooks

presets = pytest.mark.parametrize("preset", ["1", "nan"])


def weights_after(make_loss, preset, folder):
    model = mlp()
    optimizer, loss = sgd(model), make_loss()
    if preset is None:
        train(model, optimizer, 6, loss)
    else:
        with hyperhooks.attach(model, optimizer, config=preset, dir=folder) as attached:
            train(model, optimizer, 6, loss)
        assert [check for check in attached.checks if "failed" in check.reason] == []
    assert torch._C._len_torch_function_stack() == torch._C._len_torch_dispatch_stack() == 0
    return [weight.tolist() for weight in model.parameters()]


def with_frozen_encoder():
    layer = nn.TransformerEncoderLayer(2, 2, 8, batch_first=True, norm_first=True, activation="gelu")
    teacher = nn.TransformerEncoder(layer, 1, enable_nested_tensor=False).eval()

    def loss(model):
        out = model(torch.randn(3, 5, 4))
        with torch.no_grad():
            target = teacher(torch.randn(3, 5, 2), src_key_padding_mask=torch.arange(5).expand(3, 5) > 2)
        return (out - target).square().mean()

    return loss


def with_own_modes():
    class Passing(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    def loss(model):
        with Passing(), FlopCounterMode(display=False) as counter, torch.device("cpu"):
            out = model(torch.randn(3, 5, 4))
        with torch.device("cpu"), Passing():
            return out.square().mean() * counter.get_total_flops() / 1e3

    return loss


def with_default_device():
    def loss(model):
        torch.set_default_device("cpu")
        try:
            with torch.device("cpu"):
                return model(torch.randn(3, 5, 4)).square().mean()
        finally:
            torch.set_default_device(None)
            vars(torch._GLOBAL_DEVICE_CONTEXT).clear()  # or torch 2.8 fails in `get_default_device`

    return loss


def with_transforms():
    scripted = torch.jit.CompilationUnit("def f(x):\n    return x.tanh() * x\n").f

    def loss(model):
        out = model(torch.randn(3, 5, 4))
        slope = torch.func.grad(lambda x: x.sin().sum())(out)
        return (torch.vmap(torch.outer)(out[0], out[1]).sum() + scripted(out).sum() + slope.sum()) / 100

    return loss


def with_many_operators():
    def loss(model):
        out = model(torch.randn(3, 5, 4))
        return sum(out.mean() * index for index in range(200)) / 1e5

    return loss


@presets
@pytest.mark.parametrize(
    "make", [with_frozen_encoder, with_own_modes, with_default_device, with_transforms, with_many_operators]
)
def test_results_are_the_same(make, preset, tmp_path):
    assert weights_after(make, preset, tmp_path) == weights_after(make, None, tmp_path)


@presets
def test_a_compiled_loss_stays_compiled_in_one_graph(preset, tmp_path):
    def graphs_and_runs(preset):
        torch.compiler.reset()
        graphs, runs = [], []

        def backend(graph, inputs):
            graphs.append([str(node.target) for node in graph.graph.nodes if node.op != "placeholder"])
            return lambda *args: (runs.append(None), graph(*args))[1]

        compiled = torch.compile(
            lambda out: nn.functional.gelu(out).square().mean(), backend=backend, fullgraph=True
        )
        weights = weights_after(lambda: lambda model: compiled(model(torch.randn(3, 5, 4))), preset, tmp_path)
        return graphs, len(runs), weights

    assert graphs_and_runs(preset) == graphs_and_runs(None)


def test_forwards_with_no_backward_keep_no_graph_and_few_batches(tmp_path):
    model = nn.Linear(4, 2)
    with hyperhooks.attach(model, sgd(model), dir=tmp_path):
        first = model(torch.randn(1, 4)).square()
        gone, first = weakref.ref(first), None
        assert gone() is None
        for _ in range(1500):
            model(torch.randn(7, 4)).sum()
        assert sum(type(item) is torch.Tensor and item.shape == (7, 4) for item in gc.get_objects()) <= 1100


def test_the_mode_is_off_from_backward_on(tmp_path):
    model = mlp()
    with hyperhooks.attach(model, optimizer := sgd(model), dir=tmp_path):
        train(model, optimizer, 20)
        loss = model(torch.randn(3, 4)).sum()
        assert torch._C._len_torch_function_stack() == 1
        loss.backward()
        assert torch._C._len_torch_function_stack() == 0
