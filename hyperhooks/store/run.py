"""A run as its readers see it: all ranks as one."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from hyperhooks.files import InputError
from hyperhooks.findings import Check, Finding, Lapse, Status, Verdict, verdict_of, without_training
from hyperhooks.store import documents, paths, verify
from hyperhooks.store.artifacts import Artifact, RawTensor, read_safetensors
from hyperhooks.store.documents import Progress
from hyperhooks.store.folder import Folder
from hyperhooks.store.locate import find_run, rank_folders
from hyperhooks.store.query import Names, Numbers, Query, sorted_numbers

if TYPE_CHECKING:
    import pyarrow as pa

    from hyperhooks.store.tables import Tables

SILENCE_SECONDS = 30
"""A run that was not closed counts as killed when no rank has written for this long."""
_ENDINGS = ("failed", "killed", "interrupted", "abandoned", "finished")  # the most telling first
_OWN_FAILURE = re.compile(r" failed \(|^it could not start|^cannot write to")
_LAST_SEGMENTS = 3


def load(path: str | os.PathLike[str]) -> Run:
    """The run at `path`, or the newest run in that folder."""
    return Run(find_run(path))


class Run:
    """Findings, checks and progress stay as first read; `load` again to follow a live run."""

    def __init__(self, path: Path, only: Iterable[int] | None = None) -> None:
        """With `only`, the other ranks' files are not opened."""
        self.path = path
        self._folder = Folder(path)
        self._homes = rank_folders(path) if only is None else {rank: paths.rank_folder(rank) for rank in only}
        self._last_artifact: dict[tuple[str, int], Artifact] = {}
        opened = {rank: self._folder.open_rank(home) for rank, home in self._homes.items()}
        self.progress: dict[int, Progress] = {rank: found for rank, (_, found) in opened.items() if found}
        self.format = max((stated for stated, _ in opened.values()), default=paths.FORMAT)
        if self.format > paths.FORMAT:
            raise InputError(
                f"{path}: this run has format {self.format}, and this version of hyperhooks "
                f"reads up to format {paths.FORMAT}. Upgrade hyperhooks."
            )
        headers = self._per_rank(paths.HEADER, documents.parse_header).values()
        self.recorded_ranks = list(self._homes)
        self.ranks: int = max([len(self._homes), *(header["world_size"] for header in headers)])
        """How many ranks the launch had, including any that never wrote."""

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
            rank: self._folder.lines(f"{home}/{paths.FINDINGS}", documents.parse_finding)
            for rank, home in self._homes.items()
        }
        return documents.merge_findings(by_rank)

    @cached_property
    def checks(self) -> list[Check]:
        by_rank = self._per_rank(paths.CHECKS, documents.parse_checks)
        distinct = {id(checks): checks for checks in by_rank.values()}
        return documents.merge_checks(check for checks in distinct.values() for check in checks)

    @property
    def missing_ranks(self) -> list[int]:
        return sorted(set(range(self.ranks)).difference(self.recorded_ranks))

    @property
    def verdict(self) -> Verdict:
        return verdict_of(self.findings, self.lapses)

    @property
    def noted_lapses(self) -> list[Lapse]:
        """Those that the ranks told of themselves. Unlike `lapses`, this looks for no damage."""
        noted = self._per_rank(paths.note_file(paths.LAPSES_NOTE), documents.parse_lapses)
        return list(dict.fromkeys(lapse for lapses in noted.values() for lapse in lapses))

    @property
    def lapses(self) -> list[Lapse]:
        """Why the record cannot vouch for the run, if it cannot."""
        found = self.noted_lapses
        if self.format == 1:  # it told of our failures only in the checks' reasons
            found += [
                Lapse("failure", check.reason) for check in self.checks if _OWN_FAILURE.search(check.reason)
            ]
        losses = [f"{file} is damaged: {cause}" for file, cause in self.damaged.items()]
        if any(progress.status == "abandoned" for progress in self.progress.values()):
            losses.append("a write failed, and training went on unrecorded")
        if missing := self.missing_ranks:
            losses.append(f"there is no record of {len(missing):,} of the {self.ranks:,} ranks")
        failed = [check.name for check in self.checks if check.status is Status.FAILED]
        if failed and not losses and not any(finding.is_alarm for finding in self.findings):
            losses.append(f"the check {failed[0]} has failed, but its finding is missing")
        found += [Lapse("damage", loss) for loss in losses]
        return list(dict.fromkeys(found)) or without_training(self.steps, self.checks)

    def note(self, name: str, rank: int | None = None) -> Any:
        """A JSON document of `rank`, or of the lowest rank that has it. None if there is none."""
        file = paths.note_file(name)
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
        return self._tables.read(
            self._segments("stats", ranks), Query.of_stats(steps, kinds, columns), encoded
        )

    def stat_steps(self, ranks: Numbers = None, kinds: Names = None) -> list[int]:
        """The steps that have statistics, in order."""
        return self._tables.steps(self._segments("stats", ranks), kinds)

    def iter_stats(
        self, steps: Numbers = None, ranks: Numbers = None, kinds: Names = None, columns: Names = None
    ) -> Iterator[tuple[int, pa.Table]]:
        """Each step with its statistics, in order and in bounded memory. Text is dictionary-encoded."""
        return self._tables.by_step(self._segments("stats", ranks), Query.of_stats(steps, kinds, columns))

    def series(self, ranks: Numbers = None) -> pa.Table:
        """Numbers taken on every step, such as the loss: `step`, `rank`, `name`, `value`."""
        return self._tables.read(self._segments("series", ranks), Query("series"), encoded=False)

    def series_ends(self, rank: int) -> pa.Table:
        """As `series`, at a bounded cost: the middle of a very long run is left out. Text stays encoded."""
        segments = self._segments("series", rank)
        return self._tables.read(segments[:1] + segments[1:][-_LAST_SEGMENTS:], Query("series"))

    def artifacts(self, rank: int = 0) -> list[str]:
        """The names of this rank's files of saved tensors."""
        files = self._folder.files(f"{paths.rank_folder(rank)}/{paths.ARTIFACTS}", paths.ARTIFACT_SUFFIX)
        return [paths.plain_name(file.rpartition("/")[2], paths.ARTIFACT_SUFFIX) for file in files]

    def artifact(self, name: str, rank: int = 0) -> Artifact:
        """One file's `tensors` and `metadata`. Raises InputError if they are absent or damaged."""
        file = f"{paths.rank_folder(rank)}/{paths.artifact_file(name)}"
        found = self._folder.read_whole(file, read_safetensors)
        if found is None:
            raise InputError(
                f"{self.path / file}: {self._folder.damaged.get(file, 'there is no such artifact')}."
            )
        return found

    def values(self, reference: str, rank: int = 0) -> RawTensor:
        """The saved tensor that a row's `values` column points to: its `dtype`, `shape` and bytes in
        `data`."""
        name, _, key = reference.partition("#")
        # A file holds thousands of tensors, so its header is not parsed again for each.
        artifact = self._last_artifact.get((name, rank)) or self.artifact(name, rank)
        self._last_artifact, tensors = {(name, rank): artifact}, artifact.tensors
        if key not in tensors:
            raise InputError(f"{self.path}: the artifact '{name}' of rank {rank} has no tensor '{key}'.")
        return tensors[key]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_last_artifact": {}}  # a mapped file cannot be pickled

    @property
    def damaged(self) -> dict[str, str]:
        """Files that are changed, cut or missing, with the cause."""
        _ = self.unread_files
        return dict(sorted(self._folder.damaged.items()))

    @cached_property
    def unread_files(self) -> int:
        """How many files of a large run were checked for damage only by their size."""
        _ = self.findings, self.checks
        return verify.verify(self._folder, self._homes_of(None))

    @cached_property
    def _tables(self) -> Tables:
        from hyperhooks.store.tables import Tables  # pyarrow is slow to import

        return Tables(self._folder)

    def _homes_of(self, ranks: Numbers) -> list[str]:
        wanted = sorted_numbers(ranks)
        return [
            self._homes[rank] for rank in (self._homes if wanted is None else wanted) if rank in self._homes
        ]

    def _per_rank(self, file: str, parse: Any) -> dict[int, Any]:
        latest: dict[bytes, Any] = {}
        found = {
            rank: self._folder.json(f"{home}/{file}", parse, latest) for rank, home in self._homes.items()
        }
        return {rank: value for rank, value in found.items() if value is not None}

    def _segments(self, table: str, ranks: Numbers) -> list[str]:
        return self._folder.segments(table, self._homes_of(ranks))
