"""`make test-mindspore` runs these, in an environment that has MindSpore and no torch."""

import copy
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from support import PROJECT, clean_environment, cli_json

import hyperhooks

ms = pytest.importorskip("mindspore", reason="MindSpore has an environment of its own: make test-mindspore")
nn = ms.nn

from hyperhooks.integrations.mindspore import attach  # noqa: E402

pytestmark = pytest.mark.usefixtures("no_failure_of_ours")


class Applied(nn.Cell):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def construct(self, x):
        return self.function(x)


class Net(nn.Cell):
    def __init__(self, function=ms.ops.tanh):
        super().__init__()
        random = np.random.default_rng(0)
        self.first = nn.Dense(
            4, 8, weight_init=ms.Tensor(random.standard_normal((8, 4), np.float32)), bias_init="zeros"
        )
        self.middle = Applied(function)
        self.last = nn.Dense(
            8, 2, weight_init=ms.Tensor(random.standard_normal((2, 8), np.float32)), bias_init="zeros"
        )

    def construct(self, x):
        return self.last(self.middle(self.first(x)))


X = np.random.default_rng(1).standard_normal((3, 4), np.float32)


def train(network, optimizer, steps=3):
    for _ in range(steps):
        gradients = ms.grad(lambda x: network(x).square().mean(), None, network.trainable_params())(
            ms.Tensor(X)
        )
        if optimizer is not None:
            optimizer(gradients)
        network(ms.Tensor(X[:1]))
    return gradients


def watch(network, steps=3, **options):
    optimizer = nn.SGD(network.trainable_params(), 0.01)
    with attach(network, optimizer, **options) as watched:
        gradients = train(network, optimizer, steps)
    return hyperhooks.load(watched.path), gradients


def rows(run, **wanted):
    return [row for row in run.stats().to_pylist() if all(row[key] == value for key, value in wanted.items())]


def test_cells_and_gradients_are_recorded_and_nothing_changes():
    bare, network, call = Net(), Net(), nn.Cell.__call__
    train(bare, nn.SGD(bare.trainable_params(), 0.01))
    run, gradients = watch(network)
    assert np.array_equal(network.first.weight.asnumpy(), bare.first.weight.asnumpy())
    assert (run.steps, run.findings, [check.status for check in run.checks]) == (3, [], ["passed"])
    assert {row["kind"] for row in rows(run, name="middle")} == {"input", "output", "grad_output"}
    assert [row["shape"] for row in rows(run, name="", kind="output")] == [[3, 2]] * 3
    (row,) = rows(run, name="first.weight", kind="grad", step=2)
    assert row["norm"] == pytest.approx(np.linalg.norm(gradients[0].asnumpy()))
    assert nn.Cell.__call__ is call
    assert "torch" not in sys.modules


def test_without_an_optimizer_each_backward_is_a_step():
    network = Net()
    with attach(network) as watched:
        train(network, None)
    assert [row["step"] for row in rows(hyperhooks.load(watched.path), name="last.bias", kind="grad")] == [
        0,
        1,
        2,
    ]


def test_a_train_one_step_cell_and_a_copy():
    network = Net()
    optimizer = nn.Adam(network.trainable_params())
    step = nn.TrainOneStepCell(nn.WithLossCell(network, nn.MSELoss()), optimizer)
    with attach(network, optimizer) as watched:
        for _ in range(2):
            step(ms.Tensor(X), ms.Tensor(X[:, :2]))
            train(copy.deepcopy(network), None, 1)
    run = hyperhooks.load(watched.path)
    assert run.steps == len(rows(run, name="last", kind="output")) == 2


@pytest.mark.parametrize(
    ("ending", "status"),
    [(SystemExit(0), "finished"), (SystemExit(1), "failed"), (KeyboardInterrupt(), "interrupted")],
)
def test_the_record_says_how_the_script_ended(ending, status):
    network = Net()
    with pytest.raises(type(ending)), attach(network) as watched:
        train(network, None, 1)
        raise ending
    assert hyperhooks.load(watched.path).status == status


def test_values_and_structure():
    run, _ = watch(Net(), config={"presets": "tensors", "names": "first"})
    first, second, _ = rows(run, name="first", kind="input")
    assert np.array_equal(np.frombuffer(run.values(first["values"]).data, np.float32), X.ravel())
    assert second["values"] is None
    assert not rows(run, name="last")
    run, _ = watch(Net(), config="structure")
    assert {(tuple(row["shape"]), row["norm"]) for row in rows(run, name="middle")} == {((3, 8), None)}


