"""One rank's files as they are written, with the account that lets a reader notice any that is lost."""

from __future__ import annotations

import json
import threading
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hyperhooks.findings import jsonable
from hyperhooks.store import checksums, paths


def json_line(value: Any, size: int = 0) -> bytes:
    text = json.dumps(jsonable(value), separators=(",", ":")).encode()
    return checksums.with_trailer(text.ljust(size - checksums.TRAILER_BYTES))


class RankFiles:
    """A file is accounted for only once it is written, so a kill at any moment looks like no damage."""

    def __init__(self, home: Path) -> None:
        self.home = home
        self.lengths: dict[str, int] = {}
        """Of the files that still grow. `progress.json` holds these, and `contents.jsonl` the others."""
        self._documents: set[str] = set()
        self._lock = threading.RLock()
        self.append(paths.CONTENTS, b"")

    def append(self, name: str, data: bytes | bytearray, durable: bool = False) -> None:
        paths.append(self.home / name, data, durable)
        with self._lock:
            self.lengths = {**self.lengths, name: self.lengths.get(name, 0) + len(data)}

    def stop_growing(self, name: str) -> None:
        self._list(name, size=self.lengths[name])
        with self._lock:
            self.lengths = {other: length for other, length in self.lengths.items() if other != name}

    def replace(self, name: str, document: bytes) -> None:
        (self.home / name).parent.mkdir(exist_ok=True)
        paths.publish(self.home / name, [document])
        if name not in self._documents:
            self._documents.add(name)
            self._list(name)

    def write_once(self, name: str, parts: Sequence[memoryview], durable: bool = False, **facts: Any) -> None:
        paths.publish(self.home / name, parts, durable)
        crc = 0
        for part in parts:
            crc = zlib.crc32(part, crc)
        self._list(name, size=sum(part.nbytes for part in parts), crc32=crc, **facts)

    def _list(self, name: str, **facts: Any) -> None:
        with self._lock:  # appends from two threads could overlap on a network file system
            self.append(paths.CONTENTS, json_line({"file": name, **facts}))
