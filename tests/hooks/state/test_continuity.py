"""A load continues the run, and what is used after training has been trained."""

import copy

import pytest
import torch
from checkpointing import adam, fit, net, status, watch
from torch import nn

UNTRAINED = "untrained-weights-used"


def graded(run, code):
    return [finding.severity for finding in run.findings if finding.code == code]


@torch.no_grad()
def evaluate(*models):
    for model in models:
        model.eval()(torch.randn(6, 8))


def averaged(decay, use, steps=20):
    def script(folder):
        model = net()
        average = copy.deepcopy(model)

        @torch.no_grad()
        def after():
            for slow, fast in zip(average.parameters(), model.parameters(), strict=True):
                slow.lerp_(fast, 1 - decay)

        fit(model, steps=steps, after=after)
        use(model, average, folder / "last.pt")

    return script


def copy_back(model, average, path):
    model.load_state_dict(average.state_dict())
    torch.save(model.state_dict(), path)


USES = {
    "evaluated": (lambda model, average, path: evaluate(average), "warning"),
    "saved": (lambda model, average, path: torch.save(average.state_dict(), path), "warning"),
    "copied back": (copy_back, "warning"),
    "a baseline": (lambda model, average, path: evaluate(model, average), "info"),
    "an anchor": (lambda model, average, path: torch.save([model.state_dict(), average], path), "info"),
}


@pytest.mark.parametrize("name", USES)
def test_an_average_that_is_never_updated(name, tmp_path):
    use, severity = USES[name]
    run = watch(averaged(1.0, use), tmp_path)
    assert graded(run, UNTRAINED) == [severity]
    assert sum(finding.is_alarm for finding in run.findings) == (severity == "warning")
    assert graded(watch(averaged(0.9, use), tmp_path), UNTRAINED) == []


def test_an_average_that_is_far_too_slow_for_the_run(tmp_path):
    run = watch(averaged(0.9999, USES["evaluated"][0], steps=130), tmp_path)
    assert graded(run, UNTRAINED) == ["warning"]


def test_a_reference_that_runs_in_every_step_is_no_fault(tmp_path):
    def script(_):
        model = net()
        reference = copy.deepcopy(model)
        fit(model, steps=20, after=lambda: evaluate(reference))

    assert graded(watch(script, tmp_path), UNTRAINED) == []


@pytest.mark.parametrize(
    ("offset", "loads_optimizer", "severities"), [(0, True, []), (2, True, ["warning"]), (2, False, [])]
)
def test_the_loss_goes_on_after_a_resume(offset, loads_optimizer, severities, tmp_path):
    def script(folder):
        model = net()
        optimizer = fit(model, steps=30)
        torch.save([optimizer.state_dict(), model.state_dict()], folder / "save.pt")
        model = net(1)
        optimizer, (moments, weights) = adam(model), torch.load(folder / "save.pt")
        model.load_state_dict(weights)
        if loads_optimizer:
            optimizer.load_state_dict(moments)
        fit(lambda x: model(x) + offset, optimizer, steps=5)  # a state that no checkpoint holds

    run = watch(script, tmp_path)
    assert graded(run, "resume-mismatch") == severities
    assert any("The loss jumps" in finding.message for finding in run.findings) == bool(offset)


def test_keys_that_differ_in_two_places(tmp_path):
    def tower(wrap):
        return nn.ModuleDict({"blocks": nn.Sequential(wrap(nn.Linear(8, 8)), wrap(nn.Linear(8, 4)))})

    model = nn.ModuleDict({"base": tower(lambda layer: nn.ModuleDict({"default": layer}))})
    run = watch(lambda _: model.load_state_dict(tower(lambda layer: layer).state_dict(), False), tmp_path)
    assert graded(run, "checkpoint-not-loaded") == ["error"]


@pytest.mark.parametrize(
    ("prepare", "severities"),
    [
        (lambda model: [nn.init.normal_(p, std=0.1) for p in model.parameters()], ["warning"]),
        (lambda model: model.head.reset_parameters(), []),
        (lambda model: model.half().float(), []),
        (lambda model: model.load_state_dict(net(2).state_dict()), []),
    ],
    ids=["initialised again", "a new head", "a cast", "a second load"],
)
def test_loaded_weights_last_until_training(prepare, severities, tmp_path):
    def script(folder):
        torch.save(net().state_dict(), folder / "start.pt")
        model = net(1)
        model.load_state_dict(torch.load(folder / "start.pt"))
        prepare(model)
        fit(model)

    assert graded(watch(script, tmp_path), "loaded-weights-overwritten") == severities


def test_weights_that_cannot_be_compared_with_their_load_do_not_pass(tmp_path):
    def script(folder):
        torch.save(net().state_dict(), folder / "start.pt")
        model = net(1)
        model.load_state_dict(torch.load(folder / "start.pt"))
        model.head.weight.data = model.head.weight.data.T.contiguous().T
        fit(model)

    assert status(watch(script, tmp_path), "loaded-weights-overwritten") == "skipped"


@pytest.mark.parametrize("same_model", [True, False])
def test_a_resume_from_stale_weights_gives_one_alarm_that_says_so(same_model, tmp_path):
    def script(folder):
        model = net()
        stale = copy.deepcopy(model.state_dict())
        optimizer = fit(model, steps=30)
        torch.save([optimizer.state_dict(), stale], folder / "save.pt")
        if not same_model:
            model = net(1)
            optimizer = adam(model)
        moments, weights = torch.load(folder / "save.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
        fit(model, optimizer, steps=5)

    (alarm,) = [finding for finding in watch(script, tmp_path).findings if finding.is_alarm]
    assert alarm.code == "resume-mismatch" and "not those that training had at the save" in alarm.message


@pytest.mark.parametrize(("scores_first", "severities"), [(True, []), (False, ["warning"])])
def test_a_fold_may_score_its_best_weights_and_then_start_again(scores_first, severities, tmp_path):
    def script(folder):
        model = net()
        fit(model)
        torch.save(model.state_dict(), folder / "best.pt")
        model.load_state_dict(torch.load(folder / "best.pt"))
        evaluate(*[model] * scores_first)
        for tensor in model.parameters():
            nn.init.normal_(tensor, std=0.1)
        evaluate(model)
        fit(model.train())

    assert graded(watch(script, tmp_path), "loaded-weights-overwritten") == severities


@pytest.mark.parametrize("through_a_file", [True, False])
def test_a_search_for_the_rate_may_put_the_optimizer_back(through_a_file, tmp_path):
    def script(folder):
        model = net()
        optimizer = adam(model)
        start = copy.deepcopy([model.state_dict(), optimizer.state_dict()])
        torch.save(start, folder / "start.pt")
        rising = torch.optim.lr_scheduler.ExponentialLR(optimizer, 1.05)
        fit(model, optimizer, 5, rising.step)
        weights, state = torch.load(folder / "start.pt") if through_a_file else start
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        fit(model, optimizer)

    assert graded(watch(script, tmp_path), "resume-mismatch") == []


def test_a_model_with_the_same_seed_may_be_scored_before_its_own_training(tmp_path):
    def script(_):
        first = net()
        fit(first, steps=20)
        second = net()
        evaluate(second)
        fit(second.train())

    assert graded(watch(script, tmp_path), UNTRAINED) == []
