import pytest
import torch
from learning import Net, adam, assert_found, assert_quiet, audit, notes, train
from torch.optim.lr_scheduler import LambdaLR

STUCK = "lr-stuck-at-zero"


def scheduled(factors, steps=14, rates=(1e-2, 1e-2)):
    model = Net()
    parts = (model.encoder, model.head)
    optimizer = adam([{"params": part.parameters(), "lr": lr} for part, lr in zip(parts, rates, strict=True)])
    schedule = LambdaLR(optimizer, factors)
    return train(model, optimizer, steps, after=lambda step: schedule.step())


@pytest.mark.parametrize(
    ("arguments", "culprit"),
    [
        ((lambda step: step // 100,), "Step the scheduler"),
        ((lambda step: 1, 14, (0.0, 0.0)), "a rate above zero"),
        ((lambda step: 1, 14, (torch.tensor(0.0), torch.tensor(0.0))), "Net"),
        ((lambda step: max(0, 1 - step / 5), 12), "run out"),
        ((lambda step: max(0, 1 - step / 50), 70), "run out"),
        (([lambda step: 1, lambda step: 0],), "head"),
    ],
)
def test_a_rate_of_zero_is_named(arguments, culprit):
    assert_found(audit(scheduled, *arguments), STUCK, culprit)


@pytest.mark.parametrize(
    "arguments",
    [
        (lambda step: step / 1000,),
        (lambda step: max(0, step - 7),),
        (lambda step: step % 2,),
        (lambda step: max(0, 1 - step / 13),),
        ([lambda step: step > 20, lambda step: 1], 24),
        ([lambda step: step < 3, lambda step: 1],),
    ],
)
def test_a_schedule_may_pass_through_zero(arguments):
    assert_quiet(audit(scheduled, *arguments))


def test_a_group_that_is_given_no_rate_is_a_note():
    run = audit(scheduled, lambda step: 1, 14, (0.0, 1e-2))
    assert_quiet(run)
    assert notes(run) == [STUCK]


def test_an_optimizer_may_ignore_its_rate():
    class OwnRate(torch.optim.SGD):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.data -= 0.1 * parameter.grad

    assert_quiet(audit(lambda: train(model := Net(), OwnRate(model.parameters(), lr=0.0))))
