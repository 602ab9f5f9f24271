"""A NaN in compiled code gets the finding that eager code gives, and none of the user's code runs again."""

import contextlib
import hashlib
import weakref
from types import SimpleNamespace

import pytest
import torch
from scripts import run_script, write_script
from support import SHARED, needs_shared
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import hyperhooks
from hyperhooks._torch.dynamo import backend_of

BAD_STEP = 2
UNCOMPILED_CALLS = []


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch._dynamo.reset()
    UNCOMPILED_CALLS.clear()


class Block(nn.Module):
    """Its fault is a function of the activations and of `level`, which is 1 in a sound step."""

    def __init__(self, fault):
        super().__init__()
        self.linear, self.drop, self.middle = nn.Linear(8, 8), nn.Dropout(0.3), Middle(fault)

    def forward(self, x):
        return x + self.middle(self.drop(self.linear(x)))


class Middle(nn.Module):
    def __init__(self, fault):
        super().__init__()
        self.fault = fault
        self.register_buffer("level", torch.ones(()))

    def forward(self, x):
        if not torch.compiler.is_compiling():
            UNCOMPILED_CALLS.append(1)
        return self.fault(x, self.level)


class Net(nn.Module):
    def __init__(self, fault, call=lambda block, x: block(x), depth=3):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.norm, self.last = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)
        self.blocks = nn.ModuleList(Block(fault) for _ in range(depth))
        self.call = call

    def forward(self, features):
        x = self.norm(self.first(features))
        for block in self.blocks:
            x = self.call(block, x)
        return self.last(x)


def domain(x, level):
    return (x.tanh() + 2 * level).log()


def pole(x, level):
    return (x - x.detach() + level).sqrt() + x


def overflow(x, level):
    return (x.tanh() + 200 * (1 - level)).exp()


def mask(x, level):
    return (x + torch.where(level > 0, 0, -torch.inf)).softmax(-1)


def unused_branch(x, level):
    shifted = x.tanh() + 2 * level
    return torch.where(shifted > 0, shifted.sqrt(), x)


def dropped_entries(x, level):
    return x + 1 / (x.detach().abs() + level)


class Divide(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, level):
        ctx.save_for_backward(level)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient / ctx.saved_tensors[0], None


def own_function(x, level):
    return Divide.apply(x, level)


def backward_pass(model, loss):
    return lambda x, y: loss(model(x), y).backward()


def whole_model(model, loss, compile):
    return backward_pass(compile(model), loss)


def by_block(model, loss, compile):
    for block in model.blocks:
        block.compile(**compile.keywords)
    return backward_pass(model, loss)


def wrapped_blocks(model, loss, compile):
    model.blocks = nn.ModuleList(map(compile, model.blocks))
    return backward_pass(model, loss)


def compiled_loss(model, loss, compile):
    return backward_pass(model, compile(loss))


def model_and_loss(model, loss, compile):
    return backward_pass(compile(model), compile(loss))


def whole_step(model, loss, compile):
    return compile(backward_pass(model, loss))


def eager(model, loss, compile):
    return backward_pass(model, loss)


class Compile:
    def __init__(self, **keywords):
        self.keywords = keywords

    def __call__(self, code):
        return torch.compile(code, **self.keywords)


def spoil_second_block(model, x, y, is_bad):
    model.blocks[1].middle.level.fill_(0 if is_bad else 1)


def squared_error(output, target):
    return (output - target).square().mean()


