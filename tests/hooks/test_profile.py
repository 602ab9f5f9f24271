import itertools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import hyperhooks
from hyperhooks._torch.autograd import READS_WITHOUT_UNPACKING
from hyperhooks.files import InputError
from hyperhooks.hooks.profile.blocks import outline
from hyperhooks.plan.pipeline import plan_pipeline

MB = 2**20
ROWS, WIDTH = 32, 16
HIDDEN = ROWS * WIDTH * 4 / MB
NOW = [0.0]

reads_saved_tensors = pytest.mark.skipif(
    not READS_WITHOUT_UNPACKING, reason="this torch needs two passes, with no checkpointing"
)


@pytest.fixture(autouse=True)
def model_time(monkeypatch):
    """Only `Spend` moves the clock, so each time has one right answer."""
    monkeypatch.setattr("hyperhooks.hooks.profile.clock.Clock.stamp", lambda self: NOW[0])


class Spend(torch.autograd.Function):
    @staticmethod
    def forward(context, value, forward, backward):
        NOW[0] += forward / 1000
        context.backward_time = backward
        return value.clone()

    @staticmethod
    def backward(context, gradient):
        NOW[0] += context.backward_time / 1000
        return gradient, None, None


class Block(nn.Module):
    def __init__(self, inner=WIDTH, time=2):
        super().__init__()
        self.up, self.down, self.time = nn.Linear(WIDTH, inner), nn.Linear(inner, WIDTH), time

    def forward(self, hidden):
        return hidden + self.down(Spend.apply(self.up(hidden), self.time, 2.5 * self.time).relu())


class Model(nn.Module):
    def __init__(self, blocks=None, reentrant=None):
        super().__init__()
        self.out = nn.Linear(WIDTH, 100, bias=False)
        self.layers = nn.ModuleList(blocks or [Block() for _ in range(3)])
        self.embed = nn.Embedding(100, WIDTH)
        self.reentrant = reentrant

    def forward(self, tokens):
        hidden = Spend.apply(self.embed(tokens), 1, 0.5)
        for layer in self.layers:
            plain = self.reentrant is None
            hidden = layer(hidden) if plain else checkpoint(layer, hidden, use_reentrant=self.reentrant)
        return self.out(hidden)


def train(model, steps=3, between=lambda: None):
    optimizer, tokens = torch.optim.AdamW(model.parameters()), torch.arange(ROWS)
    for _ in range(steps):
        logits = model(tokens)
        between()
        Spend.apply(nn.functional.cross_entropy(logits, tokens), 7, 9).backward()
        optimizer.step()
        optimizer.zero_grad()


def measure(model, folder, config=None, **options):
    with hyperhooks.attach(config={"presets": "profile", **(config or {})}, dir=folder):
        train(model, **options)
    document = hyperhooks.load(folder).note("profile")
    return document and {entry["name"]: entry for entry in document["layers_description"]}


def figures(groups, key):
    return pytest.approx([entry.get(key) for entry in groups.values()], rel=1e-4, abs=1e-5)


def test_times_and_memory_go_to_the_head_the_blocks_and_the_tail(tmp_path, capsys):
    groups = measure(Model(), tmp_path)
    assert [entry["modules"] for entry in groups.values()] == [
        ["embed"],
        ["layers.0", "layers.1", "layers.2"],
        ["out"],
    ]
    assert figures(groups, "time") == [1, 2, 7] and figures(groups, "backward_time") == [0.5, 5, 9]
    weights = [100 * WIDTH * 4 / MB, 2 * (WIDTH + 1) * WIDTH * 4 / MB, 100 * WIDTH * 4 / MB]
    assert figures(groups, "memory_weights") == weights and figures(groups, "memory_gradients") == weights
    block, tail = groups["layers"], groups["tail"]
    assert block["memory_parameter"] == pytest.approx(4 * weights[1], rel=0.01)
    # Its input, and the ReLU's output, which two operators save. Weights are saved too, and do not count.
    assert block["memory_activation"] == pytest.approx(2 * HIDDEN, rel=1e-5)
    assert (block["memory_recompute"], block["recompute_time"]) == pytest.approx((HIDDEN, 7), rel=1e-5)
    assert tail["memory_parameter"] == pytest.approx(4 * weights[2] + HIDDEN + ROWS * 100 * 4 / MB, rel=0.01)
    assert "hyperhooks plan pipeline" in capsys.readouterr().err


def test_the_run_is_planned_for_more_layers_than_were_measured(tmp_path):
    measure(Model([Block(), Block()]), tmp_path)
    plan = plan_pipeline(tmp_path, stages=1, micro_batches=1, layers=80)
    assert plan.step_time == pytest.approx(1.5 + 80 * 7 + 16)


@pytest.mark.parametrize("reentrant", [None, False, True])
def test_training_is_bit_identical(tmp_path, reentrant):
    models = []
    for _ in range(2):
        torch.manual_seed(0)
        models.append(Model(reentrant=reentrant))
    train(models[0])
    measure(models[1], tmp_path)
    assert all(itertools.starmap(torch.equal, zip(*(model.parameters() for model in models), strict=True)))


