import pytest
import torch
from checkpointing import Leftovers, alarms, assert_named, fit, status, watch
from torch import nn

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


def watch_source(source, byte, folder, table="table"):
    path = folder / "train.py"
    path.write_text((MODEL + source).replace("table", table))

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
    "load(); model.head.bias.data.zero_()": "table",
}
HEALTHY = [
    "load(); fill()",
    "load(); model.table = torch.zeros(8)",
    "load(); model.table.data = torch.zeros(8)",
    "load(); model.table.data.zero_()",
    "load(); model.table[:].data.fill_(0.0115)",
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


@pytest.mark.parametrize("name", ["prior", "inv_freq", "bias_cache"])
@pytest.mark.parametrize(
    ("source", "severity"),
    [
        ("load()", "error"),
        ("load()  # was: model.table.data.zero_()", "error"),
        ("load()\nif False: model.table.data.copy_(0)", "error"),
        ("load(); getattr(model.table, 'data').zero_()", "info"),
    ],
)
def test_what_the_script_does_decides_and_not_its_names_or_text(name, source, severity, tmp_path):
    run = watch_source(source, 0, tmp_path, name)
    found = [(f.severity, f.owner_fqn, f.facts["root"]) for f in run.findings if f.code == CODE]
    assert found == [(severity, name, "Model")]


@pytest.mark.parametrize("written", [False, True])
@pytest.mark.parametrize("words", [[0x7F3A_6C2E_91A0, 33], [3, 1]], ids=["pointers", "counters"])
def test_a_parameter_made_of_leftover_memory_is_named_unless_it_is_written(words, written, tmp_path):
    def script(_):
        model = nn.Linear(8, 2)
        model.weight = nn.Parameter(torch.tensor(words * 4).view(torch.float32).view(2, 8))
        if written:
            model.weight.data.normal_()
        fit(model)

    assert [finding.owner_fqn for finding in alarms(watch(script, tmp_path))] == ["weight"] * (not written)


def test_trained_weights_that_have_decayed_to_subnormals_are_not_leftovers(tmp_path):
    def script(_):
        model = nn.Linear(8, 2)
        model.weight = nn.Parameter(torch.randn(2, 8) * torch.tensor([[1.0], [1e-42]]))
        fit(model)

    assert [finding for finding in watch(script, tmp_path).findings if finding.code == CODE] == []
