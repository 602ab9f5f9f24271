"""A NaN that the run survives is placed by the graph, and the next one exactly, with no second forward."""

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import hyperhooks

pytestmark = pytest.mark.usefixtures("no_failure_of_ours")

CALLS = []
FAULTS = {
    "forward": lambda x: (x - 9).sqrt(),
    "backward": lambda x: x + (x - x.detach()).sqrt(),
}


class Middle(nn.Module):
    fault = None

    def forward(self, x):
        return self.fault(x) if self.fault else x


class Net(nn.Module):
    def __init__(self, reentrant=None):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last, self.reentrant = nn.Linear(4, 8), nn.Linear(8, 2), reentrant
        self.block = nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 8), Middle())
        self.register_forward_pre_hook(lambda *_: CALLS.append(None))

    def forward(self, features):
        x = self.first(features)
        x = (
            self.block(x)
            if self.reentrant is None
            else checkpoint(self.block, x, use_reentrant=self.reentrant)
        )
        return self.last(x)


class Custom(torch.optim.Optimizer):
    def __init__(self, parameters, careful):
        super().__init__(parameters, {"lr": 0.01})
        self.careful = careful

    def step(self):
        descend(self.param_groups[0]["params"], self.careful)


def descend(weights, careful):
    if not careful or all(weight.grad.isfinite().all() for weight in weights):
        for weight in weights:
            weight.data -= 0.01 * weight.grad


def train(model, manner, prepare, config="1", steps=8, loss_of=lambda out, step: out.square().mean()):
    """`prepare(step)` gives the step's input, and may plant a fault."""
    CALLS.clear()
    weights = list(model.parameters())
    optimizer = (
        Custom(weights, "careful" in manner) if "optimizer" in manner else torch.optim.SGD(weights, 0.01)
    )
    optimizer = None if "hand" in manner else optimizer
    scaler = torch.amp.GradScaler("cpu", enabled=manner == "scaler")
    with hyperhooks.attach(model, optimizer, config=config) as attached:
        for step in range(steps):
            model.zero_grad()
            loss = loss_of(model(prepare(step)), step)
            if manner == "skips backward" and not torch.isfinite(loss):
                continue
            scaler.scale(loss).backward()
            if manner == "skips the step" and not nn.utils.clip_grad_norm_(weights, 100).isfinite():
                continue
            if "hand" in manner:
                descend(weights, "careful" in manner)
            else:
                scaler.step(optimizer)
                scaler.update()
    return attached


def planted(model, direction, bad_steps):
    def prepare(step):
        model.block[3].fault = FAULTS[direction] if step in bad_steps else None
        return torch.randn(6, 4)

    return prepare


def origins(attached):
    return [finding for finding in attached.findings if "cause" in finding.facts]


def place(finding):
    return finding.code, finding.owner_fqn, finding.facts["operator"], finding.facts["cause"]


SURVIVALS = [("skips backward", "forward")] + [
    (manner, direction)
    for manner in ("scaler", "skips the step", "careful optimizer", "careful hand")
    for direction in FAULTS
]


@pytest.mark.parametrize("bad_steps", [(2, 3), (2, 6)])
@pytest.mark.parametrize(("manner", "direction"), SURVIVALS)
def test_first_the_graph_and_then_the_line(manner, direction, bad_steps):
    model = Net()
    attached = train(model, manner, planted(model, direction, bad_steps))
    first, second = origins(attached)
    assert place(first) == (f"nan-in-{direction}", "block.3", None, "unknown") and not first.is_alarm
    assert first.facts["suspects"][0] == {"operator": "sqrt", "module": "block.3"}
    assert place(second) == (f"nan-in-{direction}", "block.3", "sqrt", "domain")
    assert "test_survived.py" in second.facts["source"] and len(CALLS) == 8
    alarms = [finding for finding in attached.findings if finding.is_alarm]
    assert alarms == [second] * ((manner, direction) == ("scaler", "forward"))


@pytest.mark.parametrize(("manner", "direction"), SURVIVALS)
def test_the_preset_is_exact_at_once(manner, direction):
    model = Net()
    (finding,) = origins(train(model, manner, planted(model, direction, [2]), "nan"))
    assert place(finding) == (f"nan-in-{direction}", "block.3", "sqrt", "domain") and len(CALLS) == 8


@pytest.mark.parametrize("config", [{"overflow_nums": 0}, {"overflow_nums": 1}])
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("direction", FAULTS)
def test_neither_checkpointing_nor_overflow_nums_is_in_the_way(direction, reentrant, config):
    model = Net(reentrant)
    findings = origins(train(model, "scaler", planted(model, direction, (2, 5)), config))
    assert place(findings[-1]) == (f"nan-in-{direction}", "block.3", "sqrt", "domain") and len(CALLS) == 8


