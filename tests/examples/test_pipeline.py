import json

from scripts import run_script
from support import PROJECT, needs_torch_2_9

from hyperhooks.plan.pipeline import export, plan_pipeline

EXAMPLE = PROJECT / "examples" / "pipeline"


@needs_torch_2_9
def test_a_measured_plan_trains_on_two_processes_with_one_processs_gradients(tmp_path):
    small = {"folder": tmp_path, "WIDTH": 32, "PYTHONDONTWRITEBYTECODE": 1}
    profiled = run_script(EXAMPLE / "train.py", hyperhooks="profile", **small)
    assert profiled.status == 0 and "Training goes on" not in profiled.stderr, profiled.stderr
    shape = {"stages": 2, "micro_batches": 4}
    tightest = plan_pipeline(profiled.runs, memory_limit=1e-3, **shape).smallest_limit
    plans = {
        "tight.json": plan_pipeline(profiled.runs, memory_limit=tightest, **shape),
        "interleaved.json": plan_pipeline(profiled.runs, evaluate=[4, 0, 5, 3], **shape),
        "dualpipev.json": plan_pipeline(profiled.runs, schedule="dualpipev", evaluate=[3, 4, 4, 1], **shape),
    }
    for name, plan in plans.items():
        (tmp_path / name).write_text(export(plan, "torch").text)
    assert json.loads((tmp_path / "tight.json").read_text())["recompute"]

    trained = run_script(EXAMPLE / "train_pipelined.py", *plans, "--steps", 1, hyperhooks="0", **small)
    assert trained.status == 0, trained.stderr
    results = [json.loads(line) for line in trained.stdout.splitlines()]
    assert [result["split"] for result in results] == list(plans)
    assert max(result["gradient_error"] for result in results) < 1e-5
