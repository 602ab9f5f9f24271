"""A recomputed graph gives the events of eager code, and leaves the run alone."""

from unittest.mock import Mock

import pytest
import torch
import torch.nn.functional as F
from compiled_models import WAYS, build, train
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import hyperhooks
from hyperhooks.events import Hook
from hyperhooks.events.operators import calling_lines
from hyperhooks.runtime.compiled import pieces
from hyperhooks.tensors.nested import flatten

BETWEEN_GRAPHS = ("embed", "mlp.0", "mlp.1", "head")


class Eager(Hook):
    def __init__(self):
        self.modules, self.functions, self.values, self.recomputed = [], [], [], 0
        # A frame of this file would itself be the nearest line.
        scope = {"__name__": "hyperhooks", "note": self.note_function, "lines": calling_lines}
        self.on_function_call = eval(
            compile("lambda event, _: note(event, lines())", "<hook>", "eval"), scope
        )

    def note(self, event, context, kind, value):
        tensors = flatten(value)
        slots = [(slot, tensor.shape, tensor.requires_grad) for slot, tensor in tensors]
        self.modules.append((event.step, kind, event.name, event.call, event.parent, slots))
        self.values += [tensor.detach().clone() for _, tensor in tensors]
        self.recomputed += context.run.recomputation is not None

    def on_module_call(self, event, context):
        self.note(event, context, "call", event.args)

    def on_module_return(self, event, context):
        self.note(event, context, "return", event.output)

    def note_function(self, event, lines):
        name = event.function.__name__
        if name in ("linear", "embedding", "batch_norm", "__rsub__", "mul", "gelu", "cross_entropy"):
            self.functions.append((event.step, name, event.name, event.grad_enabled, lines))


class Inside(Eager):
    def __init__(self):
        super().__init__()
        self.calls = []

    def on_compiled_call(self, event, context):
        self.calls.append(event)

    @property
    def reasons(self):
        return {call.hidden for call in self.calls} - {None}


def watch(model, run, *others):
    hook = Inside()
    with hyperhooks.attach(model, hooks=[hook, *others]):
        run()
    return hook


def state(model):
    return [*model.state_dict().values(), torch.get_rng_state()]


@pytest.mark.parametrize("way", WAYS)
def test_the_events_are_those_of_eager_code(way):
    hooks = []
    for backend in (None, "aot_eager"):
        model = build(way, dropout=0.25)
        hooks.append(watch(model, lambda: train(model, way, backend)))  # noqa: B023
    eager, compiled = hooks
    assert compiled.calls and not compiled.reasons
    assert compiled.modules == eager.modules
    # A graph break in its loop makes Dynamo leave the model's own `forward` uncompiled.
    in_graphs = [call for call in eager.functions if "breaks" not in way or call[2] not in BETWEEN_GRAPHS]
    assert compiled.functions == in_graphs
    torch.testing.assert_close(compiled.values, eager.values)


@pytest.mark.parametrize("way", WAYS)
def test_no_bit_changes_and_nothing_is_compiled_again(way):
    def run(model):
        graphs = []

        def backend(graph, inputs):
            graphs.append(graph.code)
            return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        torch.compiler.reset()
        return state(train(model, way, backend, steps=3)), graphs

    bare, bare_graphs = run(build(way, dropout=0.25))
    with hyperhooks.attach(model := build(way, dropout=0.25), hooks=[Inside()]):
        watched, graphs = run(model)
    assert all(map(torch.equal, bare, watched)) and graphs == bare_graphs


def test_a_hook_that_did_not_ask_hears_only_of_real_tensors():
    model, other = build(), Eager()
    assert watch(model, lambda: train(model), other).recomputed
    assert {event[2] for event in other.modules} == {""} and not other.recomputed


def one_pass(model, x=None, **options):
    x = torch.ones(2, 4) if x is None else x
    return lambda: torch.compile(model, backend="aot_eager", **options)(x).sum().backward()


