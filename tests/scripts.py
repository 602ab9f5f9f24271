"""Runs training scripts in processes of their own.

Importing torch and the trainers takes ten times as long as most scripts, so `run_script` forks from a
process that has imported them. `run_python` starts from nothing, and is for what depends on that:
start-up, launchers and signals. `run_ranks` goes through torchrun, in either way.
"""

import atexit
import gc
import multiprocessing
import os
import runpy
import subprocess
import sys
import textwrap
import traceback
from dataclasses import dataclass
from pathlib import Path

from support import clean_environment, free_port

_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(
    [
        "torch",
        "torch._dynamo",
        "accelerate",
        "lightning",
        "transformers.trainer",
        "transformers.modeling_utils",
        "peft",
        "pydantic.main",
    ]
)

# A forked rank frees its script's variables right after the last collective. If DDP then holds the last
# reference to the group, it waits for gloo's threads with the GIL held, while they wait for the GIL.
_TORCHRUN_THAT_KEEPS_GROUPS = """
import torch.distributed as dist
from torch.distributed.run import main

def keep_and_destroy(group=None):
    kept.extend(dist.distributed_c10d._world.pg_map)
    destroy(group)

kept, destroy, dist.destroy_process_group = [], dist.destroy_process_group, keep_and_destroy
main()
"""


@dataclass
class Outcome:
    status: int
    stdout: str
    stderr: str
    runs: Path

    @property
    def final(self):
        """The last line on standard output, where a script prints the hash of its weights."""
        assert self.status == 0, self.stderr
        return self.stdout.splitlines()[-1]

    @property
    def run(self):
        import hyperhooks

        return hyperhooks.load(self.runs)

    @property
    def alarms(self):
        """The errors and warnings of a script that ran to its end, with no failure of our own."""
        assert self.status == 0, self.stderr
        assert "Training goes on" not in self.stderr, self.stderr
        return [finding for finding in self.run.findings if finding.is_alarm]


def write_script(folder, source, name="train.py"):
    path = Path(folder) / name
    path.write_text(textwrap.dedent(source))
    return path


def _new_place(folder):
    Path(folder).mkdir(parents=True, exist_ok=True)
    place = Path(folder) / f"launch{len(list(Path(folder).glob('launch*')))}"
    place.mkdir()
    return place


def _in_fork(script, arguments, folder, place, environment, one_stream):
    gc.freeze()  # or a collection would go through, and copy, all that the server has imported
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(place / name, os.O_WRONLY | os.O_CREAT), descriptor)
    if one_stream:
        os.dup2(1, 2)
        sys.stdout.reconfigure(line_buffering=True)
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    multiprocessing.set_start_method("fork", force=True)
    sys.argv = [script, *arguments]
    sys.path.insert(0, os.path.dirname(script))
    from hyperhooks.wiring.activation import activate

    try:
        activate()
        runpy.run_path(script, run_name="__main__")
    except Exception as error:
        sys.last_value = error
        traceback.print_exc()
        raise SystemExit(1) from None
    finally:
        atexit._run_exitfuncs()


def run_script(script, *arguments, folder, hyperhooks="1", timeout=300, one_stream=False, **variables):
    """Run `script` in `folder` with `HYPERHOOKS` set to `hyperhooks`.

    With `one_stream`, `stdout` has all the output in the order that a terminal would show.
    """
    place = _new_place(folder)
    environment = clean_environment(
        **{"HYPERHOOKS": hyperhooks, "HYPERHOOKS_DIR": place / "runs", **variables}
    )
    process = _forks.Process(
        target=_in_fork,
        args=(os.path.abspath(script), list(map(str, arguments)), folder, place, environment, one_stream),
    )
    process.start()
    process.join(timeout)
    process.kill()
    process.join()
    output = ((place / name).read_text() for name in ("stdout", "stderr"))
    return Outcome(process.exitcode, *output, Path(environment["HYPERHOOKS_DIR"]))


def run_python(*arguments, folder, hyperhooks="1", timeout=300, **variables):
    place = _new_place(folder)
    environment = clean_environment(
        **{"HYPERHOOKS": hyperhooks, "HYPERHOOKS_DIR": place / "runs", **variables}
    )
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, cwd=folder, env=environment, timeout=timeout
    )
    return Outcome(done.returncode, done.stdout, done.stderr, Path(environment["HYPERHOOKS_DIR"]))


def run_ranks(ranks, *arguments, forked=False, **options):
    """Run a script under torchrun. Forked ranks start sooner, but not as a user's do."""
    launch = f"--nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {free_port()}".split()
    if not forked:
        return run_python("-m", "torch.distributed.run", *launch, *arguments, **options)
    torchrun = write_script(options["folder"], _TORCHRUN_THAT_KEEPS_GROUPS, "torchrun.py")
    return run_script(torchrun, *launch, "--run-path", "--start-method=fork", *arguments, **options)
