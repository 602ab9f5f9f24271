import json
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from checkpointing import Scripts, adam, alarms, assert_named, fit, net, status, watch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.optim.lr_scheduler import CosineAnnealingLR, ExponentialLR, LambdaLR
from torch.utils.data import DataLoader

import hyperhooks

CODE = "resume-mismatch"
faulty, healthy = Scripts(), Scripts()
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled", "ignore::UserWarning")


def cosine(optimizer):
    return CosineAnnealingLR(optimizer, 20)


def save(folder, optimizer=adam, schedule=cosine, steps=5):
    model = net()
    optimizer = optimizer(model)
    scheduler = schedule(optimizer)
    fit(model, optimizer, steps, scheduler.step)
    parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    torch.save(
        {name: part.state_dict() for name, part in parts.items()} | {"step": steps}, folder / "last.pt"
    )


def resume(folder, parts="model optimizer scheduler", optimizer=adam, schedule=cosine):
    state, model = torch.load(folder / "last.pt"), net(1)
    optimizer = optimizer(model)
    made = {"model": model, "optimizer": optimizer, "scheduler": schedule(optimizer)}
    for part in parts.split():
        made[part].load_state_dict(state[part])
    return made.values()


def go_on(model, optimizer, scheduler):
    fit(model, optimizer, 3, scheduler.step)


@faulty("backbone")
def moments_left_out(folder):
    go_on(*resume(folder, "model scheduler"))


@faulty("schedule")
def schedule_left_out(folder):
    go_on(*resume(folder, "model optimizer"))


@faulty("never steps")
def optimizer_built_again(folder):
    model, *_ = resume(folder, "model optimizer")
    fit(model, adam(model, lr=1e-3))


@faulty("weights of")
def weights_left_out(folder):
    go_on(*resume(folder, "optimizer scheduler"))


@faulty("backbone.3.weight has the moments of")
def parameters_in_another_order(folder):
    def reordered(model):
        own = list(model.parameters())
        own[3], own[4] = own[4], own[3]
        return torch.optim.Adam(own, lr=1e-2)

    go_on(*resume(folder, optimizer=reordered))


@healthy
def everything(folder):
    go_on(*resume(folder))


@healthy
def new_phase_with_a_fresh_optimizer(folder):
    go_on(*resume(folder, "model"))


@healthy
def cooldown_on_the_old_moments(folder):
    go_on(*resume(folder, "model optimizer", schedule=lambda o: LambdaLR(o, lambda step: 1 - step / 4)))


@healthy
def another_kind_of_optimizer_from_here_on(folder):
    model, *_ = resume(folder)
    fit(model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9))


@healthy
def schedule_stepped_forward(folder):
    model, optimizer, scheduler = resume(folder, "model optimizer")
    for _ in range(5):
        scheduler.step()
    go_on(model, optimizer, scheduler)


@healthy
def schedule_told_the_step(folder):
    model, optimizer, scheduler = resume(folder, "model optimizer")
    steps = iter(range(6, 9))
    fit(model, optimizer, 3, lambda: scheduler.step(next(steps)))


@healthy
def lower_rate_on_purpose(folder):
    model, optimizer, scheduler = resume(folder)
    optimizer.param_groups[0]["lr"] = 1e-4
    go_on(model, optimizer, scheduler)


@healthy
def weights_shrunk_after_the_load(folder):
    model, optimizer, scheduler = resume(folder)
    model.head.weight.data.mul_(0.5)
    go_on(model, optimizer, scheduler)


def copy_by_hand(folder, change, rename=str):
    state = torch.load(folder / "last.pt")
    torch.save(
        {rename(key): change(value) for key, value in state.pop("model").items()}, folder / "weights.pt"
    )
    torch.save(state, folder / "last.pt")
    model, optimizer, scheduler = resume(folder, "optimizer scheduler")
    for weight, value in zip(model.parameters(), torch.load(folder / "weights.pt").values(), strict=True):
        weight.data.copy_(value)
    go_on(model, optimizer, scheduler)


@healthy
def cast_weights_copied_by_hand(folder):
    copy_by_hand(folder, torch.Tensor.bfloat16)


@healthy
def averaged_weights_copied_by_hand(folder):
    copy_by_hand(folder, lambda value: value * 0.99)


@healthy
def weights_under_other_keys_copied_by_hand(folder):
    copy_by_hand(folder, torch.Tensor.half, lambda key: key.replace("weight", "kernel"))


@healthy
def float8_weights_copied_by_hand(folder):
    copy_by_hand(folder, lambda value: value.to(torch.float8_e4m3fn))