@pytest.mark.parametrize("manner", ["plain", "optimizer", "hand"])
@pytest.mark.parametrize("direction", FAULTS)
def test_an_update_that_ruins_the_weights_is_exact_whoever_makes_it(manner, direction):
    model = Net()
    attached = train(model, manner, planted(model, direction, range(2, 8)))
    (finding,) = [finding for finding in attached.findings if finding.is_alarm]
    assert (*place(finding), finding.step) == (f"nan-in-{direction}", "block.3", "sqrt", "domain", 2)
    assert len(CALLS) == 9


@pytest.mark.parametrize("direction", FAULTS)
def test_a_lost_model_is_not_called_for_a_fault_in_the_loss_code(direction):
    def loss_of(out, step):
        return (FAULTS[direction](out) if step == 2 else out).square().mean()

    (finding,) = origins(train(Net(), "plain", lambda step: torch.randn(6, 4), loss_of=loss_of))
    assert place(finding) == (f"nan-in-{direction}", "<loss>", "sqrt", "domain") and len(CALLS) == 8


@pytest.mark.parametrize("manner", ["plain", "scaler"])
def test_nor_for_bad_data_that_the_graph_has_saved(manner):
    (finding,) = origins(train(Net(), manner, lambda step: torch.randn(6, 4) / (step != 2)))
    assert place(finding) == ("nonfinite-input", "features", "addmm", "data") and finding.is_alarm
    assert finding.facts["module"] == "first" and len(CALLS) == 8


def test_a_fatal_nan_after_a_survived_one_is_still_named():
    model = Net()

    def prepare(step):
        model.block[3].fault = {1: FAULTS["forward"], 2: FAULTS["forward"], 5: FAULTS["backward"]}.get(step)
        return torch.randn(6, 4)

    (finding,) = [finding for finding in train(model, "skips backward", prepare).findings if finding.is_alarm]
    assert place(finding) == ("nan-in-backward", "block.3", "sqrt", "domain")


def test_a_healthy_float16_run_is_soon_untraced_and_hears_nothing():
    model = Net()
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("cpu", 2.0**24)
    modes = []
    model.last.register_forward_hook(lambda *_: modes.append(torch._C._len_torch_function_stack()))
    with hyperhooks.attach(model, optimizer) as attached:
        for _ in range(400):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = model(torch.randn(6, 4)).float().square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    assert scaler.get_scale() < 2**20 and origins(attached) == []
    assert sum(modes[250:]) == 1  # a spot audit


SMALL = {"vocab_size": 40, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
LANGUAGE_MODELS = {
    "gpt2": (lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**SMALL)), "transformer.h.1.mlp"),
    "bert": (
        lambda: transformers.BertForMaskedLM(transformers.BertConfig(**SMALL, intermediate_size=32)),
        "bert.encoder.layer.1.intermediate",
    ),
    "mixtral": (
        lambda: transformers.MixtralForCausalLM(
            transformers.MixtralConfig(
                **SMALL, num_key_value_heads=2, intermediate_size=8, attention_dropout=0.1
            )
        ),
        "model.layers.1.self_attn.o_proj",
    ),
}


@pytest.mark.parametrize("direction", FAULTS)
@pytest.mark.parametrize("architecture", LANGUAGE_MODELS)
def test_a_language_model_is_played_from_its_tape(architecture, direction):
    def weights_after(watched):
        torch.manual_seed(0)
        build, name = LANGUAGE_MODELS[architecture]
        model, calls = build().train(), []

        def hook(module, args, x):
            calls.append(None)
            return FAULTS[direction](x) if step in (2, 4) else x

        model.get_submodule(name).register_forward_hook(hook)
        optimizer, scaler = torch.optim.AdamW(model.parameters()), torch.amp.GradScaler("cpu")
        with hyperhooks.attach(model, optimizer, hooks=None if watched else []) as attached:
            for step in range(6):  # noqa: B007
                tokens = torch.randint(3, 40, (2, 6))
                optimizer.zero_grad()
                with torch.autocast("cpu", torch.bfloat16):
                    loss = model(input_ids=tokens, labels=tokens).loss
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
        if watched:
            assert {"operator": "sqrt", "module": name} in origins(attached)[0].facts["suspects"]
            assert place(origins(attached)[1]) == (f"nan-in-{direction}", name, "sqrt", "domain")
        return len(calls), [weight.detach().numpy().tobytes() for weight in model.parameters()]

    assert weights_after(True) == weights_after(False)
