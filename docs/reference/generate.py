"""Makes the reference pages, and the rules' pages of findings, from the code: run this file."""

from __future__ import annotations

import ast
import inspect
import re
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import fields
from itertools import pairwise
from pathlib import Path
from typing import Any

import typer

import hyperhooks
from hyperhooks import config, events, findings, testing
from hyperhooks.analysis.compare.result import Entry, Outcome
from hyperhooks.bundle import BundleReport
from hyperhooks.cli import application
from hyperhooks.collector.context import Context
from hyperhooks.events.compilations import Compilation, GraphBreak
from hyperhooks.events.hook import DETAIL_OF_HANDLER
from hyperhooks.events.operators import Operator
from hyperhooks.events.trainers import TrainerLog
from hyperhooks.plan.mixture import MixturePlan, spec
from hyperhooks.plan.pipeline import Plan, options, plan_pipeline, profile
from hyperhooks.rules.pages import pages as pages_of_rules
from hyperhooks.store import Run
from hyperhooks.wiring.attach import Attachment

DOCS = Path(__file__).resolve().parent.parent
MARK = "<!-- Made from the code by `python docs/reference/generate.py`. -->"
_NOT_PUBLIC = ("self", "entries", "progress")  # the last two are for the compare command alone


def table(heads: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    heads = list(heads)
    lines = [heads, ["---"] * len(heads), *rows]
    cells = ((" ".join(cell.split()).replace("|", "\\|") for cell in line) for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def descriptions(kind: type) -> dict[str, str]:
    """The string under each attribute of a class and its bases. Python itself keeps none of them."""
    found = {}
    for base in (base for base in reversed(kind.__mro__) if base.__module__.startswith("hyperhooks")):
        body = ast.parse(textwrap.dedent(inspect.getsource(base))).body[0].body
        for node, following in pairwise(body):
            if isinstance(node, (ast.AnnAssign, ast.Assign)) and isinstance(following, ast.Expr):
                target = node.target if isinstance(node, ast.AnnAssign) else node.targets[0]
                found[target.id] = following.value.value
    return found


def call(name: str, function: Any) -> str:
    """How it is called, without the types."""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name not in _NOT_PUBLIC]
    return f"`{name}{inspect.Signature(bare)}`"


def members(kind: type, names: str | Iterable[str]) -> str:
    """Only what a page names is public, so each class's members are chosen by name."""
    described, rows = descriptions(kind), []
    for name in names.split() if isinstance(names, str) else names:
        member = inspect.getattr_static(kind, name, None)
        is_method = inspect.isfunction(member)
        text = (
            inspect.getdoc(member) if is_method or hasattr(member, "fget") or hasattr(member, "func") else ""
        )
        rows.append((call(name, member) if is_method else f"`{name}`", described.get(name) or text or ""))
    explained = [row for row in rows if row[1]]
    plain = ", ".join(name for name, text in rows if not text)
    lead = f"It has {plain}{', and what this table lists' if explained else ''}." if plain else ""
    return f"{lead}\n\n{table(('Member', 'Meaning'), explained) if explained else ''}".strip()


def keys(model: Any, leave_out: Iterable[str] = ()) -> str:
    """A key that lacks a description is an error here, so that none stays out of the docs."""
    described, rows = descriptions(model), []
    for name, field in model.model_fields.items():
        if name not in leave_out:
            has_default = not field.is_required() and field.default not in (None, [], {})
            default = f" By default `{str(field.default).lower()}`." if has_default else ""
            rows.append((f"`{field.alias or name}`", described[name] + default))
    return table(("Key", "Meaning"), rows)


def option(parameter: Any) -> tuple[str, str]:
    value = "" if getattr(parameter, "is_flag", False) else parameter.metavar or parameter.name.upper()
    flags = ", ".join(flag for flag in parameter.opts if flag.startswith("-"))
    default = f" By default `{parameter.default}`." if parameter.default else ""
    return f"`{f'{flags} {value}'.strip()}`", f"{parameter.help}{default}"


def commands(group: Any, words: str) -> Iterator[str]:
    """Not from `--help`, whose layout changes with typer's version."""
    for name, command in sorted(group.commands.items()):
        if hasattr(command, "commands"):
            yield from commands(command, f"{words} {name}")
        else:
            shown = [each for each in command.params if not each.hidden and "--json" not in each.opts]
            yield from (
                f"## {words} {name}",
                command.help,
                table(("Argument", "Meaning"), map(option, shown)),
            )


def commands_page() -> Iterator[str]:
    yield "# Commands"
    yield "Each takes `--json` too. [Configuration](../configuration.md#commands) has the exit statuses."
    yield "`hyperhooks --version` prints the version, and the kernel that computes statistics."
    yield from commands(typer.main.get_command(application()), "hyperhooks")


def config_page() -> Iterator[str]:
    yield "# Config keys"
    yield "[Configuration](../configuration.md#the-config-file) says how to write the file and turn it on."
    yield keys(config.Settings)
    yield "## An entry of findings"
    yield keys(config.Rule)
    yield "## contract"
    described = descriptions(hyperhooks.Contract)
    yield table(
        ("Key", "Meaning"), ((f"`{key}`", described[key]) for key in config.ContractSection.model_fields)
    )
    yield "## mixture"
    yield keys(config.MixtureSection)


def events_page() -> Iterator[str]:
    yield "# Hooks and events"
    yield "[Hooks](../hooks.md#your-own-hook) has an example to start from."
    yield "## Hook"
    yield inspect.getdoc(events.Hook)
    yield members(events.Hook, "checks modes wants")
    yield "## The context"
    yield "A handler acts through it. Its `run` has `step`, `rank`, `roots` (the models) and `optimizers`."
    yield members(Context, "report passed skip blind measure record series note sleep replay")
    yield "## Events"
    yield "Every event has `step`, `mode`, and `micro`, which counts the step's finished backward passes."
    yield "Hooks share an event, and its tensors are the run's own. Change neither, and keep no tensor."
    exported = [kind for kind in vars(events).values() if isinstance(kind, type) and hasattr(kind, "handler")]
    for kind in sorted(
        [*exported, Operator, Compilation, GraphBreak, TrainerLog], key=lambda kind: kind.handler
    ):
        detail = DETAIL_OF_HANDLER.get(kind.handler)
        yield f"### {kind.handler}"
        yield inspect.getdoc(kind) + (
            f" It is costly, and belongs to `Detail.{detail.name}`." if detail else ""
        )
        own = [each.name for each in fields(kind) if each.name not in ("step", "micro", "mode")]
        yield members(kind, [name.removeprefix("read_") for name in own if not name.startswith("_")])


def findings_page() -> Iterator[str]:
    yield "# Findings"
    yield "`hyperhooks explain CODE` prints what these pages say about a code."
    written = {path.name: path.read_text("utf-8") for path in (DOCS / "findings").glob("*.md")}
    for name, page in sorted((written | pages_of_rules()).items()):
        yield f"## [{re.search(r'^# (.*)', page, re.MULTILINE)[1]}](../findings/{name})"
        codes = re.findall(r"^## (\S+)$", page, re.MULTILINE)
        yield ", ".join(f"[`{code}`](../findings/{name}#{code.replace(':', '')})" for code in codes)


def planners_page() -> Iterator[str]:
    yield "# The planners' files and results"
    yield "## Pipeline config"
    yield "These keys stand under `pipeline_config` in the `--config` of [plan pipeline](../pipeline.md)."
    yield keys(options._Config)
    yield "## Pipeline profile"
    yield "`layers_description` lists groups of equal layers in model order. Each group has these keys."
    yield keys(profile._Entry, leave_out=[key for kind in profile.KIND_KEYS.values() for key in kind[:3]])
    yield (
        "A body group offers each kind of recompute whose memory key it has. The default backward time is "
        "2 × `time` × (1 + coefficient). `recompute_time` may have SAPP-PPB's trailing space."
    )
    heads = ("Kind", "MB of activations for a micro-batch", "Backward time", "Coefficient", "Its default")
    yield table(heads, ([f"`{key}`" for key in (name, *kind)] for name, kind in profile.KIND_KEYS.items()))
    yield "## Pipeline plan"
    yield f"{call('plan_pipeline', plan_pipeline)} returns a `Plan`. `--json` prints its `to_json()`."
    yield members(
        Plan,
        "status fits step_time peak_memory chunks schedule smallest_limit even gain_over_even lower_bound "
        "gap device_time label notes sweep evaluated",
    )
    yield "## Mixture file"
    yield "These keys stand at the top of the file that [plan mixture](../mixture.md) reads."
    yield keys(spec.Mixture)
    yield "Each task has these. It takes the first three from the top, unless it has its own."
    yield keys(spec.Task)
    yield "## Mixture plan"
    yield "A `MixturePlan` has `Fraction`s for numbers, and its `to_json()` is what `--json` prints."
    yield members(MixturePlan, "ok steps tasks findings interleave_probabilities megatron_data_path")


def python_page() -> Iterator[str]:
    yield "# Python"
    yield f"`hyperhooks` exports {', '.join(f'`{name}`' for name in hyperhooks.__all__)}."
    yield "Beyond these, only what a page of these docs names is public."
    yield "## Functions and hooks"
    exported = {name: getattr(hyperhooks, name) for name in hyperhooks.__all__}
    exported |= {f"testing.{name}": getattr(testing, name) for name in testing.__all__}
    for name, value in exported.items():
        if inspect.isfunction(value) or events.Hook in value.__mro__[1:]:
            yield from (f"### {name}", call(name, value), inspect.cleandoc(value.__doc__ or ""))
    sections = {
        "What attach returns": (Attachment, "verdict findings checks path close"),
        "A run": (
            Run,
            "path format verdict status steps ranks recorded_ranks progress findings checks damaged stats "
            "stat_steps iter_stats series note artifacts artifact values",
        ),
        "A finding": (
            findings.Finding,
            "code severity step rank phase owner_fqn name_in_model message facts why_unsafe remediation "
            "related_config",
        ),
        "A check": (findings.Check, "name status reason blind"),
        "A comparison": (
            Outcome,
            "equal verdict a b exact first_divergence setup steps tensors incomplete follows first_drift "
            "worst_drift sensitivity only_a only_b notes depth to_json",
        ),
        "An entry of a comparison": (Entry, Entry._fields),
        "A bundle's report": (
            BundleReport,
            "ok kind checks findings errors warnings contract paths artifacts next_checks to_json",
        ),
    }
    for title, (kind, names) in sections.items():
        yield f"## {title}"
        yield members(kind, names)


def pages() -> dict[Path, str]:
    makers = (commands_page, config_page, events_page, findings_page, planners_page, python_page)
    made = {DOCS / "findings" / name: page for name, page in pages_of_rules().items()}
    for make in makers:
        text = "\n\n".join(filter(None, make()))
        made[DOCS / "reference" / f"{make.__name__.removesuffix('_page')}.md"] = f"{MARK}\n{text}\n"
    return made


if __name__ == "__main__":
    for path, page in pages().items():
        path.write_text(page, encoding="utf-8")
