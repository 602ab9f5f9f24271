"""Change each input: every field that a model is given must reach the loss."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from hyperhooks.experiments.lab.baseline import Baseline
from hyperhooks.experiments.lab.graph import MOVES, Op, Value, ancestors
from hyperhooks.experiments.lab.laboratory import Lab, Skip
from hyperhooks.experiments.lab.numbers import changed_at, sample
from hyperhooks.experiments.lab.replay import Run
from hyperhooks.experiments.lab.tape import Tape, argument_names
from hyperhooks.findings import Code, Finding, Severity

INPUT_IGNORED = Code(
    "input-ignored", Severity.WARNING, "the model trains without it, and cannot learn what depends on it."
)


def run(lab: Lab, tape: Tape) -> list[Finding]:
    fields = {value: place for value, place in tape.fields.items() if _varies(value)}
    if not fields:
        raise Skip("no model is given a field whose values differ")
    base = Baseline.of(lab, tape)
    reached = _read_by_loss(tape, base.graph) | _read_by_loss(tape, lab.run(tape))
    others = [other for other in lab.tapes if other is not tape and other.place == tape.place][-2:]
    findings = []
    for value, (entry, name) in fields.items():
        # A field can also act through Python, as a length does. And a step may drop a condition on purpose.
        if value in reached or _has_effect(base, value) or _is_reached_in(lab, others, name):
            continue
        findings.append(_finding(base, value, entry, name))
    return findings


def _read_by_loss(tape: Tape, run: Run) -> set[Value]:
    read = set(run.path[-1:])
    for value in reversed(run.path):
        if value in read and value.op:
            # A time step is not read by making the noisy input. Labels are read through their shifted copy.
            is_other_field = value in tape.fields and value.op.name not in MOVES
            read.update(() if value.op.takes_only_shape or is_other_field else value.inputs)
    return read


def _varies(value: Value) -> bool:
    if value.tensor.layout is not torch.strided:
        return False
    values = value.tensor.flatten()[: 2**20]
    return bool((values != values[:1]).any())


def _has_effect(base: Baseline, value: Value) -> bool:
    changes = {value.key: changed_at(torch.tensor(True))}
    try:
        plain, changed = (base.lab.run(base.tape, changes=it).loss for it in (None, changes))
        return base.any_moved(base.run(changes)) or not torch.allclose(plain, changed, base.tolerance, 0)
    except (RuntimeError, ValueError, IndexError, AssertionError):
        return True  # the model has noticed


def _is_reached_in(lab: Lab, tapes: list[Tape], name: str) -> bool:
    def twins(tape: Tape) -> Iterator[Value]:
        return (value for value, (_, other) in tape.fields.items() if other == name)

    return any(value in _read_by_loss(tape, lab.run(tape)) for tape in tapes for value in twins(tape))


def _may_be_lengths_or_ids(tape: Tape, value: Value) -> bool:
    """Classes repeat, and a diffusion's time step goes into making the noisy input."""
    if value.is_float or len(value.shape) > 1:
        return False
    numbers, others = value.tensor, [field for field in tape.fields if field is not value]
    longest = max((length for field in others for length in field.shape), default=0)
    if numbers.min() >= 1 and numbers.max() <= longest:
        return True
    # Row numbers go into the input too, but the samples themselves are then looked up by them.
    sources = ancestors(field for field in others if field.is_float)
    uses = [source for source in sources if value in source.inputs]
    if any(use.inputs[0] is not value and len(use.inputs[0].shape) > 1 for use in uses):
        return True
    return not (uses or (numbers.min() == 0 and len(numbers.unique()) < len(numbers)))


def _finding(base: Baseline, value: Value, entry: Op, name: str) -> Finding:
    reached, last = {value}, None
    for op in base.graph.ops:
        if op.outputs and not reached.isdisjoint(op.inputs):
            reached.update(op.outputs.values())
            last = op
    is_computed_on = any(item.learned for item in reached)
    message = f"{entry.kind} is given `{name}` at {entry.line}, but changing it does not change the loss.\n"
    message += f"Its last use is {last}, whose result goes nowhere." if last else "Nothing reads it."
    # A batch that is passed whole holds ids and other notes. A causal model needs no mask or lengths.
    is_signal = len(sample(value.tensor, 2**20).unique()) > 2 and not _may_be_lengths_or_ids(base.tape, value)
    is_meant = is_computed_on or (is_signal and name in argument_names(entry.function))
    return INPUT_IGNORED.finding(
        message,
        severity=Severity.WARNING if is_meant else Severity.INFO,
        owner_fqn=name,
        facts={"source": (last or entry).line, "module": (last or entry).module},
        remediation="use it where it was meant to go, or stop passing it.",
    )
