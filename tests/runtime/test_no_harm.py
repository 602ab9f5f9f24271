"""Each way in which a monitoring tool is known to have broken a run, and that we do not."""

import copy
import dataclasses
import gc
import io
import pickle
import random
import warnings
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter, CompileCounterWithBackend
from torch.optim.optimizer import _global_optimizer_pre_hooks
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from toys import Log, Towers, batch, check, codes, loss_of, mlp, rows, sgd, train

import hyperhooks
from hyperhooks import Contract, ContractHook, GradientHook, Hook, StatsHook
from hyperhooks.wiring import session

pytestmark = pytest.mark.usefixtures("no_failure_of_ours")


def same_with_and_without(work, config="stats"):
    torch.manual_seed(0)
    bare = work()
    torch.manual_seed(0)
    with hyperhooks.attach(config=config) as run:
        watched = work()
    for one, other in zip(bare, watched, strict=True):
        assert torch.equal(one, other)
    assert codes(run) == []
    return run


def trained(model, loss=loss_of):
    train(model, sgd(model), loss=loss)
    return list(model.state_dict().values())


def test_a_watched_model_pickles_and_copies_as_if_unwatched():
    model = mlp()
    optimizer = sgd(model)
    with hyperhooks.attach(model, optimizer, config="stats") as run:
        train(model, optimizer)
        output = model(torch.randn(2, 4))
        saved = io.BytesIO()
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            torch.save((model, output), saved)
        assert b"hyperhooks" not in saved.getvalue() + pickle.dumps((model, optimizer))
        copy.deepcopy(model)(torch.randn(9, 4))
    assert not [row for row in rows(run) if row["shape"][0] == 9]
    assert vars(model).keys() == vars(mlp()).keys()


def test_sparse_gradients():
    def work():
        model = nn.Sequential(nn.Embedding(50, 4, sparse=True), nn.Linear(4, 1))
        return trained(model, lambda model: model(torch.randint(50, (6,))).square().mean())

    assert rows(same_with_and_without(work), name="0.weight", kind="grad")[0]["norm"] > 0


def test_outputs_of_any_shape_even_endless_or_circular():
    @dataclasses.dataclass
    class Result:
        value: torch.Tensor
        nothing: None = None

    class Endless:
        def __getitem__(self, index):
            return self

    class Odd(nn.Linear):
        def forward(self, x, extra):
            circle, deep = [], []
            circle.append(circle)
            for _ in range(5000):
                deep = [deep]
            return {"a": Result(super().forward(x)), "b": (), "c": None, "d": circle, "e": extra, "f": deep}

    run = same_with_and_without(
        lambda: trained(Odd(4, 2), lambda m: m(torch.randn(3, 4), Endless())["a"].value.sum())
    )
    assert {row["slot"] for row in rows(run, kind="output")} == {"a.value"}


def test_in_place_operators_and_residuals():
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.act = nn.Linear(4, 4), nn.ReLU(inplace=True)

        def forward(self, x):
            y = self.body(x)
            y += x
            return self.act(y)

    same_with_and_without(lambda: trained(nn.Sequential(Residual(), Residual())))


def test_random_state_buffers_and_modes_are_untouched():
    def work():
        random.seed(0), np.random.seed(0)
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(5), nn.Dropout(0.5), nn.Linear(4, 2))
        modes = torch.tensor([module.training for module in model.modules()])
        return [
            *trained(model),
            modes,
            torch.get_rng_state(),
            torch.tensor([random.random(), np.random.rand()]),
        ]

    same_with_and_without(work)


def test_the_fused_encoder_path_stays_on_in_evaluation():
    def work():
        layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True, norm_first=True)
        encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).eval().requires_grad_(False)
        head, mask = nn.Linear(16, 2), torch.arange(6) >= torch.tensor([[6], [4], [3]])
        optimizer, results = sgd(head), []
        for _ in range(3):
            early = head(torch.randn(3, 16)).sum()
            with torch.no_grad():
                results.append(encoder(torch.randn(3, 6, 16), src_key_padding_mask=mask))
            (early + head(results[-1]).sum()).backward()
            optimizer.step()
            optimizer.zero_grad()
        return results

    same_with_and_without(work)


