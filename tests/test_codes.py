"""Every finding code is expected by a test that `make test` runs without the shared data."""

import ast
import re

from support import PROJECT

from hyperhooks.report.explanations import explanations
from hyperhooks.rules import default_rules

LEFT_OUT = re.compile(r"needs_shared|needs_gpu|SHARED|^@?pytest\.mark\.slow$")
OTHER_MACHINES = {"gpu", "mindspore_env", "stacks"}


def is_left_out(marks):
    marks = [mark for node in marks for mark in (node.elts if isinstance(node, ast.List) else [node])]
    return any(LEFT_OUT.search(ast.unparse(mark)) for mark in marks)


def texts_in(source):
    """The strings in a file's tests and tables, apart from those that need the shared data or are slow."""
    body = ast.parse(source).body
    assigned = {ast.unparse(node.targets[0]): node.value for node in body if isinstance(node, ast.Assign)}
    if "pytestmark" in assigned and is_left_out([assigned["pytestmark"]]):
        return set()
    kept = (node for node in body if not is_left_out(getattr(node, "decorator_list", [])))
    return {inner.value for node in kept for inner in ast.walk(node) if isinstance(inner, ast.Constant)}


def test_every_code_is_tested_without_the_shared_data():
    """A rule's bad example is run by rules/test_examples.py. Any other code has to stand in a test."""
    untested = explanations().keys() - {rule.code for rule in default_rules()}
    assert len(untested) > 50
    for path in (PROJECT / "tests").rglob("*.py"):
        source = path.read_text("utf-8")
        if path.parent.name not in OTHER_MACHINES and any(code in source for code in untested):
            texts = texts_in(source)
            printed = {code for text in texts for code in re.findall(r"\[([\w:-]+)\]", str(text))}
            untested -= texts | printed
    assert not untested, sorted(untested)


def test_a_test_that_needs_the_shared_data_does_not_count():
    tests = "@needs_shared\ndef test_one():\n    'one'\ndef test_two():\n    'two'\n"
    assert texts_in(tests) == {"two"}
    assert not texts_in(f"pytestmark = [pytest.mark.slow]\n{tests}")
