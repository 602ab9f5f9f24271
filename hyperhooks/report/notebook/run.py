"""A run that reads as `hyperhooks show` at a prompt, and as the report's first screen in a notebook."""

from __future__ import annotations

import os

from hyperhooks.report.overview import overview
from hyperhooks.store import Run
from hyperhooks.store.locate import find_run


class ShownRun(Run):
    def __repr__(self) -> str:
        return overview(self, self.findings)

    def _repr_html_(self) -> str:
        from hyperhooks.report.html.first_screen import FirstScreen
        from hyperhooks.report.html.templating import fill

        return fill("notebook.html", first=FirstScreen(self), two_runs=None)


def load(path: str | os.PathLike[str]) -> Run:
    """The run at `path`, or the newest run in that folder."""
    return ShownRun(find_run(path))
