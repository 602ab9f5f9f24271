"""Holds each rank's weights, buffers and data against its neighbours'."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from torch.nn import Parameter

from hyperhooks._torch.distributed import ddp_joins, ddp_parameters, ddp_reduced_count
from hyperhooks._torch.modules import named_tensors
from hyperhooks.collector.context import Context
from hyperhooks.events import (
    BackwardEnd,
    Batch,
    BeforeUpdate,
    Event,
    FinalGradients,
    Hook,
    LoaderEnd,
    Mode,
    Param,
    Root,
    RootCall,
    RootReturn,
    StepStart,
    UpdateSkipped,
    Wake,
)
from hyperhooks.events.optimizers import trained_by
from hyperhooks.events.ranks import Peers, Spread
from hyperhooks.events.source import source_line
from hyperhooks.hooks.ranks.buffers import Readings, read_buffers, unchanged
from hyperhooks.hooks.ranks.codes import BUFFERS, DRIFT, OVERLAP, SAME_DATA
from hyperhooks.hooks.ranks.data import WINDOW
from hyperhooks.hooks.ranks.drift import Report
from hyperhooks.hooks.ranks.inputs import InputRecorder, StepData
from hyperhooks.hooks.ranks.links import Link, links_for

_PERIOD = 256
_BUFFER_UPDATES = 4
_MOST_GONE = 8
_FEWEST_COLLECTIVES = 4
_SETTINGS = ("lr", "weight_decay", "momentum", "eps")


def _is_due(updates: int) -> bool:
    """At 0, 1, 2, 4 and so on, and then at every 256th update."""
    return updates % _PERIOD == 0 or (updates < _PERIOD and updates.bit_count() == 1)


def _is_fingerprinted(updates: int) -> bool:
    return updates <= 2 * WINDOW or any(_is_due(updates + ahead) for ahead in range(WINDOW))


def _settings(optimizer: Any) -> dict[str, float]:
    groups = optimizer.param_groups[:8] if optimizer is not None else []
    return {
        key if number == 0 else f"{key} of group {number}": float(value)
        for number, group in enumerate(groups)
        for key in _SETTINGS
        if isinstance(value := group.get(key), (int, float))
    }


class ModelWatch:
    """One model. It counts that model's updates, since a rank may train something else on the side."""

    def __init__(self, root: Root) -> None:
        self.root = root
        self.spread = Spread()
        self.links: list[Link] = []
        self.stale = True
        self.updates = -1
        self.stamp: tuple[int, int] | None = None
        self.called_at: str | None = None
        self.through_wrapper = True
        self.collectives = 0
        """How many there had been at the first update."""
        self.collectives_at_call = 0
        self.exchanges_in_forward: bool | None = None
        """Whether its first training forward issued a collective. None until that has returned."""
        self.settings: dict[str, float] = {}
        self._steps: list[int] = []
        self._batches: list[StepData] = []
        self._looked: int | None = None
        self._lapse: dict[str, Any] = {}
        self._buffers: Readings | None = None

    def add_update(self, step: int, data: StepData | None) -> None:
        self._steps.append(step)
        if data is not None:
            self._batches.append(data)
        if not self._lapse and self.spread.wrappers:
            self._lapse = self._why_unsynchronised(thorough=False)
        for link in self.links:
            link.sample()

    def _why_unsynchronised(self, thorough: bool) -> dict[str, Any]:
        """What this rank alone can see of why DDP has not averaged the gradients."""
        for wrapper in [alive for ref in self.spread.wrappers if (alive := ref()) is not None]:
            state = vars(wrapper)
            if not self.through_wrapper and wrapper.module is self.root.module:
                return {"cause": "bypassed", "source": self.called_at}
            if not state.get("require_forward_param_sync", True):
                return {"cause": "no_sync"}
            if thorough and _has_unregistered(wrapper):
                return {"cause": "unregistered"}
        return {}

    def report(self, last: bool) -> Report:
        report: Report = {
            "updates": self.updates,
            "last": last,
            "root": self.root.name,
            "steps": self._steps,
            "looked": self._looked,
            "batches": self._batches,
            "sync": {} if last else self._why_unsynchronised(thorough=True),
            "lapse": self._lapse,
            "averages_weights": self.spread.averages_weights,
            "exchanges_in_forward": self.exchanges_in_forward,
            "wrapped": self.spread.data_parallel is not None,
        }
        if self.updates == 0 and not last:
            self._buffers = read_buffers(self.root)
        elif self._buffers is not None and (self.updates >= _BUFFER_UPDATES or (last and self.updates)):
            report["buffers"], self._buffers = unchanged(self._buffers, read_buffers(self.root)), None
        report["step"] = self._looked = self._steps[-1] if self._steps else self._looked
        self._steps, self._batches, self._lapse = [], [], {}
        return report


def _has_unregistered(wrapper: Any) -> bool:
    known = set(map(id, ddp_parameters(wrapper)))
    trained = [
        tensor
        for name, tensor in named_tensors(wrapper.module)
        if isinstance(tensor, Parameter) and tensor.requires_grad and name not in wrapper.parameters_to_ignore
    ]
    reduced = ddp_reduced_count(wrapper) or len(trained)
    return len(trained) > reduced or not known.issuperset(map(id, trained))


