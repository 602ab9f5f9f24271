import copy

import pytest
import torch
from checkpointing import adam, alarms, assert_named, fit, net, status, watch
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

CODE = "ema-stalled"


def lerp(slow, fast, decay):
    slow.lerp_(fast.to(slow.dtype), 1 - decay)


def through_data(slow, fast, decay):
    slow.data.mul_(decay).add_(fast.data, alpha=1 - decay)


def rounded_once(slow, fast, decay):
    slow.data.copy_(decay * slow.float() + (1 - decay) * fast)


def stochastic(slow, fast, decay):
    bits = slow.float().lerp(fast, 1 - decay).view(torch.int32)
    slow.copy_(((bits + torch.randint_like(bits, 2**16)) & -(2**16)).view(torch.float32))


class Tracker:
    def __init__(self, model, dtype):
        self.shadow = {name: p.detach().to(dtype, copy=True) for name, p in model.named_parameters()}


def averaging(update, dtype, decay, every=1, steps=30, lr=2e-3):
    def script(_):
        model = net()
        helpers = [Tracker(model, dtype)]
        clock = iter(range(1, steps + 1))

        @torch.no_grad()
        def after():
            for name, fast in model.named_parameters() if next(clock) % every == 0 else ():
                update(helpers[0].shadow[name], fast, decay)

        fit(model, adam(model, lr=lr), steps, after)

    return script


@pytest.mark.parametrize("update", [lerp, through_data, rounded_once])
@pytest.mark.parametrize(
    ("dtype", "decay", "every"),
    [
        (torch.bfloat16, 0.999, 1),
        (torch.bfloat16, 0.995, 4),
        (torch.float16, 0.9999, 1),
        (torch.float16, 0.999, 1),
    ],
)
def test_a_stalled_average_is_named(update, dtype, decay, every, tmp_path):
    assert_named(watch(averaging(update, dtype, decay, every), tmp_path), CODE, "helpers.0.shadow")


@pytest.mark.parametrize(
    "choices",
    [
        (lerp, torch.float32, 0.9999),
        (lerp, torch.bfloat16, 0.9),
        (through_data, torch.bfloat16, 0.9),
        (lerp, torch.float16, 0.99),
        (through_data, torch.float16, 0.99),
        (lerp, torch.bfloat16, 0.5, 10),
        (lerp, torch.bfloat16, 0.0, 25),
        (lerp, torch.bfloat16, 0.999, 100),
        (stochastic, torch.bfloat16, 0.999),
        (lerp, torch.bfloat16, 0.9, 1, 30, 1e-5),
    ],
)
def test_an_average_that_follows_or_has_not_begun_is_no_fault(choices, tmp_path):
    assert alarms(watch(averaging(*choices), tmp_path)) == []


def test_torchs_own_average_beside_a_frozen_reference(tmp_path):
    def script(_):
        model = net()
        reference = copy.deepcopy(model).bfloat16()
        smooth = AveragedModel(copy.deepcopy(reference), multi_avg_fn=get_ema_multi_avg_fn(0.999))
        fit(model, steps=24, after=lambda: smooth.update_parameters(copy.deepcopy(model).bfloat16()))
        return reference

    run = watch(script, tmp_path)
    graded = {finding.owner_fqn: finding.severity for finding in run.findings if finding.code == CODE}
    assert graded == {"smooth": "warning", "reference": "info"}


@pytest.mark.parametrize("name", ["ema", "schema", "slow"])
@pytest.mark.parametrize(("decay", "severity"), [(0.999, "warning"), (None, "info")])
def test_what_happens_to_a_copy_decides_and_not_its_name(name, decay, severity, tmp_path):
    def script(_):
        model = net()
        copies = {name: [p.detach().bfloat16() for p in model.parameters()]}

        def after():
            if decay:
                pairs = zip(copies[name], model.parameters(), strict=True)
                copies[name] = [
                    (decay * slow + (1 - decay) * fast.detach()).bfloat16() for slow, fast in pairs
                ]

        fit(model, adam(model, lr=2e-3), 30, after)

    assert [f.severity for f in watch(script, tmp_path).findings if f.code == CODE] == [severity]


def test_a_rounded_copy_of_a_float32_average_is_no_fault(tmp_path):
    def script(_):
        model = net()
        exact, published = Tracker(model, torch.float32), Tracker(model, torch.bfloat16)

        @torch.no_grad()
        def after():
            for name, fast in model.named_parameters():
                published.shadow[name].copy_(exact.shadow[name].lerp_(fast, 1e-4))

        fit(model, steps=30, after=after)

    assert alarms(watch(script, tmp_path)) == []


def test_with_no_copy_the_check_is_skipped(tmp_path):
    assert status(watch(lambda _: fit(net()), tmp_path), CODE) == "skipped"
