"""Checks of a universe: the BED file whose regions are a geniml model's tokens."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from hyperhooks.bundle import bed, codes
from hyperhooks.bundle.bed import Lines, Regions
from hyperhooks.bundle.file import File
from hyperhooks.bundle.result import some
from hyperhooks.files import InputError
from hyperhooks.findings import Code, Finding

_FAULTS = {
    codes.FEW_COLUMNS: ("fewer than three columns", "separate chromosome, start and end with tabs."),
    codes.NON_INTEGER: (
        "a start or end that is no integer",
        "write whole numbers, and put # before a header.",
    ),
    codes.INVALID_INTERVAL: (
        "an invalid interval",
        "name the chromosome, and keep 0 <= start < end < 2**63. BED is 0-based and half-open.",
    ),
}
_DIFFERENCES = {
    "line_ends": ("Only the line ends differ.", "copy one file over the other. Ids stay as they are."),
    "encoding": (
        "The text is the same, in another compression or encoding.",
        "copy one file over the other.",
    ),
    "formatting": ("Only comments, blank lines or further columns differ.", "copy one file over the other."),
    "order": (
        "Only the order differs, first at line {line} of the bundle's.",
        "use the file that the model was trained with, unsorted.",
    ),
    "regions": (
        "The regions differ, first at line {line}: the bundle's lacks {missing:,} and adds {added:,}.",
        "use the file that the model was trained with.",
    ),
}


class Universe:
    def __init__(self, file: File, max_records: int) -> None:
        self.file = file
        self.max_records = max_records
        self.regions = bed.read_regions(file, max_records)
        self.duplicates, self._first_original = _duplicates(self.regions)
        self.records = len(self.regions.line)
        self.distinct = self.records - self.duplicates.count

    def _finding(self, code: Code, lines: Lines, what: str, fix: str, **facts: Any) -> Finding:
        place = f"{'Line' if lines.count == 1 else 'Lines'} {some(lines.first, lines.count)}"
        facts = {"count": lines.count, "lines": lines.first, **facts}
        return code.finding(f"{place}: {what}.", owner_fqn=self.file.label, facts=facts, remediation=fix)

    def _region_at(self, line: int) -> str:
        return "{:.60}:{:.20}-{:.20}".format(*bed.fields_at(self.file, line))

    def check_records(self) -> Iterator[Finding]:
        for code, lines in self.regions.faults.items():
            what, fix = _FAULTS[code]
            if code is codes.INVALID_INTERVAL:
                what += f", such as {self._region_at(lines.first[0])}"
            yield self._finding(code, lines, what, fix)
        if self.duplicates.count:
            line = self.duplicates.first[0]
            what = (
                f"a duplicate. Line {line} repeats {self._region_at(line)} from line {self._first_original}"
            )
            yield self._finding(
                codes.DUPLICATES, self.duplicates, what, "keep each region's first line, and do not sort."
            )
        if not self.records:
            message = f"{self.file.label} has no valid region."
            yield codes.NO_RECORDS.finding(
                message, owner_fqn=self.file.label, remediation="give the model's universe."
            )
        elif obstacle := self._gtars_obstacle():
            message = (
                f"It is valid BED to have {obstacle}, but gtars 0.10 refuses or misreads such a universe."
            )
            yield codes.NOT_FOR_GTARS.finding(
                message, owner_fqn=self.file.label, remediation="give gtars three plain columns."
            )

    def _gtars_obstacle(self) -> str | None:
        if self.regions.skipped_lines:
            return "header, comment or blank lines"
        if next(bed.text_blocks(self.file)).partition(b"\n")[0].count(b"\t") == 3:
            return "four columns"
        return None if bed.storage(self.file)[1] == "utf-8" else "a byte-order mark or UTF-16"

    def check_chromosomes(self, chrom_sizes: File) -> Iterator[Finding]:
        sizes = _chromosome_sizes(chrom_sizes)
        keys = bed.name_keys([name.encode() for name in sizes])
        order = np.argsort(keys)
        keys, lengths = keys[order], np.array(list(sizes.values()), np.uint64)[order]
        slots = np.searchsorted(keys, self.regions.chromosome)
        known = keys.take(slots, mode="clip") == self.regions.chromosome
        unknown, past = Lines(), Lines()
        unknown.add(self.regions.line[~known])
        past.add(self.regions.line[known & (self.regions.end > lengths.take(slots, mode="clip"))])
        fix = "use the assembly that the model was trained on."
        if unknown.count:
            name = bed.fields_at(self.file, unknown.first[0])[0]
            spellings = {known.lower().removeprefix("chr"): known for known in sizes}
            twin = spellings.get(name.lower().removeprefix("chr"))
            what = f"a chromosome that {chrom_sizes.label} lacks, such as '{name}'"
            yield self._finding(
                codes.UNKNOWN_CHROMOSOME, unknown, what + (f", which it calls '{twin}'" if twin else ""), fix
            )
        if past.count:
            name = bed.fields_at(self.file, past.first[0])[0]
            what = f"a region past its chromosome's end, such as {self._region_at(past.first[0])}"
            yield self._finding(codes.PAST_CHROMOSOME, past, f"{what}. {name} has {sizes[name]:,} bases", fix)

    def mismatch(self, bundled: File) -> Finding:
        """How the bundle's universe, whose checksum is another, differs from this one."""
        facts = self._difference(bundled)
        what, fix = _DIFFERENCES[facts["difference"]]
        message = f"It is not the same file as {self.file.label}. {what.format(**facts)}"
        return codes.UNIVERSE_MISMATCH.finding(message, owner_fqn=bundled.label, facts=facts, remediation=fix)

    def _difference(self, bundled: File) -> dict[str, Any]:
        if _text_digest(bundled) == _text_digest(self.file):
            stored = bed.storage(bundled), bed.storage(self.file)
            same_storage = stored[0] == stored[1] and not stored[0][0]
            return {"difference": "line_ends" if same_storage else "encoding"}
        other = bed.read_regions(bundled, self.max_records)
        theirs, lines, faults = other.keys(), other.line, _fault_counts(other)
        del other  # its columns are most of our memory
        ours = self.regions.keys()
        common = min(len(ours), len(theirs))
        parting = int(np.append(ours[:common] != theirs[:common], True).argmax())
        if parting == len(ours) == len(theirs) and faults == _fault_counts(self.regions):
            return {"difference": "formatting"}
        line = int(lines[parting]) if parting < len(lines) else int(lines.max(initial=0)) + 1
        ours.sort()
        theirs.sort()
        if np.array_equal(ours, theirs) and faults == _fault_counts(self.regions):
            return {"difference": "order", "line": line}
        shared = _in_common(ours, theirs)
        missing, added = len(ours) - shared, len(theirs) - shared
        extra_faults = sum(faults.values()) - sum(_fault_counts(self.regions).values())
        missing, added = missing + max(0, -extra_faults), added + max(0, extra_faults)
        return {"difference": "regions", "line": line, "missing": missing, "added": added}


