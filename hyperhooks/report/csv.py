"""CSV that is safe to open in a spreadsheet: no text can become a formula."""

from __future__ import annotations

import csv
import math
import os
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from pathlib import Path

from hyperhooks.findings import printable
from hyperhooks.report.output_files import refuse_to_replace_another_kind

# After a semicolon too, since some locales start a new cell there.
_FORMULA = re.compile(r"""(^|;)(?=[\s"]*[-=+@－＝＋＠])""")


def write_csv(path: str | os.PathLike[str], header: Sequence[str], rows: Iterable[Sequence[object]]) -> int:
    """Write `rows` to the file `path`, or to standard output if that is `-`. Returns how many there were."""
    count = 0
    to_terminal = os.fspath(path) == "-"
    if not to_terminal:
        refuse_to_replace_another_kind(Path(path), "CSV file")
    with nullcontext(sys.stdout) if to_terminal else open(path, "w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(_cell, header))
        for row in rows:
            writer.writerow(map(_cell, row))
            count += 1
    return count


def _cell(value: object) -> object:
    if value is None or isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    return _FORMULA.sub(r"\1'", printable(str(value)))
