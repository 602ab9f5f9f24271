"""Names, operators, values, series and the odd cases, on small models."""

import copy
import json
import math

import pytest
import torch
from comparing import batch, build, train
from recording import open_writer, record, row
from safetensors.torch import save_file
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


def test_a_batch_is_not_added_up_from_the_ranks_that_happen_to_have_statistics(tmp_path):
    def rows(step, outputs):
        return [row([1.0, 2.0], "weight", "param", step), row(outputs, step=step, order=1)]

    whole = record(tmp_path, [rows(0, [[1.0], [5.0]]) + rows(1, [[1.0], [5.0]])], "whole")
    for second, verdict in ((5.0, "identical"), (6.0, "different")):
        split = record(tmp_path, [rows(0, [[1.0]]) + rows(1, [[1.0]]), rows(1, [[second]])], verdict)
        found = compare(whole, split)
        assert (found.verdict, found.steps, found.tensors) == (verdict, [0, 1], 3)
        assert any("some ranks have no statistics" in note for note in found.notes)


def test_the_layout_is_learnt_from_a_rank_that_has_statistics(tmp_path):
    at_once = [row([[1.0], [5.0]])]
    accumulated = [row([[1.0]]), row([[5.0]], micro=1, order=1)]
    found = compare(record(tmp_path, [[], at_once], "a"), record(tmp_path, [[], accumulated], "b"))
    assert found.first_divergence is None and any("layouts differ" in note for note in found.notes)


@pytest.mark.parametrize(
    ("other", "equal"), [([math.inf, 0.0], True), ([-math.inf, 0.0], False), ([0.0, math.inf], False)]
)
def test_checkpoints_differ_in_the_sign_and_place_of_an_infinity(other, equal, tmp_path):
    save_file({"mask": torch.tensor([math.inf, 0.0])}, tmp_path / "a.safetensors")
    save_file({"mask": torch.tensor(other).half()}, tmp_path / "b.safetensors")
    found = compare(tmp_path / "a.safetensors", tmp_path / "b.safetensors")
    assert found.equal == equal and (equal or "other non-finite values" in describe(found))


def test_a_gradient_norm_that_is_nan_on_all_ranks_is_compared_across_layouts(tmp_path):
    for name, ranks, norm in (("a", 1, 1.0), ("b", 2, math.nan)):
        for rank in range(ranks):
            writer = open_writer(tmp_path, name, rank, ranks)
            writer.add_series(0, "loss", 2.0)
            writer.add_series(0, "grad_norm", norm)
            writer.close()
    assert compare(tmp_path / "a", tmp_path / "b").first_divergence.name == "grad_norm"


def test_a_rank_that_only_one_run_recorded_has_lost_no_gradient(tmp_path):
    rows = [row(name="weight", kind="param"), row(name="weight", kind="grad", order=1)]
    found = compare(record(tmp_path, [rows, rows], "a"), record(tmp_path, [rows, []], "b"))
    assert (found.verdict, found.tensors, found.only_a) == ("identical", 2, [])
    assert any("only one run" in note for note in found.notes)
    apart = compare(record(tmp_path, [[], rows], "c"), tmp_path / "b")
    assert apart.verdict == "nothing-in-common"


def test_a_shard_whose_others_were_not_recorded_is_left_out(tmp_path):
    whole = [row([1.0], "bias", "param"), row([1.0, 2.0], "weight", "param", order=1)]
    shard = [whole[0], row([1.0], "weight", "param", order=1)]
    found = compare(record(tmp_path, [whole], "a"), record(tmp_path, [shard, []], "b"))
    assert (found.verdict, found.tensors) == ("identical", 1)


def test_runs_that_recorded_the_same_one_rank_still_differ_in_a_shape(tmp_path):
    a, b = (record(tmp_path, [[row([[1.0] * width], "weight", "param")], []], str(width)) for width in (2, 3))
    assert compare(a, b).first_divergence.name == "weight"
