"""A run as its readers see it: all ranks as one."""

from __future__ import annotations

import html
import os
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hyperhooks.files import InputError
from hyperhooks.findings import Check, Finding, Status, printable
from hyperhooks.store import documents, paths
from hyperhooks.store.artifacts import Artifact, RawTensor, read_safetensors
from hyperhooks.store.documents import Folder, Progress

if TYPE_CHECKING:
    import pyarrow as pa

    from hyperhooks.store.tables import Query

Numbers = int | Iterable[int] | None
Names = str | Iterable[str] | None

SILENCE_SECONDS = 30
"""A run that was not closed counts as killed when no rank has written for this long."""
_ENDINGS = ("failed", "killed", "interrupted", "abandoned", "finished")  # the most telling first
_VERIFIED_FILES = 200


def load(path: str | os.PathLike[str]) -> Run:
    """The run at `path`, or the newest run in that folder."""
    path = Path(path).expanduser()
    try:
        if _rank_folders(path):
            return Run(path)
        runs = [child for child in path.iterdir() if not child.is_symlink() and _is_run(child)]
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', error)}. Expected a run directory.") from None
    if not runs:
        hint = (
            f"The run is its parent, {path.absolute().parent}."
            if paths.RANK_FOLDER.fullmatch(path.name)
            else ""
        )
        raise InputError(
            f"{path}: there is no run here. {hint or 'Record one with HYPERHOOKS=1 python train.py.'}"
        )
    return Run(max(runs, key=lambda run: (_start_time(run), run.name)))


def _rank_folders(path: Path) -> dict[int, str]:
    matches = filter(None, map(paths.RANK_FOLDER.fullmatch, os.listdir(path)))
    return dict(sorted((int(match[1]), match[0]) for match in matches))


def _is_run(path: Path) -> bool:
    try:
        return bool(_rank_folders(path))
    except OSError:
        return False


def _start_time(run: Path) -> float:
    names = (f"{name}/{paths.HEADER}" for name in _rank_folders(run).values())
    header = next(filter(None, (Folder(run).json(name, documents.parse_header) for name in names)), None)
    return header["started"] if header else run.stat().st_mtime


