"""The dump presets record what was chosen, and leave the run as it was."""

import functools
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils import checkpoint
from toys import check, loss_of, mlp, rows, sgd, train

import hyperhooks
from hyperhooks.hooks.dumps.values import raw_tensor
from hyperhooks.tensors.raw import to_tensor


@pytest.fixture
def dump(tmp_path):
    def dump(presets, model=None, loss=loss_of, hooks=(), **keys):
        model = model or mlp()
        torch.manual_seed(1)
        config = {"presets": presets, **keys}
        with hyperhooks.attach(
            model, optimizer := sgd(model), list(hooks), config=config, dir=tmp_path
        ) as run:
            train(model, optimizer, 3, loss)
        return run

    return dump


def column(found, name):
    return {row[name] for row in found}


def keys(found):
    return [tuple(row[key] for key in ("step", "name", "kind", "micro", "call", "slot")) for row in found]


def test_operators_are_named_by_their_module_in_both_directions(dump):
    found = [row for row in rows(dump("ops", source=True)) if row["operator"]]
    forward = [row["name"] for row in found if row["kind"] == "output"]
    assert forward[:5] == ["0/addmm", "1/relu_", "2/addmm", "<loss>/pow", "<loss>/mean"]
    backward = [
        (row["call"], row["shape"], row["parent"]) for row in found if row["name"] == "2/AddmmBackward0.mm"
    ]
    assert backward == [(0, [15, 8], "2"), (1, [2, 8], "2")]
    assert column(found, "step") == {0}
    assert all("toys.py:" in row["source"] for row in found)
    assert [row["order"] for row in found] == sorted(column(found, "order"))


def test_an_extra_operator_shifts_no_other(dump):
    model = mlp()
    model[0].register_forward_hook(lambda module, args, output: output * 1.0)
    plain, extra = (
        {key: row["checksum"] for row in rows(run, kind="output") for key in keys([row])}
        for run in (dump("ops"), dump("ops", model))
    )
    assert plain.items() <= extra.items() and len(extra) == len(plain) + 1


@pytest.mark.parametrize(
    ("presets", "choice", "name", "expected"),
    [
        ("stats", {}, "step", {0, 1, 2}),
        ("tensors", {}, "step", {0}),
        ("ops", {"steps": "1-"}, "step", {1, 2}),
        ("stats", {"ranks": [1]}, "step", set()),
        ("stats", {"direction": "forward"}, "kind", {"input", "output", "param"}),
        ("ops", {"direction": "backward"}, "kind", {"grad_output", "grad"}),
        ("ops", {"inputs": False, "outputs": False}, "kind", {"param", "grad"}),
        (
            "stats",
            {"names": "0", "level": "both", "direction": "forward"},
            "name",
            {"0", "0/addmm", "0.weight", "0.bias"},
        ),
        ("ops", {"names": "2/addmm"}, "operator", {"addmm", "mm", "sum"}),
        ("structure", {"level": "both"}, "norm", {None}),
        ("stats", {}, "source", {None}),
    ],
)
def test_what_is_chosen(dump, presets, choice, name, expected):
    assert column(rows(dump(presets, **choice)), name) == expected


def test_presets_combine_into_one_row_a_tensor(dump):
    found = rows(dump("structure,stats,ops,tensors", source=True))
    assert len(set(keys(found))) == len(found)
    assert all(row["norm"] is not None and bool(row["values"]) == (row["step"] == 0) for row in found)
    assert all(row["source"] for row in found if row["kind"] in ("output", "grad_output"))


def test_names_that_match_nothing_are_told(dump):
    assert "chosen names" in check(dump("ops", names="encoder.*"), "statistics").reason


def test_values_are_those_of_the_moment(dump):
    attached = dump("tensors", level="both", inputs=True)
    run = hyperhooks.load(attached.path)
    for row in rows(attached):
        saved = hyperhooks.tensor_stats(to_tensor(run.values(row["values"])))
        assert (saved.dtype, list(saved.shape), saved.checksum) == (
            row["dtype"],
            row["shape"],
            row["checksum"],
        )
    assert rows(attached, name="1/relu_", kind="input")[0]["min"] < 0
    assert sum(len(load_file(file)) for file in attached.path.glob("*/artifacts/*")) == len(rows(attached))