class ReplicaHook(Hook):
    checks = tuple(code.slug for code in (DRIFT, BUFFERS, SAME_DATA, OVERLAP))
    modes = (Mode.TRAIN, Mode.EVAL)

    def __init__(self, peers: Peers, survey: Callable[[Root], Spread], node_size: int) -> None:
        self._peers, self._survey, self._node_size = peers, survey, node_size
        self._watches: dict[Root, ModelWatch] = {}
        self._topics: Counter[str] = Counter()
        self._inputs = InputRecorder()
        self._step_data: StepData | None = None
        self._loss: float | None = None
        self._ended = False

    def on_wake(self, event: Wake, context: Context) -> None:
        if event.reasons & {"model", "optimizer", "unfreeze"}:
            # A model that is gone still has a last comparison to come.
            gone = [root for root in self._watches if root.module is None]
            for root in gone[:-_MOST_GONE]:
                del self._watches[root]
            for watch in self._watches.values():
                watch.stale = True

    def on_step_start(self, event: StepStart, context: Context) -> None:
        self._inputs.start_step()
        self._step_data = None
        for watch in self._watches.values():
            watch.through_wrapper = True
            for link in watch.links:
                link.judge(context)

    def on_batch(self, event: Batch, context: Context) -> None:
        self._inputs.add_batch(event)

    def on_loader_end(self, event: LoaderEnd, context: Context) -> None:
        self._inputs.loaders.add_end(event)

    def on_root_call(self, event: RootCall, context: Context) -> None:
        self._inputs.add_call(event)
        if event.mode is Mode.TRAIN:
            watch = self._watch(event.call.root)
            watch.through_wrapper = event.module is not watch.root.module and not event.call.name
            if not watch.through_wrapper and watch.called_at is None:
                watch.called_at = source_line(own_code=True)
            if watch.exchanges_in_forward is None:
                watch.collectives_at_call = self._peers.collectives()

    def on_root_return(self, event: RootReturn, context: Context) -> None:
        if event.mode is Mode.TRAIN and (watch := self._watch(event.call.root)).exchanges_in_forward is None:
            watch.exchanges_in_forward = self._peers.collectives() > watch.collectives_at_call

    def on_backward_end(self, event: BackwardEnd, context: Context) -> None:
        self._inputs.add_backward(event)

    def on_final_gradients(self, event: FinalGradients, context: Context) -> None:
        self._loss = event.norms.loss if event.norms.readable else None
        if event.optimizer is None:
            self._update(event, None, event.parameters, context)

    def on_before_update(self, event: BeforeUpdate, context: Context) -> None:
        self._update(event, event.optimizer, event.parameters, context)

    def on_update_skipped(self, event: UpdateSkipped, context: Context) -> None:
        held = set(map(id, trained_by(event.optimizer)))
        parameters = [p for root in self._watches for p in root.parameters if id(p.tensor) in held]
        self._update(event, event.optimizer, parameters, context)

    def _watch(self, root: Root) -> ModelWatch:
        if root not in self._watches:
            self._watches[root] = ModelWatch(root)
        return self._watches[root]

    def _update(self, event: Event, optimizer: Any, parameters: Sequence[Param], context: Context) -> None:
        """Just before an update the weights are sharded as usual, and the gradients are final."""
        stamp = (event.step, event.micro if optimizer is None else 0)
        roots = context.run.roots
        updated = dict.fromkeys(param.root for param in (parameters if roots[1:] else parameters[:1]))
        for root in updated:
            watch = self._watch(root)
            if watch.stamp == stamp or self._ended:
                continue
            watch.stamp = stamp
            if watch.stale:
                self._connect(watch, context)
            watch.updates += 1
            if self._inputs.recording and self._step_data is None:
                self._step_data = self._inputs.end_step(event.step, self._loss)
            watch.add_update(event.step, self._step_data if _is_fingerprinted(watch.updates) else None)
            watch.settings = _settings(optimizer)
            if _is_due(watch.updates):
                self._send(watch, context, last=False)
        upcoming = (watch.updates + 1 for watch in self._watches.values() if watch.links)
        self._inputs.recording = any(map(_is_fingerprinted, upcoming))

    def _connect(self, watch: ModelWatch, context: Context) -> None:
        watch.stale, watch.spread = False, self._survey(watch.root)
        links = list(links_for(watch.spread, self._peers, self._node_size))
        known = {link.topic: link for link in watch.links}
        for link in links:
            if link.topic not in known:
                self._topics[link.topic] += 1
                link.number = self._topics[link.topic]
        watch.links = [known.get(link.topic, link) for link in links]
        if not any(replicas.parameters for replicas in watch.spread.replicas):
            context.skip("no parameter is replicated on another rank", DRIFT.slug)
        if not any(link.judges_data for link in links):
            for code in (BUFFERS, SAME_DATA, OVERLAP):
                context.skip("this rank has no data-parallel peer", code.slug)

    def _send(self, watch: ModelWatch, context: Context, last: bool) -> None:
        report = watch.report(last)
        if any(ddp_joins(ref()) for ref in watch.spread.wrappers):
            context.blind("under DDP's Join, ranks take different numbers of steps, which cannot be lined up")
            for link in watch.links:
                link.drop_samples()
            return
        collectives = self._peers.collectives()
        if watch.updates == 0:
            watch.collectives = collectives
        report |= {
            "settings": watch.settings,
            "has_loss": self._loss is not None,
            "communicates": collectives - watch.collectives >= max(watch.updates, _FEWEST_COLLECTIVES),
            "data": self._inputs.describe(with_rows=WINDOW <= watch.updates <= _PERIOD or last),
        }
        for link in watch.links:
            link.send(report)

    def on_group_end(self, event: Event, context: Context) -> None:
        if self._ended:
            return
        self._ended, self._inputs.recording = True, False
        for watch in self._watches.values():
            if watch.links:
                self._send(watch, context, last=True)
        links = [link for watch in self._watches.values() for link in watch.links]
        self._peers.finish(reply for link in links for _, reply in link.open)
        for link in links:
            link.judge(context, give_up=True)

    on_run_end = on_group_end
