"""The live check against the run in `bench_path`."""

from __future__ import annotations

from hyperhooks.events import Hook
from hyperhooks.files import InputError
from hyperhooks.wiring.features import Setup


def hooks(setup: Setup) -> list[Hook]:
    path = setup.settings.bench_path
    if path is None:
        return []
    from hyperhooks.analysis import open_run
    from hyperhooks.hooks.bench import BenchHook
    from hyperhooks.runtime.probes import operators

    try:
        run = open_run(path.expanduser().absolute())  # the script may change its directory
    except InputError as error:
        raise InputError(f"bench_path: {error}") from None
    rank = run.recorded_ranks[0]
    steps = run.stat_steps(rank)
    if not steps:
        raise InputError(f"bench_path: {run.path} has no statistics. Record it with HYPERHOOKS=stats.")
    setup.runtime.shield(operators.install, setup.runtime)
    return [BenchHook(setup.settings, run)]