@pytest.fixture
def run(tmp_path):
    def run(
        model,
        style,
        backend="aot_eager",
        config="1",
        loss=squared_error,
        spoil=spoil_second_block,
        goes_on=False,
        **options,
    ):
        """Leaves a hash of the weights and of the global generator in `model.bits`."""
        torch._dynamo.reset()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        attached = config and hyperhooks.attach(model, optimizer, config=config, dir=tmp_path)
        step = style(model, loss, Compile(backend=backend, **options))
        with attached or contextlib.nullcontext():
            for number in range(BAD_STEP + 2):
                rows = 6 + number * bool(options.get("dynamic"))
                x, y = torch.randn(rows, 4), torch.randn(rows, 2)
                spoil(model, x, y, number == BAD_STEP)
                optimizer.zero_grad()
                step(x, y)
                if goes_on:
                    for weight in model.parameters():
                        weight.grad.nan_to_num_(0, 0, 0)
                optimizer.step()
        state = [*model.parameters(), *model.buffers(), torch.get_rng_state()]
        model.bits = hashlib.sha256(b"".join(item.detach().numpy().tobytes() for item in state)).digest()
        return attached

    return run


def about_nan(attached):
    (finding,) = [item for item in attached.findings if "cause" in item.facts and "micro" in item.facts]
    return finding


def place(attached):
    finding = about_nan(attached)
    names = ("cause", "operator", "source", "own_source", "module", "direction", "node", "provisional")
    return finding.code, finding.step, finding.owner_fqn, *map(finding.facts.get, names)


def assert_as_in_eager(run, make, style, **options):
    expected = run(make(), eager, **{**options, "goes_on": False})
    assert about_nan(expected).facts["operator"]
    UNCOMPILED_CALLS.clear()
    found = run(make(), style, **options)
    assert place(found) == place(expected)
    assert not UNCOMPILED_CALLS or style is compiled_loss
    return about_nan(found), about_nan(expected)


@pytest.mark.parametrize("fault", [domain, pole, overflow, mask, unused_branch, dropped_entries])
def test_each_cause_has_the_facts_of_eager_code(run, fault):
    found, expected = assert_as_in_eager(run, lambda: Net(fault), whole_model)
    assert (found.owner_fqn, found.message) == ("blocks.1.middle", expected.message)


@pytest.mark.parametrize("fault", [domain, pole])
@pytest.mark.parametrize("style", [by_block, wrapped_blocks, compiled_loss, model_and_loss, whole_step])
def test_each_way_of_compiling(run, style, fault):
    assert_as_in_eager(run, lambda: Net(fault), style)


@pytest.mark.parametrize("fault", [domain, pole])
def test_the_preset_that_traces(run, fault):
    assert_as_in_eager(run, lambda: Net(fault), by_block, config="nan")


def with_graph_break(block, x):
    torch._dynamo.graph_break()
    return block(x)


def checkpointed(block, x):
    return checkpoint(block, x, use_reentrant=False)


def reentrant(block, x):
    return checkpoint(block, x, use_reentrant=True)


def under_autocast(block, x):
    with torch.autocast("cpu", torch.bfloat16):
        return block(x)


@pytest.mark.parametrize("fault", [domain, pole])
@pytest.mark.parametrize(
    ("call", "style"),
    [
        (with_graph_break, whole_model),
        (with_graph_break, whole_step),
        (checkpointed, whole_model),
        (checkpointed, by_block),
        (reentrant, by_block),
        (under_autocast, whole_model),
    ],
)
def test_breaks_checkpoints_and_autocast(run, call, style, fault):
    assert_as_in_eager(run, lambda: Net(fault, call), style)


@pytest.mark.parametrize("fault", [domain, pole])
def test_dynamic_shapes(run, fault):
    assert_as_in_eager(run, lambda: Net(fault), whole_model, dynamic=True)


@pytest.mark.parametrize("fault", [domain, pole])
@pytest.mark.parametrize("style", [compiled_loss, whole_step])
@pytest.mark.parametrize("config", ["1", "nan"])
def test_a_fault_in_a_compiled_loss(run, style, fault, config):
    def loss(output, target):
        return fault(output, target[0, 0]).mean()

    def spoil(model, x, y, is_bad):
        y[0, 0] = 0 if is_bad else 1

    found, _ = assert_as_in_eager(run, lambda: Net(domain), style, loss=loss, spoil=spoil, config=config)
    assert found.owner_fqn == "<loss>"


