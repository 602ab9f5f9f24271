"""Watching saves, loads and allocations changes nothing for the script."""

import gc
import io
import pickle
import sys
import weakref

import numpy.lib.format
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from checkpointing import adam, fit, net, watch
from scripts import run_script, write_script
from torch import nn

pytestmark = pytest.mark.usefixtures("no_failure_of_ours")


def test_every_patch_is_undone(tmp_path):
    owners = [
        *(torch.serialization, safetensors.torch, numpy.lib.format, torch.distributed, nn.Module),
        *(torch.optim.Optimizer, torch.optim.lr_scheduler.LRScheduler, dcp.DefaultLoadPlanner),
        *(dcp.state_dict_saver, dcp.state_dict_loader, torch.jit.RecursiveScriptModule),
    ]

    def patchable():
        functions = [
            {key: value for key, value in vars(owner).items() if callable(value)} for owner in owners
        ]
        hooks = nn.modules.module._global_buffer_registration_hooks
        return functions, list(sys.meta_path), len(hooks)

    before = patchable()
    watch(lambda _: None, tmp_path)
    assert patchable() == before


def test_saving_pickling_and_scripting_work_as_before(tmp_path):
    def script(folder):
        fit(model := net())
        assert pickle.loads(pickle.dumps(torch.save)) is torch.save
        torch.save(
            getattr(torch.jit, "script", lambda same: same)(model).state_dict(), buffer := io.BytesIO()
        )
        pickled = pickle.dumps(model)
        assert b"hyperhooks" not in pickled + buffer.getvalue()
        assert torch.equal(pickle.loads(pickled).head.weight, model.head.weight)
        with pytest.raises(RuntimeError, match="Missing key"):
            model.load_state_dict({})

    watch(script, tmp_path)


def test_odd_contents_do_not_stop_the_checks(tmp_path):
    def script(folder):
        fit(model := net())
        loop = {"sparse": torch.eye(16).to_sparse(), "meta": torch.empty(16, device="meta"), (1, 2): range(3)}
        loop |= {"self": loop, "lazy": nn.LazyLinear(3), "complex": torch.ones(16) * 1j, "model": model}
        torch.save(loop, folder / "odd.pt")
        torch.load(folder / "odd.pt", weights_only=False, map_location="meta")
        fit(model)

    watch(script, tmp_path)


def test_nothing_that_is_saved_or_loaded_is_kept_alive(tmp_path):
    def script(folder):
        model = net().to_empty(device="cpu")
        model.load_state_dict(net().state_dict())
        optimizer = fit(model)
        torch.save([model.state_dict(), optimizer.state_dict()], folder / "a.pt")
        weights, state = torch.load(folder / "a.pt")
        model.load_state_dict({"x." + key: value for key, value in weights.items()}, strict=False)
        optimizer.load_state_dict(state)
        fit(model, optimizer)
        watched = list(map(weakref.ref, [model, optimizer, model.head.weight, weights["head.weight"]]))
        del model, optimizer, weights, state
        gc.collect()
        assert [reference() for reference in watched] == [None] * 4

    watch(script, tmp_path)


def test_a_compiled_model_that_assigns_a_buffer_is_one_graph(tmp_path):
    class Counting(nn.Linear):
        def forward(self, x):
            self.last = x.mean(0)
            return super().forward(x)

    graphs = []
    model = Counting(8, 2)
    model.register_buffer("last", torch.zeros(8))
    compiled = torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
    watch(lambda _: fit(compiled, adam(model)), tmp_path)
    assert len(graphs) == 1


def test_data_works_as_before_while_it_is_watched(tmp_path):
    getters, graphs = [], []

    class Tagged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **(kwargs or {}))

    class Listening(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            getters.append(func)
            return super().__torch_function__(func, types, args, kwargs)

    def script(_):
        model = nn.Linear(8, 2).to_empty(device="cpu")
        assert "data" in vars(torch.Tensor)
        assert type(torch.ones(2).as_subclass(Listening).data) is Listening and getter in getters
        model.bias.data = torch.ones(2)
        model.weight.data.fill_(2)
        compiled = torch.compile(
            lambda x: x.data * model.bias.data,
            fullgraph=True,
            backend=lambda graph, _: graphs.append(graph) or graph,
        )
        for kind in (torch.Tensor, Tagged):
            assert compiled(torch.full((2,), 3.0).as_subclass(kind)).tolist() == [3, 3]
        fit(model)
        assert "data" not in vars(torch.Tensor)
        compiled(torch.ones(2))
        model.to_empty(device="cpu")

    getter = torch.Tensor.data.__get__
    watch(script, tmp_path)
    assert len(graphs) == 2 and "data" not in vars(torch.Tensor)


def test_a_process_that_never_trains_leaves_nothing(tmp_path):
    source = """
        import torch
        model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)).to_empty(device="cpu")
        torch.save({"module." + key: value for key, value in model.state_dict().items()}, "a.pt")
        model.load_state_dict(torch.load("a.pt"), strict=False)
        with torch.no_grad():
            model(torch.ones(4))
        model(torch.ones(4))
    """
    outcome = run_script(write_script(tmp_path, source), folder=tmp_path)
    assert (outcome.status, outcome.stderr, outcome.runs.exists()) == (0, "", False)