def test_the_disk_budget_stops_values_and_leaves_no_dangling_row(dump):
    attached = dump("tensors", steps="0-", disk_budget_mb=0.004)
    found, run = rows(attached), hyperhooks.load(attached.path)
    saved = [run.values(row["values"]) for row in found if row["values"]]
    assert 0 < len(saved) < len(found) and column(found, "step") == {0, 1, 2}
    assert sum(file.stat().st_size for file in attached.path.glob("*/artifacts/*")) <= 0.004 * 2**20
    assert [finding.code for finding in attached.findings] == ["disk-budget-spent"]


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn", "float8_e5m2", "bool", "int64", "complex64"])
def test_every_dtype_comes_back(dtype):
    whole = torch.arange(12.0).view(3, 4).to(getattr(torch, dtype))
    for tensor in (whole.T, whole[1, 1], whole[:0]):
        back = to_tensor(raw_tensor(tensor))
        assert (back.dtype, back.shape, back.tolist()) == (tensor.dtype, tensor.shape, tensor.tolist())
    assert raw_tensor(whole.to("meta")) is None


class Checkpointed(nn.Module):
    def __init__(self, **how):
        super().__init__()
        self.first, self.block, self.how = mlp(), nn.Sequential(nn.Linear(2, 2), nn.Dropout(), nn.Tanh()), how

    def forward(self, x):
        return checkpoint.checkpoint(lambda x: self.block(x).sum(-1), self.first(x), **self.how)


SAVING = [torch.ops.aten.sum.dim_IntList, torch.ops.aten.addmm.default]
SELECTIVE = functools.partial(checkpoint.create_selective_checkpoint_contexts, SAVING)


@pytest.mark.parametrize(
    "how",
    [{"use_reentrant": True}, {"use_reentrant": False}, {"use_reentrant": False, "context_fn": SELECTIVE}],
)
def test_checkpointing_is_recorded_once_and_unchanged(dump, how):
    bare = Checkpointed(**how)
    torch.manual_seed(1)
    train(bare, sgd(bare), 3)
    watched = Checkpointed(**how)
    attached = dump("ops,stats,tensors,nan", watched, steps="0-", inputs=True)
    assert all(map(torch.equal, bare.parameters(), watched.parameters()))
    assert len(rows(attached, step=1, name="block.2/tanh", kind="output")) == 1
    assert len(rows(attached, step=1, name="block.2/TanhBackward0.tanh_backward", kind="grad_output")) == 1


def test_a_compiled_model_stays_compiled_and_says_what_is_missing(dump):
    runs = []
    model = torch.compile(mlp(), backend=lambda graph, _: lambda *x: (runs.append(None), graph(*x))[1])
    attached = dump("ops", model)
    assert len(runs) == 3 and column(rows(attached, name="0/addmm"), "origin") == {"recomputed"}
    assert "backward operators" in check(attached, "backward-statistics-inside-compiled-code").reason


def test_kernels_are_listed_under_each_chosen_operator(dump):
    attached = dump([], level="kernel", names="0/addmm")
    listed = hyperhooks.load(attached.path).note("kernels-0")
    assert [(item["name"], item["call"]) for item in listed] == [
        (row["name"], row["call"]) for row in rows(attached)
    ]
    assert [item["kernels"][0]["name"] for item in listed] == ["aten::addmm", "aten::mm", "aten::sum"]


def test_the_scripts_own_profiler_is_left_alone(dump):
    with torch.profiler.profile() as profiler:
        attached = dump([], level="kernel")
    assert "own profiler" in check(attached, "kernels").reason
    assert any(event.name == "aten::addmm" for event in profiler.events())


def test_a_hook_of_ones_own_hears_operators(dump):
    class Heard(hyperhooks.Hook):
        def on_operator(self, event, context):
            heard.add((event.site.module, event.operator, event.node))

    heard = set()
    dump([], hooks=[Heard()])
    assert {("2", "addmm", None), ("2", "mm", "AddmmBackward0")} <= heard


def test_save_records_any_value_on_the_chosen_steps(dump):
    def loss(model):
        hyperhooks.save("mine", torch.ones(2).to(torch.float8_e4m3fn))
        value = loss_of(model)
        hyperhooks.save("pair", {"loss": value, "mask": value > 0})
        hyperhooks.save("pair", 0.5)
        return value

    attached = dump([], loss=loss, steps="0")
    found = rows(attached, name="pair")
    assert [(row["call"], row["slot"]) for row in found][:3] == [(0, "loss"), (0, "mask"), (1, "")]
    assert column(rows(attached), "step") == {0} and "test_dumps.py" in found[0]["source"]
    first = rows(attached, name="mine")[0]
    assert hyperhooks.load(attached.path).values(first["values"]).dtype == "float8_e4m3fn"


def test_save_imports_nothing_when_off():
    code = "import sys, hyperhooks; hyperhooks.save('x', 1); print({'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
