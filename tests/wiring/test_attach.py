import functools
import gc
import itertools
import re
import sys
import weakref

import pytest
import torch
from support import PROJECT, cli, cli_json
from toys import Log, Towers, batch, check, codes, mlp, rows, sgd, train

import hyperhooks
from hyperhooks import GradientHook, Hook, InputError, StatsHook


def test_only_the_given_model_is_watched():
    model, other = mlp(), Towers()
    with hyperhooks.attach(model, hooks=[StatsHook()]) as run:
        train(model, sgd(model))
    assert {row["root"] for row in rows(run)} == {"Sequential"}
    with hyperhooks.attach(model, hooks=[StatsHook()]) as run:
        other(**batch())
        train(model, sgd(model))
    assert ({row["root"] for row in rows(run)}, hyperhooks.load(run).steps) == ({"Sequential"}, 3)


def test_a_cell_that_is_run_again_starts_a_new_run():
    runs = []
    for _ in range(2):
        model = mlp()
        optimizer = sgd(model)
        runs.append(hyperhooks.attach(model, optimizer))
        train(model, optimizer)
    runs[-1].close()
    assert runs[0].path != runs[1].path
    assert [(hyperhooks.load(run.path).status, hyperhooks.load(run.path).steps) for run in runs] == [
        ("finished", 3)
    ] * 2


def test_nested_attachments_share_a_run_and_take_their_own_hooks_off():
    model, log = mlp(), Log("after_update", "run_end")
    optimizer = sgd(model)
    with hyperhooks.attach(model, optimizer) as outer:
        with hyperhooks.attach(model, optimizer, [log]) as inner:
            train(model, optimizer, 2)
        assert rows(inner)
        train(model, optimizer, 2)
    assert (inner.path, hyperhooks.load(outer.path).steps) == (outer.path, 4)
    assert [name for name, _, _ in log.entries] == ["after_update", "after_update", "run_end"]


class Holder:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def get(self):
        return self.optimizer


def behind_a_generator(optimizer):
    return (optimizer for _ in itertools.count()).__next__


PLACES = {
    "closure": lambda optimizer: lambda: optimizer,
    "method": lambda optimizer: Holder(optimizer).get,
    "table": lambda optimizer: functools.partial(lambda table: table[0][0], {0: [optimizer]}),
    "hidden": behind_a_generator,
}


def train_with_a_rare_optimizer(often, rarely, clears=False, parts=(0, 2)):
    model = mlp()
    first, second = often(sgd(model[parts[0]])), rarely(sgd(model[parts[1]]))
    with hyperhooks.attach(model) as run:
        for step in range(20):
            second().zero_grad() if clears else None
            model.zero_grad()
            model(torch.randn(8, 4)).square().mean().backward()
            first().step()
            if step == 18:
                second().step()
    return [finding.code for finding in run.findings if finding.is_alarm], check(
        run, "param-not-in-optimizer"
    )


@pytest.mark.parametrize("place", ["closure", "method", "table"])
def test_an_optimizer_that_was_not_given_is_found_before_its_late_step(place):
    alarms, coverage = train_with_a_rare_optimizer(PLACES[place], PLACES[place])
    assert (alarms, coverage.status) == ([], "passed")


@pytest.mark.parametrize(("often", "clears"), [("hidden", False), ("closure", True)])
def test_where_optimizers_are_out_of_sight_their_coverage_is_skipped(often, clears):
    alarms, coverage = train_with_a_rare_optimizer(PLACES[often], PLACES["hidden"], clears)
    assert (alarms, coverage.status) == ([], "skipped") and "Pass them all" in coverage.reason


def test_a_part_in_no_optimizer_is_named_though_none_was_given():
    alarms, _ = train_with_a_rare_optimizer(PLACES["method"], PLACES["method"], parts=(0, 0))
    assert alarms == ["param-not-in-optimizer"]


def test_zero_turns_explicit_code_off_too(monkeypatch, tmp_path):
    monkeypatch.setenv("HYPERHOOKS", "0")
    model, log = mlp(), Log("after_update")
    with hyperhooks.attach(model, hooks=[log]) as run:
        train(model, sgd(model))
    assert (log.entries, run.findings, run.path, list(tmp_path.iterdir())) == ([], [], None, [])


def test_a_hook_that_raises_warns_once_and_training_goes_on(capsys):
    class Broken(Hook):
        checks = ("broken",)

        def on_module_return(self, event, context):
            context.passed()
            raise KeyError("oops")

    model = mlp()
    with hyperhooks.attach(model, hooks=[Broken(), GradientHook()]) as run:
        train(model, sgd(model))
    told = capsys.readouterr().err
    assert told.count("hyperhooks: Broken failed") == told.count("Incomplete: Broken failed") == 1
    assert [check(run, name).status for name in ("broken", "finite-gradients")] == ["skipped", "passed"]
    assert hyperhooks.load(run.path).steps == 3


def test_if_the_runtime_fails_nothing_counts_as_passed(capsys):
    class Touchy(torch.nn.Parameter):
        armed = False

        @property
        def main_grad(self):
            if Touchy.armed:
                raise RuntimeError("do not look")

    model = mlp()
    model[0].bias = Touchy(torch.zeros(8))
    with hyperhooks.attach(model) as run:
        train(model, sgd(model), 1)
        Touchy.armed = True
        train(model, sgd(model))
    assert {item.status for item in hyperhooks.load(run.path).checks} == {"skipped"}
    assert "do not look" in capsys.readouterr().err