class Around(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.first, self.last, self.function = nn.Linear(4, 4), nn.Linear(4, 4), function

    def forward(self, x):
        with torch.autocast("cpu"):
            return self.last(self.function(self.first(x)))


def test_a_custom_operator_is_not_run_again():
    runs = []

    @torch.library.custom_op("tests::counted", mutates_args=())
    def counted(x: torch.Tensor) -> torch.Tensor:
        runs.append(1)
        return x.clone()

    counted.register_fake(torch.empty_like)
    counted.register_autograd(lambda ctx, gradient: gradient)
    hook = watch(model := Around(counted), one_pass(model))
    (reason,) = hook.reasons
    assert len(runs) == 1 and "custom operator tests::counted" in reason and "test_events.py" in reason
    assert {event[2] for event in hook.modules} == {"", "first"}
    assert not torch.is_autocast_enabled("cpu") and torch.is_autocast_cache_enabled()


def test_a_function_that_dynamo_did_not_read_is_not_run_again():
    real_runs = []

    @torch.compiler.allow_in_graph
    def opaque(x):
        real_runs.extend([1] * (type(x) is torch.Tensor))
        return x + 1

    one_pass(Around(opaque))()
    bare_runs = len(real_runs)  # torch 2.8 reads it all the same
    torch.compiler.reset()
    hook = watch(model := Around(opaque), one_pass(model))
    assert len(real_runs) == 2 * bare_runs and (bare_runs or "the call of opaque" in hook.reasons.pop())


def test_the_users_hooks_and_modes_hear_nothing_more():
    def heard(hooks):
        log = []

        class Functions(TorchFunctionMode):
            def __torch_function__(self, function, types, args=(), kwargs=None):
                if not torch.compiler.is_compiling() and function is F.linear:
                    log.append("linear")
                return function(*args, **kwargs or {})

        class Operators(TorchDispatchMode):
            ignore_compile_internals = classmethod(lambda cls: True)

            def __torch_dispatch__(self, function, types, args=(), kwargs=None):
                log.extend(["addmm"] * (function is torch.ops.aten.addmm.default))
                return function(*args, **kwargs or {})

        torch.compiler.reset()
        model = Around(torch.relu)
        model.last.weight.register_hook(lambda gradient: log.append("gradient"))
        saving = torch.autograd.graph.saved_tensors_hooks(lambda x: log.append("pack") or x, lambda x: x)
        with hyperhooks.attach(model, hooks=hooks), Functions(), Operators(), saving:
            one_pass(model)()
        return log

    hook = Inside()
    assert heard([hook]) == heard([]) and (hook.recomputed or torch.__version__ < "2.9")


class Writes(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.register_buffer("seen", torch.zeros(4))
        self.average = nn.Parameter(torch.ones(4), requires_grad=False)

    def forward(self, x):
        self.seen += x.mul_(2).sum(0)
        self.average.data.mul_(0.5)
        return super().forward(x + self.seen + self.average)


def test_what_the_graph_writes_is_written_once():
    x = torch.ones(2, 4)
    hook = watch(model := Writes(), one_pass(model, x))
    assert (x[0, 0], model.seen[0], model.average[0]) == (2, 4, 0.5) and not hook.reasons
    assert {output.gap for output in hook.calls[-1].outputs} - {None} == {0}


def test_an_error_of_the_users_comes_from_the_real_call():
    model = nn.Sequential(nn.Embedding(4, 4))
    with pytest.raises(IndexError):
        watch(model, one_pass(model, torch.tensor([7])))
    assert torch.is_grad_enabled()


def test_code_that_was_compiled_before_attach_is_said_to_be_hidden():
    run = one_pass(model := Around(torch.relu))
    run()
    assert "before `attach`" in watch(model, run).reasons.pop()


def test_no_activation_is_kept():
    class Counter(Inside):
        alive, most = torch.utils.weak.WeakIdKeyDictionary(), 0

        def on_function_return(self, event, context):
            if context.run.recomputation:
                self.alive[event.result.untyped_storage()] = None
                self.most = max(self.most, len(self.alive))

    model = nn.Sequential(*(layer for _ in range(10) for layer in (nn.Linear(4, 4), nn.Tanh())))
    watch(model, one_pass(model), counter := Counter())
    assert 0 < counter.most <= 3


def test_what_only_fits_when_fused_is_not_recomputed():
    def distances(x):
        points = x.flatten().repeat(1 << 14)
        return x * (points[:, None] - points[None, :]).abs().mean()

    def stand_in(graph, inputs):
        return lambda *given: (sum(tensor.sum() for tensor in given),)

    model = Around(distances)
    hook = watch(model, lambda: torch.compile(model, backend=stand_in)(torch.ones(2, 4)).backward())
    assert "past sub at" in (reason := hook.reasons.pop()) and "more memory" in reason


def test_a_higher_order_operator_ends_the_recomputation():
    def branch(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    model = Around(branch)
    assert "higher-order operator cond" in watch(model, one_pass(model)).reasons.pop()


def test_a_scripted_part_is_said_to_be_hidden():
    model = nn.Sequential(nn.Linear(4, 4), torch.jit.script(nn.Linear(4, 4)))
    assert "ScriptModule" in watch(model, lambda: model(torch.ones(4)).sum().backward()).reasons.pop()


def test_no_collective_is_issued_again(tmp_path):
    from torch.distributed import _functional_collectives as collectives
    from torch.distributed.tensor import DeviceMesh, Shard, distribute_tensor

    dist = torch.distributed
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        model = Around(lambda x: x + collectives.all_reduce(x.detach(), "sum", dist.group.WORLD))
        assert "the collective all_reduce" in watch(model, one_pass(model)).reasons.pop()
        sharded = distribute_tensor(torch.ones(2, 4), DeviceMesh("cpu", [0]), [Shard(0)])
        model = Around(lambda x: x + sharded.to_local())
        assert "DTensor" in watch(model, one_pass(model)).reasons.pop()
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize(
    "options",
    [{}, {"weight": torch.arange(1.0, 513), "label_smoothing": 0.1}, {"reduction": "none"}],
    ids=["mean", "weighted", "none"],
)
def test_a_loss_that_does_not_fit_whole_is_computed_in_pieces(options, monkeypatch):
    class Classifier(nn.Linear):
        def forward(self, x):
            return F.cross_entropy(super().forward(x), targets, ignore_index=3, **options)

    model, targets = Classifier(4, 512), torch.randint(8, (16384,))
    monkeypatch.setattr("hyperhooks.runtime.compiled.memory._usage", lambda device: (0, 0))
    monkeypatch.setattr(pieces, "_cross_entropy", split := Mock(wraps=pieces._cross_entropy))
    hook = watch(model, one_pass(model, torch.randn(16384, 4)))
    assert split.call_count == 1 and not hook.reasons and hook.calls[0].outputs[0].gap < 1e-5
    assert [call[1] for call in hook.functions] == ["linear", "cross_entropy"]
