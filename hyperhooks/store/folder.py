"""Reads the files of a run, which may be torn, damaged or a stranger's, and remembers what was wrong."""

from __future__ import annotations

import os
import stat
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, TypeVar

from hyperhooks.store import checksums, documents, paths
from hyperhooks.store.documents import Listed, Progress

Parsed = TypeVar("Parsed")

MAX_BYTES = 128 * 2**20
_ONE_PIECE_BYTES = 8 * 2**20
_CLOSED = ("finished", "failed", "interrupted")
_PROGRESS_READS = 3
"""It is rewritten in place, so a read may be torn."""


def content(path: Path) -> bytes:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is over the limit of {MAX_BYTES:,} bytes")
    return path.read_bytes()


def _progress_and_lengths(data: Any) -> tuple[Progress, dict[str, int]]:
    return documents.parse_progress(data), documents.parse_lengths(data)


def _home(name: str) -> str:
    """The rank's folder in which a file lies."""
    return name.partition("/")[0]


class Folder:
    """The files under a run's root, by names such as `rank-00000/checks.json`. It follows no link."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.damaged: dict[str, str] = {}
        self._checksummed: set[str] = set()
        """The ranks' folders in which every file must have a checksum. Format 1 had none."""
        self._closed: set[str] = set()
        """The ranks' folders whose writer has ended, so that no write is still under way."""
        self.lengths: dict[str, int] = {}
        """How long each file that grows was when its rank last wrote its progress."""
        self.verified: set[str] = set()
        """The files that have been found to match the checksum in their listing."""
        self._listings: dict[str, dict[str, Listed]] = {}

    def open_rank(self, home: str) -> tuple[int, Progress | None]:
        """A rank's format and progress. This comes first, since they say what the other files must hold."""
        stated = self.json(f"{home}/{paths.HEADER}", documents.parse_format) or 1
        if stated > 1 or self.size(f"{home}/{paths.CONTENTS}") is not None:
            self._checksummed.add(home)
            stated = max(stated, 2)
        name = f"{home}/{paths.PROGRESS}"
        for _ in range(_PROGRESS_READS):
            self.damaged.pop(name, None)
            if found := self.json(name, _progress_and_lengths):
                progress, lengths = found
                self.lengths |= {f"{home}/{file}": length for file, length in lengths.items()}
                if progress.status in _CLOSED:
                    self._closed.add(home)
                return stated, progress
        return stated, None

    def names(self, folder: str) -> list[str]:
        return self.read(folder, lambda path: sorted(os.listdir(path)), stat.S_ISDIR) or []

    def files(self, folder: str, suffix: str) -> list[str]:
        return [f"{folder}/{name}" for name in self.names(folder) if name.endswith(suffix)]

    def segments(self, table: str, homes: Iterable[str]) -> list[str]:
        """A table's segments in these ranks' folders, without the suffix that says if one is sealed."""
        found = (
            f"{home}/{match[1]}"
            for home in homes
            for match in map(paths.SEGMENT.fullmatch, self.names(home))
            if match and match[1].startswith(table)
        )
        return list(dict.fromkeys(found))

    def read(
        self, name: str, parse: Callable[[Path], Parsed], is_expected: Callable[[int], bool] = stat.S_ISREG
    ) -> Parsed | None:
        """`parse` of the file `name`, or None if it is absent or damaged."""
        path = os.fspath(self.root)  # as text, since this runs for every file of every rank
        try:
            for part in name.split("/"):
                path = f"{path}{os.sep}{part}"
                mode = os.lstat(path).st_mode
                if stat.S_ISLNK(mode):
                    raise ValueError("it is behind a symbolic link, and those are not followed")
            if not is_expected(mode):
                raise ValueError("it is not the kind of file that belongs there")
            return parse(Path(path))
        except FileNotFoundError:
            return None
        except Exception as error:  # parsers of damaged bytes raise all kinds
            self.note_damage(name, error)
            return None

    def size(self, name: str) -> int | None:
        return self.read(name, lambda path: path.stat().st_size)

    def note_damage(self, name: str, cause: Exception | str) -> None:
        words = str(getattr(cause, "strerror", None) or cause).split() or [type(cause).__name__]
        self.damaged[name] = " ".join(words)[:200].rstrip(".")

    def has_checksums(self, name: str) -> bool:
        return _home(name) in self._checksummed

    def is_closed(self, name: str) -> bool:
        return _home(name) in self._closed

    def json(
        self, name: str, parse: Callable[[Any], Parsed], latest: dict[bytes, Parsed] | None = None
    ) -> Parsed | None:
        """`latest` keeps the last document, so that ranks which wrote the same share one result."""
        latest = {} if latest is None else latest

        def checked(path: Path) -> Parsed:
            text = content(path)
            if (self.has_checksums(name) or checksums.has_trailer(text)) and not checksums.is_sound(text):
                raise ValueError(checksums.CHANGED)
            if text not in latest:
                latest.clear()
                latest[text] = parse(documents.loads(text))
            return latest[text]

        return self.read(name, checked)

    def lines(self, name: str, parse: Callable[[Any], Parsed]) -> list[Parsed]:
        """The sound lines of a file that has a JSON value on each."""
        text, least = self.read(name, content), self.lengths.get(name, 0)
        if text is None:
            return []
        *lines, rest = text.split(b"\n")
        # Unless the writer is known to have got past it, the start of a line is a write that is under way.
        may_be_torn = len(text) - len(rest) >= least if self.has_checksums(name) else not self.is_closed(name)
        if rest and not (may_be_torn and b'{"'.startswith(rest[:2])):
            lines.append(rest)
        found = []
        for number, line in enumerate(lines, 1):
            try:
                if self.has_checksums(name) and not checksums.is_sound(line + b"\n"):
                    raise ValueError(checksums.CHANGED)
                found += [parse(documents.loads(line))] if line.strip() else []
            except (ValueError, TypeError) as error:
                self.note_damage(name, f"line {number} is lost: {error}")
        if len(text) < least:
            self.note_damage(name, checksums.cut_short(len(text), least))
        elif len(text) - len(rest) < least and name not in self.damaged:
            self.note_damage(name, "its last line has no end")
        return found

    def listing(self, name: str) -> dict[str, Listed]:
        """All that the rank which holds `name` says it has written."""
        home = _home(name)
        if home not in self._listings:
            entries = self.lines(f"{home}/{paths.CONTENTS}", documents.parse_listed)
            self._listings[home] = {f"{home}/{entry.file}": entry for entry in entries}
        return self._listings[home]

    def listed(self, name: str) -> Listed | None:
        return self.listing(name).get(name) if self.has_checksums(name) else None

    def read_whole(self, name: str, parse: Callable[[Path], Parsed]) -> Parsed | None:
        """As `read`, for a file that is written once, and has its checksum in the listing."""

        def checked(path: Path) -> Parsed:
            self.verify(name, path)
            return parse(path)

        return self.read(name, checked)

    def verify(self, name: str, path: Path) -> bytes | None:
        """Raises unless a file is as listed. Gives its bytes if this has read them in one piece."""
        listed = self.listed(name)
        if listed is None or name in self.verified:
            return None
        if (size := path.stat().st_size) < (listed.size or 0):
            raise ValueError(checksums.cut_short(size, listed.size or 0))
        data = path.read_bytes() if size <= _ONE_PIECE_BYTES else None
        if size != listed.size or (zlib.crc32(data) if data else checksums.of_file(path)) != listed.crc32:
            raise ValueError(checksums.CHANGED)
        self.verified.add(name)
        return data

    def batches(self, name: str, journal: bytes) -> list[tuple[int, int]]:
        """Where a journal's sound batches start and end."""
        listed = self.listed(name)
        least = max(self.lengths.get(name, 0), (listed and listed.size) or 0)
        spans, damage = checksums.sound_batches(journal, least)
        if damage:
            self.note_damage(name, damage)
        return spans
