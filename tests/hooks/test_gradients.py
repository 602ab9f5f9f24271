import pytest
import torch
from torch import nn
from toys import Towers, batch, check, codes, loss_of, mlp, sgd, train

import hyperhooks
from hyperhooks import Contract, ContractHook, GradientHook, TrainingFault

pytestmark = pytest.mark.usefixtures("no_failure_of_ours")


def watch(model, groups, images=(True,) * 4, others=()):
    hook, optimizer = GradientHook(groups), sgd(model)
    with hyperhooks.attach(model, optimizer, [*others, hook]) as run:
        for with_images in images:
            model(**batch(with_images)).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    return run, hook.verdicts


def poison(parameter, value=float("nan")):
    return parameter.register_hook(lambda gradient: gradient * value)


def test_a_sound_group_passes():
    run, verdicts = watch(Towers(), ["vision.*"])
    assert verdicts["vision.*"].passed
    assert (verdicts["vision.*"].parameters, verdicts["vision.*"].gradients) == (2, 2)
    assert (run.findings, check(run, "gradients:vision.*").status) == ([], "passed")


@pytest.mark.parametrize(
    ("pattern", "model", "outcome", "code"),
    [
        ("Vision.*", Towers, "no-match", "pattern-matches-nothing"),
        ("vision.*", lambda: Towers(torch.Tensor.detach), "no-gradient", "no-gradient"),
        ("vision.*", lambda: Towers(lambda seen: seen * 0), "all-zero", "zero-gradient"),
    ],
)
def test_each_failure_has_its_own_name(pattern, model, outcome, code):
    run, verdicts = watch(model(), [pattern, "text.*"])
    assert (verdicts[pattern].outcome, codes(run)) == (outcome, [code])
    assert [check(run, f"gradients:{name}").status for name in (pattern, "text.*")] == ["failed", "passed"]
    assert "vision" in str(run.findings[0])


def test_a_frozen_group():
    model = Towers()
    model.vision.requires_grad_(False)
    run, verdicts = watch(model, ["vision.*"])
    assert (bool(verdicts["vision.*"]), codes(run)) == (False, ["group-frozen"])


@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_bad_gradient_is_named_before_clipping_spreads_it(value):
    model = Towers()
    poison(model.vision[0].bias, value)
    run, verdicts = watch(model, ["vision.*", "text.*"], images=[True])
    assert [(finding.code, finding.owner_fqn) for finding in run.findings] == [
        ("nonfinite-gradient", "vision.0.bias")
    ]
    assert (verdicts["vision.*"].outcome, verdicts["text.*"].outcome) == ("non-finite", "ok")
    assert check(run, "gradients:vision.*").status == "failed"


def test_without_groups_the_verdicts_are_by_part_and_one_cause_is_one_finding():
    model = Towers()
    poison(model.text.weight)
    _, verdicts = watch(model, None, images=[True])
    assert {part: verdict.passed for part, verdict in verdicts.items()} == {
        "vision": True,
        "text": False,
        "head": True,
    }
    assert codes(watch(model, None)[0]) == ["nonfinite-gradient"]


def test_batches_without_the_modality_are_no_fault_and_no_pass():
    run, verdicts = watch(Towers(), ["vision.*"], images=[False] * 30)
    assert (run.findings, verdicts["vision.*"].passed) == ([], False)
    assert check(run, "gradients:vision.*").status == "skipped"
    run, verdicts = watch(Towers(), ["vision.*"], images=[False, False, True, False])
    assert (run.findings, verdicts["vision.*"].passed) == ([], True)


def test_a_cut_tower_is_found_when_its_first_image_comes_late():
    run, _ = watch(Towers(torch.Tensor.detach), ["vision.*"], images=[False] * 25 + [True])
    assert [(finding.code, finding.step) for finding in run.findings] == [("no-gradient", 25)]


def test_a_tower_that_never_runs_though_it_has_its_input():
    class Forgetful(Towers):
        def forward(self, input_ids, labels, pixel_values=None):
            return super().forward(input_ids, labels)

    contract = Contract(modality_fields=["pixel_values"], modality_parameter_patterns=["vision.*"])
    (finding,) = watch(Forgetful(), None, others=[ContractHook(contract)])[0].findings
    assert (finding.code, finding.severity, finding.step) == ("no-gradient", "error", 0)
    assert codes(watch(Forgetful(), ["vision.*"])[0]) == ["no-gradient"]


def test_a_tied_weight_has_all_its_names():
    model = Towers()
    model.head.weight = model.text.weight
    assert watch(model, ["head.weight"])[1]["head.weight"].passed


def test_main_grad_comes_before_grad():
    model = Towers(torch.Tensor.detach)
    for parameter in model.vision.parameters():
        parameter.main_grad = torch.full_like(parameter, 2.0)
    assert watch(model, ["vision.0.bias"])[1]["vision.0.bias"].norm == pytest.approx(2 * 8**0.5)


def test_a_factor_that_starts_at_zero_is_no_fault():
    model = Towers(nn.Linear(8, 8))
    nn.init.zeros_(model.cut.weight)
    assert codes(watch(model, ["vision.*"])[0]) == []


def test_a_nan_loss_with_finite_gradients():
    model = Towers()
    with hyperhooks.attach(model, hooks=[GradientHook()]) as run:
        train(model, sgd(model), 2, lambda model: model(torch.randint(10, (4, 3)), torch.full((4,), -100)))
    assert codes(run) == ["nonfinite-loss"]


@pytest.mark.parametrize("remedy", ["skip", "clean"])
def test_a_loop_that_deals_with_a_bad_batch_itself_gets_no_alarm(remedy):
    model = mlp()
    optimizer = sgd(model)
    with hyperhooks.attach(model, optimizer, [GradientHook()]) as run:
        for step in range(4):
            optimizer.zero_grad()
            loss = loss_of(model)
            loss.backward(torch.tensor(float("nan") if step == 1 else 1.0))
            if not nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite() and remedy == "skip":
                continue
            for parameter in model.parameters():
                parameter.grad.nan_to_num_()
            optimizer.step()
    assert [(finding.code, finding.severity) for finding in run.findings] == [("nonfinite-gradient", "info")]


def test_strict_stops_before_the_update():
    model = mlp()
    optimizer = sgd(model)
    poison(model[0].bias)
    with (
        pytest.raises(TrainingFault) as stop,
        hyperhooks.attach(model, optimizer, [GradientHook()], strict=True) as run,
    ):
        train(model, optimizer)
    assert stop.value.finding.owner_fqn == "0.bias"
    assert model[0].bias.isfinite().all()
    assert hyperhooks.load(run.path).findings == [stop.value.finding]


def test_a_single_backward_with_no_update_is_judged():
    model, hook = Towers(torch.Tensor.detach), GradientHook(["vision.*", "text.*"])
    optimizer = sgd(model)
    with hyperhooks.attach(model, optimizer, [hook]) as run:
        model(**batch()).backward()
    assert (codes(run), hook.verdicts["text.*"].passed) == (["no-gradient"], True)


def test_a_script_that_stops_at_a_nan_is_told_where_it_is():
    model = mlp()
    optimizer = sgd(model)
    with (
        pytest.raises(RuntimeError, match="non-finite"),
        hyperhooks.attach(model, optimizer, [GradientHook()]) as run,
    ):
        train(model, optimizer)
        poison(model[0].bias)
        loss_of(model).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
    assert [(finding.severity, finding.step, finding.owner_fqn) for finding in run.findings] == [
        ("error", 3, "0.bias")
    ]
