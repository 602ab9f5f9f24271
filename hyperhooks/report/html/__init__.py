"""The report: one HTML file that needs no server and no network."""

from __future__ import annotations

import base64
import hashlib
import json
from typing import TYPE_CHECKING, Any

from markupsafe import Markup

from hyperhooks import __version__
from hyperhooks.analysis import ProgressBar, no_progress
from hyperhooks.analysis.survey import Survey
from hyperhooks.findings import jsonable
from hyperhooks.records import RECOMPUTED_NOTE
from hyperhooks.report.html import charts, structure, tables
from hyperhooks.report.html.first_screen import FirstScreen
from hyperhooks.report.html.heat_maps import heat_maps
from hyperhooks.report.html.templating import asset, fill
from hyperhooks.report.html.two_runs import TwoRuns
from hyperhooks.report.overview import RECOMPUTED_ROWS
from hyperhooks.store import Run

if TYPE_CHECKING:
    from hyperhooks.analysis.compare import Comparison

HOW_TO_GET_CHARTS = "pip install 'hyperhooks[report]'"
_PAGE_SCRIPTS = ("search.js", "tree.js")
_CHART_SCRIPTS = ("charts.js", "cursor.js", "curves.js", "depth.js", "heat_maps.js")


def chart_library() -> str | None:
    """plotly.js, as its makers ship it in their Python package."""
    try:
        from plotly.offline import get_plotlyjs
    except ImportError:
        return None
    return str(get_plotlyjs())


def render(
    run: Run, library: str | None, comparison: Comparison | None = None, progress: ProgressBar = no_progress
) -> str:
    """The page. Without `library` it has no charts."""
    survey = Survey(run, progress)
    two_runs = None if comparison is None else TwoRuns(comparison)
    maps = heat_maps(survey)
    sections = {
        "two_runs": two_runs,
        "maps": maps,
        "recomputed": RECOMPUTED_ROWS if run.note(RECOMPUTED_NOTE) else None,
        "curves": charts.curve_table(survey),
        "tree": structure.module_tree(survey),
        "inputs": structure.inputs(run),
        "setup": structure.setup(run),
        "ranks": tables.ranks(survey),
        "ranges": tables.ranges(survey),
        "precision": tables.precision(run),
    }
    first = FirstScreen(run)  # last, since some damage shows only once a file has been read
    data = {
        "maps": maps.data,
        "curves": charts.curves(survey),
        "findings": charts.finding_marks(first),
        "depth": two_runs.depth if two_runs else [],
    }
    own, for_charts = ("\n".join(map(asset, names)) for names in (_PAGE_SCRIPTS, _CHART_SCRIPTS))
    sources = [own, library, for_charts] if library else [own]
    scripts = [source.replace("\r", "").replace("</script", r"<\/script") for source in sources]
    return fill(
        "page.html",
        **sections,
        first=first,
        data=_embedded(data) if library else None,
        scripts=list(map(Markup, scripts)),
        script_hashes=" ".join(map(_policy_hash, scripts)),
        how_to_get_charts=HOW_TO_GET_CHARTS,
        version=__version__,
    )


def _embedded(data: Any) -> Markup:
    return Markup(json.dumps(jsonable(data), separators=(",", ":")).replace("<", r"\u003c"))


def _policy_hash(script: str) -> str:
    """The page's security policy lets these scripts run, and no other."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