@pytest.mark.parametrize("style", [whole_model, whole_step])
@pytest.mark.parametrize("owner", ["features", "last.weight"])
def test_bad_data_and_bad_weights(run, style, owner):
    def spoil(model, x, y, is_bad):
        if is_bad:
            (x if owner == "features" else model.last.weight.data)[1, 1] = torch.nan

    found = run(Net(domain), style, spoil=spoil)
    assert about_nan(found).owner_fqn == owner and not UNCOMPILED_CALLS
    assert place(found) == place(run(Net(domain), eager, config="nan", spoil=spoil))


def test_the_backward_of_an_autograd_function(run):
    finding, expected = (about_nan(run(Net(own_function), style)) for style in (whole_model, eager))
    assert (finding.code, finding.owner_fqn) == ("nan-in-backward", "blocks.1.middle")
    for fact in ("source", "backward_operator", "inputs"):
        assert finding.facts[fact] == expected.facts[fact]


@pytest.mark.parametrize("style", [whole_model, by_block])
@pytest.mark.parametrize("fault", [domain, pole])
def test_a_run_that_goes_on_is_told_at_once_and_keeps_its_bits(run, style, fault):
    watched = Net(fault)
    finding = about_nan(run(watched, style, goes_on=True))
    assert (finding.owner_fqn, finding.facts["survived"]) == ("blocks.1.middle", True)
    assert "provisional" not in finding.facts and not UNCOMPILED_CALLS
    run(bare := Net(fault), style, config=None, goes_on=True)
    assert watched.bits == bare.bits


