"""Ends the audit of a script that has been taken over, runs the experiments, and closes the record."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from hyperhooks.collector import Collector, tell
from hyperhooks.events.source import describe_failure
from hyperhooks.experiments.lab.baseline import Baseline
from hyperhooks.experiments.lab.laboratory import Lab
from hyperhooks.experiments.preview import preview
from hyperhooks.experiments.runner import EXPERIMENTS, NONE_RAN, run_all
from hyperhooks.findings import Lapse, Status, printable
from hyperhooks.objects import class_attribute, setting
from hyperhooks.runtime.core import Runtime
from hyperhooks.runtime.stack import objects_in_scope
from hyperhooks.wiring import place
from hyperhooks.wiring.check.handover import Handover
from hyperhooks.wiring.check.ranks import Ranks

_GRACE_SECONDS = 60
"""For a run that has begun within the budget. After that, it is taken to hang."""


def judge(runtime: Runtime, make_lab: Callable[[], Lab] | None, handover: Handover, has_failed: bool) -> None:
    collector, run = runtime.collector, runtime.run
    collector.stops_on = None
    runtime.shield(runtime.unseen.finish)
    runtime.finish()
    runtime.stop()
    collector.release()
    ranks = Ranks() if run.world_size > 1 and place.has_process_group() and not has_failed else None
    watchdog = threading.Timer(2 * handover.seconds + _GRACE_SECONDS, _give_up, (collector, handover))
    watchdog.daemon = True
    watchdog.start()
    try:
        with torch.inference_mode(False):
            lab = None if has_failed or make_lab is None else make_lab()
            if lab is not None:
                _free_memory(lab)
            if run.rank == 0:
                why_not = "the script failed" if has_failed else "no pass could be recorded"
                _lead(collector, lab, ranks, why_not)
            elif ranks is not None:
                ranks.follow(lab)
    except Exception as error:
        collector.add_lapse("check", Lapse("failure", f"the experiments failed ({describe_failure(error)})"))
    watchdog.cancel()
    _close(collector, handover, "failed" if has_failed else "finished")
    if ranks is not None:
        if run.rank == 0:
            ranks.tell(None)
        ranks.wait_for_all()


def _free_memory(lab: Lab) -> None:
    """The script will not go on, so its gradients and moments make room for ours."""
    for optimizer in lab.optimizers:
        optimizer.state.clear()
    for model in lab.whole_models:
        model.zero_grad()


def _lead(collector: Collector, lab: Lab | None, ranks: Ranks | None, why_not: str) -> None:
    collector.ledger.declare(EXPERIMENTS)
    if lab is None:
        for name in EXPERIMENTS:
            collector.ledger.blind(name, why_not)
        collector.add_lapse("check", Lapse("unseen", f"no experiment ran, as {why_not}"))
        return
    lab.tell_ranks = ranks.tell if ranks else None
    tell(
        f"\nhyperhooks: the script has stopped after {collector.run.steps} steps, and the experiments begin."
    )
    with contextlib.suppress(Exception):  # each experiment will give the reason
        tell("\n" + preview(Baseline.of(lab, lab.kinds[-1]), _tokenizer(collector, lab)) + "\n")
    began, has_run = time.monotonic(), False
    for number, (check, findings) in enumerate(run_all(lab), 1):
        for finding in findings:
            collector.report(finding, check.name)
        if check.status is Status.PASSED:
            collector.ledger.passed(check.name)
        elif check.status is Status.SKIPPED:
            (collector.ledger.blind if check.blind else collector.ledger.skip)(check.name, check.reason)
        has_run |= check.status is not Status.SKIPPED
        reason = f": {check.reason}" if check.status is Status.SKIPPED else ""
        progress = f"[{number:2}/{len(EXPERIMENTS)}, {time.monotonic() - began:3.0f} s]"
        tell(printable(f"{progress} {check.name} {check.status}{reason}"))
    tell("")
    if not has_run:
        collector.add_lapse("check", NONE_RAN)


def _tokenizer(collector: Collector, lab: Lab) -> Any:
    """The script's own; failing that, the one that lies beside a transformers model on this disk."""
    trainer = collector.run.trainer
    candidates = [*(trainer.processors if trainer else ()), *objects_in_scope()]
    candidates += [setting(item, "tokenizer") for item in candidates]
    for item in candidates:
        if class_attribute(item, "special_tokens_map") is not None:
            return item
    for source in filter(None, (setting(part, "name_or_path") for part in lab.whole_models)):
        with contextlib.suppress(Exception):
            return sys.modules["transformers"].AutoTokenizer.from_pretrained(source, local_files_only=True)
    return None


def _close(collector: Collector, handover: Handover, status: str) -> None:
    collector.close(status)
    if collector.path is not None:
        handover.note("record", collector.path)
    if status == "finished":
        handover.note("judged", collector.run.rank)


def _give_up(collector: Collector, handover: Handover) -> None:
    try:
        lapse = Lapse("failure", "an experiment ran far over the time budget", "raise it with --seconds.")
        collector.add_lapse("check", lapse)
        _close(collector, handover, "finished")
    finally:
        wait_to_be_ended(handover)


def wait_to_be_ended(handover: Handover) -> NoReturn:
    """The command ends all processes at once. If this one just left, a launcher or a parent would go on."""
    try:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        handover.note("done", os.getpid())
        time.sleep(_GRACE_SECONDS if handover.notes("command") else 0)
    finally:
        os._exit(0)
