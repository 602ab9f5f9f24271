"""What each finding code means: a rule's docstring, or the docs' section on it."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

from hyperhooks.rules import Rule, default_rules
from hyperhooks.rules.pages import MARK, sections_of

_PACKAGE = Path(__file__).resolve().parent.parent
_SECTION = re.compile(r"^## `?([a-z0-9][a-z0-9:_-]*)`?\n(.*?)(?=^## |\Z)", re.MULTILINE | re.DOTALL)


def explanations(own_rules: Iterable[Rule] = ()) -> dict[str, str]:
    # A wheel carries the pages inside the package; a checkout has them in docs/.
    packaged = _PACKAGE / "findings_docs"
    folder = packaged if packaged.is_dir() else _PACKAGE.parent / "docs" / "findings"
    pages = (page.read_text(encoding="utf-8") for page in sorted(folder.glob("*.md")))
    sections = {code: [text] for code, text in sections_of([*default_rules(), *own_rules]).items()}
    for page in [page for page in pages if not page.startswith(MARK)]:
        for code, text in _SECTION.findall(page):
            sections.setdefault(code, []).append(text.strip())  # a bundle and a run can have the same fault
    return {code: "\n\n".join(texts) for code, texts in sections.items()}
