"""The size of a long run's report, and how long it takes to write and to open.

python benchmarks/report.py [--steps 100000] [--layers 24] [--every 1000] [--ranks 1] [--keep FOLDER]

The run is synthetic, with heavy-tailed series. A run of 10 steps is opened in turn with it, as the floor
that the chart library sets. It needs Playwright, and Chromium on PATH.
"""

import argparse
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
from playwright.sync_api import Browser, sync_playwright

import hyperhooks
from hyperhooks.findings import Finding, Severity
from hyperhooks.records import PACKED, SKETCH_SIZE, Layout, Row, TensorInfo, cells_of
from hyperhooks.report import html
from hyperhooks.store.writer import RunWriter

INFO = TensorInfo("float16", (64, 64), 4096, Layout().dumps())
KINDS = ("param", "output", "grad_output", "grad")
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


def rows(step: int, layers: int, random: np.random.Generator) -> list[Row]:
    found: list[Row] = []
    for kind in KINDS:
        for index in range(12 * layers):
            size = random.lognormal(index % 12 / 2 - 4, 0.2)
            sketch = size * 16 * (1 + 0.01 * random.standard_normal(SKETCH_SIZE))
            packed = PACKED.pack(-4 * size, 4 * size, 0, size**2 * INFO.numel, 0, 0, 0, 0, 1, *sketch)
            name = f"layers.{index // 12}.part{index % 12}" + ("" if "output" in kind else ".weight")
            found.append(Row(step, "Model", name, kind, 0, 0, "", len(found), INFO, packed))
    return found


def record(folder: Path, steps: int, options: argparse.Namespace) -> Path:
    for rank in range(options.ranks):
        random = np.random.default_rng(rank)
        writer = RunWriter(folder, f"steps-{steps}", rank, options.ranks)
        losses = 2 + 8 / np.sqrt(1 + np.arange(steps) / 50) + 0.05 * random.standard_normal(steps)
        norms = 0.3 + 0.05 * np.abs(random.standard_t(2, steps))
        norms[random.integers(steps, size=steps // 2000)] = np.nan
        for step in range(steps):
            writer.add_series(step, "loss", losses[step])
            writer.add_series(step, "grad_norm", norms[step])
            writer.add_series(step, "lr", 3e-4 * min(step / 2000, 1 - step / steps))
            if step in (10, 100) or step % options.every == 0:
                writer.add_rows(cells_of(rows(step, options.layers, random)))
        for step in np.argsort(np.nan_to_num(norms))[-10:].tolist() if rank == 0 else ():
            writer.add_finding(Finding("spike", Severity.INFO, "The gradient norm spiked.", step))
        writer.set_progress(steps - 1, "between", steps)
        writer.close()
    return writer.path


def open_page(browser: Browser, file: Path) -> tuple[float, float]:
    """Seconds until every chart is drawn: on the clock, and of CPU on the page's main thread."""
    page = browser.new_page()
    tools = page.context.new_cdp_session(page)
    tools.send("Performance.enable", {"timeDomain": "threadTicks"})
    began = time.perf_counter()
    page.goto(file.as_uri(), timeout=0)
    page.evaluate("new Promise(done => requestAnimationFrame(() => setTimeout(done)))")
    wall = time.perf_counter() - began
    metrics = {item["name"]: item["value"] for item in tools.send("Performance.getMetrics")["metrics"]}
    assert page.locator("#heat image").count() and page.locator("#curves .js-line").count()
    page.close()
    return wall, metrics["ThreadTime"]


def measure(folder: Path, options: argparse.Namespace) -> None:
    files = {steps: folder.absolute() / f"steps-{steps}.html" for steps in (10, options.steps)}
    for steps, file in files.items():
        run = hyperhooks.load(record(folder, steps, options))
        began = time.process_time()
        file.write_bytes(html.render(run, html.chart_library()).encode())
        took = time.process_time() - began
        print(f"{steps:>9,} steps: {file.stat().st_size / 1e6:.1f} MB, written in {took:.1f} s of CPU")
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        rounds = [[open_page(browser, file) for file in files.values()] for _ in range(options.rounds)]
    for steps, timings in zip(files, zip(*rounds, strict=True), strict=True):
        wall, cpu = map(statistics.median, zip(*timings, strict=True))
        print(f"{steps:>9,} steps: opens in {wall:.2f} s, with {cpu:.2f} s of CPU on the page's main thread")
    ratios = [long[1] / short[1] for short, long in rounds]
    print(f"CPU, long over short: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--layers", type=int, default=24, help="each has 48 tensors")
    parser.add_argument("--every", type=int, default=1000, help="steps between full statistics")
    parser.add_argument("--ranks", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="a folder in which to leave the runs and their reports")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure(options.keep or Path(scratch), options)


if __name__ == "__main__":
    main()
