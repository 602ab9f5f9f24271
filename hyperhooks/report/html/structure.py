"""What the run is made of: the module tree, the first step's inputs and the set-up."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from hyperhooks.analysis.survey import Survey
from hyperhooks.analysis.tensors import ancestry
from hyperhooks.report.html import cells, notes
from hyperhooks.report.html.cells import Cell, Table
from hyperhooks.store import Run

_MOST_NODES = 4_000
_MOST_INPUTS = 200
_FIRST_SHOWN = 40


@dataclass
class Node:
    name: str
    depth: int
    label: str
    type: str = ""
    shape: str = ""
    dtype: str = ""
    layout: str = ""
    size: int = 0
    """Elements of all parameters at and under this node."""
    codes: list[str] = field(default_factory=list)
    """Of the errors and warnings that name it."""
    is_open: bool = False
    children: dict[str, Node] = field(default_factory=dict)

    def walk(self) -> Iterator[Node]:
        yield self
        for child in self.children.values():
            yield from child.walk()


class ModuleTree:
    def __init__(self) -> None:
        self.roots: dict[str, Node] = {}
        self.nodes: list[Node] = []
        self.note = ""

    def path(self, root: str, name: str) -> list[Node]:
        """The nodes from the model down to `name`, which are made if they are new."""
        found = [self.roots.setdefault(root, Node("", 0, root or "model"))]
        for prefix in ancestry(name):
            parent = found[-1]
            if prefix not in parent.children:
                label = prefix[len(parent.name) :].removeprefix(".")
                parent.children[prefix] = Node(prefix, parent.depth + 1, cells.short(label))
            found.append(parent.children[prefix])
        return found


def module_tree(survey: Survey) -> ModuleTree:
    tree = ModuleTree()
    for described in notes.trees(survey.run):
        for module in described.modules:
            tree.path(described.root, module.name)[-1].type = cells.short(module.type)
        for parameter in described.parameters:
            kind = "parameter" if parameter.trainable else "frozen parameter"
            _add_parameter(tree.path(described.root, parameter.name), kind, parameter.shape, parameter.dtype)
    for tensor in survey.catalog.tensors:
        if tensor.kind in ("output", "param", "buffer") and "/" not in tensor.name:
            path = tree.path(tensor.root, tensor.name)
            node = path[-1]
            if tensor.kind == "param":
                _add_parameter(path, "parameter", tensor.shape, tensor.dtype)
            elif tensor.kind == "buffer":
                node.type, node.shape, node.dtype = "buffer", cells.shape(tensor.shape), tensor.dtype
            elif node.shape in ("", "→ scalar"):  # logits say more than a loss
                node.shape, node.dtype = f"→ {cells.shape(tensor.shape)}", tensor.dtype
            node.layout = node.layout or _layout(tensor.layout, tensor.shape)
    _choose_nodes(tree, survey.run)
    return tree


def _add_parameter(path: list[Node], kind: str, shape: list[int], dtype: str) -> None:
    if not path[-1].shape:
        path[-1].type, path[-1].shape, path[-1].dtype = kind, cells.shape(shape), cells.short(dtype)
        for node in path:
            node.size += min(math.prod(shape[:16]), 2**63) if min(shape, default=0) >= 0 else 0


def _choose_nodes(tree: ModuleTree, run: Run) -> None:
    """The shallowest nodes that fit. They start open as far as a screen allows, and down to each fault."""
    nodes = [node for root in tree.roots.values() for node in root.walk()]
    owners: dict[str, list[str]] = {}
    for finding in run.findings:
        if finding.is_alarm and finding.owner_fqn:
            owners.setdefault(finding.name_in_model, []).append(finding.code)
    above_faults = {prefix for owner in owners for prefix in list(ancestry(owner))[:-1]}
    by_depth = sorted(nodes, key=lambda node: node.depth)
    closed_from = by_depth[_FIRST_SHOWN].depth - 1 if by_depth[_FIRST_SHOWN:] else math.inf
    for node in nodes:
        node.codes = list(dict.fromkeys(owners.get(node.name, ())))
        node.is_open = node.depth < max(closed_from, 1) or node.name in above_faults
    kept = set(map(id, by_depth[:_MOST_NODES]))
    tree.nodes = [node for node in nodes if id(node) in kept]
    if len(nodes) > _MOST_NODES:
        tree.note = (
            f"The {len(nodes) - _MOST_NODES:,} deepest entries are left out; hyperhooks stats lists them."
        )


def _layout(text: str, shape: list[int]) -> str:
    try:
        layout = json.loads(text)
    except (ValueError, RecursionError):
        return ""
    if not isinstance(layout, dict):
        return ""
    parts = [layout.get("device"), None if layout.get("storage") == "strided" else layout.get("storage")]
    strides = layout.get("strides")
    if isinstance(strides, list) and not _is_row_major(strides, shape):
        parts.append(f"strides {_joined(strides)}")
    if layout.get("mesh_shape"):
        names = f" ({_joined(layout['mesh_names'])})" if layout.get("mesh_names") else ""
        parts.append(
            f"{_joined(layout.get('placements'))} on a mesh of {_joined(layout['mesh_shape'], ' × ')}{names}"
        )
    return cells.short(_joined([part for part in parts if part]))


def _joined(items: object, separator: str = ", ") -> str:
    return separator.join(map(str, items)) if isinstance(items, list) else str(items)


def _is_row_major(strides: list[object], shape: list[int]) -> bool:
    pairs = enumerate(zip(strides[:16], shape, strict=False))
    return all(size < 2 or stride == math.prod(shape[place + 1 : 16]) for place, (stride, size) in pairs)


def inputs(run: Run) -> Table:
    note = notes.read(run, "contract", notes.Contract)
    if note is None or not (note.inputs or note.contract):
        return Table(note="The first step's inputs were not recorded.")
    demands = note.contract or notes.Demands()
    roles = {
        "required": demands.required_forward_fields,
        "modality": demands.modality_fields,
        "runtime": demands.runtime_fields,
    }
    names = list(dict.fromkeys([*(name for listed in roles.values() for name in listed), *note.inputs]))
    rows = [
        _input_row(name, [role for role in roles if name in roles[role]], note)
        for name in names[:_MOST_INPUTS]
    ]
    remark = "" if note.contract else "The run had no contract, so these are only listed."
    if demands.labels_are_shifted is not None:
        words = {True: "shifted", False: "unshifted", None: "not known"}
        remark = (
            f"The contract expects {words[demands.labels_are_shifted]} labels; "
            f"the pipeline's are {words[note.labels_are_shifted]}."
        )
    header = ("Field", "Contract", "At the first step", "Shape", "Dtype", "Supplied by")
    return Table(header, [*rows], remark + cells.more(len(names), _MOST_INPUTS, "fields"))


def _input_row(name: str, roles: list[str], note: notes.Contract) -> list[Cell]:
    given = note.inputs.get(name)
    if given is not None and given.type != "None":
        state = Cell(cells.short(given.type), "passed" if "required" in roles else "")
    elif not note.inputs or any(other.startswith(("args.", "batch.")) for other in note.inputs):
        state = Cell("not seen" if given is None else "None")  # it may be among the inputs with no name
    else:
        state = Cell("missing" if given is None else "None", "error" if "required" in roles else "")
    tensors = {} if given is None else {"": given} if given.shape is not None else given.tensors
    shapes = [f"{slot}: " * bool(slot) + cells.shape(tensor.shape or []) for slot, tensor in tensors.items()]
    return [
        cells.name(name),
        Cell(", ".join(roles)),
        state,
        Cell(cells.short("\n".join(shapes), 600)),
        Cell(cells.short(", ".join(dict.fromkeys(tensor.dtype for tensor in tensors.values())))),
        Cell(cells.short(", ".join(note.ownership.get(name, ())))),
    ]


def setup(run: Run) -> Table:
    note = notes.read(run, "setup", notes.Setup)
    if note is None:
        return Table(note="The set-up was not recorded.")
    facts = [
        ("Script", note.script),
        ("Trainer", note.trainer or ""),
        ("Versions", _pairs(note.versions)),
        ("torch", _pairs(note.torch)),
        ("Config", _pairs(note.config)),
    ]
    for optimizer in note.optimizers[:8]:
        groups = optimizer.get("groups")
        lines = [_pairs(group) for group in groups[:8]] if isinstance(groups, list) else []
        facts.append((cells.plain(optimizer.get("class")), "\n".join(lines)))
    return Table((), [[Cell(topic, "topic"), Cell(text)] for topic, text in facts if text])


def _pairs(values: object) -> str:
    items = values.items() if isinstance(values, dict) else ()
    return cells.short(
        ", ".join(f"{name} {cells.plain(value)}" for name, value in items if value != []), 1_000
    )