@pytest.mark.parametrize("inside", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
@reads_saved_tensors
def test_checkpointed_blocks_are_offered_only_as_they_were_measured(tmp_path, reentrant, inside):
    class Checkpointing(Block):
        def forward(self, hidden):
            return checkpoint(super().forward, hidden, use_reentrant=reentrant)

    model = Model([Checkpointing(), Checkpointing()]) if inside else Model(reentrant=reentrant)
    groups = measure(model, tmp_path)
    assert figures(groups, "backward_time") == [0.5, 5, 9] and "memory_activation" not in groups["layers"]
    assert (groups["layers"]["recompute_time"], groups["layers"]["memory_recompute"]) == pytest.approx(
        (7, HIDDEN), rel=1e-5
    )


def test_unlike_blocks_make_groups_and_tied_weights_count_at_both_ends(tmp_path):
    model = Model([Block(), Block(64, time=4), Block(64, time=4)])
    model.out.weight = model.embed.weight
    model.layers[0].requires_grad_(False)
    groups = measure(model, tmp_path)
    assert {name: entry["nb_layer"] for name, entry in groups.items()} == {
        "head": 1,
        "layers.0": 1,
        "layers.1": 2,
        "tail": 1,
    }
    assert figures(groups, "time") == [1, 2, 4, 7]
    assert groups["head"]["memory_optimizer"] == groups["tail"]["memory_optimizer"] > 0
    assert groups["layers.0"]["memory_parameter"] == groups["layers.0"]["memory_weights"]


def test_a_module_between_two_towers_is_a_layer_and_a_teacher_is_left_out(tmp_path):
    def tower():
        return nn.Sequential(Block(), Block())

    class Towers(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.vision, self.bridge, self.text = (
                nn.Embedding(100, WIDTH),
                tower(),
                Block(8, 3),
                tower(),
            )

        def forward(self, tokens):
            return self.text(self.bridge(self.vision(self.embed(tokens)))).repeat(1, 2)

    teacher = Model().eval()
    groups = measure(Towers(), tmp_path, between=torch.no_grad()(lambda: teacher(torch.arange(ROWS))))
    assert list(groups) == ["head", "vision", "bridge", "text", "tail"] and figures(groups, "time") == [
        0,
        2,
        3,
        2,
        7,
    ]


def test_layers_that_some_passes_drop_are_all_there(tmp_path):
    class Dropping(Model):
        dropped = itertools.count()

        def forward(self, tokens):
            hidden, dropped = self.embed(tokens), self.layers[next(self.dropped)]
            for layer in self.layers:
                hidden = hidden if layer is dropped else layer(hidden)
            return self.out(hidden)

    layers = measure(Dropping(), tmp_path)["layers"]
    assert layers["modules"] == ["layers.0", "layers.1", "layers.2"] and layers["time"] == pytest.approx(2)


@reads_saved_tensors
def test_it_stops_after_ten_steps_or_measures_those_asked_for(tmp_path):
    def slowing_model():
        model = Model([Block(time=0)])
        return model, lambda: setattr(model.layers[0], "time", model.layers[0].time + 1)

    for folder, config, expected in [("a", {}, 7), ("b", {"steps": "12"}, 12)]:
        model, slow_down = slowing_model()
        groups = measure(model, tmp_path / folder, config, steps=14, between=slow_down)
        assert groups["layers"]["time"] == pytest.approx(expected)


def test_an_older_torch_reads_the_same_bytes_and_never_unpacks_a_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr("hyperhooks._torch.autograd.READS_WITHOUT_UNPACKING", False)
    assert measure(Model(), tmp_path / "a")["layers"]["memory_activation"] == pytest.approx(
        2 * HIDDEN, rel=1e-5
    )
    assert measure(Model(reentrant=False), tmp_path / "b") is None


def test_a_model_without_blocks_is_a_skipped_check_with_the_reason(tmp_path, capsys):
    assert measure(nn.Sequential(nn.Embedding(100, WIDTH), nn.Linear(WIDTH, 100)), tmp_path) is None
    [check] = [check for check in hyperhooks.load(tmp_path).checks if check.name == "layer-profile"]
    assert check.status == "skipped" and "no repeated blocks" in check.reason in capsys.readouterr().err
    with pytest.raises(InputError, match="HYPERHOOKS=profile"):
        plan_pipeline(tmp_path)


def test_blocks_are_found_in_sequences_attributes_and_stages():
    def holder(**children):
        module = nn.Module()
        for name, child in children.items():
            module.add_module(name, child)
        return module

    def blocks(model):
        return list(outline(model).blocks)

    linears = [nn.Linear(3, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8), nn.Linear(8, 2)]
    assert blocks(nn.Sequential(*linears)) == ["2", "4"]
    assert blocks(holder(stem=nn.Linear(3, 8), one=Block(), two=Block())) == ["one", "two"]
    experts = [holder(experts=nn.ModuleList(Block() for _ in range(count))) for count in (2, 3)]
    assert blocks(holder(layers=nn.ModuleList(experts))) == ["layers.0", "layers.1"]
    stages = [holder(own=nn.ModuleList([holder(mlp=Block(inner)) for _ in range(2)])) for inner in (4, 8)]
    assert blocks(nn.Sequential(*stages)) == ["0.own.0", "0.own.1", "1.own.0", "1.own.1"]
