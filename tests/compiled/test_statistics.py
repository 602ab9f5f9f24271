"""Rows from inside compiled code, and what `compare` makes of them."""

import pytest
import torch
from compiled_models import WAYS, build, train
from support import cli
from torch import nn
from toys import check, codes, rows

import hyperhooks


def record(way="model", backend="aot_eager", config="stats", dropout=0.0, change=None, seed=0):
    torch.compiler.reset()
    model = build(way, dropout)
    if change is not None:
        change(model)
    torch.manual_seed(seed)
    with hyperhooks.attach(model, config=config) as attached:
        train(model, way, backend)
    return attached


def forward_rows(attached):
    wanted = rows(attached, kind="output", step=0)  # a compiled update may round otherwise
    return [[row[key] for key in ("name", "call", "slot", "parent", "checksum")] for row in wanted]


def divergence(a, b):
    return hyperhooks.compare(a.path, b.path).first_divergence


def backend_that(alter):
    def backend(graph, inputs):
        return lambda *given: alter(graph, given)

    return backend


@backend_that
def with_own_masks(graph, given):
    """As inductor, which takes a seed from the generator."""
    torch.rand(1)
    return graph(*given)


@backend_that
def wrong(graph, given):
    return [item * 1.01 if item.requires_grad else item for item in graph(*given)]


@pytest.mark.parametrize("way", WAYS)
def test_inner_modules_have_the_rows_of_an_eager_run(way):
    eager, compiled = record(way, None), record(way)
    assert forward_rows(compiled) == forward_rows(eager)
    assert hyperhooks.compare(eager.path, compiled.path).equal and not codes(compiled)
    assert check(compiled, "compiled-result-differs").status == "passed"


def test_each_row_says_where_it_comes_from():
    attached = record("blocks", dropout=0.5)
    origins = {row["name"]: row["origin"] for row in rows(attached, kind="output")}
    assert [origins[name] for name in ("embed", "blocks.1.linear", "blocks.1.drop", "blocks.1")] == [
        *("real", "recomputed", "recomputed-random", "real")
    ]
    assert {row["origin"] for row in rows(attached) if row["kind"] != "output"} == {"real"}
    gradients = {row["name"] for row in rows(attached, kind="grad_output")}
    assert "blocks.1" in gradients and "blocks.1.linear" not in gradients
    assert check(attached, "backward-statistics-inside-compiled-code").blind
    assert "random" in check(attached, "compiled-result-differs").reason


@pytest.mark.parametrize("way", ["model", "step"])
def test_the_spot_checks_recompute_only_their_steps(way):
    attached = record(way, config=None)
    assert [row["step"] for row in rows(attached, name="blocks.1.norm", kind="output")] == [0]
    assert check(attached, "statistics-inside-compiled-code").status == "passed"


@pytest.mark.parametrize("way", ["model", "blocks", "loss", "step"])
def test_forward_operators_have_their_modules_and_lines(way):
    def operators(backend):
        found = rows(record(way, backend, {"presets": ["ops"], "source": True}), kind="output")
        # Batch norm's counter is cloned before it is written, and `ones_like` starts backward.
        found = [row for row in found if row["operator"] not in ("clone", "ones_like")]
        return [(row["name"], row["call"], row["source"], row["checksum"]) for row in found]

    eager = operators(None)
    assert operators("aot_eager") == eager
    assert {"blocks.1.linear/addmm", "<loss>/_log_softmax"} <= {row[0] for row in eager}


def other_epsilon(model):
    model.blocks[1].norm.eps = 0.1


@pytest.mark.parametrize("way", ["model", "blocks", "step"])
@pytest.mark.parametrize("reference", [None, "aot_eager"])
def test_compare_names_the_module(way, reference):
    found = divergence(record(way, reference), record(way, change=other_epsilon))
    assert (found.name, found.cause, found.b["origin"]) == ("blocks.1.norm", "computation", "recomputed")


@pytest.mark.parametrize("way", ["model", "blocks", "step", "breaks"])
@pytest.mark.parametrize("reference", [None, "aot_eager"])
def test_a_compilers_own_masks_are_nobodys_fault(way, reference):
    compiled = record(way, with_own_masks, dropout=0.5)
    assert divergence(record(way, reference, dropout=0.5), compiled).cause == "dropout"
    assert not codes(compiled)


@pytest.mark.parametrize("backends", [(None, "aot_eager"), (with_own_masks, with_own_masks)])
def test_the_same_masks_excuse_nothing(backends):
    a = record("blocks", backends[0], dropout=0.5)
    assert (
        divergence(a, record("blocks", backends[1], dropout=0.5, change=other_epsilon)).name
        == "blocks.1.norm"
    )


@pytest.mark.parametrize(("way", "owner"), [("model", None), ("blocks", "blocks.0"), ("step", None)])
def test_a_wrong_compiler_is_the_suspect(way, owner):
    compiled = record(way, wrong)
    first = next(finding for finding in compiled.findings if finding.is_alarm)
    assert (first.code, first.owner_fqn, first.step) == ("compiled-result-differs", owner, 0)
    assert "compiled_models.py" in first.message
    found = divergence(record(way, None), compiled)
    assert found.cause == "compiler" and "compiler is the suspect" in found.message


class Touchy(nn.Linear):
    def __init__(self, function):
        super().__init__(64, 64, bias=False)
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x))


def chaotic(x):
    for _ in range(30):
        x = torch.sin(3 * x)
    return x


@backend_that
def in_double_precision(graph, given):
    return [item.float() for item in graph(*(item.double() for item in given))]


@pytest.mark.parametrize(
    "function",
    [chaotic, lambda x: (x - x.mean()).sum(), lambda x: x * (x * 0.1 * 10 >= x)],
    ids=["chaos", "cancellation", "ties"],
)
def test_rounding_that_the_graph_magnifies_is_no_fault(function):
    class Gaps(hyperhooks.Hook):
        def on_compiled_call(self, event, context):
            gaps.extend(output.gap for output in event.outputs)

    torch.manual_seed(0)
    model, gaps = Touchy(function), []
    with hyperhooks.attach(model, config="stats", hooks=[Gaps()]) as attached:
        torch.compile(model, backend=in_double_precision)(torch.randn(64, 64)).sum().backward()
    assert max(gaps) > 0.01 and check(attached, "compiled-result-differs").status == "passed"


def test_every_reader_says_what_is_recomputed(tmp_path):
    eager, compiled = record(backend=None), record(change=other_epsilon)
    assert "recomputed from its graph" in cli("show", compiled.path).stdout
    assert "recomputed" in cli("stats", compiled.path, "--name", "head").stdout
    told = str(hyperhooks.compare(eager.path, compiled.path))
    assert "recomputed from the compiled graph" in told and "B is compiled" in told
    cli("report", compiled.path, "-o", tmp_path / "page.html")
    assert "recomputed from its graph" in (tmp_path / "page.html").read_text()
