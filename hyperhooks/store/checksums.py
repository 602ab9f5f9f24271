"""Checksums that stand inside a file, where other programs' readers do not trip over them."""

from __future__ import annotations

import re
import zlib
from pathlib import Path
from typing import NamedTuple

CHANGED = "its checksum does not match, so it was changed or cut"

_BITS_AS_SPACE = bytes.maketrans(b"01", b" \t")
_TRAILER = re.compile(rb"[ \t]{32}\n")
TRAILER_BYTES = 33

_STAMP = re.compile(rb"bytes ([0-9]{12})-([0-9]{12}) crc32 ([0-9a-f]{8})")
_STAMP_FORMAT = b"bytes %012d-%012d crc32 %08x"
BLANK_STAMP = _STAMP_FORMAT % (0, 0, 0)


def with_trailer(line: bytes) -> bytes:
    """A line of JSON with its CRC-32 behind it, as spaces and tabs. So any JSON value can have one."""
    return line + f"{zlib.crc32(line):032b}".encode().translate(_BITS_AS_SPACE) + b"\n"


def has_trailer(line: bytes) -> bool:
    return bool(_TRAILER.fullmatch(line[-TRAILER_BYTES:]))


def is_sound(line: bytes) -> bool:
    return line == with_trailer(line[:-TRAILER_BYTES])


def stamp(batch: bytearray, start: int) -> None:
    """Fill the blank stamp in a journal's batch with the batch's place in the file and its CRC-32."""
    at = batch.rindex(BLANK_STAMP)
    batch[at : at + len(BLANK_STAMP)] = _STAMP_FORMAT % (start, start + len(batch), zlib.crc32(batch))


class Batches(NamedTuple):
    spans: list[tuple[int, int]]
    """Where the sound ones start and end."""
    damage: str | None


def sound_batches(journal: bytes, least_bytes: int) -> Batches:
    """Past `least_bytes`, a journal may stop in mid-batch, as it does while written and after a kill."""
    view, reached = memoryview(journal), 0
    spans: list[tuple[int, int]] = []
    first_bad: int | None = None
    for match in _STAMP.finditer(journal):
        start, end = int(match[1]), int(match[2])
        if not (reached <= start <= match.start() and match.end() <= end <= len(journal)):
            continue
        head = zlib.crc32(BLANK_STAMP, zlib.crc32(view[start : match.start()]))
        matches = zlib.crc32(view[match.end() : end], head) == int(match[3], 16)
        if first_bad is None and (start > reached or not matches):
            first_bad = reached
        spans += [(start, end)] if matches else []
        reached = end
    if first_bad is None and reached < least_bytes:
        if len(journal) < least_bytes:
            return Batches(spans, cut_short(len(journal), least_bytes))
        first_bad = reached
    return Batches(spans, None if first_bad is None else f"the batch at byte {first_bad:,} was changed")


def cut_short(size: int, expected: int) -> str:
    return f"it is cut off after {size:,} of {expected:,} bytes"


def of_file(path: Path) -> int:
    crc = 0
    block = memoryview(bytearray(2**18))  # one buffer, which stays in the processor's cache
    with open(path, "rb", buffering=0) as file:
        while size := file.readinto(block):
            crc = zlib.crc32(block[:size], crc)
    return crc