def _fault_counts(regions: Regions) -> dict[Code, int]:
    return {code: lines.count for code, lines in regions.faults.items()}


def _in_common(ours: np.ndarray, theirs: np.ndarray) -> int:
    """How many values two sorted arrays share, counting repeats."""
    shared = 0
    for first in range(0, len(ours), 2**18):
        part = ours[first : first + 2**18]
        repeat = np.arange(first, first + len(part)) - np.searchsorted(ours, part)
        shared += int((repeat < np.searchsorted(theirs, part, "right") - np.searchsorted(theirs, part)).sum())
    return shared


def _text_digest(file: File) -> bytes:
    digest = hashlib.sha256()
    for block in bed.text_blocks(file):
        digest.update(block)
    return digest.digest()


def _suspects(keys: np.ndarray) -> np.ndarray:
    """Rows among which are all with a repeated key. Equal keys are neighbours, in the file's order."""
    short = keys.astype(np.uint32)  # sorts twice as fast, and a few false suspects do no harm
    short.sort()
    mask, table = np.uint32(2**22 - 1), np.zeros(2**22, bool)
    table[short[1:][short[1:] == short[:-1]] & mask] = True
    short = keys.astype(np.uint32)
    short &= mask
    rows = np.flatnonzero(table[short])
    keys = keys[rows]
    return rows[np.argsort(keys, kind="stable")]


def _duplicates(regions: Regions) -> tuple[Lines, int]:
    """The lines that repeat an earlier region, and the line that the first of them repeats."""
    rows = _suspects(regions.keys())
    if not len(rows):
        return Lines(), 0
    same = np.ones(len(rows) - 1, bool)
    for column in (regions.chromosome, regions.start, regions.end):
        values = column[rows]
        same &= values[1:] == values[:-1]
    lines, later = Lines(), regions.line[rows[1:][same]]
    original = int(regions.line[rows[:-1][same][later.argmin()]]) if len(later) else 0
    later.sort()
    lines.add(later)
    return lines, original


def _chromosome_sizes(file: File) -> dict[str, int]:
    """From a chrom.sizes or .fai file."""
    sizes: dict[str, int] = {}
    lines = (line for block in bed.text_blocks(file) for line in block.splitlines())
    for number, line in enumerate(lines, 1):
        if not (columns := line.split()) or columns[0].startswith(b"#"):
            continue
        if len(columns) < 2 or not columns[1].isdigit() or len(columns[1]) > 18:
            raise InputError(f"{file.label}, line {number}: expected a chromosome's name and its length.")
        name = columns[0].decode(errors="replace")
        if sizes.setdefault(name, int(columns[1])) != int(columns[1]):
            raise InputError(
                f"{file.label}, line {number}: '{name:.60}' stands twice, with different lengths."
            )
    if not sizes:
        raise InputError(f"{file.label} names no chromosome.")
    return sizes
