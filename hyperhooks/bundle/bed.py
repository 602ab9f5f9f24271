"""Reads millions of BED lines a second, by parsing whole blocks in NumPy.

Lines of the usual form never meet Python. The others are judged one by one, in `_judge`.
"""

from __future__ import annotations

import codecs
import gzip
import json
import re
import zlib
from array import array
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hyperhooks.bundle import codes
from hyperhooks.bundle.file import File
from hyperhooks.files import InputError
from hyperhooks.findings import Code

BLOCK_BYTES = 2**18  # its arrays fit the processor's cache
MAX_LINE_BYTES = 2**20
MAX_NAME_BYTES = 255  # as in the BED specification
EXAMPLES = 20

_PAD = 16  # around a block, so that a whole word can be loaded beside any field
_LOW_BYTES = np.array([2 ** (8 * count) - 1 for count in range(9)], np.uint64)
_LAST_BYTES = np.array([[0] * (16 - count) + [255] * count for count in range(17)], np.uint8).view("<u8")
_SKIPPED = re.compile(rb"\s*(#|$|(track|browser)(\s|$))", re.IGNORECASE)
_INTEGER = re.compile(rb"\s*([-+]?)([0-9]+)\s*")


@dataclass
class Lines:
    """How many lines have some fault, and the numbers of the first few."""

    count: int = 0
    first: list[int] = field(default_factory=list)

    def add(self, numbers: Any) -> None:
        self.count += len(numbers)
        self.first += map(int, numbers[: EXAMPLES - len(self.first)])


@dataclass
class Regions:
    """The valid regions of a file as columns, and what is wrong with its other lines."""

    chromosome: np.ndarray
    """The `name_keys` of the names."""
    start: np.ndarray
    end: np.ndarray
    line: np.ndarray
    faults: dict[Code, Lines]
    invalid_tokens: int
    """Distinct invalid lines with three columns. gtars makes a token of each."""
    skipped_lines: int

    def keys(self) -> np.ndarray:
        """A 64-bit hash of each region."""
        keys = np.empty_like(self.chromosome)
        for first in range(0, len(keys), 2**15):
            part = slice(first, first + 2**15)
            keys[part] = _mixed(_mixed(self.chromosome[part]) + self.start[part]) + self.end[part]
        return keys


def _mixed(words: np.ndarray) -> np.ndarray:
    """One-to-one, and 0 stays 0."""
    for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        words = words * np.uint64(factor)
        words ^= words >> np.uint64(31)
    return words


def storage(file: File) -> tuple[bool, str]:
    """Whether the file is gzipped, and how its text is encoded."""
    with file.open() as stream:
        zipped = stream.read(2) == b"\x1f\x8b"
    return zipped, json.detect_encoding(next(_unpacked(file), b""))


def _unpacked(file: File) -> Iterator[bytes]:
    with file.open() as raw:
        stream: Any = gzip.GzipFile(fileobj=raw) if raw.read(2) == b"\x1f\x8b" else raw
        raw.seek(0)
        size = 0
        try:
            while block := stream.read(BLOCK_BYTES):
                size += len(block)
                file.check_limit(size, "" if stream is raw else " once unpacked")
                yield block
        except (gzip.BadGzipFile, EOFError, zlib.error):
            raise InputError(f"{file.label} is a truncated or damaged gzip file.") from None


def text_blocks(file: File) -> Iterator[bytes]:
    """The file's text as UTF-8, in blocks of whole lines that each end in a newline."""
    encoding = storage(file)[1]
    blocks = _unpacked(file)
    if encoding != "utf-8":
        blocks = (text.encode() for text in codecs.iterdecode(blocks, encoding, "replace"))
    rest = b""
    for block in blocks:
        block = rest + block
        cut = block.rfind(b"\n") + 1 or block.rfind(b"\r", 0, -1) + 1
        rest = block[cut:]
        if len(rest) > MAX_LINE_BYTES:
            raise InputError(f"{file.label} has a line over the limit of {MAX_LINE_BYTES:,} bytes.")
        if cut:
            yield _with_newlines(block[:cut])
    if rest:
        yield _with_newlines(rest + b"\n")


def _with_newlines(text: bytes) -> bytes:
    return text.replace(b"\r\n", b"\n").replace(b"\r", b"\n") if b"\r" in text else text


def fields_at(file: File, number: int) -> list[str]:
    """The first three columns of one line."""
    for block in text_blocks(file):
        if number <= (lines := np.count_nonzero(np.frombuffer(block, np.uint8) == ord("\n"))):
            return block.split(b"\n")[number - 1].decode(errors="replace").split("\t")[:3]
        number -= int(lines)
    raise InputError(f"{file.label} changed while it was read.")


def _padded(text: bytes) -> bytes:
    return b"".join((bytes(_PAD), text, bytes(_PAD)))


def _windows(text: bytes, dtype: str = "<u8") -> np.ndarray:
    """The value of `dtype` that starts at each byte."""
    return np.ndarray(len(text) - np.dtype(dtype).itemsize + 1, dtype, text, strides=(1,))


