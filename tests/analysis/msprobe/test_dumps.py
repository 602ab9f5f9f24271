import json
import math
import zlib

import numpy as np
import pytest
import torch
from comparing import build, train
from support import SHARED, needs_shared
from torch import nn

import hyperhooks
from hyperhooks.analysis import open_run
from hyperhooks.analysis.compare import compare
from hyperhooks.cli import main

DUMPS = SHARED / "msprobe"


def tensor(values, **more):
    values = np.asarray(values, np.float32)
    statistics = {
        "Max": values.max(),
        "Min": values.min(),
        "Mean": values.mean(),
        "Norm": np.linalg.norm(values),
    }
    numbers = {name: float(value) for name, value in statistics.items()}
    return {"type": "torch.Tensor", "dtype": "torch.float32", "shape": values.shape, **numbers, **more}


def write_dump(folder, data, place="step0/rank0"):
    (folder / place).mkdir(parents=True)
    (folder / place / "dump.json").write_text(json.dumps({"task": "statistics", "data": data}))
    return folder


@needs_shared
@pytest.mark.parametrize("kind", ["L0", "mix", "L0_md5"])
def test_the_planted_fault_is_found(kind):
    found = compare(DUMPS / kind / "reference", DUMPS / kind / "faulty").first_divergence
    assert (found.step, found.name, found.kind, found.cause) == (1, "blocks.1.act", "output", "computation")
    one_file = next((DUMPS / kind / "reference" / "step1").glob("*/dump.json"))
    assert compare(DUMPS / kind / "reference", one_file).steps == [1]


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.act = nn.Linear(8, 8), nn.GELU()

    def forward(self, x):
        return x + self.act(self.fc(x))


