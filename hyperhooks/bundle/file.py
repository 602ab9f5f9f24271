"""A file from a stranger: read only if it is regular, within a limit, and named without its path."""

from __future__ import annotations

import hashlib
import json
import os
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from hyperhooks.bundle import codes
from hyperhooks.files import InputError, read_document, read_text
from hyperhooks.findings import Code, Finding

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
FETCH_AGAIN = "download or copy it again."


class BadFile(InputError):
    """A fault of one file. Where the other checks can go on, it becomes a finding."""

    def __init__(self, code: Code, file: File, cause: str, fix: str = FETCH_AGAIN) -> None:
        super().__init__(f"{file.label} {cause}")
        self.finding: Finding = code.finding(str(self), owner_fqn=file.label, remediation=fix)


@dataclass(frozen=True)
class File:
    path: Path
    label: str
    """Its name in messages, which reveals no more of the path than the user allows."""
    max_bytes: int
    names_alone: bool = False
    """For a folder: its files go by their own names."""

    def __truediv__(self, name: str) -> File:
        return File(self.path / name, name if self.names_alone else f"{self.label}/{name}", self.max_bytes)

    def exists(self) -> bool:
        return os.path.lexists(self.path)

    def size(self) -> int:
        try:
            status = self.path.stat()
        except FileNotFoundError:
            cause = "is a link to a file that is gone." if self.path.is_symlink() else "is missing."
            raise BadFile(codes.MISSING_FILE, self, cause) from None
        except OSError as error:
            raise BadFile(codes.UNREADABLE, self, f"cannot be read: {error.strerror}.") from None
        if not stat.S_ISREG(status.st_mode):
            raise BadFile(codes.UNREADABLE, self, "is not a regular file.", "put the file itself there.")
        return status.st_size

    def check_limit(self, size: int, how: str = "") -> None:
        if size > self.max_bytes:
            raise InputError(
                f"{self.label} is over the limit of {self.max_bytes:,} bytes{how}. Raise --max-bytes."
            )

    def _open(self) -> BinaryIO:
        self.size()
        try:
            return open(self.path, "rb")
        except OSError as error:
            raise BadFile(codes.UNREADABLE, self, f"cannot be read: {error.strerror}.") from None

    def open(self) -> BinaryIO:
        with self._open() as stream:
            if stream.read(len(_LFS_POINTER)) == _LFS_POINTER:
                raise BadFile(codes.LFS_POINTER, self, "is a Git LFS pointer.", "run `git lfs pull`.")
        return self._open()

    def fingerprint(self) -> dict[str, Any]:
        self.check_limit(self.size())
        digest = hashlib.sha256()
        with self._open() as stream:
            while block := stream.read(2**20):
                digest.update(block)
        return {"sha256": digest.hexdigest(), "size_bytes": self.size()}

    def _read(self, reader: Any, **options: Any) -> Any:
        self.open().close()
        self.check_limit(self.size())
        try:
            return reader(self.path, **options)
        except InputError as error:
            cause = str(error).removeprefix(str(self.path)).lstrip(":, ")
            raise BadFile(codes.UNREADABLE, self, f"cannot be read: {cause}") from None

    def text(self) -> str:
        return self._read(read_text, max_bytes=self.size())

    def document(self) -> dict[str, Any]:
        return self._mapping(self._read(read_document) or {})

    def json(self) -> dict[str, Any]:
        """As leniently as transformers reads it, and with no limit on the number of values."""
        try:
            return self._mapping(json.loads(self.text()))
        except InputError:
            raise
        except (ValueError, RecursionError) as error:
            raise BadFile(codes.UNREADABLE, self, f"is not valid JSON: {error}.") from None

    def _mapping(self, data: Any) -> dict[str, Any]:
        if not isinstance(data, dict):
            raise BadFile(codes.UNREADABLE, self, "does not hold keys and values.")
        return data