class Run:
    """Findings, checks and progress stay as first read; `load` again to follow a live run."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._folder = Folder(path)
        self._homes = _rank_folders(path)
        self.format = max(self._per_rank(paths.HEADER, documents.parse_format).values(), default=paths.FORMAT)
        if self.format > paths.FORMAT:
            raise InputError(
                f"{path}: this run has format {self.format}, and this version of hyperhooks "
                f"reads up to format {paths.FORMAT}. Upgrade hyperhooks."
            )
        headers = self._per_rank(paths.HEADER, documents.parse_header).values()
        self.recorded_ranks = list(self._homes)
        self.ranks: int = max([len(self._homes), *(header["world_size"] for header in headers)])
        """How many ranks the launch had, including any that never wrote."""

    @cached_property
    def progress(self) -> dict[int, Progress]:
        found = self._per_rank(paths.PROGRESS, documents.parse_progress)
        for rank in self._homes.keys() - found.keys():  # it is rewritten in place, so a read may be torn
            name = f"{self._homes[rank]}/{paths.PROGRESS}"
            if self._folder.damaged.pop(name, None) and (
                again := self._folder.json(name, documents.parse_progress)
            ):
                found[rank] = again
        return dict(sorted(found.items()))

    @property
    def steps(self) -> int:
        """How many steps this launch completed."""
        return max((progress.steps for progress in self.progress.values()), default=0)

    @property
    def status(self) -> str:
        """One of "running", "finished", "failed", "interrupted", "killed", "abandoned" and "unknown"."""
        unclosed = [progress.alive for progress in self.progress.values() if progress.status == "running"]
        if unclosed and time.time() - max(unclosed) < SILENCE_SECONDS:
            return "running"
        seen = {progress.status for progress in self.progress.values()} | ({"killed"} if unclosed else set())
        return next((name for name in _ENDINGS if name in seen), "unknown")

    @cached_property
    def findings(self) -> list[Finding]:
        by_rank = {
            rank: self._folder.findings(f"{home}/{paths.FINDINGS}") for rank, home in self._homes.items()
        }
        return documents.merge_findings(by_rank)

    @cached_property
    def checks(self) -> list[Check]:
        by_rank = self._per_rank(paths.CHECKS, documents.parse_checks)
        return documents.merge_checks(check for checks in by_rank.values() for check in checks)

    def note(self, name: str, rank: int | None = None) -> Any:
        """A JSON document of `rank`, or of the lowest rank that has it. None if there is none."""
        file = f"{paths.NOTES}/{paths.file_name(name, paths.NOTE_SUFFIX)}"
        notes = (self._folder.json(f"{home}/{file}", lambda data: data) for home in self._homes_of(rank))
        return next((note for note in notes if note is not None), None)

    def stats(
        self,
        steps: Numbers = None,
        ranks: Numbers = None,
        kinds: Names = None,
        columns: Names = None,
        *,
        encoded: bool = False,
    ) -> pa.Table:
        """The statistics table, by rank and then in the order of recording.

        With `encoded`, text stays dictionary-encoded, which is much smaller.
        """
        from hyperhooks.store import schema, tables

        table = tables.read(self._folder, self._segments("stats", ranks), _query(steps, kinds, columns))
        return table if encoded else schema.plain(table)

    def stat_steps(self, ranks: Numbers = None, kinds: Names = None) -> list[int]:
        """The steps that have statistics, in order."""
        from hyperhooks.store import tables

        tallies = tables.rows_per_step(
            self._folder, self._segments("stats", ranks), _query(None, kinds, None)
        )
        return sorted(set().union(*tallies))

    def iter_stats(
        self, steps: Numbers = None, ranks: Numbers = None, kinds: Names = None, columns: Names = None
    ) -> Iterator[tuple[int, pa.Table]]:
        """Each step with its statistics, in order and in bounded memory. Text is dictionary-encoded."""
        from hyperhooks.store import tables

        return tables.by_step(self._folder, self._segments("stats", ranks), _query(steps, kinds, columns))

    def series(self, ranks: Numbers = None) -> pa.Table:
        """Numbers taken on every step, such as the loss: `step`, `rank`, `name`, `value`."""
        from hyperhooks.store import schema, tables

        return schema.plain(
            tables.read(self._folder, self._segments("series", ranks), tables.Query("series"))
        )

    def artifacts(self, rank: int = 0) -> list[str]:
        files = self._files(rank, paths.ARTIFACTS, paths.ARTIFACT_SUFFIX)
        return [paths.plain_name(file.rpartition("/")[2], paths.ARTIFACT_SUFFIX) for file in files]

    def artifact(self, name: str, rank: int = 0) -> Artifact:
        """Saved tensors and their metadata. Raises InputError if they are absent or damaged."""
        file = f"{paths.rank_folder(rank)}/{paths.ARTIFACTS}/{paths.file_name(name, paths.ARTIFACT_SUFFIX)}"
        found = self._folder.read(file, read_safetensors)
        if found is None:
            raise InputError(
                f"{self.path / file}: {self._folder.damaged.get(file, 'there is no such artifact')}."
            )
        return found

    def values(self, reference: str, rank: int = 0) -> RawTensor:
        """The saved tensor that a row's `values` column points to."""
        name, _, key = reference.partition("#")
        tensors = self.artifact(name, rank).tensors
        if key not in tensors:
            raise InputError(f"{self.path}: the artifact '{name}' of rank {rank} has no tensor '{key}'.")
        return tensors[key]

    @property
    def damaged(self) -> dict[str, str]:
        """Files that cannot be read, with the cause. In a large run, some damage shows only once read."""
        _ = self._verified
        return dict(sorted(self._folder.damaged.items()))

    @cached_property
    def _verified(self) -> bool:
        _ = self.progress, self.findings, self.checks
        notes = [file for rank in self._homes for file in self._files(rank, paths.NOTES, paths.NOTE_SUFFIX)]
        saved = [
            file for rank in self._homes for file in self._files(rank, paths.ARTIFACTS, paths.ARTIFACT_SUFFIX)
        ]
        for file in notes[:_VERIFIED_FILES]:
            self._folder.json(file, bool)
        for file in saved[:_VERIFIED_FILES]:
            self._folder.read(file, read_safetensors)
        for table in ("stats", "series"):
            if segments := self._segments(table, None):
                from hyperhooks.store import tables

                tables.verify(self._folder, segments, table)
        return True

    def _homes_of(self, ranks: Numbers) -> list[str]:
        wanted = _sorted(ranks)
        return (
            list(self._homes.values())
            if wanted is None
            else [self._homes[r] for r in wanted if r in self._homes]
        )

    def _per_rank(self, file: str, parse: Any) -> dict[int, Any]:
        found = {rank: self._folder.json(f"{home}/{file}", parse) for rank, home in self._homes.items()}
        return {rank: value for rank, value in found.items() if value is not None}

    def _files(self, rank: int, folder: str, suffix: str) -> list[str]:
        folder = f"{paths.rank_folder(rank)}/{folder}"
        return [f"{folder}/{name}" for name in self._folder.names(folder) if name.endswith(suffix)]

    def _segments(self, table: str, ranks: Numbers) -> list[str]:
        found = (
            f"{home}/{match[1]}"
            for home in self._homes_of(ranks)
            for match in map(paths.SEGMENT.fullmatch, self._folder.names(home))
            if match and match[1].startswith(table)
        )
        return list(dict.fromkeys(found))

    def _summary(self) -> list[str]:
        counts = Counter(check.status for check in self.checks)
        lines = [
            f"Run {self.path}: {self.status}, steps: {self.steps:,}, ranks: {self.ranks:,}",
            "Checks: " + ", ".join(f"{counts[status]} {status}" for status in Status),
            *(f"Damaged: {name}: {cause}" for name, cause in self._folder.damaged.items()),
        ]
        findings = sorted(self.findings, key=lambda finding: not finding.is_alarm)
        more = [f"And {len(findings) - 10:,} more findings."] if findings[10:] else []
        return [*map(printable, lines), *(map(str, findings[:10]) if findings else ["No findings."]), *more]

    def __repr__(self) -> str:
        return "\n".join(self._summary())

    def _repr_html_(self) -> str:
        title, *rest = (html.escape(part) for part in self._summary())
        body = "".join(f'<pre style="white-space:pre-wrap">{part}</pre>' for part in rest)
        # The classes keep a notebook's MathJax away from dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore"><strong>{title}</strong>{body}</div>'


def _sorted(numbers: Numbers) -> Sequence[int] | None:
    if numbers is None or (isinstance(numbers, range) and numbers.step > 0):
        return numbers
    return sorted(set(numbers)) if isinstance(numbers, Iterable) else [numbers]


def _listed(names: Names) -> list[str] | None:
    return None if names is None else [names] if isinstance(names, str) else list(names)


def _query(steps: Numbers, kinds: Names, columns: Names) -> Query:
    from hyperhooks.store.tables import Query

    return Query("stats", _listed(columns), _sorted(steps), _listed(kinds))
