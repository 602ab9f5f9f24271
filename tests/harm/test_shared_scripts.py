"""Healthy scripts with state that a second forward, a rewound generator or a crawl would disturb."""

import pytest
from scripts import run_script
from support import SHARED, needs_shared

pytestmark = needs_shared


@pytest.mark.parametrize(
    "command",
    [
        "eager_extra_forward.py",
        "vq_ema_compiled.py",
        "moco_amp_replay.py",
        "moco_amp_replay.py rng",
        "prefetch_rng.py",
        "attribute_proxy_in_scope.py",
        "step_hook_of_a_launcher_under_compile.py",
    ],
)
def test_it_ends_as_it_does_unwatched(command, tmp_path):
    name, *arguments = command.split()
    script = SHARED / "repro/harm" / name
    watched = run_script(script, *arguments, folder=tmp_path)
    assert watched.final == run_script(script, *arguments, folder=tmp_path, hyperhooks="").final
    assert "Training goes on" not in watched.stderr and watched.run.steps
