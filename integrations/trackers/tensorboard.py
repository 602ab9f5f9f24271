"""TensorBoard: scalars and text, through the script's own SummaryWriter."""

from __future__ import annotations

import functools
import itertools
import os
import textwrap
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hyperhooks.runtime.stack import objects_in_scope

from . import first_instance, held_by

if TYPE_CHECKING:
    from hyperhooks.wiring.courier import Point


_CLOSING_SECONDS = 0.2


class TensorBoard:
    """A second event file would make TensorBoard's Python loader stop following the script's."""

    def __init__(self, writer: Any) -> None:
        self.identity = writer.log_dir
        self._writer = writer

    def log_points(self, points: Sequence[Point]) -> None:
        for step, values in points:
            for name, value in values.items():
                self._write(functools.partial(self._writer.add_scalar, name, value, step))

    def log_findings(self, key: str, step: int, newest: str, so_far: str) -> None:
        # TensorBoard reads Markdown, in which an indented block stays as it is.
        self._write(functools.partial(self._writer.add_text, key, textwrap.indent(newest, "    "), step))

    def flush(self) -> None:
        self._write(self._writer.flush)

    def _write(self, action: Callable[[], None]) -> None:
        """A closed writer opens again by itself, which must not bring back a deleted folder."""
        folder = os.fspath(self._writer.log_dir)
        if self._writer.file_writer is None and "://" not in folder and not os.path.isdir(folder):
            return
        try:
            action()
        except OSError:
            time.sleep(_CLOSING_SECONDS)  # the script may be closing it just now
            action()


def find(trainer: Any) -> TensorBoard | None:
    candidates = itertools.chain(held_by(trainer), objects_in_scope())
    writer = first_instance(candidates, "torch.utils.tensorboard", "SummaryWriter")
    return None if writer is None else TensorBoard(writer)


def start(folder: Path) -> TensorBoard:
    """For a config that names TensorBoard when the script has no writer."""
    from torch.utils.tensorboard import SummaryWriter

    return TensorBoard(SummaryWriter(str(folder)))
