"""Each way of installing runs the main job from outside the checkout, and uninstalls without a trace."""

import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest
from support import PROJECT, clean_environment

import hyperhooks


def run(*command, cwd, **variables):
    environment = clean_environment(PYTHONDONTWRITEBYTECODE="1", **variables)
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def build(kind, folder):
    source = shutil.copytree(
        PROJECT, folder / "source", ignore=shutil.ignore_patterns(".*", "*.so", "*.egg-info", "build")
    )
    run(
        sys.executable,
        "-c",
        f"from setuptools import build_meta; build_meta.build_{kind}('../dist')",
        cwd=source,
    )
    shutil.rmtree(source)
    return next((folder / "dist").iterdir())


@pytest.mark.parametrize(("kind", "compiler"), [("wheel", True), ("sdist", True), ("git", False)])
def test_an_install_names_the_demos_fault(kind, compiler, tmp_path):
    if kind == "git" and not (PROJECT / ".git").exists():
        pytest.skip("this is no git checkout")
    if compiler and not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    package = f"git+{PROJECT.as_uri()}" if kind == "git" else build(kind, tmp_path)
    home = tmp_path / "environment"
    venv.create(home, symlinks=True)
    python = home / "bin/python"
    # It borrows torch and the rest. A folder that a .pth file names has its own .pth files ignored.
    (next(home.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    before = set(home.rglob("*"))

    pip = (python, "-m", "pip", "-q")
    no_compiler = {} if compiler else {"CC": "no-such-compiler"}
    run(
        *pip,
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--ignore-installed",
        package,
        cwd=tmp_path,
        **no_compiler,
    )
    assert ("kernel: native" in run(home / "bin/hyperhooks", "--version", cwd=tmp_path).stdout) == compiler
    script = shutil.copy(PROJECT / "examples/vision_text.py", tmp_path)
    assert "[no-gradient]" in run(python, script, cwd=tmp_path, HYPERHOOKS="1").stderr
    assert hyperhooks.load(tmp_path / "hyperhooks_runs").stats().num_rows
    assert "detach" in run(home / "bin/hyperhooks", "explain", "no-gradient", cwd=tmp_path).stdout
    assert not list(home.glob("lib/*/site-packages/integrations"))

    run(*pip, "uninstall", "-y", "hyperhooks", cwd=tmp_path)
    assert set(home.rglob("*")) == before
