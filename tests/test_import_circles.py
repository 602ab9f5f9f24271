"""No module imports itself by way of others. Imports for typing and inside functions count too."""

from graphlib import CycleError, TopologicalSorter

import grimp


def circle_in(*packages):
    graph = grimp.build_graph(*packages, cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    try:
        TopologicalSorter(imports).prepare()
    except CycleError as error:
        return error.args[1][::-1]
    return []


def test_the_product_has_no_circle():
    assert circle_in("hyperhooks", "integrations") == []


def test_late_imports_make_a_circle_but_a_package_that_re_exports_does_not(tmp_path, monkeypatch):
    package = tmp_path / "tangle"
    package.mkdir()
    (package / "__init__.py").write_text("from tangle.a import f")
    (package / "a.py").write_text("def f():\n    import tangle.b")
    (package / "b.py").write_text("")
    monkeypatch.syspath_prepend(tmp_path)
    assert circle_in("tangle") == []
    (package / "b.py").write_text("from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import tangle.a")
    assert set(circle_in("tangle")) == {"tangle.a", "tangle.b"}
