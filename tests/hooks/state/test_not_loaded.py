from collections import OrderedDict

import pytest
import torch
import torch.distributed.checkpoint as dcp
from checkpointing import Scripts, adam, alarms, assert_named, fit, net, status, watch
from safetensors.torch import load_file, save_file
from torch import nn

CODE = "checkpoint-not-loaded"
faulty, healthy = Scripts(), Scripts()
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def stored(rename=lambda key: key, **parts):
    state = net(1, **parts).state_dict()
    return {rename(key): value + 0.01 * torch.randn(value.shape) for key, value in state.items()}


def load_and_train(state, model=None):
    model = model or net()
    model.load_state_dict(state, strict=False)
    fit(model)


def from_file(state, folder):
    torch.save(state, folder / "weights.pt")
    return torch.load(folder / "weights.pt")


@pytest.mark.parametrize(
    ("old", "new", "culprit"),
    [
        ("backbone", "module.backbone", "backbone"),
        ("backbone", "_orig_mod.backbone", "backbone"),
        ("backbone.", "", "backbone"),
        ("backbone", "encoder", "backbone"),
        ("backbone", "module.encoder_q", "backbone"),
        ("backbone", "backbone.layers", "backbone"),
        ("backbone.2", "backbone.1", "backbone.2"),
        ("backbone.3.weight", "backbone.3.gamma", "backbone.3.weight"),
        ("backbone.0", "stem", "backbone.0"),
    ],
)
def test_a_renamed_part_is_named(old, new, culprit, tmp_path):
    run = watch(lambda _: load_and_train(stored(lambda key: key.replace(old, new))), tmp_path)
    assert_named(run, CODE, culprit)


@faulty("backbone")
def filtered_to_the_models_own_keys(folder):
    save_file(stored(lambda key: "module." + key), folder / "a.safetensors")
    import safetensors.torch

    model, state = net(), safetensors.torch.load_file(folder / "a.safetensors")
    load_and_train({key: value for key, value in state.items() if key in model.state_dict()}, model)


@faulty("backbone")
def laid_over_the_models_own_state(folder):
    model, state = net(), from_file(stored(lambda key: key.replace("backbone", "body")), folder)
    own = model.state_dict()
    own.update({key: value for key, value in state.items() if key in own})
    model.load_state_dict(own)
    fit(model)


@faulty("backbone")
def whole_checkpoint_given_as_the_state(folder):
    load_and_train(from_file({"state_dict": stored(), "epoch": 3}, folder))


@faulty("norm")
def prefixed_state_with_batch_norm(folder):
    state = stored(lambda key: "module." + key, norm=nn.BatchNorm1d(16))
    load_and_train(state, net(norm=nn.BatchNorm1d(16)))


@faulty("backbone")
def whole_model_into_a_part(folder):
    model = net()
    model.backbone.load_state_dict(stored(), strict=False)
    fit(model)


@faulty("backbone")
def cast_after_the_load(folder):
    model = net()
    model.load_state_dict(stored(lambda key: "model." + key), strict=False)
    model.double()
    fit(lambda x: model(x.double()), torch.optim.SGD(model.parameters(), lr=0.1))


@faulty("backbone")
def frozen_teacher(folder):
    teacher, student = net(2).eval().requires_grad_(False), net()
    teacher.load_state_dict(stored(lambda key: "module." + key), strict=False)
    fit(lambda x: student(x) - teacher(x), torch.optim.SGD(student.parameters(), lr=0.1))


@faulty("backbone")
def partial_distributed_load(folder):
    dcp.save({"model": stored(lambda key: "module." + key)}, checkpoint_id=folder / "a")
    model = net()
    dcp.load(
        {"model": model}, checkpoint_id=folder / "a", planner=dcp.DefaultLoadPlanner(allow_partial_load=True)
    )
    fit(model)


@healthy
def new_head_of_the_old_ones_shape(folder):
    load_and_train(from_file(stored(decoder=nn.Linear(16, 4)), folder))


@healthy
def new_last_layer_with_a_name_of_its_own(folder):
    load_and_train(stored(rotation=nn.Linear(16, 4)), net(sentiment=nn.Linear(16, 4)))


@healthy
def new_head_of_several_layers(folder):
    def mlp(width):
        return nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, width))

    load_and_train(stored(projector=mlp(8)), net(task=mlp(3)))


@healthy
def head_dropped_while_stripping_a_prefix(folder):
    state = from_file(stored(lambda key: "model." + key), folder)
    load_and_train({key[6:]: value for key, value in state.items() if "head" not in key})


@healthy
def part_dropped_but_left_in_the_average(folder):
    state = {key: value for key, value in stored().items() if "backbone.2" not in key}
    load_and_train(state | stored(lambda key: "ema." + key))


