"""The real clients, offline, in each kind of loop. What they wrote is read back."""

import json
import struct
from pathlib import Path

import pytest
from scripts import run_script

SCRIPT = Path(__file__).with_name("tracked.py")
KEY = "hyperhooks/error/no-gradient"
STEPS = 12


def read_tensorboard(folder):
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    found = {}
    for file in sorted(folder.rglob("events.out.*")):
        for event in LegacyEventFileLoader(str(file)).Load():
            for value in event.summary.value:
                text = b"".join(value.tensor.string_val).decode()
                found.setdefault(value.tag, {})[event.step] = text or value.simple_value
    return found


def wandb_records(file):
    """The file is a LevelDB log: blocks of 32 KiB, in which each piece of a record has a 7-byte head."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, pieces = file.read_bytes(), 7, b""
    while place + 7 <= len(data):
        if -place % 32768 < 7:
            place += -place % 32768
        _, size, part = struct.unpack_from("<IHB", data, place)
        pieces += data[place + 7 : place + 7 + size]
        place += 7 + size
        if part in (1, 4):  # whole, or last
            yield Record.FromString(pieces)
            pieces = b""


def read_wandb(folder):
    (file,) = folder.glob("wandb/offline-run-*/*.wandb")
    records = list(wandb_records(file))

    def values(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    rows = [values(record.history.item) for record in records if record.HasField("history")]
    summary = values(item for record in records for item in record.summary.update)
    axes = {record.metric.name: record.metric.step_metric for record in records}
    return rows, summary, axes


def read_mlflow(folder, monkeypatch):
    from mlflow import MlflowClient

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    client = MlflowClient((folder / "mlruns").as_uri())
    (run,) = client.search_runs([experiment.experiment_id for experiment in client.search_experiments()])
    history = client.get_metric_history(run.info.run_id, "hyperhooks/loss")
    return run, {metric.step: metric.value for metric in history}


@pytest.mark.parametrize("loop", ["plain", "accelerate", "lightning", "transformers"])
def test_findings_and_series_reach_the_scripts_own_trackers(loop, tmp_path, monkeypatch):
    (tmp_path / "config.yaml").write_text("gradients: ['*vision.*']")
    outcome = run_script(SCRIPT, loop, folder=tmp_path, hyperhooks=tmp_path / "config.yaml")
    (alarm,) = outcome.alarms
    losses = {row["step"]: row["value"] for row in outcome.run.series().to_pylist() if row["name"] == "loss"}

    board = read_tensorboard(tmp_path / "board")
    assert {0, 10, 11} <= board["hyperhooks/loss"].keys() <= {0, 1, 2, 3, 10, 11}
    assert board["hyperhooks/loss"][10] == pytest.approx(losses[10])
    assert (board["hyperhooks/errors"][11], board["hyperhooks/warnings"][11]) == (1, 0)
    assert alarm.remediation in board[f"{KEY}/text_summary"][alarm.step]

    run, series = read_mlflow(tmp_path, monkeypatch)
    assert run.info.status == "FINISHED"
    assert run.data.tags[KEY] == str(alarm)
    assert series == {step: losses[step] for step in board["hyperhooks/loss"]}

    rows, summary, axes = read_wandb(tmp_path)
    assert summary[KEY] == str(alarm)
    assert axes["hyperhooks/loss"] == "hyperhooks/step"
    ours = [row for row in rows if "hyperhooks/loss" in row]
    assert ours and all(row["hyperhooks/loss"] == losses[row["hyperhooks/step"]] for row in ours)
    assert [row["_step"] for row in rows if row.keys() & {"loss", "train/loss"}] == list(range(STEPS))
