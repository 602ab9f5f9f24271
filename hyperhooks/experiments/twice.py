"""Run it twice: the same batch and random state must give the same loss."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch

from hyperhooks._torch.modules import buffer_table, non_persistent_buffers
from hyperhooks.events.model import unwrap
from hyperhooks.experiments.lab.baseline import Baseline
from hyperhooks.experiments.lab.batches import why_unrelated
from hyperhooks.experiments.lab.graph import Op
from hyperhooks.experiments.lab.laboratory import Conditions, Lab
from hyperhooks.experiments.lab.narrowing import at, first_difference
from hyperhooks.experiments.lab.numbers import sample
from hyperhooks.experiments.lab.state import State
from hyperhooks.experiments.lab.tape import Tape
from hyperhooks.findings import Code, Finding, Severity

NOT_REPEATABLE = Code("not-repeatable", Severity.INFO)
STATE_LEAKS = Code(
    "state-leaks-between-calls",
    Severity.ERROR,
    "each batch starts from what other samples have left behind, so results depend on the order of batches.",
    explains=("state-not-saved",),
)


def run(lab: Lab, tape: Tape) -> list[Finding]:
    findings = []
    first, second = lab.run(tape, note=sample), lab.run(tape, note=sample)
    if not torch.equal(first.loss, second.loss) and (op := first_difference(first, second)):
        share = abs(float(second.loss) / (float(first.loss) or 1.0) - 1)
        message = f"Two runs from one random state differ by {share:.1e} of the loss, starting at {op}."
        findings.append(NOT_REPEATABLE.finding(message, **at(op)))
    earlier = [other for other in lab.tapes[: lab.tapes.index(tape)] if other.place == tape.place]
    if earlier:
        base = Baseline.of(lab, tape)
        carried = next(_carried_by_model(base, earlier[-1]), None) or next(_carried_by_loop(base), None)
        findings += [_finding(*carried, why_unrelated(base, earlier[-1]))] if carried else []
    return findings


def _carried_by_model(base: Baseline, earlier: Tape) -> Iterator[tuple[str, Op]]:
    """What a call writes, the loop leaves alone, and the next call's outputs depend on."""
    lab, tape = base.lab, base.tape
    reset = tape.before.differences(earlier.after)
    slots = [slot for slot in tape.after.differences(tape.before) if slot not in reset]
    for training in (False, True) if slots else ():
        conditions = Conditions(training or base.conditions.training, base.conditions.dtype)
        rerun = partial(lab.run, tape, conditions, keep=base.keys, note=sample)
        plain, left = rerun(), State(*tape.models)
        for slot in [slot for slot in left.differences(tape.before) if slot in slots]:
            module, key = left.owner(slot)
            per_sample = any(map(base.has_rows, left.tensors(slot)))
            is_saved = key in buffer_table(module) and key not in non_persistent_buffers(module)
            # Running statistics, codebooks and queues are meant to last. They are saved, or rest in eval.
            if (is_saved and training) or ((is_saved or training) and not per_sample):
                continue
            again = rerun(prepare=partial(left.put, [slot]))
            op = first_difference(plain, again, 10 * base.noise)
            if op is not None and base.any_moved(again, base.last_outputs, plain):
                yield lab.names.of_attribute(module, key), op


def _carried_by_loop(base: Baseline) -> Iterator[tuple[str, Op]]:
    for value, (entry, name) in base.tape.fields.items():
        if value.carried_from is not None and unwrap(value.carried_from) is unwrap(entry.function):
            users = (op for op in base.graph.path_ops if value in op.inputs)
            if value in base.inside and base.contents and (op := next(users, None)):
                yield name, op


def _finding(name: str, op: Op, reason: str | None) -> Finding:
    message = f"`{name}` carries state from one call into the next, where {op} reads it."
    details = {**at(op), "owner_fqn": name}
    if reason is None:
        message += " That is right if each batch continues the one before."
        return STATE_LEAKS.finding(message, severity=Severity.INFO, why_unsafe="", **details)
    return STATE_LEAKS.finding(
        f"{message}\nBut a batch does not continue the one before: {reason}.",
        remediation="start each batch from a fresh state, or feed consecutive pieces of the same streams.",
        **details,
    )
