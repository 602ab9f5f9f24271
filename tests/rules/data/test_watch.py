"""Gathering the evidence leaves no trace, and ends."""

import weakref

import torch
from data_runs import Decoder, compiled, expect, status_of, text, token_loss, train


class Stateful(Decoder):
    calls = 0

    def forward(self, tokens, targets):
        self.calls += 1
        scores = super().forward(tokens)
        return token_loss(scores + self.calls * torch.rand_like(scores), targets)


def next_token(model, _):
    ids = text()
    return model(ids[:, :-1], ids[:, 1:])


def test_a_suspicion_about_a_compiled_model_changes_nothing():
    weights = []
    for watched in (True, False):
        torch.manual_seed(0)
        model = Stateful()
        model.calls = torch.zeros(())
        fast, optimizer = compiled(model), torch.optim.SGD(model.parameters(), lr=0.01)
        if watched:
            assert status_of(train(fast, next_token), "label-shift").status == "passed"
        for step in () if watched else range(5):
            optimizer.zero_grad()
            next_token(fast, step).backward()
            optimizer.step()
        weights.append(model.head.weight)
    assert torch.equal(*weights)


def test_no_batch_is_kept_and_each_can_still_be_resized():
    kept, modes = [], []

    def loss_of(model, _):
        assert not any(reference() is not None for reference in kept[:-2])
        ids = text()
        loss = token_loss(model(ids)[:, :-1], ids[:, 1:])
        assert ids.untyped_storage().resizable()
        kept.append(weakref.ref(ids))
        return loss

    model = Decoder()
    model.head.register_forward_hook(lambda *_: modes.append(torch._C._len_torch_function_stack()))
    expect(train(model, loss_of, range(10)))
    assert modes[0] > modes[-1]


def test_the_checks_wake_after_a_validation():
    def loss_of(model, step):
        if step == 11:
            with torch.no_grad():
                model.eval()(text())
            model.train()
        ids = text()
        scores = model(ids[:, :-1])
        return token_loss(scores.softmax(-1) if step > 10 else scores, ids[:, 1:])

    expect(train(Decoder(), loss_of, range(15)), "softmax-before-cross-entropy")
