"""Finds the user's own line on the call stack."""

from __future__ import annotations

import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from functools import lru_cache
from types import FrameType
from typing import Any

_PLUMBING = ("hyperhooks", "torch")
_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
stand_ins: list[tuple[FrameType, Any]] = []
"""Each with a `Site`; see `called_from`."""


def frames(boundary: FrameType | None = None) -> Iterator[FrameType]:
    """The calling frames outside hyperhooks and torch, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame is not boundary:
        if str(frame.f_globals.get("__name__")).partition(".")[0] not in _PLUMBING:
            yield frame
        frame = frame.f_back


@lru_cache(maxsize=4096)
def is_library(filename: str) -> bool:
    return filename.startswith((*_LIBRARY_FOLDERS, "<frozen")) or f"{os.sep}site-packages{os.sep}" in filename


def is_standard_library(filename: str) -> bool:
    in_python = filename.startswith((sysconfig.get_path("stdlib"), "<frozen"))
    return in_python and f"{os.sep}site-packages{os.sep}" not in filename


@lru_cache(maxsize=4096)
def short_path(filename: str) -> str:
    """A path from site-packages, the working directory or the script's folder, where it is under one."""
    _, marker, inside = filename.rpartition(f"{os.sep}site-packages{os.sep}")
    if marker:
        return inside
    folders = (os.path.join(folder, "") for folder in (os.getcwd(), *sys.path[:1]) if folder)
    return next(
        (filename.removeprefix(folder) for folder in folders if filename.startswith(folder)), filename
    )


def source_line(own_code: bool = False) -> str | None:
    """`file:line` of the nearest caller outside torch; with `own_code`, outside all installed packages."""
    for frame in frames(stand_ins[-1][0] if stand_ins else None):
        filename = frame.f_code.co_filename
        if not (own_code and is_library(filename)):
            return f"{short_path(filename)}:{frame.f_lineno}"
    if not stand_ins:
        return None
    lines = stand_ins[-1][1].lines
    return lines.own if own_code else lines.nearest


def first_line(error: BaseException) -> str:
    return str(error).partition("\n")[0][:200]


def describe_failure(error: BaseException) -> str:
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__}: {first_line(error)}, at {short_path(place.filename)}:{place.lineno}"
