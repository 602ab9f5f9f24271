"""Why a compiled run is slow: faults and their healthy twins, on real compilations."""

import copy
import inspect

import pytest
import torch
from scripts import run_ranks, run_script, write_script
from torch import nn

import hyperhooks

CHECKS = ("keeps-recompiling", "recompile-limit-hit", "graph-breaks")
NAMES_LINES_OF_VALUES = torch.__version__ >= "2.9"


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


def limit(count):
    return torch._dynamo.config.patch(recompile_limit=count)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"test_compiling.py:{first + next(at for at, line in enumerate(lines) if text in line)}"


class Net(nn.Module):
    def __init__(self, dropout=0.1):
        super().__init__()
        self.first, self.drop, self.last = nn.Linear(4, 4), nn.Dropout(dropout), nn.Linear(4, 4)

    def forward(self, inputs):
        return self.last(self.drop(self.middle(self.first(inputs))))

    def middle(self, hidden):
        return hidden


class Counting(Net):
    calls = 0

    def middle(self, hidden):
        return hidden / (1 + self.calls)


class Broken(Net):
    def middle(self, hidden):
        if hidden.sum() > -1e9:
            hidden = hidden * 2
        for _ in range(2):
            hidden = hidden + len(hidden.tolist())
        return hidden


def train(model, sizes, called=None, **options):
    called = torch.compile(model, backend="eager", **options) if called is None else called
    optimizer = torch.optim.AdamW(model.parameters())
    for step, size in enumerate(sizes):
        model.calls = step
        called(torch.randn(size, 4)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def watch(scene):
    with hyperhooks.attach(config="1") as run:
        scene()
    checks = {check.name: check for check in run.checks if check.name in CHECKS}
    assert not any(check.blind for check in checks.values())
    findings = [finding for finding in run.findings if finding.code in CHECKS]
    return findings, [checks[name].status for name in CHECKS]


def test_nothing_compiled_is_skipped():
    model = Net()
    assert watch(lambda: train(model, [4] * 3, model)) == ([], ["skipped"] * 3)


@pytest.mark.parametrize(("most", "code"), [(8, "recompile-limit-hit"), (64, "keeps-recompiling")])
def test_a_counter(most, code):
    with limit(most):
        (finding,), statuses = watch(lambda: train(Counting(), [4] * 12))
    assert (finding.code, finding.severity, finding.owner_fqn) == (code, "warning", "Counting")
    assert statuses == ["failed" if name == code else "passed" for name in CHECKS]
    assert finding.facts["guard"] == "self.calls == 7" and finding.step == 8
    assert finding.facts["called_at"].endswith(line_of(train, "backward"))
    if NAMES_LINES_OF_VALUES:
        assert finding.facts["source"].endswith(line_of(Counting.middle, "self.calls"))


@pytest.mark.parametrize(("most", "code"), [(8, "recompile-limit-hit"), (64, "keeps-recompiling")])
def test_static_shapes_that_vary(most, code):
    with limit(most):
        (finding,), _ = watch(lambda: train(Net(), range(2, 20), dynamic=False))
    assert finding.code == code and "size mismatch" in finding.message and "Pad" in finding.remediation
    assert finding.facts["source"].endswith(line_of(train, "backward"))


class BySize(Net):
    def middle(self, hidden):
        return hidden * 2 if hidden.shape[0] > 5 else hidden


def test_a_branch_on_a_size():
    with limit(1):
        (finding,), _ = watch(lambda: train(BySize(), [3, 7], dynamic=True))
    assert finding.code == "recompile-limit-hit" and "Pad" in finding.remediation
    assert finding.facts["source"].endswith(line_of(BySize.middle, "> 5"))


def test_a_string_is_guarded_and_stays_out_of_the_finding():
    def scaled(hidden, text):
        return hidden * len(text)

    model, compiled = Net(), torch.compile(scaled, backend="eager")
    texts = (f"private {letter}" for letter in "abcdefghijkl")
    with limit(64):
        (finding,), _ = watch(lambda: train(model, [4] * 12, lambda x: compiled(model(x), next(texts))))
    assert (finding.code, finding.owner_fqn) == ("keeps-recompiling", "scaled")
    if NAMES_LINES_OF_VALUES:
        assert finding.facts["source"].endswith(line_of(scaled, "len(text)"))
    assert "private" not in str(finding.to_json())


def test_one_cause_in_several_graphs_is_one_finding():
    findings, _ = watch(lambda: train(Broken(), range(2, 14), dynamic=False))
    assert [finding.code for finding in findings] == ["recompile-limit-hit", "graph-breaks"]


@pytest.mark.parametrize("computes", [True, False])
def test_a_function_without_a_graph_counts_only_above_one(computes):
    model, texts = Broken(), iter("abcdefghijkl")

    @torch.compile(backend="eager")
    def announced(inputs, text):
        if text == "never":
            return None
        return model(inputs) if computes else print(end="")

    def called(inputs):
        outputs = announced(inputs, next(texts))
        return outputs if computes else model(inputs)

    findings, _ = watch(lambda: train(model, [4] * 12, called))
    assert [finding.owner_fqn for finding in findings if finding.is_alarm] == ["announced"] * computes


def test_a_limit_that_raises_is_left_to_torch():
    def scene():
        with pytest.raises(Exception, match=r"fullgraph|one_graph"):
            train(Counting(), [4] * 12, fullgraph=True)

    assert watch(scene)[0] == []


@pytest.mark.parametrize(("steps", "listed_at"), [(3, 2), (40, 32)])
def test_graph_breaks_are_one_info(steps, listed_at):
    (finding,), statuses = watch(lambda: train(Broken(), [4] * steps))
    assert (finding.code, finding.severity, finding.step) == ("graph-breaks", "info", listed_at)
    assert statuses == ["passed"] * 3
    branch, in_loop = finding.facts["breaks"]
    assert branch["source"].endswith(line_of(Broken.middle, "if ")) and "branching" in branch["reason"]
    assert in_loop["source"].endswith(line_of(Broken.middle, "tolist")) and "tolist" in in_loop["reason"]


def everyday():
    model = Net()
    compiled = torch.compile(model, backend="aot_eager")
    for _ in range(3):
        train(model.train(), [8, 8, 5, 1], compiled)
        with torch.no_grad():
            for size in (16, 3, 1):
                compiled.eval()(torch.randn(size, 4))


def buckets():
    with limit(64):
        train(Net(), list(range(2, 14)) * 2, dynamic=False)


def layer_by_layer():
    model = nn.Sequential(*(Counting() for _ in range(20)))
    for index, layer in enumerate(model):
        layer.calls = index
        layer.compile(backend="eager")
    with limit(64):
        train(model, [4, 4, 3, 4], model)


def sweep():
    with limit(64):
        for index in range(12):
            train(Net(dropout=index / 20), [4] * 2)


def rare_changes():
    model = Counting()
    compiled = torch.compile(model, backend="eager")

    def by_stage(inputs):
        model.calls //= 20
        return compiled(inputs)

    with limit(64):
        train(model, [4] * 220, by_stage)


def whole_step(scaled=False):
    model = Net()
    optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu", enabled=scaled)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 100)

    @torch.compile(backend="eager")
    def step(inputs):
        loss = model(inputs).square().mean()
        if scaled:
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        else:
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
        optimizer.zero_grad()
        scheduler.step()

    for _ in range(12):
        step(torch.randn(4, 4))


def scaled_step():
    whole_step(scaled=True)


@pytest.mark.parametrize(
    "scene", [everyday, buckets, layer_by_layer, sweep, rare_changes, whole_step, scaled_step]
)
def test_the_usual_compilations_are_quiet(scene):
    assert watch(scene) == ([], ["passed"] * 3)


def test_dynamo_does_the_same_work():
    start = Counting()

    def work():
        torch.compiler.reset()
        torch.manual_seed(0)
        model, graphs, failures = copy.deepcopy(start), [], []

        def backend(graph, inputs):
            graphs.append(graph.code)
            return graph.forward

        train(model, [4] * 12, torch._dynamo.optimize(backend, guard_fail_fn=failures.append)(model))
        return graphs, len(failures), [weight.tolist() for weight in model.parameters()]

    bare, watched = work(), []
    assert watch(lambda: watched.extend(work()))[0]
    assert tuple(watched) == bare and len(bare[0]) == 8


LLAMA = """
    import sys, torch
    from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(
        vocab_size=64, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    ))
    rows = [{"input_ids": ids, "labels": ids} for ids in (torch.randint(64, (n,)) for n in range(4, 16))]
    if sys.argv[1] == "trainer":
        arguments = TrainingArguments(
            "out", per_device_train_batch_size=1, num_train_epochs=1, use_cpu=True, report_to=[],
            save_strategy="no", torch_compile=True, torch_compile_backend="eager",
        )
        Trainer(model, arguments, train_dataset=rows).train()
    else:
        torch._dynamo.config.recompile_limit = 3
        optimizer = torch.optim.AdamW(model.parameters())
        compiled = torch.compile(model, backend="eager", dynamic=False)
        for row in rows:
            compiled(**{name: ids[None] for name, ids in row.items()}).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
"""


@pytest.mark.slow
def test_a_llama_with_static_shapes(tmp_path):
    (finding,) = run_script(write_script(tmp_path, LLAMA), "static", folder=tmp_path).alarms
    assert (finding.code, finding.facts["called_at"]) == ("recompile-limit-hit", "train.py:21")
    if torch.__version__ >= "2.9":  # 2.8 breaks the graph, and reaches the limit in an inner module
        assert finding.owner_fqn == "LlamaForCausalLM" and "input_ids" in finding.facts["guard"]


def assert_quiet(outcome):
    assert outcome.alarms == []
    assert [finding for finding in outcome.run.findings if finding.code in CHECKS] == []
    assert {check.status for check in outcome.run.checks if check.name in CHECKS} == {"passed"}


@pytest.mark.slow
def test_the_trainer_with_lengths_that_vary(tmp_path):
    assert_quiet(run_script(write_script(tmp_path, LLAMA), "trainer", folder=tmp_path))


ON_RANKS = """
    import sys, torch
    from torch import nn
    from torch.distributed.fsdp import fully_shard

    torch.distributed.init_process_group("gloo")
    torch.manual_seed(0)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.last = nn.Linear(4, 4), nn.Linear(4, 4)

        def forward(self, inputs):
            return self.last(self.first(inputs).tanh())

    model = Net()
    if sys.argv[1] == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        fully_shard(model.first)
        fully_shard(model)
    optimizer, compiled = torch.optim.AdamW(model.parameters()), torch.compile(model, backend="aot_eager")
    torch.manual_seed(1 + torch.distributed.get_rank())
    for size in [8] * 11 + [3]:
        compiled(torch.randn(size, 4)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_the_breaks_of_a_wrapper_are_not_the_users(wrapper, tmp_path):
    assert_quiet(run_ranks(2, write_script(tmp_path, ON_RANKS), wrapper, forked=True, folder=tmp_path))
