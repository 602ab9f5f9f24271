"""What the fixture `hyperhooks_baseline` gives a test."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest

from hyperhooks.analysis.compare import Renames, Tolerances
from hyperhooks.analysis.digest import SUFFIX, Digest
from hyperhooks.config import switch
from hyperhooks.files import InputError
from hyperhooks.store import load
from hyperhooks.testing import assert_same
from hyperhooks.wiring.attach import Attachment, attach

_UPDATE = "If that is as it should be, run pytest with --hyperhooks-update and commit the file."


class BaselineCheck:
    def __init__(self, folder: Path, test: str, scratch: Path, update: bool) -> None:
        self._folder, self._test, self._scratch, self._update = folder, test, scratch, update
        self._uses = 0

    @contextmanager
    def __call__(
        self,
        model: Any = None,
        optimizer: Any = None,
        *,
        tolerances: Tolerances = None,
        mapping: Renames = None,
    ) -> Iterator[Attachment]:
        __tracebackhide__ = True
        if switch():
            pytest.skip(f"HYPERHOOKS={switch()} is set, and a baseline needs a run of its own")
        path = self._next_path()
        with attach(
            model, optimizer, config={"presets": "stats", "steps": "0-"}, dir=self._scratch
        ) as attached:
            yield attached
        run = Digest.of(load(attached))
        if not run.steps:
            pytest.fail("No training step ran inside hyperhooks_baseline.", pytrace=False)
        if self._update:
            run.write(path)
        elif problem := _problem(path, run, tolerances, mapping):
            pytest.fail(f"{problem}\n\n{_UPDATE}", pytrace=False)

    def _next_path(self) -> Path:
        self._uses += 1
        name = re.sub(r"[^a-z0-9_]+", "-", self._test.lower()).strip("-")[:80]
        if name != self._test:  # so that two tests never share a file, on any file system
            name += f"-{zlib.crc32(self._test.encode(errors='replace')):08x}"
        return self._folder / f"{name}{f'.{self._uses}' if self._uses > 1 else ''}{SUFFIX}"


def _problem(path: Path, run: Digest, tolerances: Tolerances, mapping: Renames) -> str | None:
    if not path.exists():
        return f"There is no baseline {path} yet."
    try:
        baseline = Digest.read(path)
        assert_same(baseline, run, tolerances=tolerances, mapping=mapping)
    except (AssertionError, InputError) as error:
        return str(error)
    if baseline.step_range != run.step_range:
        return f"The baseline has the steps {baseline.step_range}, and this run {run.step_range}."
    return None
