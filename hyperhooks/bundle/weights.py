"""The shapes in a weights file, from a safetensors header or a torch checkpoint's pickle."""

from __future__ import annotations

import io
import json
import lzma
import mmap
import zipfile
import zlib
from typing import Any, BinaryIO

from hyperhooks._torch.checkpoints import REBUILDS_PARAMETER, REBUILDS_SUBCLASS, REBUILDS_TENSOR
from hyperhooks.bundle import codes
from hyperhooks.bundle.file import BadFile, File
from hyperhooks.bundle.pickles import Call, Name, PickleReader
from hyperhooks.bundle.result import some
from hyperhooks.files import MAX_DEPTH

Shapes = dict[str, tuple[int, ...]]

MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit, and ours for a checkpoint's pickle
_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_BYTES = {"Double": 8, "Long": 8, "Float": 4, "Int": 4, "Half": 2, "BFloat16": 2, "Short": 2}
_ITEM_BYTES = {f"torch.{kind}Storage": size for kind, size in _STORAGE_BYTES.items()}
_BAD_ZIP = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, OSError, RuntimeError, OverflowError)


def read_shapes(file: File) -> Shapes:
    """Each tensor's shape, or a `BadFile` for a file that is incomplete, damaged or unsafe."""
    with file.open() as stream:
        head = stream.read(9)
        stream.seek(0)
        if not head:
            raise BadFile(codes.TRUNCATED, file, "is empty.")
        if file.path.suffix == ".safetensors":
            return _safetensors(file, stream)
        return _checkpoint(file, stream, zipped=head.startswith(b"PK"))


def _need(file: File, size: int) -> None:
    if file.size() < size:
        raise BadFile(
            codes.TRUNCATED, file, f"is truncated: it has {file.size():,} of at least {size:,} bytes."
        )


def _is_shape(value: Any) -> bool:
    return isinstance(value, (list, tuple)) and all(type(size) is int and 0 <= size < 2**63 for size in value)


def _safetensors(file: File, stream: BinaryIO) -> Shapes:
    length = int.from_bytes(stream.read(8), "little")
    if length > MAX_HEADER_BYTES:
        raise BadFile(codes.UNREADABLE, file, "is no safetensors file.")
    _need(file, 8 + length)
    try:
        tensors = json.loads(stream.read(length))
        tensors.pop("__metadata__", None)
        size = 8 + length + _data_bytes(list(tensors.values()))
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise BadFile(codes.UNREADABLE, file, "has a damaged safetensors header.") from None
    _need(file, size)
    if file.size() > size:
        raise BadFile(codes.UNREADABLE, file, f"has {file.size() - size:,} bytes after its last tensor.")
    return {name: tuple(entry["shape"]) for name, entry in tensors.items()}


def _data_bytes(entries: list[Any]) -> int:
    position = 0
    for entry in sorted(entries, key=lambda entry: entry["data_offsets"]):
        start, end = entry["data_offsets"]
        if not (_is_shape(entry["shape"]) and _is_shape([start, end]) and position == start <= end):
            raise ValueError
        position = end
    return position


def _checkpoint(file: File, stream: BinaryIO, zipped: bool) -> Shapes:
    reader = PickleReader()
    try:
        root = _zipped(file, stream, reader) if zipped else _legacy(file, stream, reader)
    except ValueError as error:
        _refuse_unsafe(file, reader)  # what a broken pickle names has run by the time loading fails
        if isinstance(error, BadFile):
            raise
        raise BadFile(
            codes.UNREADABLE, file, f"is damaged, or is no torch checkpoint: {error!s:.100}."
        ) from None
    _refuse_unsafe(file, reader)
    return _tensors(root)


def _refuse_unsafe(file: File, reader: PickleReader) -> None:
    if names := reader.unsafe_names:
        cause = f"is a pickle that names more than tensors and containers: {some(names)}."
        fix = "load it only if you trust its author, then save its state_dict as safetensors."
        error = BadFile(codes.UNSAFE_PICKLE, file, cause, fix)
        error.finding.facts["names"] = names[:100]
        raise error from None


def _storages(reader: PickleReader) -> dict[str, int]:
    """The least number of bytes in each storage that the pickle refers to."""
    sizes = {}
    for reference in reader.references:
        match reference:
            case ("storage", Name(kind), str(key), _, int(count), *_) if _is_shape([count]):
                sizes[key] = count * _ITEM_BYTES.get(kind, 1)
    return sizes


def _zipped(file: File, stream: BinaryIO, reader: PickleReader) -> Any:
    try:
        with zipfile.ZipFile(stream) as archive:
            entries = archive.infolist()
            # Every pickle is read, since torch and Python may choose differently among equal names.
            pickles = [entry for entry in entries if entry.filename.lower().endswith(".pkl")]
            if sum(entry.file_size for entry in pickles) > min(MAX_HEADER_BYTES, file.max_bytes):
                raise ValueError("its pickle unpacks to more than the limit")
            values = {
                each.filename: reader.read(io.BytesIO(archive.open(each).read(each.file_size)))
                for each in pickles
            }
    except _BAD_ZIP:
        raise BadFile(codes.TRUNCATED, file, "is truncated or damaged: its archive does not open.") from None
    main = next((name for name in values if name.endswith("/data.pkl")), None)
    if main is None:
        raise ValueError("its archive has no data.pkl")
    sizes = {entry.filename: entry.file_size for entry in entries}
    for key, size in _storages(reader).items():
        if sizes.get(f"{main.removesuffix('.pkl')}/{key}", 0) < size:
            raise BadFile(codes.TRUNCATED, file, f"is truncated: it lacks the data of storage {key:.40}.")
    return values[main]


def _legacy(file: File, stream: BinaryIO, reader: PickleReader) -> Any:
    """Before torch 1.6: five pickles, then each storage after its length."""
    with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        if reader.read(mapped) != _LEGACY_MAGIC:
            raise ValueError("torch.save did not write it")
        _protocol, _system, root, _keys = (reader.read(mapped) for _ in range(4))
        _need(file, mapped.tell() + sum(8 + size for size in _storages(reader).values()))
    return root


def _tensors(root: Any) -> Shapes:
    """The tensors in nested dicts, by their dotted keys."""
    shapes: Shapes = {}
    queue, seen = [("", root, 0)], set()
    for name, value, depth in queue:
        if (shape := _shape(value)) is not None:
            shapes[name] = shape
        elif isinstance(value, Call) and value not in seen and depth < MAX_DEPTH:
            seen.add(value)
            named = [(key, item) for key, item in _entries(value) if isinstance(key, str)]
            queue += [(f"{name}.{key[:300]}"[-300:].lstrip("."), item, depth + 1) for key, item in named]
    return shapes


def _entries(mapping: Call) -> list[tuple[Any, Any]]:
    match mapping.arguments:
        case (Call(members=pairs),):  # Python 2 hands an OrderedDict its items as a list of lists
            return [(*pair.members,) for pair in pairs if isinstance(pair, Call) and len(pair.members) == 2]
    return mapping.entries


def _shape(value: Any) -> tuple[int, ...] | None:
    match value:
        case Call(Name(function), (Call() as data, *_)) if REBUILDS_PARAMETER.search(function):
            value = data
        case Call(Name(name), (function, _, arguments, *_)) if name == REBUILDS_SUBCLASS:
            value = Call(function, arguments)
    match value:
        case Call(Name(function), (_, _, shape, *_)) if REBUILDS_TENSOR.search(function):
            return tuple(shape) if _is_shape(shape) and len(shape) <= MAX_DEPTH else None
    return None
