"""Runs every experiment, and says of each whether it passed, failed or could not run."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator

from hyperhooks.events.source import describe_failure
from hyperhooks.experiments import (
    fit,
    future,
    gradient,
    inputs,
    padding,
    precision,
    reload,
    samples,
    split,
    twice,
    uncompile,
)
from hyperhooks.experiments.lab.laboratory import Blind, Lab, Skip
from hyperhooks.experiments.lab.tape import Tape
from hyperhooks.findings import Check, Finding, Lapse, Status

Experiment = Callable[[Lab, Tape], list[Finding]]

# A cause comes before its symptoms, and what takes long comes last.
EXPERIMENTS: dict[str, Experiment] = {
    "run-it-twice": twice.run,
    "change-the-other-samples": samples.run,
    "change-the-future": future.run,
    "change-the-padding": padding.run,
    "change-each-input": inputs.run,
    "split-the-batch": split.run,
    "check-the-gradient": gradient.run,
    "save-and-load": reload.run,
    "raise-the-precision": precision.run,
    "uncompile-it": uncompile.run,
    "fit-one-batch": fit.run,
}
NONE_RAN = Lapse("unseen", "no experiment could run", "see the reasons of the skipped checks.")


def run_all(lab: Lab) -> Iterator[tuple[Check, list[Finding]]]:
    try:
        for name, experiment in EXPERIMENTS.items():
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                result = _run(name, experiment, lab)
            yield result
    finally:
        lab.reset()


def _run(name: str, experiment: Experiment, lab: Lab) -> tuple[Check, list[Finding]]:
    findings: list[Finding] = []
    skips: list[Check] = []
    for tape in lab.kinds:
        try:
            findings += experiment(lab, tape)
            if not tape.has_finite_loss:
                raise Blind("the loss is not finite, and no change shows in a NaN")
        except (Skip, Blind) as reason:
            skips.append(Check(name, Status.SKIPPED, str(reason), isinstance(reason, Blind)))
        except Exception as error:
            failure = f"it could not be set up ({describe_failure(error)})"
            skips.append(Check(name, Status.SKIPPED, failure, blind=True))
    if alarm := next((finding for finding in findings if finding.is_alarm), None):
        return Check(name, Status.FAILED, alarm.message.partition("\n")[0]), findings
    if blind := next((check for check in skips if check.blind), None):
        return blind, findings
    return skips[0] if len(skips) == len(lab.kinds) else Check(name, Status.PASSED), findings
