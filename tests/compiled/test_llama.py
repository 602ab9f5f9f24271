"""A real model under the real compiler, in processes of its own."""

from functools import partial
from pathlib import Path

import pytest
from scripts import run_ranks, run_script

import hyperhooks

pytestmark = pytest.mark.slow
SCRIPT = Path(__file__).with_name("llama.py")


def outputs(outcome):
    table = outcome.run.stats(ranks=0).to_pylist()
    return {(row["step"], row["name"], row["slot"]): row for row in table if row["kind"] == "output"}


def assert_sees_inside(compiled, eager):
    assert not compiled.alarms
    found = outputs(compiled)
    assert found.keys() == outputs(eager).keys()
    assert found[1, "model.layers.1.mlp.down_proj", ""]["origin"].startswith("recomputed")
    checks = {check.name: check for check in compiled.run.checks}
    assert checks["statistics-inside-compiled-code"].status == "passed"


@pytest.mark.parametrize(
    "options", ["", "blocks checkpoints", "checkpoints bf16", "trainer", "ddp", "fsdp blocks"]
)
def test_it_agrees_with_an_eager_run_and_no_bit_changes(options, tmp_path):
    launch = partial(run_ranks, 2, forked=True) if "dp" in options else run_script
    bare, compiled, eager = (
        launch(SCRIPT, backend, *options.split(), folder=tmp_path, hyperhooks=preset)
        for backend, preset in (("aot_eager", ""), ("aot_eager", "stats"), ("none", "stats"))
    )
    assert compiled.final == bare.final
    assert_sees_inside(compiled, eager)
    assert (comparison := hyperhooks.compare(eager.runs, compiled.runs)).equal, str(comparison)


def generated(cache):
    """The names of these are hashes of the code, and the cache keys."""
    kernels = [path.name for path in cache.glob("??/*") if path.suffix in (".py", ".cpp")]
    return sorted(
        kernels + [path.name for path in (*cache.glob("fxgraph/*/*"), *cache.glob("aotautograd/*"))]
    )


@pytest.mark.parametrize("options", ["blocks dropout", "bf16"])
def test_inductor_makes_the_same_code_on_cold_and_warm_caches(options, tmp_path):
    def launch(preset, cache, backend="inductor"):
        variables = {"TORCHINDUCTOR_CACHE_DIR": tmp_path / cache, "TORCHINDUCTOR_COMPILE_THREADS": 1}
        return run_script(SCRIPT, backend, *options.split(), folder=tmp_path, hyperhooks=preset, **variables)

    bare = launch("", "cache")
    made = generated(tmp_path / "cache")
    warm = launch("stats,ops", "cache")
    assert "cache misses: 0" in warm.stdout and "cache misses: 0" not in bare.stdout
    assert generated(tmp_path / "cache") == made != []
    for folder in ("fxgraph", "aotautograd"):  # the C++ compiler need not run again
        (tmp_path / "cache" / folder).rename(tmp_path / folder)
    cold, eager = launch("stats", "cache"), launch("stats", "cache", "none")
    assert generated(tmp_path / "cache") == made and "cache misses: 0" not in cold.stdout
    assert bare.final == warm.final == cold.final
    assert_sees_inside(cold, eager)
    assert hyperhooks.compare(cold.runs, warm.runs).verdict == "identical"
    found = hyperhooks.compare(eager.runs, cold.runs).first_divergence
    assert found.cause == "dropout" if "dropout" in options else found is None, found