def test_selective_checkpointing_never_gets_a_hooks_results():
    class Summing(Hook):
        def on_module_return(self, event, context):
            event.output.sum()

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Linear(4, 4)

        def forward(self, x):
            def contexts():
                return create_selective_checkpoint_contexts([torch.ops.aten.sum.default])

            return checkpoint(
                lambda x: self.layer(x).tanh().sum().sin(), x, use_reentrant=False, context_fn=contexts
            )

    torch.manual_seed(0)
    bare = trained(Model())
    torch.manual_seed(0)
    with hyperhooks.attach(hooks=[Summing()]):
        assert all(map(torch.equal, bare, trained(Model())))


def compile_model(model, backend):
    return torch.compile(model, backend=backend, fullgraph=True)


def compile_in_place(model, backend):
    model.compile(backend=backend, fullgraph=True)
    return model


def compile_blocks(model, backend):
    model.vision = torch.compile(model.vision, backend=backend, fullgraph=True)
    return model


def compile_forward(model, backend):
    model.forward = torch.compile(model.forward, backend=backend, fullgraph=True)
    return model


def compile_caller(model, backend):
    return torch.compile(lambda **fields: model(**fields), backend=backend, fullgraph=True)


def compile_with_break(model, backend):
    model.cut = torch.compiler.disable(lambda seen: seen)
    return torch.compile(model, backend=backend)


def compile_backward_too(model, backend):
    def work(**fields):
        model(**fields).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        return torch.zeros((), requires_grad=True)

    return torch.compile(work, backend=backend)


