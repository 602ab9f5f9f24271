import pyarrow.parquet as pq
import pytest
import torch
from comparing import build, train

import hyperhooks
from hyperhooks.store import journal, writer


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return train(tmp_path_factory.mktemp("reference"), build("conv"))


def faulty(factor=1.01, start=1):
    model = build("conv")

    def before(step):
        if step == start:
            model.body[4].register_forward_hook(lambda _, __, output: output * factor)

    return {"model": model, "before": before}


def live(folder, reference, model=None, before=None, options=(), **config):
    config = {"bench_path": reference, **config}
    run = hyperhooks.load(
        train(folder, model or build("conv"), config=config, before=before, **dict(options))
    )
    table = run.stats(columns=["name", "values"]).to_pylist()
    check = next(check for check in run.checks if check.name == "differs-from-reference")
    return run, check.status, [(row["name"], row["values"]) for row in table if row["values"]]


@pytest.mark.parametrize("options", [{}, {"autocast": torch.bfloat16}])
def test_a_correct_run_passes_and_saves_nothing(options, reference, tmp_path):
    run, status, saved = live(tmp_path, reference, options=options)
    assert (status, saved, [finding for finding in run.findings if finding.is_alarm]) == ("passed", [], [])


@pytest.mark.parametrize(("limit", "names"), [(0, []), (1, ["body.4"]), (3, ["body.4", "body.5", "body"])])
def test_only_the_first_that_differ_are_saved(limit, names, reference, tmp_path):
    run, status, saved = live(tmp_path, reference, **faulty(), diff_nums=limit)
    [finding] = [finding for finding in run.findings if finding.is_alarm]
    assert (status, finding.code, finding.step, finding.owner_fqn) == (
        "failed",
        "differs-from-reference",
        1,
        "body.4",
    )
    assert [name for name, _ in saved] == names
    assert not limit or run.values(finding.facts["values"]).shape == (4, 32, 3)


def test_no_limit(reference, tmp_path):
    saved = [name for name, _ in live(tmp_path, reference, **faulty(), diff_nums=-1)[2]]
    assert {"body.4", "head", "head.weight"} <= set(saved) and saved.count("body.4") > 1


def test_exact_and_tolerances(reference, tmp_path):
    assert live(tmp_path, reference, **faulty(1 + 2e-7, 2))[1] == "passed"
    assert live(tmp_path, reference, **faulty(1 + 2e-7, 2), exact=True, diff_nums=1)[2][0][0] == "body.4"
    assert live(tmp_path, reference, **faulty(1.001, 2), tolerances={"body.4": 0.01})[1] == "passed"


def test_a_step_that_the_reference_has_lost_is_not_passed(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "BATCH_ROWS", 10)
    monkeypatch.setitem(journal._SEGMENT_BYTES, "stats", 1)
    reference = hyperhooks.load(train(tmp_path / "reference", build("conv")))
    monkeypatch.undo()
    for segment in reference.path.glob("*/stats-*.parquet"):
        if 1 in pq.read_table(segment)["step"].to_pylist():
            segment.write_bytes(segment.read_bytes()[:-1])
    run, status, _ = live(tmp_path, reference.path)
    assert status == "skipped" and not any(finding.is_alarm for finding in run.findings)
    assert any("of step 1 are damaged" in check.reason for check in run.checks if check.blind)


def test_other_batches_are_not_blamed_on_the_model(reference, tmp_path):
    run, _, _ = live(tmp_path, reference, options={"seed": 1}, diff_nums=-1)
    assert [finding.code for finding in run.findings if finding.is_alarm] == ["batch-differs-from-reference"]


def test_operators_and_a_harmless_extra_one(tmp_path):
    reference = train(tmp_path, build("conv"), config="ops")
    assert live(tmp_path, reference, **faulty(1.0, 0))[1] == "passed"
    model = build("conv")
    model.body[1].eps = 0.01
    assert live(tmp_path, reference, model, diff_nums=1)[2][0][0].startswith("body.1/")


def test_a_reference_without_these_steps_is_no_pass(reference, tmp_path):
    assert live(tmp_path, reference, first_step=50)[1] == "skipped"


def test_strict_stops_before_the_update(reference, tmp_path):
    with pytest.raises(hyperhooks.TrainingFault, match=r"body\.4"):
        live(tmp_path, reference, **faulty(), strict=True)


@pytest.mark.parametrize("name", ["absent", "."])
def test_a_path_that_is_no_run_stops_the_start(name, tmp_path):
    with pytest.raises(hyperhooks.InputError, match="bench_path"):
        hyperhooks.attach(build("conv"), config={"bench_path": tmp_path / name}, dir=tmp_path / "runs")
