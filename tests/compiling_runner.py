"""Runs a script with its models compiled: `python compiling_runner.py BACKEND SCRIPT [ARGUMENTS]`.

The script keeps its file name and its lines. A last line of output counts what Dynamo has worked on.
"""

import ast
import os
import sys
import types

import torch
from torch._dynamo.utils import counters

_compiled = {}


def compiled(value):
    """A model that the loop calls. A loss module, and whatever else is called, stays as it is."""
    if not isinstance(value, torch.nn.Module) or next(value.parameters(), None) is None:
        return value
    if torch.compiler.is_compiling() or hasattr(value, "_orig_mod"):
        return value
    if value not in _compiled:
        _compiled[value] = torch.compile(value, backend=BACKEND)
    return _compiled[value]


def with_compile(function):
    """As `torch_compile=True` for the Trainer, and `fit(torch.compile(module))` for Lightning."""
    name = getattr(function, "__name__", "")
    if name in ("TrainingArguments", "SFTConfig"):
        return lambda *args, **kwargs: function(*args, torch_compile_backend=BACKEND, **kwargs)
    if name == "fit":
        return lambda module, *args, **kwargs: function(compiled(module), *args, **kwargs)
    return compiled(function)


class CompileCalls(ast.NodeTransformer):
    def visit_ClassDef(self, node):
        return node

    def visit_Call(self, node):
        self.generic_visit(node)
        wrapped = ast.Call(ast.Name("with_compile", ast.Load()), [node.func], [])
        node.func = ast.copy_location(wrapped, node.func)
        return node


if __name__ == "__main__":
    _, BACKEND, *sys.argv = sys.argv
    with open(sys.argv[0]) as script:
        tree = ast.fix_missing_locations(CompileCalls().visit(ast.parse(script.read())))
    sys.path[0] = os.path.dirname(sys.argv[0])
    # Dynamo reads a script's globals through `sys.modules`.
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.with_compile = with_compile
    exec(compile(tree, sys.argv[0], "exec"), vars(main))
    print(counters["frames"]["total"] + counters["stats"]["unique_graphs"], "compilations")
