"""A private name that torch drops costs only the checks that need it, and they say so."""

import importlib
import json
import pkgutil
from pathlib import Path

import pytest
from scripts import run_ranks, run_script

from hyperhooks import _torch
from hyperhooks._torch.lookup import DECLARED

for part in pkgutil.iter_modules(_torch.__path__):
    importlib.import_module(f"{_torch.__name__}.{part.name}")

SCENES = Path(__file__).with_name("scenes.py")
NAMES = sorted(set(DECLARED))
# One for each kind of loss: a probe, a lens, the graph, and a fallback.
ALWAYS_RUN = ("_engine_run_backward", "_pop_torch_function_stack", "_sequence_nr", "._version", "_parameters")
NEEDED_TO_COMPILE = ("_FrameAction", "_FrameExecStrategy", "set_code_exec_strategy")


def needs_ranks(name):
    return ".distributed" in name or ".parallel." in name


def play(name, on_ranks, folder):
    if on_ranks:
        outcome = run_ranks(2, SCENES, name, forked=True, folder=folder, hyperhooks="")
    else:
        outcome = run_script(SCENES, name, folder=folder, hyperhooks="")
    assert "Training goes on" not in outcome.stderr, outcome.stderr
    return json.loads(outcome.final)


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    played = {}

    def usual(name, on_ranks):
        if (name, on_ranks) not in played:
            played[name, on_ranks] = play(name, on_ranks, tmp_path_factory.mktemp("usual"))
        return played[name, on_ranks]

    return usual


@pytest.mark.parametrize("on_ranks", [False, True])
def test_this_torch_has_all_that_the_checks_need(usual, on_ranks):
    scenes = usual("nothing", on_ranks)
    reasons = {reason for scene in scenes.values() for _, reason in scene["checks"].values()}
    assert [reason for reason in reasons if "hyperhooks uses" in reason] == []
    faults = {
        "detach": ["no-gradient"],
        "softmax": ["softmax-before-cross-entropy"],
        "no zero_grad": ["missing-zero-grad"],
        **{scene: ["nan-in-forward"] for scene in ("fatal", "traced", "survived")},
        "bypassed": ["replicas-drift"],
    }
    for name, scene in scenes.items():
        assert (name, scene["alarms"]) == (name, faults.get(name, []))
        assert scene["weights"] == usual("bare", on_ranks)[name]["weights"]


@pytest.mark.parametrize(
    "name",
    [name if name.endswith(ALWAYS_RUN) else pytest.param(name, marks=pytest.mark.slow) for name in NAMES],
)
def test_without_one_name(name, usual, tmp_path):
    on_ranks = needs_ranks(name)
    for title, scene in play(name, on_ranks, tmp_path).items():
        whole = usual("nothing", on_ranks)[title]
        assert scene["weights"] == whole["weights"], title
        assert bool(scene["alarms"]) <= bool(whole["alarms"]), (title, scene["alarms"])
        # A hook that is lost before it has declared its check is listed under its own name.
        undeclared = [
            "skipped",
            "".join(why for _, why in scene["checks"].values() if "hyperhooks uses" in why),
        ]
        now = {check: scene["checks"].get(check, undeclared) for check in whole["checks"]}
        changed = {
            check: now[check] for check, (status, _) in whole["checks"].items() if now[check][0] != status
        }
        # Once a cause is out of sight, its symptom may fail another check.
        lost = {check: reason for check, (status, reason) in changed.items() if status == "skipped"}
        assert all(reason for status, reason in now.values() if status == "skipped"), title
        missed = [
            check
            for check, (status, _) in changed.items()
            if whole["checks"][check][0] == "failed" and status == "passed"
        ]
        assert missed == [], title
        if not (title == "compiled" and name.endswith(NEEDED_TO_COMPILE)):
            decided = [check for check, (status, _) in scene["checks"].items() if status != "skipped"]
            assert {"finite-loss", "finite-gradients"} <= set(decided), (title, lost)
