"""What is sent, and that no tracker holds up training."""

import random
import threading
from pathlib import Path

import pytest
import torch
import toys
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

import hyperhooks
from hyperhooks import Code, Hook, InputError, Severity
from hyperhooks.wiring import trackers

ODD = Code("odd <b>", Severity.WARNING)


class Reports(Hook):
    def __init__(self, step=None):
        self.step = step

    def on_step_end(self, event, context):
        if event.step == self.step:
            context.report(ODD.finding("# not a *heading*"))

    def on_run_end(self, event, context):
        if self.step is None:
            context.report(ODD.finding("At the very end."))


@pytest.fixture(autouse=True)
def _patience_for_a_busy_machine(monkeypatch):
    monkeypatch.setattr(trackers, "PATIENCE_SECONDS", 60)


def train(steps=3, hooks=(), **config):
    model = toys.mlp()
    optimizer = toys.sgd(model)
    with hyperhooks.attach(model, optimizer, hooks, config=config) as run:
        toys.train(model, optimizer, steps)
    return model, run


def board_folder():
    """Absolute, since a writer's thread may outlive the test's working directory."""
    return Path("board").absolute()


def board(folder="board"):
    return EventAccumulator(str(folder)).Reload()


def test_every_tenth_step_is_sent_with_the_last_and_those_of_findings(no_failure_of_ours):
    with SummaryWriter(board_folder()) as _writer:
        train(25, [Reports(13)])
    assert [(item.step, item.value) for item in board().Scalars("hyperhooks/warnings")] == [
        *[(0, 0), (10, 0)],
        *[(13, 1), (20, 1), (24, 1)],
    ]
    (text,) = board().Tensors("hyperhooks/warning/odd__b_/text_summary")
    assert all(line.startswith(b"    ") for line in text.tensor_proto.string_val[0].splitlines())


def test_a_finding_at_the_end_arrives_after_the_script_closed_its_writer(no_failure_of_ours):
    writer = SummaryWriter(board_folder())
    writer.close()
    train(hooks=[Reports()])
    assert board().Scalars("hyperhooks/warnings")[-1].value == 1
    assert board().Tensors("hyperhooks/warning/odd__b_/text_summary")


def test_training_is_the_same_and_no_random_number_is_drawn(no_failure_of_ours):
    bare = toys.mlp()
    toys.train(bare, toys.sgd(bare))
    state = random.getstate()
    with SummaryWriter(board_folder()) as _writer:
        model, _ = train(hooks=[Reports(1)])
    assert board().Scalars("hyperhooks/loss")
    assert all(map(torch.equal, model.parameters(), bare.parameters()))
    assert random.getstate() == state


@pytest.mark.parametrize("names", [[], ["mlflow"]])
def test_a_tracker_that_is_not_listed_gets_nothing(names):
    with SummaryWriter(board_folder()) as _writer:
        train(trackers=names)
    assert board().Tags()["scalars"] == []


def test_a_later_attach_can_turn_the_trackers_off():
    with SummaryWriter(board_folder()) as _writer, hyperhooks.attach():
        train(trackers=[])
    assert board().Tags()["scalars"] == []


def test_naming_tensorboard_writes_into_the_run(no_failure_of_ours):
    _, run = train(trackers="TensorBoard")
    assert board(run.path / "tensorboard").Scalars("hyperhooks/lr")[0].value == pytest.approx(0.1)
    assert hyperhooks.load(run.path).damaged == {}


def test_naming_a_service_starts_no_run(capsys):
    train(trackers=["wandb", "mlflow"])
    assert capsys.readouterr().err.count("hyperhooks starts none") == 2
    assert [path.name for path in Path().iterdir()] == ["hyperhooks_runs"]


def test_a_misspelt_tracker_is_refused():
    with pytest.raises(InputError, match="Did you mean 'wandb'"):
        train(trackers=["wanb"])


def test_only_rank_0_sends(monkeypatch):
    monkeypatch.setattr("hyperhooks.wiring.place.rank_and_world_size", lambda: (1, 2))
    with SummaryWriter(board_folder()) as _writer:
        train(hooks=[Reports(1)])
    assert board().Tags()["scalars"] == board().Tags()["tensors"] == []


def test_a_stalled_tracker_holds_up_neither_a_step_nor_the_end(capsys, monkeypatch):
    monkeypatch.setattr(trackers, "PATIENCE_SECONDS", 0.05)
    released, callers = threading.Event(), set()

    class Stalled(SummaryWriter):
        def add_text(self, *arguments):
            callers.add(threading.current_thread())
            released.wait(60)

    with Stalled(board_folder()) as _writer:
        _, run = train(30, [Reports(0)])
        released.set()
    assert threading.main_thread() not in callers
    assert hyperhooks.load(run.path).steps == 30
    assert capsys.readouterr().err.count("the tracker tensorboard did not answer") == 1


def test_a_failing_tracker_is_named_once(capsys):
    class Failing(SummaryWriter):
        def add_scalar(self, *arguments):
            raise ValueError("the quota is used up")

    with Failing(board_folder()) as _writer:
        _, run = train(30, [Reports(0)])
    assert hyperhooks.load(run.path).steps == 30
    assert capsys.readouterr().err.count("the tracker tensorboard failed (ValueError: the quota") == 1


def test_a_finding_is_sent_while_training_goes_on():
    sent = threading.Event()

    class Watched(SummaryWriter):
        def add_text(self, *arguments):
            sent.set()

    model = toys.mlp()
    optimizer = toys.sgd(model)
    with Watched(board_folder()) as _writer, hyperhooks.attach(model, optimizer, [Reports(0)]):
        toys.train(model, optimizer)
        assert sent.wait(60)


class Breaks(Hook):
    def on_run_end(self, event, context):
        raise KeyError("oops")


@pytest.mark.parametrize(
    ("hooks", "verdict"), [([], "clean"), ([Reports()], "faults"), ([Breaks()], "incomplete")]
)
def test_the_last_verdict_that_is_sent_is_the_runs(hooks, verdict):
    with SummaryWriter(board_folder()) as _writer:
        _, run = train(hooks=hooks)
    sent = EventAccumulator("board", {"tensors": 0}).Reload().Tensors("hyperhooks/verdict/text_summary")
    assert sent[-1].tensor_proto.string_val[0].decode().strip() == run.verdict == verdict
