"""Predicted against measured step time, for the plan and for the even split, on two processes.

    python benchmarks/pipeline_prediction.py

It profiles examples/pipeline/train.py, plans, and trains both splits in turns. It needs two idle cores.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hyperhooks.plan.pipeline import export, plan_pipeline
from hyperhooks.report.table import print_table

EXAMPLE = Path(__file__).resolve().parent.parent / "examples" / "pipeline"


def run(script: str, *arguments: object, **variables: str) -> str:
    command = [sys.executable, str(EXAMPLE / script), *map(str, arguments)]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **variables}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--micro-batches", type=int, default=8)
    parser.add_argument("--steps", type=int, default=5)
    arguments = parser.parse_args()
    config = {"pipeline_config": {"pipeline_num": 2, "micro_batch_num": arguments.micro_batches}}
    with tempfile.TemporaryDirectory() as folder:
        runs = f"{folder}/runs"
        # Both cores are busy in the pipeline, and share caches and memory. So they are while profiling.
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(lambda _: run("train.py", HYPERHOOKS="profile", HYPERHOOKS_DIR=runs), range(2)))
        best = plan_pipeline(runs, config, memory_limit=4000)
        plans = {"plan": best, "even": plan_pipeline(runs, config, evaluate=best.problem.even_sizes())}
        files = [Path(folder, f"{name}.json") for name in plans]
        for file, plan in zip(files, plans.values(), strict=True):
            file.write_text(export(plan, "torch").text)
        lines = run("train_pipelined.py", *files, "--steps", arguments.steps, HYPERHOOKS="0").splitlines()
    results = [json.loads(line) for line in lines]
    rows = [
        [
            name,
            " | ".join(str(chunk.size) for chunk in plan.chunks),
            f"{plan.step_time:,.0f}",
            f"{result['step_ms']:,.0f}",
            f"{plan.step_time / result['step_ms'] - 1:+.1%}",
            f"{result['gradient_error']:.1e}",
        ]
        for (name, plan), result in zip(plans.items(), results, strict=True)
    ]
    header = ["split", "layers", "predicted ms", "measured ms", "error", "gradient error"]
    print_table(header, rows, numeric=header[2:])
    saved = 1 - results[0]["step_ms"] / results[1]["step_ms"]
    print(f"Step time saved over the even split: predicted {best.gain_over_even:.1%}, measured {saved:.1%}.")


if __name__ == "__main__":
    main()
