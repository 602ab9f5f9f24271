"""Times the check of a large universe against a plain Python loop with a set.

python benchmarks/bundle_universe.py [--records 5000000] [--rounds 3] [--shuffled]

Each side runs in a fresh process. Ours is the whole command: start-up, checksums and the report too.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PLAIN_LOOP = """
import sys

def count_duplicates(path):
    seen, duplicates = set(), 0
    for line in open(path):
        if line.startswith(("#", "track", "browser")):
            continue
        fields = line.rstrip("\\n").split("\\t")
        region = fields[0], int(fields[1]), int(fields[2])
        if 0 <= region[1] < region[2] < 2**63:
            duplicates += region in seen
            seen.add(region)
    return duplicates

print(count_duplicates(sys.argv[1]))
"""


def write_bundle(folder: Path, records: int, shuffled: bool) -> None:
    """Regions all over a genome, of which the last repeats the first."""
    generator = random.Random(0)
    with open(folder / "universe.bed", "w") as bed:
        for line in range(records):
            index = line % (records - 1)
            index = index * 2_654_435_761 % (records - 1) if shuffled else index
            chromosome, slot = divmod(index, records // 24 + 1)
            start = slot * 1000 + (generator.randrange(400) if index else 0)
            bed.write(f"chr{chromosome + 1}\t{start}\t{start + 500}\n")
    (folder / "config.yaml").write_text(f"vocab_size: {records + 6}\nembedding_dim: 100\n")
    (folder / "checkpoint.pt").touch()


def measure(*arguments: object) -> tuple[str, float, float, float]:
    """A process's output, CPU seconds, wall seconds and peak megabytes."""
    started = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read() if process.stdout else ""
        usage = os.wait4(process.pid, 0)[2]
    return (
        output,
        usage.ru_utime + usage.ru_stime,
        time.perf_counter() - started,
        usage.ru_maxrss * 1024 / 1e6,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=5_000_000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--shuffled", action="store_true")
    options = parser.parse_args()
    ratios = []
    with tempfile.TemporaryDirectory() as name:
        write_bundle(Path(name), options.records, options.shuffled)
        limit = f"--max-universe-records={options.records}"
        for _ in range(options.rounds):
            plain = measure("-c", PLAIN_LOOP, Path(name, "universe.bed"))
            ours = measure("-m", "hyperhooks", "bundle", "--model-dir", name, limit, "--json")
            assert json.loads(ours[0])["errors"]["universe:duplicate_intervals"] == int(plain[0]) == 1
            for side, (_, cpu, wall, peak) in (("plain loop", plain), ("hyperhooks", ours)):
                print(f"{side}: {cpu:.2f} s CPU, {wall:.2f} s wall, {peak:.0f} MB")
            ratios.append(plain[1] / ours[1])
    print(
        f"{statistics.median(ratios):.1f} times faster in CPU time ({min(ratios):.1f} to {max(ratios):.1f})"
    )


if __name__ == "__main__":
    main()
