import pytest
import torch
from checkpointing import adam, fit, net, watch
from torch import nn

import hyperhooks


def rows_of(script, folder, **config):
    table = hyperhooks.load(watch(script, folder, presets="state", **config)).stats()
    return {(row["step"], row["kind"], row["name"], row["slot"]): row for row in table.to_pylist()}


def test_buffers_moments_and_updates_are_recorded_on_the_chosen_steps(tmp_path):
    model = net(norm=nn.BatchNorm1d(16))
    optimizer, weight, seen = adam(model), model.backbone[0].weight, []

    def note():
        tensors = weight, optimizer.state[weight]["exp_avg"], model.norm.running_mean
        seen.append([tensor.detach().clone() for tensor in tensors])

    rows = rows_of(lambda _: fit(model, optimizer, 3, note), tmp_path, steps="1")
    expected = {
        ("update", "backbone.0.weight", ""): seen[1][0] - seen[0][0],
        ("optimizer_state", "backbone.0.weight", "exp_avg"): seen[1][1],
        ("buffer", "norm.running_mean", ""): seen[0][2],
    }
    for key, tensor in expected.items():
        assert rows[(1, *key)]["checksum"] == hyperhooks.tensor_stats(tensor).checksum
    assert {key[0] for key in rows if key[1] == "update"} == {1}


@pytest.mark.parametrize("linked", [True, False])
def test_master_weights_go_by_their_parameters_name(linked, tmp_path):
    model = net().bfloat16()
    masters = {param: param.detach().float().requires_grad_() for param in model.parameters()}
    for param, master in masters.items() if linked else ():
        param.main_param = master
    optimizer = torch.optim.SGD(masters.values(), lr=0.1)

    def script(_):
        model(torch.randn(4, 8).bfloat16()).sum().backward()
        for param, master in masters.items():
            master.grad = param.grad.float()
        optimizer.step()

    rows = rows_of(script, tmp_path)
    assert rows[0, "main_param", "head.bias", ""]["dtype"] == "float32"
    assert rows[0, "update", "head.bias", ""]["mean"] == pytest.approx(-0.4)


def test_an_update_made_by_hand_is_recorded(tmp_path):
    model = net()

    def script(_):
        for _ in range(2):
            model.zero_grad()
            model(torch.randn(4, 8)).sum().backward()
            for param in model.parameters():
                param.data -= 0.1 * param.grad

    assert rows_of(script, tmp_path)[0, "update", "head.bias", ""]["mean"] == pytest.approx(-0.4)