@needs_shared
@pytest.mark.parametrize("kind", ["L0", "mix"])
def test_their_config_and_their_dump_against_our_run(kind, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential()
    model.blocks, model.head = nn.Sequential(Residual(), Residual()), nn.Linear(8, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with hyperhooks.attach(model, optimizer, config=DUMPS / kind / "config.json", dir=tmp_path) as ours:
        for _ in range(2):
            x, y = torch.randn(4, 8), torch.randint(3, (4,))
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
    found = compare(DUMPS / kind / "reference", ours)
    assert found.equal and {entry.kind for entry in found.depth} == {
        "param",
        "input",
        "output",
        "grad_output",
        "grad",
    }
    assert compare(ours, DUMPS / kind / "faulty").first_divergence.name == "blocks.1.act"


def test_show_names_the_first_nan(tmp_path, capsys):
    data = {
        "Module.mask.Mask.forward.0": {"output": [tensor([0, -math.inf])]},
        "Module.log.Log.forward.0": {"input_args": [tensor([-1])], "output": [tensor([math.nan])]},
    }
    write_dump(write_dump(tmp_path, {}, "step0/rank1"), data, "step4/rank1")
    assert main(["show", str(tmp_path), "--json"]) == 1
    shown = json.loads(capsys.readouterr().out)
    assert (shown["steps"], shown["ranks"]) == (2, 2)
    assert [(f["step"], f["rank"], f["owner_fqn"]) for f in shown["findings"]] == [(4, 1, "log")]
    assert shown["findings"][0]["code"] == "nan-in-dump"


def test_mindspore_dumps_come_with_their_layouts_and_values(tmp_path):
    layout = {
        "Device Matrix": [2, 1],
        "Alias Name": ["dp", "interleaved_parallel"],
        "Interleaved": "Yes",
        "Partial": [None, None],
        "Tensor Map": [1, -1],
        "Rank List": [0, 1],
    }
    for name, values in (("a", [[1, 2]]), ("b", [[2, 1]])):
        more = {"type": "mindspore.Tensor", "dtype": "Float8E4M3FN", "layout": layout, "hsdp_shard_size": 2}
        write_dump(
            tmp_path / name,
            {"Cell.fc.Dense.forward.0": {"output": [tensor(values, **more, data_name="x.npy")]}},
        )
        (tmp_path / name / "step0/rank0/dump_tensor_data").mkdir()
        np.save(tmp_path / name / "step0/rank0/dump_tensor_data/x.npy", np.float32(values))
    [row] = open_run(tmp_path / "a").stats().to_pylist()
    found = json.loads(row["layout"])
    assert (row["name"], row["dtype"], found["mesh_shape"], found["ranks"]) == (
        "fc",
        "float8_e4m3fn",
        [2, 1],
        [0, 1],
    )
    assert (found["placements"][0], found["interleaved"], found["hsdp_effective_shard_size"]) == (
        "Shard(0)",
        True,
        2,
    )
    assert compare(tmp_path / "a", tmp_path / "b").first_divergence.entry.cosine == pytest.approx(0.8)


@pytest.mark.parametrize(
    "text",
    [
        '{"data": {"Module.a',
        "[]",
        '{"data": {"Module.a.A.forward.0": 1}}',
        '{"data": {"Module.a.A.forward.0": {"output": [{"dtype": "f", "shape": [1e99]}]}}}',
        '{"data": {"Module.a.A.forward.0": {"output": [{"dtype": "f", "shape": [9999999999, 9999999999]}]}}}',
    ],
)
def test_a_damaged_file_is_named_and_the_rest_opens(text, tmp_path, tmp_path_factory):
    data = {"Module.a.A.forward.0": {"output": [tensor([1])]}}
    write_dump(write_dump(tmp_path, data), data, "step1/rank0")
    (tmp_path / "step1/rank0/dump.json").write_text(text)
    run = open_run(tmp_path)
    assert (len(run.stats()), list(run.damaged)) == (1, ["step1/rank0/dump.json"])
    sound = write_dump(tmp_path_factory.mktemp("sound"), data)
    assert compare(tmp_path, sound).verdict == "incomplete"


def test_a_dump_cannot_run_code_or_reach_outside(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    torch.save(torch.ones(1), tmp_path / "outside.pt")
    outputs = [tensor([1], data_name=name) for name in ("trap.pt", "../../../../outside.pt")]
    folder = write_dump(tmp_path / "dump", {"Module.a.A.forward.0": {"output": outputs}})
    (folder / "step0/rank0/dump_tensor_data").mkdir()
    torch.save(Trap(), folder / "step0/rank0/dump_tensor_data/trap.pt")
    run = open_run(folder)
    for reference in run.stats()["values"].to_pylist():
        with pytest.raises(hyperhooks.InputError):
            run.values(reference)
    assert not (tmp_path / "sprung").exists()


def test_an_export_has_their_names_and_reads_back(tmp_path, capsys):
    ours = train(tmp_path / "runs", build("conv"), 2, parts=2, config={"task": "tensor", "level": "mix"})
    arguments = ["export", str(ours), "--msprobe", "-o", str(tmp_path / "out")]
    assert main(arguments) == 0
    home = tmp_path / "out/step1/rank0"
    data, parents = (json.loads((home / name).read_text()) for name in ("dump.json", "construct.json"))
    entry = data["data"]["Module.body.0.Conv1d.forward.1"]
    saved = torch.load(home / "dump_tensor_data" / entry["output"][0]["data_name"])
    assert entry["output"][0]["Norm"] == pytest.approx(saved.norm().item())
    assert (set(entry["parameters"]), entry["input_args"][0]["requires_grad"]) == ({"weight", "bias"}, True)
    assert parents["Module.body.0.Conv1d.forward.1"] == "Module.body.Sequential.forward.1"
    found = compare(ours, tmp_path / "out", exact=True)
    assert found.verdict == "identical" and found.tensors > 100
    assert main(arguments) == 2 and "nothing is overwritten" in capsys.readouterr().err


def test_their_checksums_serve_as_a_live_reference(tmp_path):
    model = build("conv")
    weight = model.head.weight.detach().numpy().copy()
    entry = {"parameters": {"weight": tensor(weight, md5=f"{zlib.crc32(weight):08x}")}}
    dump = write_dump(tmp_path / "dump", {"Module.head.Linear.forward.0": entry}, "step0/proc7")
    config = {"task": "tensor", "level": "L0", "tensor": {"bench_path": str(dump), "summary_mode": "md5"}}
    model.head.weight.data = model.head.weight.data.flip(1)
    for candidate, status in ((build("conv"), "passed"), (model, "failed")):
        checks = hyperhooks.load(train(tmp_path / "runs", candidate, 1, config=config)).checks
        assert [check.status for check in checks if check.name == "differs-from-reference"] == [status]
