"""Uncompile it: a compiled model must give what its eager code gives, within rounding."""

from __future__ import annotations

import torch
from torch.nn import Module

from hyperhooks._torch.modules import parts_in
from hyperhooks.events.model import has_no_graph, is_compiled, unwrap
from hyperhooks.experiments.lab.departure import first_departure
from hyperhooks.experiments.lab.graph import Op
from hyperhooks.experiments.lab.laboratory import Blind, Conditions, Lab, Skip
from hyperhooks.experiments.lab.narrowing import at
from hyperhooks.experiments.lab.numbers import usual_gap
from hyperhooks.experiments.lab.tape import Tape
from hyperhooks.findings import Code, Finding, Severity
from hyperhooks.tensors.random_state import random_states

COMPILE_DIFFERS = Code(
    "compile-changes-output",
    Severity.ERROR,
    "the compiled run trains another function than the one that the code describes.",
)
_ALLOWED = {4: 0.02, 2: 0.2}
"""By the bytes of the narrowest float. Fused kernels round less often than eager ones."""


def run(lab: Lab, tape: Tape) -> list[Finding]:
    if not lab.uses_compile:
        raise Skip("nothing is compiled")
    if not any(map(compiled_parts, tape.models)):
        raise Blind("no module is compiled, and a compiled function cannot be called again")
    if tape.stored:
        raise Blind("the loss uses what a compiled model has only stored")
    # Compiled code draws other random numbers. Without any, the graph that trains is the one that is tried.
    training = next((mode for mode in (True, False) if not _draws(lab, tape, mode)), None)
    if training is None:
        raise Blind("the model draws random numbers in eval mode too")
    eager = lab.run(tape, Conditions(training, traced=False), gradients=[])
    fused = lab.run(tape, Conditions(training, traced=False, compiled=True), gradients=[])
    sizes = (value.dtype.itemsize for value in lab.run(tape).path if value.dtype.is_floating_point)
    allowed = _ALLOWED[2 if min(sizes) < 4 else 4]
    for (place, path), reference in eager.returned.items():
        error = usual_gap(reference, fused.returned[place, path]) if reference.is_floating_point() else 0
        if error > allowed:
            return [
                _finding(lab, tape.entries[place], error, first_departure(lab, tape, training, allowed / 10))
            ]
    return []


def compiled_parts(model: Module) -> list[Module]:
    """Those of `torch.compile`. TorchScript cannot be turned off."""
    return [part for part in parts_in(model) if is_compiled(part) and not has_no_graph(part)]


def _finding(lab: Lab, entry: Op, error: float, op: Op | None) -> Finding:
    parts = compiled_parts(entry.function)
    name = lab.names(unwrap(parts[0])) if len(parts) == 1 else entry.module
    message = f"Compiled, {name} gives results that are {error:.0%} off its eager ones.\n"
    if op is not None:
        return COMPILE_DIFFERS.finding(
            f"{message}The graph that Dynamo traces first departs from the eager code at {op}.",
            remediation="look just before that for code that acts otherwise while it is compiled, or leave "
            "that part out with `torch.compiler.disable`.",
            **at(op, error=error),
        )
    return COMPILE_DIFFERS.finding(
        f"{message}It is called at {entry.line}. No fault shows in its graph, so suspect the backend.",
        owner_fqn=name,
        facts={"source": entry.line, "error": error},
        remediation="find the first module that differs with `hyperhooks compare` on a compiled and an "
        "eager run, and leave it out with `torch.compiler.disable`.",
    )


def _draws(lab: Lab, tape: Tape, training: bool) -> bool:
    lab.rewind()
    before = random_states(lab.devices)
    lab.run(tape, Conditions(training, traced=False))
    return any(not torch.equal(before[device], state) for device, state in random_states(lab.devices).items())
