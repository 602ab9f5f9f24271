"""The names in a run directory, and how its files are written. See docs/runs.md."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import quote, unquote

FORMAT = 2

HEADER = "rank.json"
PROGRESS = "progress.json"
CONTENTS = "contents.jsonl"
CHECKS = "checks.json"
FINDINGS = "findings.jsonl"
NOTES, NOTE_SUFFIX = "notes", ".json"
ARTIFACTS, ARTIFACT_SUFFIX = "artifacts", ".safetensors"
LAPSES_NOTE = "incomplete"
JOURNAL_SUFFIX, SEALED_SUFFIX = ".arrow", ".parquet"

RANK_FOLDER = re.compile(r"rank-([0-9]{5}|[1-9][0-9]{5,6})")
SEGMENT = re.compile(r"((?:stats|series)-[0-9]{5,9})\.(?:arrow|parquet)")

_LONGEST_NAME = 200


def rank_folder(rank: int) -> str:
    return f"rank-{rank:05d}"


def file_name(name: str, suffix: str) -> str:
    """Any name as one safe component of a path. A name that is too long is cut, and ends in a hash."""
    raw = name.encode(errors="backslashreplace")
    if len(quote(raw, safe="")) > _LONGEST_NAME:
        head = raw[: _LONGEST_NAME // 4].decode(errors="ignore")
        raw = f"{head}-{zlib.crc32(raw):08x}{zlib.crc32(raw[::-1]):08x}".encode()
    return quote(raw, safe="") + suffix


def note_file(name: str) -> str:
    return f"{NOTES}/{file_name(name, NOTE_SUFFIX)}"


def artifact_file(name: str) -> str:
    return f"{ARTIFACTS}/{file_name(name, ARTIFACT_SUFFIX)}"


def plain_name(file: str, suffix: str) -> str:
    return unquote(file.removesuffix(suffix))


def reserve(path: Path) -> bool:
    """Claim `path` for a later `publish`. False if it is written already, or about to be."""
    path.parent.mkdir(exist_ok=True)
    if _draft(path).exists() or path.exists():  # in this order, since a draft turns into the file
        return False
    _draft(path).touch()
    return True


def publish(path: Path, parts: Iterable[bytes | memoryview], durable: bool = False) -> None:
    """Write a file so that a reader sees all of it or none."""
    draft = _draft(path)
    try:
        _write(draft, os.O_TRUNC, parts, durable)
        os.replace(draft, path)
    except OSError:
        draft.unlink(missing_ok=True)  # on a full disk, the user's checkpoint needs the room
        raise


def append(path: Path, data: bytes | bytearray, durable: bool = False) -> None:
    _write(path, os.O_APPEND, [data], durable)


def rewrite(path: Path, data: bytes) -> None:
    """Replace a small file of constant size in place, which spares a network file system a rename."""
    _write(path, 0, [data], durable=False)


def _draft(path: Path) -> Path:
    return path.with_name(f".{path.name}.tmp")


def _write(path: Path, flags: int, parts: Iterable[bytes | bytearray | memoryview], durable: bool) -> None:
    # Nothing is buffered and nothing stays open: a forked child has nothing to flush, a deleted
    # directory shows at the next write, and closing makes NFS pass the data on.
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | getattr(os, "O_BINARY", 0) | flags, 0o666)
    try:
        for part in parts:
            rest = memoryview(part)
            while rest:
                rest = rest[os.write(descriptor, rest) :]
        if durable:
            os.fsync(descriptor)
    finally:
        os.close(descriptor)
