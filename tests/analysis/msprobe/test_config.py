import json

import pytest

from hyperhooks.files import InputError
from hyperhooks.wiring.settings import load_settings


@pytest.fixture
def load(tmp_path):
    def load(**config):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return load_settings(tmp_path / "config.json")

    return load


@pytest.mark.parametrize(
    ("task", "level", "preset", "ours"),
    [
        ("statistics", "L0", "stats", "module"),
        ("tensor", "L1", "tensors", "operator"),
        ("structure", "MIX", "structure", "both"),
        ("tensor", "L2", "tensors", "kernel"),
        ("overflow_check", "L1", "nan", None),
    ],
)
def test_tasks_and_levels(task, level, preset, ours, load, capsys):
    unused = {"acc_check": {"white_list": []}, "async_dump": False, task: {"scope": [], "data_mode": ["all"]}}
    settings = load(task=task, level=level, step=[], rank=[], **unused)
    assert (settings.presets, settings.level, capsys.readouterr().err) == ([preset], ours, "")
    assert preset == "nan" or 12345 in settings.steps


def test_ranges_names_and_limits(load, tmp_path):
    words = ["Module.h.0.fc.Linear.forward.0", "mlp", "Functional.gelu.1.forward"]
    options = {"list": words, "data_mode": ["forward", "output"]}
    settings = load(dump_path=str(tmp_path / "out"), step=[0, "3", "5-8"], rank=["0-1"], statistics=options)
    assert (str(settings.steps), str(settings.ranks), settings.dir) == ("0,3,5-8", "0-1", tmp_path / "out")
    assert settings.names == ["h.0.fc", "*mlp*", "*/gelu*"]
    assert (settings.direction, settings.inputs, settings.outputs) == ("forward", False, True)
    assert load(task="overflow_check", overflow_check={"overflow_nums": -1}).overflow_nums == -1
    settings = load(task="tensor", tensor={"bench_path": "old", "diff_nums": 3, "summary_mode": "md5"})
    assert (settings.presets, str(settings.bench_path), settings.diff_nums, settings.exact) == (
        ["stats"],
        "old",
        3,
        True,
    )


def test_each_key_that_is_not_honoured_is_named(load, capsys):
    options = {"scope": ["a", "b"], "slice": [1], "tensor_list": ["x"], "lst": ["x"], "list": ["Linear"]}
    load(task="statistics", load={"path": "x"}, risk_level="CORE", dump_enable=True, statistics=options)
    told = capsys.readouterr().err
    assert all(f"`{key}`" in told for key in (*options, "load", "risk_level", "dump_enable"))
    assert "did you mean `list`" in told


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"task": "acc_check"}, "task: .*acc_check"),
        ({"task": "tensor", "level": "L3"}, "level: .*L3"),
        ({"task": "tensor", "tensor": [1]}, "tensor: expected keys"),
        ({"task": "tensor", "step": ["8-5"]}, "8-5"),
        ({"task": "tensor", "tensor": {"data_mode": ["foward"]}}, "forward"),
    ],
)
def test_what_cannot_work_stops_the_start(config, cause, load):
    with pytest.raises(InputError, match=f"config.json: .*{cause}"):
        load(**config)
