import textwrap

import pytest
import torch
from checkpointing import Leftovers, alarms, assert_named, fit, status, watch

CODE = "uninitialized-tensor"

MODEL = """
import torch
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.norm, self.head = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Linear(8, 2)
        self.register_buffer("table", torch.rand(8), persistent=False)
        self.register_buffer("scratch", torch.empty(6, 8), persistent=False)
        self.register_buffer("marker", torch.empty(3), persistent=False)

    def forward(self, x):
        self.scratch[: len(x)].copy_(x.type_as(self.marker).to(self.marker.device))
        return self.head(self.norm(self.body(self.scratch + self.table)))

state = Model().state_dict()
with torch.device("meta"):
    model = Model()
model.to_empty(device="cpu")

def load(without="nothing"):
    model.load_state_dict({k: v for k, v in state.items() if without not in k}, strict=False)

def copy_data(without="nothing"):
    for key in state.keys() - {without}:
        getattr(model.state_dict()[key], "data").copy_(state[key])

def fill():
    model.table.uniform_()
"""


def watch_source(source, byte, folder):
    """Each script is a file of its own, since the check reads the script's source."""
    path = folder / "train.py"
    path.write_text(MODEL + textwrap.dedent(source))

    def script(_):
        variables = {"__name__": "train"}
        with Leftovers(byte):
            exec(compile(path.read_text(), str(path), "exec"), variables)
        fit(
            variables.get("forward", variables["model"]),
            torch.optim.SGD(variables["model"].parameters(), lr=0.1),
        )

    return watch(script, folder)


FAULTY = {
    "load()": "table",
    "load('head'); fill()": "head.weight",
    "fill(); copy_data('body.weight')": "body.weight",
    "load('running'); fill()": "norm.running_var",
    "load('body'); fill(); model.body.requires_grad_(False)": "body.weight",
    "load(); model.double(); forward = lambda x: model(x.double())": "table",
    "load(); model.eval(); model(torch.ones(6, 8)); model.train()": "table",
    "load(); fill(); model.head = nn.utils.skip_init(nn.Linear, 8, 2)": "head.weight",
    "load(); fill()\nmodel.head.weight = nn.Parameter(\n    torch.empty(2, 8)\n)": "head.weight",
}
HEALTHY = [
    "load(); fill()",
    "load(); model.table = torch.zeros(8)",
    "load(); model.table.data = torch.zeros(8)",
    "load(); model.table.data.zero_()",
    "load(); model.table.numpy()[:] = 2",
    "fill(); [part.reset_parameters() for part in model.children()]",
    "load('head'); fill(); nn.init.normal_(model.head.weight); model.head.bias.data.zero_()",
    "fill(); copy_data()",
    "load(); fill(); model.spare = nn.utils.skip_init(nn.Linear, 8, 2)",
    "load(); fill()\nmodel.head.weight = nn.Parameter(torch.empty(2, 8))\nnn.init.zeros_(model.head.weight)",
    "load(); fill()\nmodel.head.weight = nn.Parameter(torch.empty(2, 8).normal_())",
]


@pytest.mark.parametrize("byte", [0, 0x3C, 0xFF])
@pytest.mark.parametrize("source", FAULTY)
def test_the_unwritten_tensor_is_named_whatever_the_memory_held(source, byte, tmp_path):
    run = watch_source(source, byte, tmp_path)
    assert_named(run, CODE, FAULTY[source])
    assert "nonfinite-gradient" not in [finding.code for finding in run.findings]


@pytest.mark.parametrize("byte", [0, 0x3C])
@pytest.mark.parametrize("source", HEALTHY)
def test_what_is_written_or_never_read_passes(source, byte, tmp_path):
    run = watch_source(source, byte, tmp_path)
    assert (alarms(run), status(run, CODE)) == ([], "passed")