@pytest.mark.parametrize(("fault", "bad_step"), [(domain, 2), (pole, 2), (pole, 0)])
def test_a_step_that_is_compiled_with_its_update(tmp_path, fault, bad_step):
    model = Net(fault)
    optimizer = torch.optim.Adam(model.parameters())

    def step(x, y):
        squared_error(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()

    with hyperhooks.attach(model, optimizer, dir=tmp_path) as attached:
        step = torch.compile(step, backend="aot_eager")
        for number in range(BAD_STEP + 2):
            spoil_second_block(model, None, None, number == bad_step)
            step(torch.randn(6, 4), torch.randn(6, 2))
    assert place(attached)[1:5] == (
        bad_step,
        "blocks.1.middle",
        "domain",
        {domain: "log", pole: "sqrt"}[fault],
    )
    assert not UNCOMPILED_CALLS


@pytest.mark.parametrize("style", [whole_model, by_block, whole_step])
def test_the_first_of_several_micro_batches(run, style):
    def accumulating(model, loss, compile):
        step = style(model, loss, compile)
        return lambda x, y: [step(x, y), step(x.nan_to_num(), y), step(x.nan_to_num(), y)]

    def spoil(model, x, y, is_bad):
        x[0, 0] = torch.nan if is_bad else 0

    finding = about_nan(run(Net(domain), accumulating, spoil=spoil))
    assert (finding.code, finding.step, finding.owner_fqn) == ("nonfinite-input", BAD_STEP, "features")
    assert finding.facts["micro"] == 0


def test_pieces_that_write_to_their_inputs(run, monkeypatch):
    def in_place(x, level):
        x = x * 1
        x += 1
        return pole(functional.relu(x, inplace=True), level)

    monkeypatch.setattr("hyperhooks.runtime.compiled.replay._piece_size", lambda count: 1)
    found, expected = assert_as_in_eager(run, lambda: Net(in_place), whole_model)
    assert found.message == expected.message


@pytest.mark.parametrize("style", [whole_model, whole_step])
def test_the_overflows_of_a_sound_float16_run_are_no_news(tmp_path, style):
    def in_float16(block, x):
        with torch.autocast("cpu", torch.float16):
            return block(x)

    model, scaler = Net(domain, in_float16), torch.amp.GradScaler("cpu", 2.0**22, growth_interval=2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with hyperhooks.attach(model, optimizer, dir=tmp_path) as attached:
        step = style(model, lambda *pair: scaler.scale(squared_error(*pair)), Compile(backend="aot_eager"))
        for _ in range(24):
            optimizer.zero_grad()
            step(torch.randn(6, 4), torch.randn(6, 2))
            scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() < 2**22 and not [item for item in attached.findings if "nan" in item.code]


@pytest.mark.parametrize("goes_on", [False, True])
def test_the_first_step_of_a_compiled_one_whose_update_is_seen(run, goes_on):
    levels = iter([0, 1, 1, 1])

    def spoil(model, x, y, is_bad):
        model.blocks[1].middle.level.fill_(next(levels))

    finding = about_nan(run(Net(pole), whole_step, spoil=spoil, goes_on=goes_on))
    assert (finding.step, finding.facts["operator"], finding.is_alarm) == (0, "sqrt", not goes_on)


def test_a_fault_between_compiled_blocks_is_found_as_in_eager_code(run):
    def between(block, x):
        return pole(block(x), block.middle.level)

    def make():
        return Net(lambda x, level: x, between)

    assert place(run(make(), by_block)) == place(run(make(), eager))


def test_a_buffer_that_the_graph_ruins_is_not_taken_for_bad_from_the_start(run):
    def running_mean(x, level):
        result = domain(x, level)
        level.add_(result.detach().mean().abs())
        return result

    assert about_nan(run(Net(running_mean), whole_model)).facts["operator"] == "log"


def test_a_buffer_that_eager_code_ruins_after_the_graph_is_not_blamed_for_sure(run):
    def then_update(block, x):
        x = block(x)
        block.middle.level.add_(x.detach().mean() * 0)
        return x

    finding = about_nan(run(Net(lambda x, level: x + level.log(), then_update), by_block))
    assert finding.facts["provisional"] and "written to since" in finding.message


def test_backward_is_played_piece_by_piece(run, monkeypatch):
    """The activations of the whole model would not fit."""
    monkeypatch.setattr("hyperhooks.runtime.compiled.replay._piece_size", lambda count: 32)
    monkeypatch.setattr("hyperhooks.hooks.nan.playback.spare_host_bytes", lambda: 5_000)
    model = Net(lambda x, level: pole(x, level).tanh(), under_autocast, depth=12)
    finding = about_nan(run(model, whole_model))
    assert (finding.owner_fqn, finding.facts["operator"]) == ("blocks.1.middle", "sqrt")
    assert not torch.is_autocast_enabled("cpu")
    monkeypatch.setattr("hyperhooks.runtime.compiled.replay._piece_size", lambda count: count)
    model = Net(model.blocks[0].middle.fault, under_autocast, depth=12)
    assert_blind(run(model, whole_model), "do not fit into memory")


def assert_blind(attached, reason):
    finding = about_nan(attached)
    assert finding.facts["cause"] == "unknown" and reason in finding.message
    assert not UNCOMPILED_CALLS


def test_a_validation_with_grad_on_does_not_pile_up_its_batches(tmp_path, monkeypatch):
    monkeypatch.setattr("hyperhooks.hooks.nan.tape._COPIED_BYTES", 0)
    monkeypatch.setattr("hyperhooks.hooks.nan.tape._MOST_BYTES", 200)
    model, batches = Net(domain).eval(), []
    with hyperhooks.attach(model, dir=tmp_path):
        predict = torch.compile(lambda x: model(x).sum(), backend="aot_eager")
        for _ in range(20):
            batch = torch.randn(6, 4)
            predict(batch)
            batches.append(weakref.ref(batch.untyped_storage()))
        assert 1 < sum(storage() is not None for storage in batches) <= 5


def test_inputs_that_would_raise_the_peak_memory_are_not_kept(run, monkeypatch):
    monkeypatch.setattr("hyperhooks.hooks.nan.tape._COPIED_BYTES", 0)
    monkeypatch.setattr("hyperhooks.runtime.compiled.memory.spare_bytes", lambda device: 200)
    assert_blind(run(Net(domain, lambda block, x: block(x) * 1), by_block), "too large to keep")


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"backend": "aot_eager"}, (False, True, False)),
        ({"backend": "cudagraphs"}, (False, True, True)),
        ({}, (True, False, False)),
        ({"mode": "reduce-overhead"}, (True, False, True)),
        ({"options": {"fallback_random": True}}, (True, True, False)),
    ],
)
def test_what_is_read_of_the_backend(monkeypatch, keywords, expected):
    def instead_of_compiling(output_graph, graph, *args):
        seen.append(backend_of(output_graph))
        return graph.forward

    seen = []
    monkeypatch.setattr("torch._dynamo.output_graph.OutputGraph.call_user_compiler", instead_of_compiling)
    torch.compile(squared_error, **keywords)(torch.ones(2), torch.ones(2))
    assert seen == [expected]


