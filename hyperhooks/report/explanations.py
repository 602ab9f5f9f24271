"""The docs' section on each finding code."""

from __future__ import annotations

import re
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent.parent
_SECTION = re.compile(r"^## `?([a-z0-9][a-z0-9:_-]*)`?\n(.*?)(?=^## |\Z)", re.MULTILINE | re.DOTALL)


def explanations() -> dict[str, str]:
    # A wheel carries the pages inside the package; a checkout has them in docs/.
    packaged = _PACKAGE / "findings_docs"
    folder = packaged if packaged.is_dir() else _PACKAGE.parent / "docs" / "findings"
    pages = (page.read_text(encoding="utf-8") for page in sorted(folder.glob("*.md")))
    sections: dict[str, list[str]] = {}
    for page in pages:
        for code, text in _SECTION.findall(page):
            sections.setdefault(code, []).append(text.strip())  # a bundle and a run can have the same fault
    return {code: "\n\n".join(texts) for code, texts in sections.items()}
