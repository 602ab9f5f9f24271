"""What happens to a record when its process is killed, forks, fills the disk or just ends."""

import json
import subprocess
import sys
import textwrap

from support import PROJECT, clean_environment

from hyperhooks import load

PRELUDE = """
import atexit, json, os, random, signal, sys, time
from recording import open_writer, row
from hyperhooks.findings import Finding
from hyperhooks.records import cells_of
from hyperhooks.store import RawTensor, journal
folder = sys.argv[1]
"""


def run_script(folder, body):
    command = [sys.executable, "-c", PRELUDE + textwrap.dedent(body), str(folder)]
    environment = clean_environment(PYTHONPATH=PROJECT / "tests")
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_kill_at_random_moments_loses_no_finding_and_only_the_last_flush(tmp_path):
    # A busy machine stretches seconds, so the victim counts the flushes that it has seen complete.
    output = run_script(
        tmp_path,
        """
        from hyperhooks.store import writer as module
        assert module.FLUSH_SECONDS <= 0.5
        module.FLUSH_SECONDS = 0.02
        journal._SEGMENT_BYTES["stats"] = 100_000  # so that kills also meet the sealing
        sample = row()

        def train(name, pipe):
            writer = open_writer(folder, name)
            flush, step, flushed = writer._write_waiting, 0, 0

            def counted_flush():
                nonlocal flushed
                before = step
                flush()
                flushed = before

            writer._write_waiting = counted_flush
            while True:
                writer.add_rows(cells_of([sample._replace(step=step)] * 50))
                writer.add_series(step, "loss", 1.0)
                writer.add_artifact(str(step), {"x": RawTensor("uint8", (9999,), bytes(9999))}, {})
                writer.add_finding(Finding("spike", "info", "Seen.", step=step))
                step += 1
                writer.set_progress(step, "data", step)
                os.write(pipe, b"%d %d\\n" % (step, flushed))
                time.sleep(0.005)

        random.seed(0)
        told = {}
        for name in map(str, range(50)):
            reading, writing = os.pipe()
            if (victim := os.fork()) == 0:
                train(name, writing)
            os.close(writing)
            with open(reading) as pipe:
                lines = [pipe.readline()]
                time.sleep(random.uniform(0, 0.25))
                os.kill(victim, signal.SIGKILL)
                os.waitpid(victim, 0)
                told[name] = [*lines, *pipe][-1].split()
        print(json.dumps(told))
        """,
    )
    told = {name: tuple(map(int, counts)) for name, counts in json.loads(output).items()}
    assert len(told) == 50 and any(flushed for _, flushed in told.values())
    for name, (found, flushed) in told.items():
        run = load(tmp_path / name)
        steps = run.stats(columns="step")["step"].to_pylist()
        assert steps == [index // 50 for index in range(len(steps))]
        assert len(steps) >= 50 * flushed and len(run.series()) >= flushed
        assert len(run.findings) >= found
        assert run.damaged == {}


def test_closing_at_exit_seals_without_torch_or_pandas(tmp_path):
    output = run_script(
        tmp_path,
        """
        import threading
        writer = open_writer(folder)
        writer.add_rows(cells_of([row()] * 40_000))

        @atexit.register
        def finish():
            def refuse(self):
                raise RuntimeError("can't create new thread at interpreter shutdown")

            threading.Thread.start = refuse  # as Python 3.12 does
            writer.add_artifact("last", {"x": RawTensor("uint8", (1,), b"1")}, {})
            writer.close("finished")
            print(writer.failures, {"torch", "pandas"} & set(sys.modules))
        """,
    )
    run = load(tmp_path)
    assert output == "[] set()\n"
    assert (len(run.stats()), run.artifacts(), list(tmp_path.rglob("*.arrow"))) == (40_000, ["last"], [])


def test_opening_a_writer_imports_nothing_heavy(tmp_path):
    code = "import sys; from hyperhooks.store.writer import RunWriter; RunWriter(sys.argv[1], 'a').close()"
    code += "; assert not {'pyarrow', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code, tmp_path], check=True)
    assert load(tmp_path).status == "finished"


def test_a_forked_child_writes_nothing(tmp_path):
    run_script(
        tmp_path,
        """
        writer = open_writer(folder)
        writer.add_rows(cells_of([row(name="parent")]))
        if (child := os.fork()) == 0:
            writer.add_rows(cells_of([row(name="child")]))
            writer.add_finding(Finding("child", "error", "From the child."))
            writer.close("failed")
            sys.exit()
        os.waitpid(child, 0)
        writer.add_rows(cells_of([row(name="parent")]))
        writer.close("finished")
        """,
    )
    run = load(tmp_path)
    assert (run.stats()["name"].to_pylist(), run.findings, run.status) == (["parent"] * 2, [], "finished")


def test_a_write_that_the_system_cuts_short_leaves_a_readable_run(tmp_path):
    output = run_script(
        tmp_path,
        """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (3_000_000, 3_000_000))
        writer = open_writer(folder)
        for step in range(100):
            writer.add_rows(cells_of([row(step=step)] * 1000))
        writer.close("finished")
        print(len(writer.failures))
        """,
    )
    run = load(tmp_path)
    assert output == "1\n" and 0 < len(run.stats()) < 100_000 and run.damaged == {}
    assert run.status == "abandoned"
