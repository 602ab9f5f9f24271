"""What `compare` returns."""

from __future__ import annotations

from hyperhooks.analysis.compare.result import Outcome
from hyperhooks.analysis.compare.text import describe


class Comparison(Outcome):
    """An outcome that prints as words, at the prompt and in a failed `assert`."""

    def __repr__(self) -> str:
        return describe(self)