def _name_keys(words: np.ndarray, starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    keys = words[starts] & _LOW_BYTES[np.minimum(lengths, 8)]
    longer = np.flatnonzero(lengths > 8)
    for offset in range(8, MAX_NAME_BYTES, 8):
        if not len(longer := longer[lengths[longer] > offset]):
            break
        word = words[starts[longer] + offset] & _LOW_BYTES[np.minimum(lengths[longer] - offset, 8)]
        keys[longer] = _mixed(keys[longer]) + word
    return keys


def name_keys(names: list[bytes]) -> np.ndarray:
    """A name of up to eight bytes is its own key. A longer one is hashed to 64 bits."""
    lengths = np.array([len(name) for name in names], np.int64)
    return _name_keys(_windows(_padded(b"".join(names))), _PAD + np.cumsum(lengths) - lengths, lengths)


def _each_byte(value: int) -> np.uint64:
    return np.uint64(value * 0x0101010101010101)


def _integers(text: bytes, before: np.ndarray, after: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The numbers between two separators, and whether each is written as 1 to 16 digits."""
    lengths = after - before - 1
    words = _windows(text, "V16")[after - 16].view("<u8")  # two for each number
    words ^= _each_byte(ord("0"))
    words &= _LAST_BYTES.take(lengths, axis=0, mode="clip").ravel()
    not_digits = ((words + _each_byte(0x80 - 10)) | words) & _each_byte(0x80)
    # Neighbouring digits join into pairs, the pairs into fours, and those into eights.
    for digits, mask in ((1, 0x00FF00FF00FF00FF), (2, 0x0000FFFF0000FFFF), (4, 0xFFFFFFFF)):
        words *= np.uint64(10**digits * 256**digits + 1)
        words >>= np.uint64(8 * digits)
        words &= np.uint64(mask)
    valid = ((not_digits[::2] | not_digits[1::2]) == 0) & (lengths > 0) & (lengths <= 16)
    return words[::2] * np.uint64(10**8) + words[1::2], valid


def _judge(line: bytes) -> tuple[int, int] | Code | None:
    """A line's start and end, or its fault, or None if it holds no record."""
    if _SKIPPED.match(line):
        return None
    name, *columns = line.split(b"\t", 3)
    if len(columns) < 2:
        return codes.FEW_COLUMNS
    first, second = _INTEGER.fullmatch(columns[0]), _INTEGER.fullmatch(columns[1])
    if not (first and second):
        return codes.NON_INTEGER
    # Twenty digits are out of range already, and int() refuses thousands.
    start, end = (int(each[1] + (each[2].lstrip(b"0")[:20] or b"0")) for each in (first, second))
    valid = name.strip() and len(name) <= MAX_NAME_BYTES and 0 <= start < end < 2**63
    return (start, end) if valid else codes.INVALID_INTERVAL


class _Scan:
    def __init__(self) -> None:
        self.columns = [array("Q") for _ in range(4)]  # these grow in place, unlike NumPy's arrays
        self.faults: dict[Code, Lines] = defaultdict(Lines)
        self.invalid = array("q")
        self.lines = 0

    @property
    def records(self) -> int:
        return len(self.columns[0]) + sum(lines.count for lines in self.faults.values())

    def add(self, block: bytes) -> None:
        text = _padded(block)
        data, words = np.frombuffer(text, np.uint8), _windows(text)
        separators = np.flatnonzero(data - np.uint8(ord("\t")) < 2)  # tabs and newlines
        last = np.flatnonzero(data[separators] == ord("\n"))
        first = np.concatenate(([0], last[:-1] + 1))
        stops = separators[last]
        begins = np.concatenate(([_PAD], stops[:-1] + 1))
        after_name, after_start, after_end = (separators.take(first + n, mode="clip") for n in range(3))

        start, start_valid = _integers(text, after_name, after_start)
        end, end_valid = _integers(text, after_start, after_end)
        lengths, initial = after_name - begins, data[begins]
        names = _name_keys(words, begins, lengths)
        valid = (last - first >= 2) & start_valid & end_valid & (start < end)
        valid &= (initial > ord("#")) & (lengths <= MAX_NAME_BYTES)
        for header in (b"track", b"brows"):
            rows = np.flatnonzero(initial | 0x20 == header[0])  # 0x20 makes a letter small
            lowered = (words[begins[rows]] | _each_byte(0x20)) & _LOW_BYTES[5]
            valid[rows] &= lowered != np.uint64(int.from_bytes(header, "little"))

        for row in np.flatnonzero(~valid & (initial != ord("#")) & (stops > begins)).tolist():
            if interval := self._unusual(text[begins[row] : stops[row]], self.lines + row + 1):
                (start[row], end[row]), valid[row] = interval, True
        numbers = np.arange(self.lines + 1, self.lines + 1 + len(last), dtype=np.uint64)
        kept = slice(None) if valid.all() else valid
        for column, values in zip(self.columns, (names, start, end, numbers), strict=True):
            column.frombytes(values[kept].tobytes())
        self.lines += len(last)

    def _unusual(self, line: bytes, number: int) -> tuple[int, int] | None:
        verdict = _judge(line)
        if not isinstance(verdict, Code):
            return verdict
        self.faults[verdict].add([number])
        if verdict is not codes.FEW_COLUMNS:
            self.invalid.append(hash(tuple(line.split(b"\t", 3)[:3])))
        return None


def read_regions(file: File, max_records: int) -> Regions:
    scan = _Scan()
    for block in text_blocks(file):
        scan.add(block)
        # Blank and header lines count too, generously, so that a flood of them ends.
        if scan.records > max_records or scan.lines > 2 * max_records + 100_000:
            raise InputError(
                f"{file.label} is over the limit of {max_records:,} records. Raise --max-universe-records."
            )
    chromosome, start, end, line = (np.frombuffer(column, np.uint64) for column in scan.columns)
    invalid = len(np.unique(scan.invalid)) if scan.invalid else 0
    return Regions(chromosome, start, end, line, dict(scan.faults), invalid, scan.lines - scan.records)
