"""How the run directory scales: python benchmarks/large_run.py [--ranks 1024] [--rows 20000000]

Writes a synthetic sharded run under a temporary folder, and times its readers, each in a process of its
own. `compare` gets a twin in which every tensor has other bits, and one is wrong on one rank at the last
step, so that it has to read and judge everything. Then measures what the writer costs for a row, in time
and in bytes. Values are random, which is the worst case for compression.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from hyperhooks.analysis.merge import KEY
from hyperhooks.findings import Check, Code, Severity, Status
from hyperhooks.records import PACKED, SKETCH_SIZE, Layout, Row, TensorInfo, cells_of
from hyperhooks.store import schema
from hyperhooks.store.encoding import encode_stats
from hyperhooks.store.writer import RunWriter, new_run_name

KINDS = ("output", "grad_output", "param", "grad")
ROWS_PER_STEP = 1200
SERIES = ("loss", "lr", "grad_norm", "step_time")
WIDTH = 4096
FAULTY_MODULE = 123


def step_rows(step: int, ranks: int, random: np.random.Generator) -> list[Row]:
    """One rank's step, as under FSDP2: plain activations, and parameters sharded over all ranks."""
    shard = (4, WIDTH)
    mesh = Layout(
        strides=(WIDTH, 1),
        mesh_shape=(ranks,),
        placements=("Shard(0)",),
        partial=False,
        ranks=tuple(range(ranks)),
        local_shape=shard,
        global_shape=(4 * ranks, WIDTH),
    )
    weight = TensorInfo("float32", shard, math.prod(shard), mesh.dumps())
    activation = TensorInfo("bfloat16", shard, math.prod(shard), Layout(strides=(WIDTH, 1)).dumps())
    rows = []
    for order in range(ROWS_PER_STEP):
        kind, module = divmod(order, ROWS_PER_STEP // len(KINDS))
        name = f"layers.{module // 10}.part_{module % 10}" + (".weight" if kind >= 2 else "")
        low, high, total, *sketch = random.normal(size=3 + SKETCH_SIZE)
        spread = (-abs(float(np.float32(low))), abs(float(np.float32(high))), total, 1 + total**2)
        packed = PACKED.pack(*spread, 0, 0, 0, 0, int.from_bytes(random.bytes(8), "little"), *sketch)
        rows.append(
            Row(
                step, "model", name, KINDS[kind], 0, 0, "", order, weight if kind >= 2 else activation, packed
            )
        )
    return rows


def write_run(folder: Path, ranks: int, steps: int, twin: bool) -> Path:
    """Rows are made as whole columns, since making 20 million one by one would take minutes."""
    name, random = new_run_name(), np.random.default_rng(0)
    batches = [encode_stats(cells_of(step_rows(step, ranks, random)), 0) for step in range(steps)]
    template = pa.Table.from_batches(batches).unify_dictionaries().combine_chunks()
    for rank in range(ranks):
        writer = RunWriter(folder, name, rank, ranks)
        writer.set_checks([Check(f"check-{number}", Status.PASSED) for number in range(60)])
        writer.set_note("trained", [{"root": "model", "part": "layers", "trainable": 10**9, "total": 10**9}])
        writer.add_finding(
            Code("synthetic", Severity.WARNING).finding("Every rank has this finding.", step=0)
        )
        for step in range(steps):
            for series in SERIES:
                writer.add_series(step, series, random.random())
        writer.set_progress(steps, "forward" if rank == ranks // 3 else "backward", steps)
        table = _of_rank(template, rank, random, twin, faulty=twin and rank == 2 * ranks // 3)
        writer._journals["stats"].write_sealed("stats-00000.parquet", table)
        writer.close("interrupted")
    return folder / name


def _of_rank(
    template: pa.Table, rank: int, random: np.random.Generator, twin: bool, faulty: bool
) -> pa.Table:
    size = len(template)
    sketch = random.standard_normal((size, SKETCH_SIZE), np.float32)
    if twin:
        sketch = np.nextafter(sketch, np.float32(0))
    if faulty:
        sketch[size - ROWS_PER_STEP + FAULTY_MODULE] *= 1.1
    spread = np.abs(random.standard_normal((4, size)))
    spread[:2] = spread[:2].astype(np.float32) * [[-1], [1]]
    own = {
        **dict(zip(("min", "max", "mean", "norm"), map(schema.numbers, spread), strict=True)),
        "rank": schema.numbers(np.full(size, rank, np.int32)),
        "checksum": schema.numbers(random.integers(0, 2**64, size, np.uint64) + np.uint64(twin)),
        "sketch": schema.sketches(sketch.astype(np.float64), np.ones(size, bool)),
    }
    return pa.table({name: own.get(name, template[name]) for name in template.column_names})


def timed(title: str, *arguments: object) -> str:
    """Print what a Python process with these arguments costs, and return its output."""
    began = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, text=True)
    output = process.stdout.read() if process.stdout else ""
    _, status, usage = os.wait4(process.pid, 0)
    if os.waitstatus_to_exitcode(status) not in (0, 1):
        raise SystemExit(f"{title} failed")
    wall, cpu = time.perf_counter() - began, usage.ru_utime + usage.ru_stime
    print(f"{title:<44}{wall:7.1f} s wall{cpu:7.1f} s CPU{usage.ru_maxrss / 1024:7.0f} MiB", flush=True)
    return output


def measure_compare(run: Path, twin: Path, ranks: int, steps: int) -> None:
    found = json.loads(timed("compare with its twin", "-m", "hyperhooks", "compare", run, twin, "--json"))
    place = [found["first_divergence"][name] for name in ("step", "rank", "name")]
    if place != [steps - 1, 2 * ranks // 3, f"layers.{FAULTY_MODULE // 10}.part_{FAULTY_MODULE % 10}"]:
        raise SystemExit(f"compare named the wrong place: {place}")


def measure_readers(run: Path) -> None:
    start = "import hyperhooks; from hyperhooks.analysis.merge import merge\n"
    start += f"run = hyperhooks.load({str(run)!r})\n"
    timed("show", "-m", "hyperhooks", "show", run)
    timed(
        "stats --step 0 --merged --sort norm",
        "-m",
        "hyperhooks",
        "stats",
        run,
        "--step=0",
        "--merged",
        "--sort=norm",
    )
    by_rank = start + "for rank in run.recorded_ranks: run.stats(ranks=rank, columns={}, encoded=True)"
    timed("read keys and checksums, rank by rank", "-c", by_rank.format([*KEY, "checksum", "norm"]))
    timed("read every row, rank by rank", "-c", by_rank.format(None))
    timed("read every row, step by step", "-c", start + "for _, table in run.iter_stats(): del table")
    timed(
        "read and merge every row", "-c", start + "for _, table in run.iter_stats(): merge(table); del table"
    )


def size_of(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def measure_writer(folder: Path, steps: int = 100) -> None:
    random = np.random.default_rng(0)
    prepared = [cells_of(step_rows(step, 2, random)) for step in range(steps)]
    writer = RunWriter(folder, "rows")
    began, caller_began = time.process_time(), time.thread_time()
    for rows in prepared:
        writer.add_rows(rows)
        time.sleep(0.06)
    caller = time.thread_time() - caller_began
    writer.close()
    count = steps * ROWS_PER_STEP
    whole = time.process_time() - began
    began = time.process_time()
    for first in range(0, steps, 6):
        encode_stats(cells_of(prepared[first : first + 6]), 0)
    encoding = time.process_time() - began
    print(
        f"A row: {size_of(writer.path) / count:.0f} bytes; {whole / count * 1e6:.2f} µs of CPU in all,",
        end=" ",
    )
    print(f"{encoding / count * 1e6:.2f} µs of it encoding and {caller / count * 1e6:.2f} µs in the caller")

    writer = RunWriter(folder, "series")
    for step in range(50_000):
        for series in SERIES:
            writer.add_series(step, series, random.random())
    writer.close()
    print(f"A step of {len(SERIES)} series values: {size_of(writer.path) / 50_000:.0f} bytes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=1024)
    parser.add_argument("--rows", type=int, default=20_000_000)
    parser.add_argument("--only-compare", action="store_true")
    options = parser.parse_args()
    steps = math.ceil(options.rows / options.ranks / ROWS_PER_STEP)
    with tempfile.TemporaryDirectory() as folder:
        with ThreadPoolExecutor(2) as pool:
            run, twin = pool.map(partial(write_run, Path(folder), options.ranks, steps), (False, True))
        rows = options.ranks * steps * ROWS_PER_STEP
        print(f"{options.ranks:,} ranks, {rows:,} rows, {size_of(run) / rows:.0f} bytes a row", flush=True)
        measure_compare(run, twin, options.ranks, steps)
        if not options.only_compare:
            measure_readers(run)
            measure_writer(Path(folder))


if __name__ == "__main__":
    main()