@healthy
def new_head_in_a_group_of_its_own(folder):
    model, optimizer, _ = resume(folder)
    extra = nn.Linear(4, 2)
    optimizer.add_param_group({"params": extra.parameters()})
    fit(lambda x: extra(model(x)), optimizer)


def launches(folder, second, together, first=save):
    if together:
        return watch(lambda folder: (first(folder), second(folder)), folder)
    watch(first, folder)
    return watch(second, folder)


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize("script", faulty)
def test_what_did_not_come_back_is_named(script, together, tmp_path):
    assert_named(launches(tmp_path, script, together), CODE, faulty[script])


@pytest.mark.parametrize("together", [True, False])
@pytest.mark.parametrize("script", healthy)
def test_what_is_meant_passes(script, together, tmp_path):
    run = launches(tmp_path, script, together)
    assert (alarms(run), status(run, CODE)) == ([], "passed")


@pytest.mark.parametrize("script", [moments_left_out, schedule_left_out, optimizer_built_again])
def test_the_file_alone_shows_some_faults(script, tmp_path):
    save(tmp_path)
    assert_named(watch(script, tmp_path), CODE, faulty[script])


def test_with_no_record_of_the_save_the_check_is_skipped(tmp_path):
    save(tmp_path)
    run = watch(everything, tmp_path)
    assert (alarms(run), status(run, CODE)) == ([], "skipped")


def test_a_schedule_is_known_again_under_another_name(tmp_path):
    def decay(step):
        """As the first launch has it."""
        return 1 - step / 20

    def second(folder):
        go_on(*resume(folder, "model optimizer", schedule=lambda o: LambdaLR(o, lambda n: 1 - n / 20)))

    run = launches(tmp_path, second, False, lambda f: save(f, schedule=lambda o: LambdaLR(o, decay)))
    assert_named(run, CODE, "schedule")


@pytest.mark.parametrize("start", [0, 5])
def test_a_schedule_that_is_an_object_may_be_told_where_to_start(start, tmp_path):
    class Decay:
        def __init__(self, start):
            self.start = start

        def __call__(self, step):
            return 1 - (self.start + step) / 20

    def second(folder):
        go_on(*resume(folder, "model optimizer", schedule=lambda o: LambdaLR(o, Decay(start))))

    run = launches(tmp_path, second, False, lambda f: save(f, schedule=lambda o: LambdaLR(o, Decay(0))))
    assert [finding.code for finding in alarms(run)] == [CODE] * (start == 0)


def test_a_schedule_with_no_memory_needs_no_state(tmp_path):
    def decay(optimizer):
        return ExponentialLR(optimizer, 0.9)

    watch(lambda folder: save(folder, schedule=decay), tmp_path)
    assert (
        alarms(watch(lambda folder: go_on(*resume(folder, "model optimizer", schedule=decay)), tmp_path))
        == []
    )