@pytest.mark.parametrize(
    ("function", "code"),
    [(ms.ops.log, "nan-in-forward"), (lambda x: ms.ops.sqrt(x * (x > 0)), "nan-in-backward")],
)
def test_the_cell_where_a_nan_was_born_is_named_once(function, code):
    run, _ = watch(Net(function))
    assert [(finding.code, finding.owner_fqn, finding.step) for finding in run.findings] == [
        (code, "middle", 0)
    ]
    network = Net(function)
    with pytest.raises(hyperhooks.TrainingFault):
        watch(network, strict=True)
    assert np.isfinite(network.first.weight.asnumpy()).all()


def test_a_masks_infinities_are_no_fault():
    mask = ms.Tensor(np.array([0] * 7 + [-np.inf], np.float32))
    network = Net(nn.SequentialCell(Applied(lambda x: x + mask), nn.Softmax()))
    run, _ = watch(network)
    assert (rows(run, name="middle.function.0", kind="output")[0]["inf"], run.findings) == (3, [])


def recorded_input(extra, **options):
    class Takes(Net):
        def construct(self, x, extra):
            return super().construct(x)

    network = Takes()
    with attach(network, **options) as watched:
        ms.grad(lambda x: network(x, extra).sum(), None, network.trainable_params())(ms.Tensor(X))
    run = hyperhooks.load(watched.path)
    return run, rows(run, name="", kind="input", slot="1")[0]


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2", "bfloat16", "float16", "int32"])
def test_small_dtypes_are_measured_as_floats_and_keep_their_name(dtype):
    run, row = recorded_input(
        ms.Tensor(np.array([0, 1, -2, 4], np.float32), dtype=getattr(ms, dtype)), config="tensors"
    )
    assert [row[column] for column in ("dtype", "min", "max", "mean", "zeros")] == [dtype, -2, 4, 0.75, 1]
    assert run.values(row["values"]).dtype == dtype


def test_a_layout_goes_into_the_same_record_as_a_dtensors():
    tensor = ms.Tensor(X)
    tensor.layout = ms.parallel.Layout((2, 4), ("dp", "mp"))("None", "mp")
    layout = json.loads(recorded_input(tensor)[1]["layout"])
    assert (layout["mesh_shape"], layout["mesh_names"], layout["ranks"]) == (
        [2, 4],
        ["dp", "mp"],
        list(range(8)),
    )
    assert (layout["placements"], layout["global_shape"]) == (["Replicate()", "Shard(1)"], [3, 16])
    assert (layout["tensor_map"], layout["interleaved"]) == ([-1, 0], False)
    tensor.layout = ms.parallel.Layout((2, 2), ("dp", "interleaved_parallel"))(
        ("dp", "interleaved_parallel"), "None"
    )
    tensor.hsdp_effective_shard_size = 2
    layout = json.loads(recorded_input(tensor)[1]["layout"])
    assert (layout["interleaved"], layout["hsdp_effective_shard_size"]) == (True, 2)


def test_the_checksums_of_shards_add_up_to_the_whole_tensors():
    from hyperhooks.integrations.mindspore.tensors import measure

    from hyperhooks.records import PACKED

    total = 0
    for rank, part in enumerate(np.split(X, 2, axis=1)):
        shard = ms.Tensor(part.copy())
        shard.layout = ms.parallel.Layout((2,), ("mp",))("None", "mp")
        total += PACKED.unpack(measure(shard, part, False, rank))[8]
    assert total % 2**64 == hyperhooks.tensor_stats(X).checksum


@pytest.mark.parametrize(("config", "cause"), [({"level": "kernel"}, "Ascend"), ("ops", "the preset 'ops'")])
def test_what_cannot_be_done_is_refused_by_name(config, cause):
    with pytest.raises(hyperhooks.InputError, match=cause):
        attach(Net(), config=config)


@pytest.mark.skipif("TORCH_PYTHON" not in os.environ, reason="TORCH_PYTHON names no Python that has torch")
def test_compare_finds_the_porting_mistake(tmp_path):
    def record(name, python, script, *arguments):
        environment = clean_environment(HYPERHOOKS="stats", HYPERHOOKS_DIR=tmp_path / name)
        subprocess.run(
            [python, PROJECT / "examples/porting" / script, *arguments], env=environment, check=True
        )
        return tmp_path / name

    original = record("original", os.environ["TORCH_PYTHON"], "original.py")
    status, result = cli_json("compare", original, record("port", sys.executable, "port.py"))
    place = result["first_divergence"]
    assert (status, place["step"], place["name"], place["kind"]) == (1, 0, "act", "output")
    status, result = cli_json("compare", original, record("fixed", sys.executable, "port.py", "fixed"))
    assert (status, result["equal"]) == (0, True)