def test_the_docs_own_hook_works():
    example = re.search(
        r"## Your own hook\n\n```python\n(.*?)```", (PROJECT / "docs/hooks.md").read_text(), re.S
    )
    names = {}
    exec(example[1], names)
    model = mlp()
    with hyperhooks.attach(model, hooks=[names["LargeOutputs"]()]) as run:
        model[0](torch.full((1, 4), 1e6))
    assert [(finding.code, finding.owner_fqn) for finding in run.findings] == [("large-output", "0")]


@pytest.mark.parametrize(
    ("config", "advice"),
    [
        ("stat", "Did you mean 'stats'?"),
        ({"contarct": {}}, "Did you mean 'contract'?"),
        ({"contract": {"required_fields": []}}, "Did you mean 'required_forward_fields'?"),
        ({"steps": "5-2"}, "ends before it starts"),
        ({"findings": {"no-gradiant": "off"}}, None),
        ("missing.yaml", "missing.yaml: No such file"),
    ],
)
def test_bad_settings_stop_the_start(config, advice, capsys):
    if advice is None:
        hyperhooks.attach(mlp(), config=config).close()
        assert "Did you mean 'no-gradient'?" in capsys.readouterr().err
        return
    with pytest.raises(InputError, match=re.escape(advice)):
        hyperhooks.attach(mlp(), config=config)


def test_a_config_file_silences_and_regrades(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_bytes(
        b"\xef\xbb\xbfgradients: [vision.*, sound.*]\r\nfindings:\r\n"
        b"  - {code: no-gradient, names: [vision], severity: off}\r\n"
        b"  - {code: pattern-matches-nothing, severity: Warning}\r\n"
    )
    model = Towers(torch.Tensor.detach)
    with hyperhooks.attach(model, hooks=[], config=config, strict=True) as run:
        train(model, sgd(model), 2, lambda model: model(**batch()))
    assert [(finding.code, finding.severity) for finding in run.findings] == [
        ("pattern-matches-nothing", "warning")
    ]


def test_strict_can_stop_on_warnings_too():
    model = Towers(lambda seen: seen * 0)
    with (
        pytest.raises(hyperhooks.TrainingFault),
        hyperhooks.attach(model, hooks=[GradientHook("vision.*")], strict="warning"),
    ):
        train(model, sgd(model), 5, lambda model: model(**batch()))


def test_a_finding_prints_once_and_show_has_it(capsys):
    model = Towers(torch.Tensor.detach)
    with hyperhooks.attach(model, hooks=[GradientHook("vision.*")]) as run:
        train(model, sgd(model), 5, lambda model: model(**batch()))
    told = capsys.readouterr().err
    assert told.count("hyperhooks error [no-gradient] step 0, vision") == 1
    assert str(run.path.name) in told
    status, shown = cli_json("show", run.path.parent)
    assert (status, shown["steps"], [finding["code"] for finding in shown["findings"]]) == (1, 5, codes(run))


def test_every_code_is_explained():
    from hyperhooks.report.explanations import explanations

    sources = [path.read_text() for path in (PROJECT / "hyperhooks").rglob("*.py")]
    used = {code for source in sources for code in re.findall(r'\bCode\(\s*"([^"]+)"', source)}
    assert len(used) > 10
    assert used - explanations().keys() == set()
    assert explanations()["no-gradient"] in cli("explain", "no_gradient").stdout
    assert "Did you mean 'no-gradient'?" in cli_json("explain", "no-gradiant")[1]["error"]


def test_joining_a_run_never_makes_it_less_strict():
    model = Towers(lambda seen: seen * 0)
    with (
        pytest.raises(hyperhooks.TrainingFault),
        hyperhooks.attach(model, hooks=[GradientHook("vision.*")], strict="warning"),
        hyperhooks.attach(model, hooks=[], strict=True),
    ):
        train(model, sgd(model), 5, lambda model: model(**batch()))


def test_the_closed_runs_of_a_sweep_leave_memory():
    def trial():
        model = mlp()
        with hyperhooks.attach(model) as run:
            train(model, sgd(model))
        return weakref.ref(run.collector)

    # Dynamo may be imported in the first and keep its wrappers. The last one's writer may still be ending.
    _, second, _ = (trial() for _ in range(3))
    gc.collect()
    assert second() is None


def test_a_sampler_of_the_users_own_is_not_asked_for_its_length():
    class Sampler:
        asked = 0

        def __iter__(self):
            return iter(range(8))

        def __len__(self):
            Sampler.asked += 1
            return 8

    model = mlp()
    optimizer = sgd(model)
    with hyperhooks.attach(model, optimizer) as run:
        for inputs in torch.utils.data.DataLoader(torch.randn(8, 4), 2, sampler=Sampler()):
            train(model, optimizer, 1, lambda model, inputs=inputs: model(inputs).square().mean())
    assert (Sampler.asked, hyperhooks.load(run).steps) == (0, 4)


def test_a_callback_starts_anew_after_a_fit_that_raised(monkeypatch):
    from hyperhooks.integrations.callback import AttachingCallback

    monkeypatch.setattr(sys, "ps1", "In : ", raising=False)  # a script would exit with status 1
    callback, broken, sound = AttachingCallback(strict=True), mlp(), mlp()
    callback._begin(broken, None, None)
    with pytest.raises(hyperhooks.TrainingFault):
        train(broken, sgd(broken), 2, lambda model: model(torch.full((2, 4), torch.nan)).sum())
    callback._begin(sound, None, None)
    train(sound, sgd(sound))
    callback._end()
    assert callback.verdict == "clean"
