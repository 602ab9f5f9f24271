"""Runs for the tests of the HTML report, and a way to read it without a browser."""

import base64
import json
import re
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
from recording import open_writer, row

from hyperhooks.cli import main
from hyperhooks.findings import Check, Finding
from hyperhooks.records import cells_of


def write_run(folder, rows=(), series=(), findings=(), checks=(), notes=None, name="run", rank=0, ranks=1):
    writer = open_writer(Path(folder), name, rank, ranks)
    writer.add_rows(cells_of(rows))
    for entry in series:
        writer.add_series(*entry)
    for finding in findings:
        writer.add_finding(finding)
    for title, note in (notes or {}).items():
        writer.set_note(title, note)
    writer.set_checks(list(checks))
    steps = max([0, *(item[0] + 1 for item in (*rows, *series))])
    writer.set_progress(steps, "between", steps)
    writer.close()
    assert writer.failures == []
    return writer.path


def faulty_run(folder, names=("embed", "blocks.0", "blocks.1", "head"), text="It broke.", scale=1.0):
    """Six steps, with a NaN that is born in the third module at step 4. `scale` changes its output."""
    rows = []
    for step in range(6):
        rows += [row([1.0, 2.0], f"{name}.weight", "param", step) for name in names]
        for depth, name in enumerate(names):
            size = 10.0**depth * (step + 1) * (scale if depth >= 2 else 1)
            rows.append(row([size, np.nan if step >= 4 and depth >= 2 else size], name, "output", step))
        rows += [row([3.0 * (step + 1), 4.0 * (step + 1)], f"{name}.weight", "grad", step) for name in names]
    rows = [item._replace(order=order) for order, item in enumerate(rows)]
    series = [(step, "loss", np.nan if step >= 4 else 5.0 - step) for step in range(6)]
    series += [(step, name, 0.1) for step in range(6) for name in ("lr", "grad_norm")]
    details = {
        "owner_fqn": names[2],
        "why_unsafe": text,
        "remediation": f"Mend it. {text}",
        "facts": {text: text},
    }
    modules = [{"name": name, "class": "Linear"} for name in names]
    return write_run(
        folder,
        rows,
        series,
        [Finding("spike", "info", "A spike.", 1), Finding("nan-in-forward", "error", text, 4, **details)],
        [Check("finite", "failed"), Check("labels", "passed"), Check("scaler", "skipped", text)],
        {"modules": [{"root": "model", "modules": modules}]},
    )


def report(*runs, status=None):
    """The file that the command wrote."""
    outcome = main(["report", *map(str, runs), "-o", "report.html"])
    assert outcome in ((0, 1) if status is None else (status,))
    return Path("report.html")


class Page(HTMLParser):
    """The text, the tables by id, the tags and the charts' data."""

    def __init__(self, file):
        super().__init__()
        self.text, self.tables, self.tags = "", {}, set()
        self._rows, self._in_cell = [], False
        source = file.read_text(encoding="utf-8")
        found = re.search(r'id="data">(.*?)</script>', source)
        self.data = found and json.loads(found[1])
        self.feed(re.sub(r"(?s)<(script|style)\b.*?</\1>", "", source))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        if tag == "table":
            self._rows = self.tables[dict(attributes)["id"]] = []
        elif tag == "tr":
            self._rows.append([])
        elif tag in ("td", "th"):
            self._rows[-1].append("")
            self._in_cell = True

    def handle_endtag(self, tag):
        self._in_cell &= tag not in ("td", "th")

    def handle_data(self, text):
        self.text += text
        if self._in_cell:
            self._rows[-1][-1] += text

    def records(self, table):
        header, *rows = self.tables[table]
        return [dict(zip(header, cells, strict=True)) for cells in rows]

    def heat_map(self, title):
        """Its description, and each row's values by name."""
        found = next(item for item in self.data["maps"] if item["title"] == title)
        names = [name for name, _ in found["rows"]]
        values = np.frombuffer(base64.b64decode(found.get("cells", "")), "<f4")
        return found, dict(zip(names, values.reshape(len(names), -1), strict=True)) if names else {}
