"""Looks through a run for files that are changed, cut or missing."""

from __future__ import annotations

from collections.abc import Sequence

from hyperhooks.store import checksums, paths
from hyperhooks.store.artifacts import read_safetensors
from hyperhooks.store.folder import Folder, content
from hyperhooks.store.query import Query

MOST_BYTES = 2**30
"""How much is read for this. Any other file is checked by its size, and in full when it is used."""
_PARSED_FILES, _PARSED_SEGMENTS, _PARSED_FOOTERS = 200, 8, 2048
"""The limits for format 1, which has no checksums."""


def verify(folder: Folder, homes: Sequence[str]) -> int:
    """Notes the damage in `folder`. Returns how many files were checked only by their size."""
    _parse_format_1(folder, [home for home in homes if not folder.has_checksums(home)])
    expected = dict(folder.lengths)
    for home in homes:
        expected |= {f"{home}/{name}": 0 for name in (paths.HEADER, paths.PROGRESS)}
        if folder.has_checksums(home):
            expected.setdefault(f"{home}/{paths.CONTENTS}", 0)
            expected |= {name: entry.size or 0 for name, entry in folder.listing(home).items()}
    sizes = {name: folder.size(name) for name in expected if name not in folder.verified}
    room, unread = MOST_BYTES, 0
    for name in sorted(sizes, key=lambda name: sizes[name] or 0):
        size = sizes[name]
        if size is None:
            if name not in folder.damaged and not _has_been_sealed(folder, name):
                folder.note_damage(name, "it is missing")
        elif size < expected[name]:
            folder.note_damage(name, checksums.cut_short(size, expected[name]))
        elif size > room:
            unread += 1
        elif folder.has_checksums(name):
            room -= size
            _read(folder, name)
    return unread


def _parse_format_1(folder: Folder, homes: Sequence[str]) -> None:
    """Without checksums, damage shows only as a file that cannot be parsed."""
    for kind, suffix in ((paths.NOTES, paths.NOTE_SUFFIX), (paths.ARTIFACTS, paths.ARTIFACT_SUFFIX)):
        files = [file for home in homes for file in folder.files(f"{home}/{kind}", suffix)]
        for file in files[:_PARSED_FILES]:
            if kind == paths.NOTES:
                folder.json(file, bool)
            else:
                folder.read(file, read_safetensors)
    for table in ("stats", "series"):
        if segments := folder.segments(table, homes):
            from hyperhooks.store.tables import Tables

            tables = Tables(folder)
            for segment in segments[:_PARSED_SEGMENTS]:
                tables.read([segment], Query(table))
            tables.read(segments[_PARSED_SEGMENTS:_PARSED_FOOTERS], Query(table, ["step"], steps=[]))


def _has_been_sealed(folder: Folder, name: str) -> bool:
    sealed = name.removesuffix(paths.JOURNAL_SUFFIX) + paths.SEALED_SUFFIX
    return name.endswith(paths.JOURNAL_SUFFIX) and (
        sealed in folder.listing(name) or folder.size(sealed) is not None
    )


def _read(folder: Folder, name: str) -> None:
    if name.endswith(paths.JOURNAL_SUFFIX):
        folder.read(name, lambda path: folder.batches(name, content(path)))
    elif name.endswith((paths.SEALED_SUFFIX, paths.ARTIFACT_SUFFIX)):
        folder.read_whole(name, bool)
    elif f"/{paths.NOTES}/" in name and folder.read(name, lambda path: not checksums.is_sound(content(path))):
        folder.note_damage(name, checksums.CHANGED)
