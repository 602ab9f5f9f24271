from __future__ import annotations

from typing import Annotated

import typer

from hyperhooks.cli._output import FINE, JsonFlag, print_json
from hyperhooks.files import InputError, nearest


def command(
    code: Annotated[str | None, typer.Argument(help="A finding's code. Without one, all are listed.")] = None,
    as_json: JsonFlag = False,
) -> int:
    """Print what the docs say of a finding's code."""
    from hyperhooks.report.explanations import explanations

    sections = explanations()
    if code is None:
        print_json({"codes": sorted(sections)}) if as_json else print("\n".join(sorted(sections)))
        return FINE
    spelt = code.strip().strip("[]").lower()
    known = spelt if spelt in sections else spelt.replace("_", "-")
    if known not in sections:
        similar = nearest(known, sections)
        advice = f"Did you mean '{similar[0]}'?" if similar else "`hyperhooks explain` lists them."
        raise InputError(f"'{code}' is no finding code. {advice}")
    print_json({"code": known, "text": sections[known]}) if as_json else print(
        f"{known}\n\n{sections[known]}"
    )
    return FINE
