from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from hyperhooks.cli._output import FINE, JsonFlag, print_json
from hyperhooks.files import InputError, nearest

if TYPE_CHECKING:
    from hyperhooks.rules import Rule


def _rules_in(config: str) -> list[Rule]:
    from hyperhooks.config import is_config_file
    from hyperhooks.rules import Rule
    from hyperhooks.wiring.plugins import load_plugins
    from hyperhooks.wiring.settings import load_settings

    plugins = load_plugins(load_settings(config).plugins) if is_config_file(config) else []
    return [item for item in plugins if isinstance(item, Rule)]


def command(
    code: Annotated[str | None, typer.Argument(help="A finding's code. Without one, all are listed.")] = None,
    config: Annotated[
        str | None, typer.Option(envvar="HYPERHOOKS", help="A config file whose plugins have further rules.")
    ] = None,
    as_json: JsonFlag = False,
) -> int:
    """Print what a finding's code means."""
    from hyperhooks.report.explanations import explanations

    sections = explanations(_rules_in(config) if config else ())
    if code is None:
        if as_json:
            print_json({"codes": sorted(sections)})
        else:
            print("\n".join(sorted(sections)))
        return FINE
    spelt = code.strip().strip("[]").lower()
    known = spelt if spelt in sections else spelt.replace("_", "-")
    if known not in sections:
        similar = nearest(known, sections)
        advice = f"Did you mean '{similar[0]}'?" if similar else "`hyperhooks explain` lists them."
        raise InputError(f"'{code}' is no finding code. {advice}")
    if as_json:
        print_json({"code": known, "text": sections[known]})
    else:
        print(f"{known}\n\n{sections[known]}")
    return FINE
