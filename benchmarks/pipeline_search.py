"""The planner's command on every reference case, judged by the independent scorer, and on one large case.

    python benchmarks/pipeline_search.py [FOLDER]

FOLDER holds `reference_results.json`, its profiles and `evaluate_plan.py`. The exit status is 1 if a plan is
over its memory limit or slower than the best known one.
"""

from __future__ import annotations

import json
import runpy
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from hyperhooks.report.table import print_table

LARGE = {"stages": 64, "interleave": 4, "micro_batches": 128, "memory_limit": 80_000}
FLAGS = {
    "stages": "-s",
    "micro_batches": "-mb",
    "interleave": "-i",
    "memory_limit": "-mem",
    "constant_memory": "-mc",
    "less_memory": "-lm",
}


def plan(profile: Path, options: dict[str, Any], *more: str) -> tuple[dict[str, Any], str]:
    """The command's JSON, and the seconds that it took from start to end."""
    flags = [text for key, flag in FLAGS.items() if key in options for text in (flag, str(options[key]))]
    command = [sys.executable, "-m", "hyperhooks", "plan", "pipeline", str(profile), *flags, *more, "--json"]
    start = time.perf_counter()
    result = json.loads(subprocess.run(command, capture_output=True, text=True).stdout)
    return result, f"{time.perf_counter() - start:.1f}"


def as_grids(chunks: list[dict[str, Any]], stages: int) -> dict[str, Any]:
    grids: dict[str, Any] = {}
    for cell, chunk in enumerate(chunks):
        for run in chunk["layers"]:
            empty = [[0] * stages for _ in range(len(chunks) // stages)]
            grid = grids.setdefault(run["group"], {}).setdefault(run["recompute"].upper(), empty)
            grid[cell // stages][chunk["stage"]] += run["count"]
    return grids


def change(ours: float, theirs: float | None) -> str:
    return f"{ours / theirs - 1 + 1e-12:+.2%}" if theirs else ""


def main() -> int:
    folder = (
        Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).resolve().parents[2] / "shared" / "pipeline"
    )
    evaluate = runpy.run_path(str(folder / "evaluate_plan.py"))["evaluate"]
    rows, failed = [], []
    for case in json.loads((folder / "reference_results.json").read_text())["cases"]:
        profile, options, best = folder / case["profile"], case["options"], case.get("best_known_step_time")
        result, seconds = plan(profile, options)
        if not result["chunks"]:
            rows.append([case["id"], result["status"], seconds, "", "", "", ""])
            failed += [case["id"]] * (best is not None)
            continue
        score = evaluate(
            json.loads(profile.read_text()), options, as_grids(result["chunks"], options["stages"])
        )
        step_time, peer = score["step_time"], case.get("peer_best_fitting_step_time")
        figures = [
            f"{step_time:,.1f}",
            change(step_time, best),
            change(step_time, peer),
            f"{result['gap']:.1%}",
        ]
        rows.append([case["id"], result["status"], seconds, *figures])
        if max(score["peak_memory"]) > options["memory_limit"] or step_time > best * (1 + 1e-9):
            failed.append(case["id"])
    result, seconds = plan(folder / "llama2_70b.json", LARGE, "--layers", "512")
    figures = [f"{result['step_time']:,.1f}", "", "", f"{result['gap']:.1%}"]
    rows.append(["512 layers, 64 stages, 4 chunks", result["status"], seconds, *figures])
    header = ["case", "status", "seconds", "step time", "over best known", "over peer's best", "gap"]
    print_table(header, rows, numeric=header[2:])
    print(f"Missed: {', '.join(failed)}" if failed else "Every plan fits and is as fast as the best known.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
