"""Keeps a slip of the hand, such as `-o model.pt`, from costing a file."""

from __future__ import annotations

import re
from pathlib import Path

from hyperhooks.files import InputError

_HEAD_BYTES = 4096
_STARTS = {
    "report": rb"\s*<!doctype html>.*<title>[^<]* hyperhooks</title>",
    "CSV file": rb"step,rank,root,name,kind,(micro,call,slot,order|slot,micro,call,status),",
    "timeline": rb'<svg xmlns="http://www.w3.org/2000/svg" [^>]*>\s*<title>[^<]*: step time ',
}


def refuse_to_replace_another_kind(path: Path, kind: str) -> None:
    if not path.is_file():
        return
    with open(path, "rb") as file:
        head = file.read(_HEAD_BYTES)
    if head and not re.match(_STARTS[kind], head, re.DOTALL):
        raise InputError(
            f"{path}: this file exists and is no {kind} of hyperhooks, so it is left as it is. "
            "Choose another name, or delete it first."
        )