@healthy
def second_try_with_the_prefix_stripped(folder):
    model = net()
    model.load_state_dict(stored(lambda key: "module." + key), strict=False)
    load_and_train(stored(), model)


@healthy
def rest_copied_by_hand(folder):
    model, state = net(), stored(lambda key: key.replace("backbone.0", "stem"))
    model.load_state_dict(state, strict=False)
    model.backbone[0].weight.data.copy_(state["stem.weight"])
    model.backbone[0].bias.data.copy_(state["stem.bias"])
    fit(model)


@healthy
def shard_by_shard(folder):
    model = net()
    for word in ("backbone.0", "backbone.2", "backbone.3", "head"):
        save_file({key: value for key, value in stored().items() if word in key}, folder / word)
        model.load_state_dict(load_file(folder / word), strict=False)
    fit(model)


@healthy
def assigned_on_the_meta_device(folder):
    with torch.device("meta"):
        model = net()
    state = from_file({"model": stored(), "ema": stored()}, folder)
    model.load_state_dict(state["model"], assign=True)
    fit(model)


@healthy
def batch_norm_replaced(folder):
    head = nn.Linear(16, 4)
    load_and_train(stored(bn=nn.BatchNorm1d(16), head=head), net(gn=nn.GroupNorm(2, 16), head=head))


@healthy
def another_tasks_adapter(folder):
    class Tasks(nn.Module):
        def __init__(self, task):
            super().__init__()
            self.adapters = nn.ModuleDict({task: nn.Linear(16, 16)})

        def forward(self, x):
            return next(iter(self.adapters.values()))(x)

    head = nn.Linear(16, 4)
    load_and_train(stored(tasks=Tasks("german"), head=head), net(tasks=Tasks("french"), head=head))


@healthy
def new_head_before_another_tasks_head(folder):
    def heads(name):
        return {name: nn.Linear(16, 4), "kept": nn.Linear(16, 4)}

    model = net(**heads("colour"))
    model.load_state_dict(stored(**heads("shape")), strict=False)
    fit(lambda x: model.colour(model.backbone(x)) + model.kept(model.backbone(x)), adam(model))


@healthy
def new_layer_and_a_dropped_head_of_one_shape(folder):
    model = nn.Sequential(OrderedDict(backbone=net().backbone, neck=nn.Linear(16, 16), out=nn.Linear(16, 2)))
    load_and_train(stored(projection_head=nn.Linear(16, 16)), model)


@pytest.mark.parametrize("script", faulty)
def test_the_missed_part_is_named(script, tmp_path):
    assert_named(watch(script, tmp_path), CODE, faulty[script])


@pytest.mark.parametrize("script", healthy)
def test_a_correct_load_passes(script, tmp_path):
    run = watch(script, tmp_path)
    assert (alarms(run), status(run, CODE)) == ([], "passed")


@pytest.mark.parametrize(("old", "new"), [("stem", "inlet"), ("head", "classifier"), ("proj", "score")])
@pytest.mark.parametrize(("place", "severity"), [(0, "error"), (1, "error"), (2, "info")])
def test_a_renamed_layer_is_graded_by_its_place_and_not_its_name(old, new, place, severity, tmp_path):
    def build(name):
        names = [name if index == place else f"layer{index}" for index in range(3)]
        layers = nn.Linear(8, 12), nn.Linear(12, 16), nn.Linear(16, 4)
        return nn.Sequential(OrderedDict(zip(names, layers, strict=True)))

    run = watch(lambda _: load_and_train(build(old).state_dict(), build(new)), tmp_path)
    found = [(f.severity, f.owner_fqn, f.facts["root"]) for f in run.findings if f.code == CODE]
    assert found == [(severity, new, "Sequential")]


@pytest.mark.parametrize("prefix", ["", "student."])
def test_from_pretrained(prefix, tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM, LlamaForSequenceClassification

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    base = LlamaForCausalLM(LlamaConfig(vocab_size=9, pad_token_id=0, **sizes))
    base.config.save_pretrained(tmp_path)
    save_file(
        {prefix + key: value for key, value in base.state_dict().items()}, tmp_path / "model.safetensors"
    )

    def script(folder):
        model = LlamaForSequenceClassification.from_pretrained(folder).train()
        fit(lambda _: model(torch.randint(1, 9, (2, 4))).logits, torch.optim.SGD(model.parameters(), lr=0.1))

    run = watch(script, tmp_path)
    assert [finding.code for finding in alarms(run)] == [CODE] * bool(prefix)
    assert status(run, "uninitialized-tensor") == "passed"