def test_a_custom_operator_does_not_run_again(run):
    calls = []

    @torch.library.custom_op("nan_tests::log_of", mutates_args=())
    def log_of(level: torch.Tensor) -> torch.Tensor:
        calls.append(1)
        return level.log()

    log_of.register_fake(torch.empty_like)
    assert_blind(run(Net(lambda x, level: x * log_of(level)), whole_model), "nan_tests::log_of")
    assert len(calls) == 3 * (BAD_STEP + 2)


def test_a_compiler_that_makes_the_nan_itself_is_the_suspect(run):
    def miscompile(graph, examples):
        for node in graph.graph.find_nodes(op="call_method", target="exp"):
            node.target = "log"
        graph.recompile()
        return graph.forward

    model = Net(lambda x, level: (x.tanh() + 2 * level).exp().tanh())
    assert_blind(run(model, whole_model, miscompile), "the compiler")


def test_an_origin_that_the_real_output_contradicts_is_not_sure(run):
    def miscompile(graph, examples):
        for node in graph.graph.find_nodes(op="call_method", target="log"):
            node.target = "abs"
        graph.recompile()
        return graph.forward

    def loss(output, target):
        held.append(output)
        return (output + target).mean()

    def spoil(model, x, y, is_bad):
        spoil_second_block(model, x, y, is_bad)
        y[0] = torch.inf if is_bad else 0

    held = []
    finding = about_nan(run(Net(domain), whole_model, miscompile, loss=loss, spoil=spoil))
    assert (finding.facts["operator"], finding.facts["provisional"]) == ("log", True)
    assert "the real run has finite values" in finding.message


def test_a_sound_step_keeps_no_activation_between_blocks(run):
    alive = []

    def note(block, x):
        x = block(x)
        alive.append(weakref.ref(x.untyped_storage()))
        return x

    def spoil(model, x, y, is_bad):
        assert not any(storage() for storage in alive)

    run(Net(domain, note), by_block, spoil=spoil)
    assert len(alive) == 3 * (BAD_STEP + 2)


@pytest.mark.slow
@pytest.mark.parametrize("style", [whole_model, by_block])
@pytest.mark.parametrize("fault", [domain, pole, mask])
def test_inductor(run, style, fault):
    assert_as_in_eager(run, lambda: Net(fault), style, backend="inductor")


