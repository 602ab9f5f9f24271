"""Finds the weights of a Hugging Face directory, and checks that all of them are there."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import PurePosixPath

from hyperhooks.bundle import codes
from hyperhooks.bundle.file import BadFile, File
from hyperhooks.bundle.result import Unchecked, some
from hyperhooks.bundle.weights import Shapes, read_shapes
from hyperhooks.findings import Finding, Severity

_INDEX = ".index.json"
# In the order in which transformers and peft look for them.
_MODEL = (
    "model.safetensors",
    f"model.safetensors{_INDEX}",
    "pytorch_model.bin",
    f"pytorch_model.bin{_INDEX}",
)
_ADAPTER = ("adapter_model.safetensors", "adapter_model.bin")
# A trainer's optimizer.pt or training_args.bin holds no weights.
_WEIGHTS = re.compile(r"(?!\.|openvino)(.*\.safetensors|.*model.*\.(bin|pt|pth))(\.index\.json)?")
_OTHER_FORMATS = (".h5", ".msgpack", ".onnx", ".gguf", ".ot", ".tflite", ".ckpt")
_SHARD = re.compile(r"(.*)-\d+-of-\d+(\.\w+)$")


class Weights:
    def __init__(self, folder: File, is_adapter: bool = False) -> None:
        self.folder = folder
        self.shapes: Shapes = {}
        """Empty unless every file that would be loaded is sound."""
        try:
            self._names = sorted(os.listdir(folder.path))
        except OSError as error:
            raise BadFile(codes.UNREADABLE, folder, f"cannot be listed: {error.strerror}.") from None
        self._usual = _ADAPTER if is_adapter else _MODEL
        self._opened: set[str] = set()

    def check(self) -> Iterator[Finding]:
        # A shard stands for its index, which has to be there too.
        found = {name: _SHARD.sub(rf"\1\2{_INDEX}", name) for name in self._names if _WEIGHTS.fullmatch(name)}
        usual = [name for name in self._usual if name in found.values()]
        names = list(dict.fromkeys([*usual, *found.values()]))
        if not names:
            if others := [name for name in self._names if name.endswith(_OTHER_FORMATS)]:
                raise Unchecked(f"no weights in a format that is read here, only {some(others)}")
            raise BadFile(
                codes.MISSING_FILE,
                self.folder / self._usual[0],
                "is missing, and no other weights are there.",
            )
        shapes, findings = self._read(names[0])
        self.shapes = {} if findings else shapes
        yield from findings
        indexed = {found.get(shard) for shard in self._opened}  # an index may give its shards any names
        for spare in [name for name in names[1:] if name not in indexed]:
            yield from map(_of_a_spare_file, self._read(spare)[1])
        yield from self._other_pickles()

    def _other_pickles(self) -> Iterator[Finding]:
        """A trainer leaves pickled objects beside the weights. Loading the model never opens them."""
        for name in self._names:
            if name.endswith((".bin", ".pt", ".pth", ".pkl")) and not _WEIGHTS.fullmatch(name):
                unsafe = [each for each in self._read(name)[1] if each.code == codes.UNSAFE_PICKLE.slug]
                yield from (replace(each, severity=Severity.INFO, remediation="") for each in unsafe)

    def _read(self, name: str) -> tuple[Shapes, list[Finding]]:
        shapes: Shapes = {}
        findings = []
        try:
            contents = self._index(name) if name.endswith(_INDEX) else {name: []}
        except BadFile as error:
            return {}, [error.finding]
        self._opened.update(contents)
        for shard, listed in contents.items():
            try:
                shapes |= _shard(self.folder / shard, listed)
            except BadFile as error:
                findings.append(error.finding)
        return shapes, findings

    def _index(self, name: str) -> dict[str, list[str]]:
        """The tensors that each shard should hold."""
        file = self.folder / name
        weight_map = file.json().get("weight_map")
        if not isinstance(weight_map, dict) or not weight_map:
            raise BadFile(codes.UNREADABLE, file, "has no weight_map.")
        contents = defaultdict(list)
        for tensor, shard in weight_map.items():
            if not _stays_inside(shard):
                raise BadFile(codes.UNREADABLE, file, f"puts {tensor:.100} in no file of this directory.")
            contents[shard].append(tensor)
        return dict(sorted(contents.items()))


def _stays_inside(name: object) -> bool:
    if not isinstance(name, str) or not name.isprintable() or "\\" in name or ":" in name:
        return False
    return not name.startswith("/") and ".." not in PurePosixPath(name).parts


def _shard(file: File, listed: list[str]) -> Shapes:
    shapes = read_shapes(file)
    if absent := [name for name in listed if name not in shapes]:
        raise BadFile(codes.INDEX_MISMATCH, file, f"lacks {some(absent)}, which the index puts there.")
    if not shapes:
        raise BadFile(codes.UNREADABLE, file, "holds no tensor.")
    return shapes


def _of_a_spare_file(finding: Finding) -> Finding:
    """Fetching one format of several is ordinary. An unsafe pickle is a danger wherever it lies."""
    if finding.code == codes.UNSAFE_PICKLE.slug:
        return finding
    message = f"{finding.message} By default, other weights are loaded."
    return replace(finding, severity=Severity.INFO, message=message, why_unsafe="")
