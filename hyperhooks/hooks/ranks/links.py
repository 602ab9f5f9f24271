"""One rank's running comparison with a neighbour, for one model.

The ranks of a group form a ring, and each compares itself with the one before it. If all neighbours
agree then all ranks do, and no rank reads more messages in a larger job.
"""

from __future__ import annotations

import zlib
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from hyperhooks.collector.context import Context
from hyperhooks.events.ranks import Bond, Peers, Replicas, Reply, Spread
from hyperhooks.findings import Finding
from hyperhooks.hooks.ranks.buffers import compare_buffers
from hyperhooks.hooks.ranks.codes import BUFFERS, DRIFT, OVERLAP, SAME_DATA
from hyperhooks.hooks.ranks.data import DataJudge, Pair
from hyperhooks.hooks.ranks.drift import DriftJudge, Report
from hyperhooks.hooks.ranks.packing import pack
from hyperhooks.sampling import spread as evenly_spaced
from hyperhooks.tensors.samples import SampledFingerprints, Samples

_WITNESSES, _LATER_WITNESSES = 16, 2
_EARLY_UPDATES = 32


class Link:
    def __init__(self, replicas: Replicas, distance: int, spread: Spread, peers: Peers) -> None:
        ranks, self._parameters = replicas.ranks, replicas.parameters
        here = ranks.index(peers.rank)
        self._to, self.sender = ranks[(here + distance) % len(ranks)], ranks[here - distance]
        self._peers = peers
        self.bond, self.distance = replicas.bond, distance
        self.judges_data = self.bond is not Bond.TENSOR and ranks == (spread.data_parallel or ranks)
        # Ranks that watch different things never meet, which costs a skipped check.
        names = [param.name for param in self._parameters]
        self.topic = (
            f"{zlib.crc32(repr((self.bond.value, ranks[0], len(ranks), distance, names)).encode()):x}"
        )
        self.number = 0
        """Tells apart models that have the same parameter names."""
        shared = any(self.sender in group and peers.rank in group for group in spread.other_groups)
        self.pair = Pair((peers.rank, self.sender), len(ranks), shared)
        trainable = [index for index, param in enumerate(self._parameters) if param.trainable]
        self._witnesses = evenly_spaced(trainable, _WITNESSES)
        self._has_own_parts = spread.has_own_parts
        self._declared = spread.data_parallel is not None
        self._drift = DriftJudge(self.bond, self.pair, self._parameters)
        self._data = DataJudge(self.pair)
        self._trail: list[Samples] = []
        self.open: deque[tuple[Report, Reply]] = deque()

    def sample(self) -> None:
        """On every update, and with no wait for the device."""
        if self._witnesses:
            self._trail.append(Samples([self._parameters[index].tensor for index in self._witnesses]))

    def drop_samples(self) -> None:
        self._trail = []

    def send(self, shared: Report) -> None:
        trail, self._trail = self._trail, []
        report = dict(shared)
        if self._parameters:
            gradients = [None if shared["last"] else param.gradient for param in self._parameters]
            report["has_gradients"] = any(gradient is not None for gradient in gradients)
            whole = [gradient if _is_whole(gradient) else None for gradient in gradients]
            report["gradients"] = pack(SampledFingerprints(whole).read())
            report["weights"] = pack(SampledFingerprints([param.tensor for param in self._parameters]).read())
            report["trail"] = pack([samples.sums() for samples in trail])
            report["witnesses"] = self._witnesses
            if shared["updates"] >= _EARLY_UPDATES:
                self._witnesses = evenly_spaced(self._witnesses, _LATER_WITNESSES)
        topic = f"{self.topic}.{self.number}/{'last' if shared['last'] else shared['updates']}"
        self.open.append((report, self._peers.swap(topic, report, self._to, self.sender)))

    def judge(self, context: Context, give_up: bool = False) -> None:
        while self.open and (self.open[0][1].done or give_up):
            mine, reply = self.open.popleft()
            theirs = reply.message
            if theirs is None:
                reason = f"rank {self.sender} sent nothing: it is unwatched, dead, slow or has another model"
                for code in (DRIFT, BUFFERS, SAME_DATA, OVERLAP):
                    context.blind(reason, code.slug)
                continue
            if self.sender < self._peers.rank and len(mine["steps"]) == len(theirs["steps"]):
                # The ranks' step numbers differ if one of them has trained something on the side.
                mine |= {key: theirs[key] for key in ("step", "steps", "looked")}
            self._data.add(mine["batches"], theirs["batches"])
            if self._parameters and mine["witnesses"] == theirs["witnesses"]:
                self._judge_weights(mine, theirs, context)
            if self.judges_data and (self._declared or self._drift.in_step):
                self._judge_replica(mine, theirs, context)

    def _judge_weights(self, mine: Report, theirs: Report, context: Context) -> None:
        finding = self._drift.add(mine, theirs, self._data.differs)
        self._report(finding, mine, context)
        if self._drift.in_step:
            context.passed(DRIFT.slug)
        elif self._drift.compared:
            context.skip("the ranks' weights were not seen to move together", DRIFT.slug)

    def _judge_replica(self, mine: Report, theirs: Report, context: Context) -> None:
        findings = [
            self._data.samplers(mine["data"], theirs["data"]),
            self._data.same_data(mine["last"]),
            self._data.overlap(mine["data"], theirs["data"]),
        ]
        self._report(next(filter(None, findings), None), mine, context)
        if self._data.differs:
            context.passed(SAME_DATA.slug)
        if any(key in mine["data"] and key in theirs["data"] for key in ("sampler", "rows")):
            context.passed(OVERLAP.slug)
        else:
            context.skip("no DataLoader was seen to feed the training", OVERLAP.slug)
        if "buffers" in mine and "buffers" in theirs:
            finding = compare_buffers(mine, theirs, self.pair, context.run.first_step, self._has_own_parts)
            context.passed(BUFFERS.slug)
            self._report(finding, mine, context)

    def _report(self, finding: Finding | None, mine: Report, context: Context) -> None:
        """Not with the step and rank that happen to notice it, so that all ranks' findings merge."""
        if finding is not None:
            step = mine["step"] if finding.step is None else finding.step
            context.report(replace(finding, step=step, rank=min(self.pair.ranks)))


def _is_whole(gradient: object) -> bool:
    """A partial gradient rightly differs between ranks."""
    return not any(placement.is_partial() for placement in getattr(gradient, "placements", ()))


def links_for(spread: Spread, peers: Peers, node_size: int) -> Iterator[Link]:
    for replicas in spread.replicas:
        yield Link(replicas, 1, spread, peers)
    undeclared = next((group.ranks for group in spread.replicas if group.bond is Bond.UNDECLARED), ())
    ranks = spread.data_parallel or ()
    covered = undeclared == ranks or any(group.ranks == ranks for group in spread.replicas)
    # Ranks that split the data by their local rank are equal to those on the next node.
    per_node = sum(rank // node_size == peers.rank // node_size for rank in ranks)
    for distance in sorted({1, per_node, len(ranks) // 2} - ({1} if covered else set())):
        if 0 < distance < len(ranks):
            yield Link(Replicas(Bond.DATA, ranks), distance, spread, peers)
