"""The one way into a live job: a file in its run directory that asks for full statistics."""

from __future__ import annotations

import json
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from hyperhooks.store import paths
from hyperhooks.store.folder import Folder

FILE = "request.json"
POLL_SECONDS = 1.0


@dataclass(frozen=True)
class Request:
    steps: int
    first_step: int | None = None
    """None for the next step that a rank starts."""
    made: float = field(default_factory=time.time)


def write_request(run: Path, request: Request) -> None:
    (run / f".{FILE}.tmp").unlink(missing_ok=True)  # it could be a stranger's link
    paths.publish(run / FILE, [json.dumps(asdict(request)).encode()])


def read_request(run: Path) -> Request | None:
    return Folder(run).json(FILE, _parse)


def _parse(data: Any) -> Request:
    first = data["first_step"]
    return Request(int(data["steps"]), None if first is None else int(first), float(data["made"]))
