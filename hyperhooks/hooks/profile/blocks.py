"""Finds a model's repeated blocks, and the modules that stand around them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch import nn

from hyperhooks._torch.modules import has_parameters, parameters_in
from hyperhooks.events.model import unwrap
from hyperhooks.names import is_under

Children = list[tuple[str, nn.Module]]


@dataclass(frozen=True)
class Outline:
    blocks: dict[str, tuple[object, ...]]
    """By name. Blocks that are built alike have equal values."""
    others: dict[str, bool]
    """The largest modules that neither are nor hold a block, and whether each has parameters."""


def outline(model: nn.Module) -> Outline:
    """Blocks stand in a list. Failing that, they are equal attributes such as `block1` and `block2`."""
    found = dict(_blocks(model, "", _in_list)) or dict(_blocks(model, "", _as_attributes))
    return Outline({name: _build(block) for name, block in found.items()}, dict(_others(model, "", found)))


def _children(module: nn.Module, name: str) -> Children:
    prefix = f"{name}." if name else ""
    return [(prefix + key, unwrap(child)) for key, child in unwrap(module).named_children()]


def _build(module: nn.Module) -> tuple[object, ...]:
    return type(module), tuple(
        (tuple(tensor.shape), tensor.requires_grad) for tensor in parameters_in(module)
    )


def _blocks(
    module: nn.Module, name: str, choose: Callable[[nn.Module, Children], Children]
) -> Iterator[tuple[str, nn.Module]]:
    """The outermost, so that the experts inside a block are none."""
    children = [pair for pair in _children(module, name) if has_parameters(pair[1])]
    chosen = dict(choose(unwrap(module), children))
    inner = {key: list(_blocks(child, key, choose)) for key, child in children}
    all_unlike = len(set(map(_build, chosen.values()))) == len(chosen)
    if all_unlike and all(_is_stage([block for _, block in inner[key]]) for key in chosen):
        chosen = {}
    for key, child in children:
        yield from [(key, child)] if key in chosen else inner[key]


def _is_stage(inner: list[nn.Module]) -> bool:
    """Whether a module only groups these blocks, as in Swin. Experts and convolutions are flatter."""
    nested = all(any(name.count(".") > 1 for name, _ in block.named_parameters()) for block in inner)
    return len(inner) > 1 and nested and len(set(map(type, inner))) == 1


def _in_list(container: nn.Module, children: Children) -> Children:
    if not isinstance(container, (nn.ModuleList, nn.ModuleDict, nn.Sequential)):
        return []
    builds, classes = Counter(_build(c) for _, c in children), Counter(type(c) for _, c in children)

    def is_block(child: nn.Module) -> bool:
        if isinstance(child, (nn.ModuleList, nn.ModuleDict)):
            return False  # it is never called
        if next(child.children(), None) is None:
            return builds[_build(child)] > 1 and not isinstance(child, nn.Embedding)
        return classes[type(child)] > 1 or isinstance(container, nn.ModuleList)

    places = [index for index, (_, child) in enumerate(children) if is_block(child)]
    return children[places[0] : places[-1] + 1] if places else []


def _as_attributes(_: nn.Module, children: Children) -> Children:
    builds = Counter(_build(child) for _, child in children)
    return [(key, child) for key, child in children if builds[_build(child)] > 1]


def _others(module: nn.Module, name: str, blocks: dict[str, nn.Module]) -> Iterator[tuple[str, bool]]:
    for key, child in _children(module, name):
        if key in blocks:
            continue
        if any(is_under(block, key) for block in blocks) or isinstance(child, (nn.ModuleList, nn.ModuleDict)):
            yield from _others(child, key, blocks)
        else:
            yield key, has_parameters(child)