class Nested(torch.optim.Optimizer):
    """Its own state_dict knows nothing of the optimizer inside."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 1e-2})
        self.inner = adam(model)

    def step(self):
        self.inner.step()


def test_an_optimizer_inside_another_is_checked(tmp_path):
    run = launches(tmp_path, lambda f: go_on(*resume(f, optimizer=Nested)), False, lambda f: save(f, Nested))
    assert_named(run, CODE, "start from zero")


@pytest.mark.parametrize(
    ("loads", "culprit"), [({0: 0}, "start from zero"), ({0: 1, 1: 0}, "has the moments of")]
)
def test_two_optimizers_each_need_their_own_state(loads, culprit, tmp_path):
    def loop(folder, loads):
        models = [net(0), net(1)]
        optimizers = list(map(adam, models))
        if loads:
            weights, moments = torch.load(folder / "last.pt")
            for model, state in zip(models, weights, strict=True):
                model.load_state_dict(state)
            for taker, giver in loads.items():
                optimizers[taker].load_state_dict(moments[giver])
        for model, optimizer in [*zip(models, optimizers, strict=True)] * 2:
            fit(model, optimizer, 1)
        torch.save(
            [[part.state_dict() for part in parts] for parts in (models, optimizers)], folder / "last.pt"
        )

    assert_named(launches(tmp_path, lambda f: loop(f, loads), False, lambda f: loop(f, {})), CODE, culprit)


def test_a_resume_before_attach_is_checked(tmp_path):
    watch(save, tmp_path)
    model, optimizer, scheduler = resume(tmp_path, "model optimizer")
    with hyperhooks.attach(model, optimizer, dir=tmp_path / "runs") as run:
        go_on(model, optimizer, scheduler)
    assert_named(run, CODE, "schedule")


def test_a_scheduler_from_before_attach_that_is_out_of_sight_costs_a_skip(tmp_path):
    watch(save, tmp_path)
    model, optimizer, scheduler = resume(tmp_path, "model optimizer")
    hidden = (own.step() for own in [scheduler] * 3)
    del scheduler
    with hyperhooks.attach(model, optimizer, dir=tmp_path / "runs") as run:
        fit(model, optimizer, 3, hidden.__next__)
    assert (alarms(run), status(run, CODE)) == ([], "skipped")


@pytest.mark.parametrize("prepared", [True, False])
def test_a_distributed_checkpoint_loads_no_moments_into_an_empty_optimizer(prepared, tmp_path):
    def first(folder):
        model = net()
        optimizer = fit(model)
        dcp.save(dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder / "a")

    def second(folder):
        model = net(1)
        optimizer = adam(model)
        own = get_state_dict(model, optimizer) if prepared else (model.state_dict(), optimizer.state_dict())
        state = dict(zip("mo", own, strict=True))
        dcp.load(state, checkpoint_id=folder / "a")
        if prepared:
            set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
        fit(model, optimizer)

    run = launches(tmp_path, second, False, first)
    assert [finding.code for finding in alarms(run)] == [CODE] * (not prepared)
    assert hyperhooks.load(run).note("setup")["first_step"] == 3


@pytest.mark.parametrize(
    ("saved_at", "shuffle", "lost"), [(3, True, True), (3, False, True), (6, True, False)]
)
def test_a_pass_that_starts_again_is_a_fault_unless_it_had_ended(saved_at, shuffle, lost, tmp_path):
    def loop(folder, resumes):
        model = net()
        optimizer, loader = adam(model), DataLoader(torch.randn(24, 8), 4, shuffle=shuffle)
        if resumes:
            state = torch.load(folder / "last.pt")
            model.load_state_dict(state[0])
            optimizer.load_state_dict(state[1])
            torch.manual_seed(5)
        for _, x in zip(range(saved_at), loader, strict=False):
            fit(lambda _, x=x: model(x), optimizer, 1)
        torch.save([model.state_dict(), optimizer.state_dict()], folder / "last.pt")

    run = launches(tmp_path, lambda folder: loop(folder, True), False, lambda folder: loop(folder, False))
    assert [finding.facts["data"] for finding in alarms(run)] == ["lost"] * lost


def first_step(run):
    return hyperhooks.load(run).note("setup")["first_step"]


@pytest.mark.parametrize("recorded", [True, False])
def test_sgd_goes_on_from_its_step(recorded, tmp_path):
    def sgd(model):
        return torch.optim.SGD(model.parameters(), lr=0.1)

    def first(folder):
        save(folder, sgd, steps=7)

    watch(first, tmp_path) if recorded else first(tmp_path)
    assert first_step(watch(lambda folder: go_on(*resume(folder, optimizer=sgd)), tmp_path)) == 7
    assert (
        first_step(watch(lambda folder: go_on(*resume(folder, optimizer=sgd)), tmp_path, first_step=40)) == 40
    )


def test_fine_tuning_counts_from_zero(tmp_path):
    assert first_step(launches(tmp_path, new_phase_with_a_fresh_optimizer, False)) == 0


def test_skipped_steps_count(tmp_path):
    def first(folder):
        model, scaler = net(), torch.amp.GradScaler("cpu")
        optimizer = adam(model)
        for factor in (float("inf"), 1, float("inf"), 1):
            optimizer.zero_grad()
            scaler.scale(model(torch.randn(6, 8)).square().mean() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / "last.pt")

    def second(folder):
        model, optimizer, _ = resume(folder, "model optimizer", schedule=lambda _: None)
        fit(model, optimizer)

    assert first_step(launches(tmp_path, second, False, first)) == 4


@pytest.mark.parametrize("damage", ["{", "[]", '{"step": "x"}', json.dumps([{"note": "../x", "marks": 3}])])
@pytest.mark.parametrize("note", ["checkpoints", "checkpoint-0"])
def test_a_damaged_record_is_passed_over(note, damage, tmp_path):
    (watch(save, tmp_path).path / "rank-00000" / "notes" / f"{note}.json").write_text(damage)
    run = watch(everything, tmp_path)
    assert (alarms(run), status(run, CODE)) == ([], "skipped")


def test_nothing_is_written_into_or_beside_the_checkpoint(tmp_path):
    save(tmp_path)
    unwatched = (tmp_path / "last.pt").read_bytes()
    watch(save, tmp_path)
    shutil.rmtree(tmp_path / "runs")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"last.pt": unwatched}
