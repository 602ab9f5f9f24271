"""`hyperhooks replay`, on real failures and on runs that were tampered with."""

import json

import pytest
import torch
from torch import nn

import hyperhooks
from hyperhooks.analysis.operator_call import NotRunnable, OperatorCall
from hyperhooks.cli import main
from hyperhooks.store.artifacts import RawTensor, encode


def failed_run(folder, fault, x=None, config="1"):
    torch.manual_seed(0)
    model = nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with hyperhooks.attach(model, optimizer, config=config, dir=folder) as attached:
        fault(model(torch.randn(3, 4) if x is None else x)).float().sum().backward()
        optimizer.step()
    return attached.path


def replayed(capsys, *arguments):
    capsys.readouterr()
    status = main(["replay", *map(str, arguments), "--json"])
    return status, json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("fault", "call", "verdict"),
    [
        (lambda x: (x.abs() + 300).half().square(), "aten.pow.Tensor_Scalar", "precision"),
        (lambda x: (x * 1e7).half(), "aten._to_copy.default", "precision"),
        (lambda x: (x.abs() + 300).half() @ torch.full((4, 4), 300).half(), "aten.mm.default", "precision"),
        (lambda x: (-x.abs()).log_(), "aten.log_.default", "mathematics"),
        (lambda x: (x * 0).sqrt(), "aten.div.Tensor", "mathematics"),
        (lambda x: x.masked_fill(x == x, -torch.inf).softmax(1), "aten._softmax.default", "mathematics"),
        (
            lambda x: nn.functional.nll_loss(x, torch.full((3,), -100)),
            "aten.nll_loss_forward.default",
            "mathematics",
        ),
        (lambda x: x.masked_fill(x > 0, torch.nan), "aten.masked_fill.Scalar", "inputs"),
    ],
)
def test_the_verdict(tmp_path, capsys, fault, call, verdict):
    status, result = replayed(capsys, failed_run(tmp_path, fault))
    assert (status, result["call"], result["verdict"]) == (0, call, verdict)
    assert result["as_run"][0]["nan"] + result["as_run"][0]["inf"] > 0
    assert result["float64"][0]["dtype"] == "float64"


def test_a_decomposed_operator_agrees_with_its_kernel():
    x = torch.randn(3, 4).softmax(1)
    arguments = {"grad_output": torch.randn(3, 4), "output": x, "dim": 1, "input_dtype": x.dtype}
    (result,) = OperatorCall("aten._softmax_backward_data.default", arguments).run()
    torch.testing.assert_close(result, torch._softmax_backward_data(*arguments.values()))


def test_the_terminal_shows_both_results(tmp_path, capsys):
    assert main(["replay", str(failed_run(tmp_path, lambda x: (x * 1e7).half()))]) == 0
    out = capsys.readouterr().out
    assert all(text in out for text in ("result as run", "result in float64", "Precision is at fault"))


def test_nothing_to_replay(tmp_path, capsys):
    status, result = replayed(capsys, failed_run(tmp_path, torch.tanh))
    assert status == 2 and "no failing operator" in result["error"]
    status, result = replayed(capsys, failed_run(tmp_path, torch.log), "--step", 7)
    assert status == 2 and "step 0 of rank 0" in result["error"]


def test_an_operator_over_the_cap_is_not_run(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("hyperhooks.hooks.nan.tracer.MOST_INPUT_BYTES", 1)
    status, result = replayed(capsys, failed_run(tmp_path, torch.log))
    assert (status, result["verdict"]) == (0, "not-run") and "256 MB" in result["explanation"]


def test_saved_values_give_the_verdict_that_was_noted(tmp_path, capsys):
    noted = replayed(capsys, failed_run(tmp_path, torch.log))[1]
    saved = replayed(capsys, failed_run(tmp_path, torch.log, config={"overflow_nums": 1}))[1]
    assert (noted["saved"], "input.self" in saved["saved"]) == ([], True)
    assert noted["verdict"] == saved["verdict"] == "mathematics"
    assert noted["inputs"]["self"]["min"] == saved["inputs"]["self"]["min"] < 0


def test_bad_data_needs_no_operator(tmp_path, capsys):
    path = failed_run(tmp_path, torch.square, x=torch.full((3, 4), torch.nan))
    assert replayed(capsys, path)[1]["verdict"] == "inputs"


@pytest.mark.parametrize("note", ["3", '[{"step": 0}]', '[{"step": 0, "event": {}, "trial": {"inputs": 1}}]'])
def test_a_damaged_note_is_bad_input(tmp_path, capsys, note):
    path = failed_run(tmp_path, torch.log)
    next(path.glob("*/notes/nan.json")).write_text(note)
    status, result = replayed(capsys, path)
    assert status == 2 and "damaged" in result["error"]


def tampered(folder, call):
    path = failed_run(folder, torch.log, config={"overflow_nums": 1})
    metadata = {"event": "{}", "call": call if isinstance(call, str) else json.dumps(call)}
    parts = encode({"x": RawTensor("float32", (1,), bytes(4))}, metadata)
    next(path.glob("*/artifacts/nan-0.safetensors")).write_bytes(b"".join(parts))
    next(path.glob("*/contents.jsonl")).write_bytes(b"")  # a stranger can mend the checksums too
    return path


@pytest.mark.parametrize(
    ("name", "arguments", "reason"),
    [
        ("aten.from_file.default", {"filename": "FILE", "shared": True, "size": 4}, "not among"),
        ("aten.save.default", {"item": {"tensor": "x"}, "filename": "FILE"}, "not among"),
        ("aten.__class__.default", {}, "not among"),
        ("os.system", {}, "not among"),
        ("aten.full.default", {"size": [10**6, 10**6], "fill_value": 1}, "elements"),
        ("aten.constant_pad_nd.default", {"self": {"tensor": "x"}, "pad": [0, 10**11]}, "elements"),
        ("aten.log.default", {"self": "FILE"}, "refuses"),
    ],
)
def test_only_pure_operators_of_bounded_size_run(tmp_path, capsys, name, arguments, reason):
    file = tmp_path / "touched"
    call = json.dumps({"name": name, "arguments": arguments}).replace("FILE", str(file))
    status, result = replayed(capsys, tampered(tmp_path, call))
    assert (status, result["verdict"]) == (0, "not-run") and reason in result["explanation"]
    assert not file.exists()


@pytest.mark.parametrize("value", [{"torch": "load"}, {"tensor": "absent"}, {"eval": "1"}, [[[]]], {}])
def test_a_damaged_call_is_bad_input(tmp_path, capsys, value):
    status, result = replayed(
        capsys, tampered(tmp_path, {"name": "aten.log.default", "arguments": {"self": value}})
    )
    assert status == 2 and "damaged" in result["error"]


def test_a_random_operator_is_not_run():
    with pytest.raises(NotRunnable):
        OperatorCall("aten.bernoulli.default", {"self": torch.ones(1)}).run()