@pytest.mark.parametrize(
    "compiler",
    [
        compile_model,
        compile_in_place,
        compile_blocks,
        compile_forward,
        compile_caller,
        compile_with_break,
        compile_backward_too,
    ],
)
def test_a_compiled_model_keeps_its_graphs_and_numbers(compiler):
    def work():
        torch._dynamo.reset()
        model, backend = Towers(), CompileCounterWithBackend("aot_eager")
        call = compiler(model, backend)
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Using `torch.compile")
            weights = trained(model, lambda _: call(**batch()))
        return [*weights, torch.tensor([backend.frame_count, backend.op_count])]

    run = same_with_and_without(work)
    assert [row["step"] for row in rows(run, name="head.weight", kind="grad")] == [0, 1, 2]
    assert len(rows(run, name="", kind="output")) <= 3


def test_attaching_after_compiling_recompiles_nothing_and_the_checks_still_work():
    torch._dynamo.reset()
    model, backend = Towers(cut=lambda seen: seen.detach()), CompileCounter()
    compiled, optimizer = compile_model(model, backend), sgd(model)
    train(compiled, optimizer, 1, lambda call: call(**batch()))
    hooks = [
        ContractHook(Contract(["labels", "attention_mask"])),
        GradientHook(["vision.*", "text.*"]),
        StatsHook(),
    ]
    with hyperhooks.attach(
        compiled, optimizer, hooks, config={"findings": {"required-field-missing": "info"}}
    ) as run:
        train(compiled, optimizer, 3, lambda call: call(**batch()))
    train(compiled, optimizer, 1, lambda call: call(**batch()))
    assert backend.frame_count == 1
    assert [(f.code, f.owner_fqn) for f in run.findings] == [
        ("required-field-missing", "Towers"),
        ("no-gradient", "vision.0"),
    ]
    assert check(run, "gradients:text.*").status == "passed"
    assert "compiled" in check(run, "statistics-inside-compiled-code").reason


def test_modules_that_are_copied_replaced_or_sliced():
    def work():
        model = mlp()
        trained(model)
        model[2] = nn.Linear(8, 2)
        trained(model, lambda model: model[2:](model[:2](torch.randn(3, 4))).sum())
        replica = model._replicate_for_data_parallel()
        return [replica(torch.randn(2, 4)), *trained(model), *trained(nn.DataParallel(model))]

    assert {row["root"] for row in rows(same_with_and_without(work))} == {"Sequential"}


def test_the_deep_checks_come_off():
    model, states = mlp(), []
    optimizer = sgd(model)
    with hyperhooks.attach():
        train(model, optimizer, steps=70)
        calls = session.current().runtime.calls
        model[0].register_forward_hook(
            lambda *_: states.append((calls.blind, torch._C._len_torch_function_stack()))
        )
        train(model, optimizer, steps=1)
    assert states == [(True, 0)]


@pytest.mark.parametrize("steps", [1, 3, 70])
def test_nothing_is_kept_alive(steps):
    def survivors():
        model, first_batch = mlp(), torch.randn(3, 4)
        optimizer = torch.optim.Adam(model.parameters())
        model(first_batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        train(model, optimizer, steps)
        seen = [weakref.ref(kept) for kept in (model, optimizer, model[0].weight, first_batch)]
        model.eval()
        for _ in range(50):
            x = torch.randn(2, 4)
            with torch.no_grad():
                seen += [weakref.ref(x), weakref.ref(model(x))]
        del x, model, optimizer, first_batch
        gc.collect()
        return [reference() for reference in seen if reference() is not None]

    with hyperhooks.attach():
        assert survivors() == []


def test_detaching_undoes_every_patch():
    def snapshot():
        owners = [nn.Module, torch.Tensor, torch.autograd, torch, torch.optim.Optimizer, torch.amp.GradScaler]
        owners += [torch.utils.data.DataLoader, torch.utils.data.dataloader._BaseDataLoaderIter]
        functions = [
            {name: value for name, value in vars(owner).items() if callable(value)} for owner in owners
        ]
        cells = [cell.cell_contents for cell in nn.utils.clip_grad_value_.__closure__]
        modes = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
        return functions, cells, modes, dict(_global_optimizer_pre_hooks)

    trained(mlp())
    before = snapshot()
    with hyperhooks.attach(config="stats"):
        trained(mlp())
        loss_of(mlp())
        assert snapshot() != before
    assert snapshot() == before


def test_torchscript_tracing_export_and_functorch_still_work():
    model, x = mlp(), torch.randn(3, 4)
    with hyperhooks.attach(config="stats"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trained(model)
        expected = model(x)
        has_torchscript = hasattr(torch.jit, "script")
        graphs = [torch.jit.script(model), torch.jit.trace(model, x)] if has_torchscript else []
        graphs.append(torch.fx.symbolic_trace(model))
        for graph in [*graphs, torch.export.export(model, (x,)).module(), torch.vmap(model)]:
            assert torch.allclose(graph(x), expected, atol=1e-6)
        weights = dict(model.named_parameters())
        torch.func.grad(lambda weights: torch.func.functional_call(model, weights, x).sum())(weights)
        if not has_torchscript:
            return
        trained(torch.jit.script(mlp()))
        assert torch.equal(
            torch.jit.script(_calls_backward)(torch.ones(2, requires_grad=True)), torch.ones(2)
        )


def _calls_backward(x: torch.Tensor) -> torch.Tensor:
    torch.autograd.backward([torch.tanh(x).sum()])
    return x


def test_lazy_modules_meta_tensors_and_swapped_parameters():
    same_with_and_without(lambda: trained(nn.Sequential(nn.LazyLinear(3), nn.Tanh(), nn.LazyLinear(2))))
    model = mlp().to("meta")
    with hyperhooks.attach(model, config="stats") as run:
        trained(model, lambda model: model(torch.empty(3, 4, device="meta")).sum())
        torch.utils.swap_tensors(model[0].bias, nn.Parameter(torch.empty(8, device="meta")))
    assert check(run, "finite-gradients").status == "skipped"
    assert rows(run, name="0.weight", kind="grad")[0]["norm"] is None


def test_a_users_own_modes_are_left_as_they_are():
    from torch.utils.flop_counter import FlopCounterMode

    class Functions(Hook):
        def __init__(self):
            self.names = []

        def on_function_call(self, event, context):
            self.names.append(event.function.__name__)

    def work(model):
        with torch.device("cpu"), FlopCounterMode(display=False) as counter:
            output = model(torch.randn(3, 4))
        output.sum().backward()
        model(torch.randn(3, 4)).square().sum().backward()
        return counter.get_total_flops()

    hook, model = Functions(), mlp()
    with hyperhooks.attach(model, hooks=[hook, StatsHook()]):
        assert work(model) == 3 * 2 * (4 * 8 + 8 * 2)
    assert hook.names.count("linear") == 4
    assert hook.names[-3:] == ["linear", "square", "sum"]
    assert torch._C._len_torch_function_stack() == 0


def test_the_users_own_errors_come_through_unchanged():
    model, log = mlp(), Log("root_failure", "after_update")
    optimizer = sgd(model)
    with hyperhooks.attach(model, optimizer, [log, StatsHook()]):
        with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
            model(torch.randn(3, 5))
        with pytest.raises(TypeError, match="clip_value"):
            nn.utils.clip_grad_value_(model.parameters())
        train(model, optimizer, steps=2)
    assert [name for name, _, _ in log.entries] == ["root_failure", "after_update", "after_update"]
