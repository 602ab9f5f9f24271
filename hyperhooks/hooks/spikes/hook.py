"""Fills the ring, and says which layer and whose batch a spike came from."""

from __future__ import annotations

import math
from collections import deque
from statistics import median
from typing import Any

import numpy as np

from hyperhooks.collector.context import Context
from hyperhooks.events import Clip, FinalGradients, Hook, RootCall, StepEnd, StepStart, Wake
from hyperhooks.findings import Code, Severity
from hyperhooks.hooks.spikes.outliers import LEAD_STEPS, deviation, excess, first_mover
from hyperhooks.hooks.spikes.ring import StepRecord, WeightSampler, glance_at, layer_of
from hyperhooks.names import in_words
from hyperhooks.tensors.nested import flatten

SPIKE = Code("spike", Severity.INFO, "one such step can undo days of training, or be harmless.")

RING_STEPS = 64
_MOST_INPUTS = 8
_LEAST_RISE = {"loss": 0.25, "grad_norm": 3.0}
_WORDS = {"loss": "loss", "grad_norm": "gradient norm"}
_ALWAYS_KEPT = 10


class SpikeHook(Hook):
    optional = ("on_clip",)

    def __init__(self) -> None:
        self._ring: deque[StepRecord] = deque(maxlen=RING_STEPS)
        self._history: dict[str, deque[float]] = {name: deque(maxlen=RING_STEPS) for name in _LEAST_RISE}
        self._current = StepRecord(0)
        self._sampler: WeightSampler | None = None
        self._field_names: dict[tuple[Any, ...], list[str]] = {}
        self._kept: list[tuple[int, float]] = []

    def on_wake(self, event: Wake, context: Context) -> None:
        if event.reasons != {"evaluation"}:
            self._sampler = None

    def on_step_start(self, event: StepStart, context: Context) -> None:
        self._current = StepRecord(event.step)

    def on_root_call(self, event: RootCall, context: Context) -> None:
        inputs = self._current.inputs
        if len(inputs) >= _MOST_INPUTS:
            return
        found = [*flatten(event.args, 4), *flatten(event.kwargs, 4)]
        key = (event.call.name, *(slot for slot, _ in found))
        if key not in self._field_names and len(self._field_names) < 64:
            names = {id(value): name for name, value in event.fields.items()}
            self._field_names[key] = [names.get(id(tensor), slot) for slot, tensor in found]
        for name, (_, tensor) in zip(self._field_names.get(key, key[1:]), found, strict=True):
            # What requires grad is another model's output, and no part of the batch.
            if not tensor.requires_grad and len(inputs) < _MOST_INPUTS:
                inputs.append((name, *glance_at(tensor)))

    def on_final_gradients(self, event: FinalGradients, context: Context) -> None:
        if event.norms.readable:
            self._current.gradients[id(event.optimizer)] = event.norms

    def on_clip(self, event: Clip, context: Context) -> None:
        if event.tensors and event.total_norm is not None:
            self._current.clip_limit = event.limit

    def on_step_end(self, event: StepEnd, context: Context) -> None:
        record, roots = self._current, context.run.roots
        record.loss = event.loss
        if self._sampler is None:
            trained = [root for root in roots if root.trained]
            self._sampler = WeightSampler(
                [param for root in trained for param in root.parameters], len(trained) > 1
            )
        record.sampler, record.weights = self._sampler, self._sampler.take()
        self._ring.append(record)
        rises = {}
        for name, value in (("loss", record.loss), ("grad_norm", record.grad_norm)):
            if value is not None and math.isfinite(value):
                usual = list(self._history[name])[:-LEAD_STEPS]
                rises[name] = (excess(value, usual, _LEAST_RISE[name]), value, usual)
                self._history[name].append(value)
        size = max((rise for rise, _, _ in rises.values()), default=0.0)
        if size > 1 and self._is_worth_keeping(event.step, size):
            self._kept.append((event.step, size))
            self._report(rises, context)

    def _is_worth_keeping(self, step: int, size: float) -> bool:
        """Not the tail of the last spike; and a noisy run must leave room for the one that matters."""
        if self._kept and step - self._kept[-1][0] <= LEAD_STEPS and size < 10 * self._kept[-1][1]:
            return False
        sizes = [size for _, size in self._kept]
        if len(sizes) < _ALWAYS_KEPT:
            return True
        return size > (median(sizes) if len(sizes) < 3 * _ALWAYS_KEPT else max(sizes))

    def _report(self, rises: dict[str, tuple[float, float, list[float]]], context: Context) -> None:
        run, ring = context.run, list(self._ring)
        trained = [root for root in run.roots if root.trained]
        layers = {param: layer_of(param, len(trained) > 1) for root in trained for param in root.parameters}
        steps = [record.describe(before, layers) for before, record in zip([None, *ring], ring, strict=False)]
        note = f"spike-{run.step}"
        context.note(note, {"step": run.step, "rank": run.rank, "steps": steps})

        risen = [
            f"the {_WORDS[name]} rose from {median(usual):.3g} to {value:.3g}"
            for name, (rise, value, usual) in rises.items()
            if rise > 1
        ]
        lines = [" and ".join(risen).capitalize() + "."]
        mover = _moved_first(steps)
        if mover is not None:
            rise = "at step {step} its {what} was {ratio:.3g} times the usual".format(**mover)
            lines.append(f"{in_words(mover['layer'])} moved first: {rise}.")
        loss_rise = rises["loss"][0] if "loss" in rises else 0.0
        odd_field, oddness = _odd_input(steps)
        whose = f"The batch of rank {run.rank}" if run.world_size > 1 else "The batch"
        if oddness > 1:
            lines.append(f"{whose} stood out, by the size of the values in {odd_field}.")
        elif loss_rise > 1 and run.world_size > 1:
            lines.append(f"{whose} stood out, by its loss.")
        facts = {
            "recurs": True,
            "score": max(oddness, loss_rise),
            "note": note,
            "moved_first": mover,
            "odd_field": odd_field if oddness > 1 else None,
            **{name: steps[-1][name] for name in ("loss", "grad_norm", "clipped_grad_norm", "batch")},
        }
        finding = SPIKE.finding(
            "\n".join(lines),
            phase="backward",
            owner_fqn=mover and mover["layer"],
            facts=facts,
            remediation=f"look at this step's batch. The record's note {note} has the steps before it.",
        )
        context.report(finding)


def _moved_first(steps: list[dict[str, Any]]) -> dict[str, Any] | None:
    movers = []
    for key, what in (("gradient_norms", "gradient"), ("update_norms", "update")):
        layers = list(steps[-1][key])
        known = [step for step in steps if step[key] and all(map(math.isfinite, step[key].values()))]
        found = first_mover(np.array([[step[key].get(layer, 0.0) for layer in layers] for step in known]))
        if found is not None:
            row, column, ratio = found
            movers.append({"layer": layers[column], "step": known[row]["step"], "what": what, "ratio": ratio})
    return min(movers, key=lambda mover: mover["step"], default=None)


def _odd_input(steps: list[dict[str, Any]]) -> tuple[str | None, float]:
    """The field of the last step's batch that is least like those before, and by how much."""
    scores: dict[str, float] = {}
    for entry in steps[-1]["batch"]:
        usual = [old["rms"] for step in steps[:-1] for old in step["batch"] if old["field"] == entry["field"]]
        scores[entry["field"]] = max(scores.get(entry["field"], 0.0), deviation(entry["rms"], usual))
    return max(scores.items(), key=lambda item: item[1], default=(None, 0.0))
