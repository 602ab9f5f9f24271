"""Names, operators, values, series and the odd cases, on small models."""

import copy
import json
import math

import pytest
import torch
from comparing import batch, build, train
from recording import record, row
from torch import nn

import hyperhooks
from hyperhooks.analysis.compare import compare
from hyperhooks.analysis.compare.text import describe


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return train(tmp_path_factory.mktemp("clean"), build("conv"))


def scale_output(module, factor):
    module.register_forward_hook(lambda _, __, output: output * factor)


class Wrapper(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, **batch):
        return self.net(**batch)


class Renamed(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.table, self.stack, self.out = net.embed, net.body, net.head

    def forward(self, input_ids, labels):
        logits = self.out(self.stack(self.table(input_ids).transpose(1, 2)).mean(-1))
        return {"loss": nn.functional.cross_entropy(logits, labels[:, 0])}


def test_a_wrapper_is_seen_through_in_both_directions(clean, tmp_path):
    model = build("conv")
    scale_output(model.body[4], 1.01)
    wrapped = train(tmp_path, Wrapper(model), 1)
    assert compare(clean, wrapped).first_divergence.name == "body.4"
    assert compare(wrapped, clean).first_divergence.name == "net.body.4"


def test_a_mapping_pairs_renamed_modules_and_what_is_left_is_listed(clean, tmp_path):
    model = build("conv")
    scale_output(model.body[4], 1.01)
    renamed = train(tmp_path, Renamed(model), 1)
    (tmp_path / "names.yaml").write_text("embed: table\nbody.*: stack.*\nnowhere: else\n")
    for a, b, name in ((clean, renamed, "body.4"), (renamed, clean, "stack.4")):
        found = compare(a, b, mapping=tmp_path / "names.yaml")
        assert found.first_divergence.name == name
        assert {"head.weight", "out.weight"} <= {*found.only_a, *found.only_b}
        assert "The mapping's rule for 'nowhere' paired nothing." in found.notes


@pytest.mark.parametrize(
    ("text", "cause"), [("- a\n- b", "expected a name"), ("a:", "needs one name"), ("a.*: b", "equally many")]
)
def test_a_bad_mapping_is_named(text, cause, clean, tmp_path):
    (tmp_path / "names.yaml").write_text(text)
    with pytest.raises(hyperhooks.InputError, match=f"names.yaml: .*{cause}"):
        compare(clean, clean, mapping=tmp_path / "names.yaml")


def test_rules_can_swap_names_and_mindspore_needs_none(tmp_path):
    def run(name, names):
        rows = [row([number, 1.0], name, "param", order=number) for number, name in enumerate(names)]
        return record(tmp_path, [rows], name)

    a, b = run("a", ["q.weight", "k.weight", "norm.weight"]), run("b", ["k.weight", "q.weight", "norm.gamma"])
    assert not compare(a, b).equal
    found = compare(a, b, mapping={"q": "k", "k": "q"})
    assert (found.verdict, found.tensors) == ("identical", 3)


def test_runs_with_nothing_in_common_are_not_equal(tmp_path):
    a = record(tmp_path, [[row(name="encoder")]], "a")
    for name, other in (("name", row(name="decoder")), ("step", row(name="encoder", step=1))):
        found = compare(a, record(tmp_path, [[other]], name))
        assert (found.equal, found.verdict, found.first_divergence) == (False, "nothing-in-common", None)


def test_tolerances_by_name_and_exact(clean, tmp_path):
    model = build("conv")
    scale_output(model.body[4], 1.001)
    faulty = train(tmp_path / "large", model, 1)
    assert compare(clean, faulty, tolerances={"body": 0.01}).equal
    assert not compare(clean, faulty, tolerances={"body": 0.01, "body.4": 1e-4}).equal
    assert not compare(clean, faulty, tolerances={"head*": 0.01}).equal
    model = build("conv")
    scale_output(model.body[4], 1 + 2e-7)
    rounded = train(tmp_path / "small", model, 1)
    assert compare(clean, rounded).verdict == "drift"
    assert compare(clean, rounded, exact=True).first_divergence.name == "body.4"


class Scaled(nn.Module):
    def __init__(self, extra=False, last=3.0):
        super().__init__()
        self.extra, self.last = extra, last

    def forward(self, x):
        x = x * 1.0 if self.extra else x
        return (x * 2.0 + x).sin() * self.last + x


def test_an_extra_operator_shifts_nothing(tmp_path):
    def run(**options):
        model = build("conv")
        model.body[2] = Scaled(**options)
        return train(tmp_path, model, 1, config={"presets": "ops", "inputs": True})

    plain = run()
    found = compare(plain, run(extra=True))
    assert found.equal and "output of body.2/mul" in found.only_b
    first = compare(plain, run(extra=True, last=3.01)).first_divergence
    assert (first.name, first.entry.call, first.cause) == ("body.2/mul", 1, "computation")


def test_values_add_cosine_and_errors_and_see_samples_in_another_order(tmp_path):
    reference, model = train(tmp_path, build("conv"), 1, config="tensors"), build("conv")
    model.body[0].register_forward_hook(lambda _, __, output: output.flip(0))
    entry = compare(reference, train(tmp_path, model, 1, config="tensors")).first_divergence.entry
    x = build("conv").body[0](build("conv").embed(batch(0)).transpose(1, 2)).detach().double()
    assert entry.name == "body.0"
    assert entry.cosine == pytest.approx(torch.cosine_similarity(x.flatten(), x.flip(0).flatten(), 0).item())
    assert entry.max_abs_error == pytest.approx((x - x.flip(0)).abs().max().item())


def test_a_nan_a_shape_and_a_missing_gradient_are_differences(clean, tmp_path):
    poisoned, wider, frozen = build("conv"), build("conv"), build("conv")
    poisoned.body[0].register_forward_hook(
        lambda _, __, output: output.index_fill(0, torch.tensor(0), math.nan)
    )
    wider.body[3] = nn.MaxPool1d(2, 1)
    frozen.head.bias.requires_grad_(False)
    for model, name, words in (
        (poisoned, "body.0", "non-finite values in B only"),
        (wider, "body.3", "[4, 32, 5] in A and [4, 32, 9] in B"),
        (frozen, "head.bias", "gradient in A and none in B"),
    ):
        found = compare(clean, train(tmp_path, model, 1))
        assert found.first_divergence.name == name and words in describe(found)
        json.dumps(found.to_json(), allow_nan=False)


def test_structure_alone_is_compared_and_said_so(clean, tmp_path):
    found = compare(clean, train(tmp_path, build("conv"), 1, config="structure"))
    assert found.equal and any("Values were not read" in note for note in found.notes)


def test_a_loss_scale_is_taken_out(clean, tmp_path):
    model = build("conv")
    optimizer, scaler = torch.optim.AdamW(model.parameters(), 1e-3), torch.amp.GradScaler("cpu")
    with hyperhooks.attach(model, optimizer, config="stats", dir=tmp_path) as scaled:
        for step in range(2):
            scaler.scale(model(input_ids=batch(step), labels=batch(step))["loss"]).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    found = compare(clean, scaled)
    assert found.equal and any(entry.kind == "grad_output" for entry in found.depth)


@pytest.mark.parametrize(("mistake", "name"), [(None, None), ("divisor", "head"), ("calls", None)])
def test_accumulation(mistake, name, clean, tmp_path):
    model = build("conv")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    with hyperhooks.attach(model, optimizer, config="stats", dir=tmp_path) as split:
        losses = (model(input_ids=part, labels=part)["loss"] for part in batch(0).chunk(2))
        for loss in [sum(losses)] if mistake == "calls" else losses:
            (loss if mistake == "divisor" else loss / 2).backward()
        optimizer.step()
    found = compare(clean, split)
    assert found.equal == (name is None), describe(found)
    assert name is None or found.first_divergence.name == "loss"


def test_default_mode_runs_are_compared_on_every_step(tmp_path):
    def run(mistake):
        model = build("conv")
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

        def before(step):
            if step == 6 and mistake == "rate":
                optimizer.param_groups[0]["lr"] = 2e-3
            if step == 6 and mistake == "output":
                scale_output(model.head, 1.01)

        return train(tmp_path, model, 12, config="1", optimizer=optimizer, before=before)

    clean = run(None)
    assert compare(clean, run(None)).steps == list(range(12))
    for mistake, name, cause in (("rate", "lr", "optimizer"), ("output", "loss", "unknown")):
        found = compare(clean, run(mistake)).first_divergence
        assert (found.step, found.name, found.kind, found.cause) == (6, name, "series", cause)
    assert "HYPERHOOKS_STEPS=5-6" in found.message


@pytest.mark.parametrize(
    ("dropped", "place"), [(None, None), ("moments", (3, "optimizer")), ("data", (3, "data"))]
)
def test_a_resumed_run_is_held_against_an_unbroken_one(dropped, place, tmp_path):
    config = {"presets": "stats,state"}
    unbroken, model = train(tmp_path, build("conv"), 5, config=config), build("conv")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    train(tmp_path, model, 3, optimizer=optimizer, config="1")
    resumed = copy.deepcopy(model)
    fresh = torch.optim.AdamW(resumed.parameters(), 1e-3)
    if dropped != "moments":
        fresh.load_state_dict(optimizer.state_dict())
    steps = range(2) if dropped == "data" else range(3, 5)
    found = compare(
        unbroken, train(tmp_path, resumed, steps, optimizer=fresh, config={**config, "first_step": 3})
    )
    if place is None:
        assert (found.verdict, found.steps) == ("identical", [3, 4])
    else:
        assert (found.first_divergence.step, found.first_divergence.cause) == place


def test_the_rank_is_named(tmp_path):
    def rows(rank, faulty):
        factors = (1, 1.1, 1.1) if faulty else (1, 1, 1)
        return [
            row([rank + 1.0, factor], f"layer{index}", order=index) for index, factor in enumerate(factors)
        ]

    a = record(tmp_path, [rows(rank, False) for rank in range(12)], "a")
    found = compare(a, record(tmp_path, [rows(rank, rank == 9) for rank in range(12)], "b")).first_divergence
    assert (found.rank, found.name) == (9, "layer1")


def test_pipeline_stages_are_searched_in_their_order(tmp_path):
    def stages(factor):
        first = [row([1.0], "embed"), row([2.0], "block0", order=1), row([factor], "block1", order=2)]
        return [first, [row([factor], "block2"), row([factor], "head", order=1)]]

    found = compare(record(tmp_path, stages(1.0), "a"), record(tmp_path, stages(1.1), "b")).first_divergence
    assert (found.rank, found.name) == (0, "block1")