@pytest.mark.slow
def test_inductor_has_its_own_random_numbers_again(run):
    class Noisy(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.linear = nn.Linear(4, 200)

        def forward(self, features):
            x = self.linear(features)
            noise = torch.randn_like(x).abs() + torch.rand(x.shape) + torch.randint(1, 9, x.shape)
            return (functional.dropout(x.t(), 0.3).t().abs() * noise + features[0, 0]).log()

    def loss(output, target):
        outputs.append(output.detach())
        return output.mean()

    def spoil(model, x, y, is_bad):
        x[0, 0] = 0 if is_bad else 1

    outputs = []
    facts = about_nan(run(Noisy(), whole_model, "inductor", loss=loss, spoil=spoil)).facts
    real = outputs[BAD_STEP]
    assert "provisional" not in facts and facts["output"]["inf"] == real.isinf().sum()
    assert facts["output"]["mean"] == pytest.approx(real[real.isfinite()].mean().item(), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("fault", [domain, pole])
def test_an_overflow_that_a_fused_kernel_never_has_is_not_sure(run, fault):
    def fused(x, level):
        large = (x.tanh() + 300).half()
        return fault(x, level) + (large * large / 60000).float()

    finding = about_nan(run(Net(fused), whole_model, "inductor"))
    assert finding.facts["operator"] == {domain: "log", pole: "sqrt"}[fault]
    assert finding.facts["provisional"]


LLAMA = """
import hashlib, sys, torch, transformers
from torch._dynamo.utils import counters

torch.manual_seed(0)
config = transformers.LlamaConfig(
    vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2,
    rms_norm_eps=0.0, pad_token_id=0, attention_dropout=0.1, use_cache=False)
model = transformers.LlamaForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters())
called = torch.compile(model) if sys.argv[1] == "compiled" else model
for step in range(4):
    tokens = torch.randint(1, 32, (2, 8))
    tokens[0, 3] *= step != 2  # its embedding is all zeros
    called(input_ids=tokens, labels=tokens).loss.backward()
    if step == 2 and sys.argv[1] == "compiled":
        for weight in model.parameters():
            weight.grad.nan_to_num_(0, 0, 0)
    optimizer.step()
    optimizer.zero_grad()
state = [*model.parameters(), torch.get_rng_state()]
bits = hashlib.sha256(b"".join(item.detach().numpy().tobytes() for item in state)).hexdigest()
print(bits, counters["inductor"]["fxgraph_cache_miss"] > 0)
"""


def place_in(outcome):
    assert outcome.status == 0 and "Training goes on" not in outcome.stderr, outcome.stderr
    return place(
        SimpleNamespace(findings=[item for item in outcome.run.findings if "suspects" not in item.facts])
    )


@pytest.mark.slow
def test_a_llama_on_a_cache_that_a_bare_run_wrote_and_on_a_cold_one(tmp_path):
    script = write_script(tmp_path, LLAMA)

    def launch(manner, hyperhooks, cache):
        folder = tmp_path / cache
        return run_script(
            script, manner, folder=tmp_path, hyperhooks=hyperhooks, TORCHINDUCTOR_CACHE_DIR=folder
        )

    expected = place_in(launch("eager", "1", "unused"))
    assert expected[2:5] == ("model.layers.0.input_layernorm", "domain", "rsqrt")
    bits = launch("compiled", "", "bare").final.split()[0]
    for cache, misses in (("bare", False), ("own", True), ("own", False)):
        outcome = launch("compiled", "1", cache)
        assert (place_in(outcome), outcome.final) == (expected, f"{bits} {misses}")


COMPILING = """
import os, runpy, sys, torch

made = torch.optim.Optimizer.__init__

def compile_model(optimizer, *args, **kwargs):
    frame = sys._getframe()
    while "model" not in frame.f_globals:
        frame = frame.f_back
    frame.f_globals["model"].compile(backend=sys.argv[2])
    made(optimizer, *args, **kwargs)

torch.optim.Optimizer.__init__ = compile_model
sys.path[0] = os.path.dirname(sys.argv[1])
runpy.run_path(sys.argv[1])
"""


@needs_shared
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["nan_in_forward", "nan_in_backward", "scaler_skips_all_steps"])
def test_the_shared_cases(tmp_path, name, backend):
    case = SHARED / "faults" / "cases" / f"{name}.py"
    compiled = run_script(write_script(tmp_path, COMPILING), case, backend, folder=tmp_path)
    if (name, backend) == ("scaler_skips_all_steps", "inductor"):
        # The fused kernel computes in float32, where the epsilon does not underflow.
        assert compiled.alarms == [] and not compiled.run.findings
        return
    expected = run_script(case, folder=tmp_path)
    assert [finding.code for finding in compiled.alarms] == [finding.code for finding in expected.alarms]
    # Under a scaler, eager code needs a second bad step to be exact.
    assert place_in(compiled)[2:] == place_in(expected)[2:]
