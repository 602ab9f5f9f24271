"""Which name in one run stands for which in the other."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from hyperhooks.files import InputError, read_document

Renames = Mapping[str, str] | str | os.PathLike[str] | None

MAX_RULES = 100_000
_MAX_WILDCARDS = 4
_MOST_CANDIDATES = 256
_DEEPEST_PREFIX = 4
_WRAPPER = re.compile(r"(?<![^.])(?:_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)(?:\.|$)")
_BUILT_IN = {  # MindSpore's parameter names, and the layer inside a PEFT adapter
    "gamma": "weight",
    "beta": "bias",
    "embedding_table": "weight",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
    "base_layer.weight": "weight",
    "base_layer.bias": "bias",
}


def without_wrappers(name: str) -> str:
    return _WRAPPER.sub("", name).rstrip(".") if "_" in name else name


def read_renames(renames: Renames) -> dict[str, str]:
    """The rules of a mapping, or of a file that holds one."""
    if renames is None:
        return {}
    data, source = (renames, "mapping") if isinstance(renames, Mapping) else (read_document(renames), renames)
    if not isinstance(data, Mapping) or not data:
        raise InputError(
            f"{source}: expected a name in A and its name in B on each line, as in `fc1: dense`."
        )
    if len(data) > MAX_RULES:
        raise InputError(f"{source}: there are more rules than the limit of {MAX_RULES:,}.")
    rules = {}
    for old, new in data.items():
        if not all(type(name) in (str, int) and str(name).strip() for name in (old, new)):
            raise InputError(f"{source}: '{old}' needs one name to stand for, but has {new!r:.80}.")
        old, new = str(old).strip(), str(new).strip()
        if not old.count("*") == new.count("*") <= _MAX_WILDCARDS:
            raise InputError(
                f"{source}: '{old}' and '{new}' need equally many `*`, at most {_MAX_WILDCARDS}."
            )
        rules[old] = new
    return rules


class _Rule(NamedTuple):
    typed: str
    old: str
    new: str

    def apply(self, name: str) -> str:
        """Replace whole dotted parts. A `*` stands for any text inside one part."""
        pieces = self.old.split("*")
        if not all(piece in name for piece in pieces):
            return name
        match = re.search(rf"(?<![^./]){'([^./]*)'.join(map(re.escape, pieces))}(?![^./])", name)
        if match is None:
            return name
        filled = zip(self.new.split("*"), (*match.groups(), ""), strict=True)
        return name[: match.start()] + "".join(map("".join, filled)) + name[match.end() :]


class NameMatcher:
    """Finds the partner of each of A's names among B's."""

    def __init__(self, renames: Mapping[str, str]) -> None:
        self.unused = dict.fromkeys(renames)
        """The user's rules that have led to no partner so far."""
        self.prefixes = ("", "")
        """The wrapper, such as `module.`, that each run has around the model that they share."""
        self._forward = [_Rule(old, old, new) for old, new in renames.items()]
        self._backward = [_Rule(old, new, old) for old, new in renames.items()]
        self._built_in = [
            _Rule("", *pair) for old, new in _BUILT_IN.items() for pair in ((old, new), (new, old))
        ]

    def find_prefixes(self, names_a: Collection[str], names_b: Collection[str]) -> None:
        def matches(prefixes: tuple[str, str]) -> int:
            self.prefixes = prefixes
            return sum(self._search(name, names_b) is not None for name in names_a if name)

        options = [("", "")]
        options += [(prefix, "") for prefix in _common_prefixes(names_a)]
        options += [("", prefix) for prefix in _common_prefixes(names_b)]
        options += [(a, b) for a in _common_prefixes(names_a) for b in _common_prefixes(names_b)]
        enough = min(len(set(names) - {""}) for names in (names_a, names_b)) / 2
        if matches(options[0]) < enough:
            best = max(options, key=matches)
            self.prefixes = best if matches(best) >= enough else options[0]

    def partner(self, name: str, names_b: Collection[str]) -> str | None:
        found = self._search(name, names_b)
        if found is None:
            return None
        for typed in found[1]:
            self.unused.pop(typed, None)
        return found[0]

    def _search(self, name: str, names_b: Collection[str]) -> tuple[str, tuple[str, ...]] | None:
        # A file that was written for `compare B A` works too.
        renamed = _variants({name: ()}, self._forward)
        candidates = {**renamed, **{k: v for k, v in _variants({name: ()}, self._backward).items() if v}}
        for choices in (candidates, None):
            for candidate, used in (choices or _variants(candidates, self._built_in)).items():
                moved = self._rewrapped(candidate)
                if moved is not None and moved in names_b:
                    return moved, used
        return None

    def _rewrapped(self, name: str) -> str | None:
        old, new = self.prefixes
        if name.startswith("<"):  # the loss code, which is outside every model
            return name
        if not old:
            return new + name if name[:1] not in ("", "/") else new[:-1] + name
        if name.startswith(old):
            return new + name[len(old) :]
        if name.partition("/")[0] == old[:-1]:
            return new[:-1] + name[len(old) - 1 :]
        return name if new and not f"{name}.".startswith(new) else None


def _variants(start: dict[str, tuple[str, ...]], rules: list[_Rule]) -> dict[str, tuple[str, ...]]:
    """What the names become under any of the rules, with the rules used; the most renamed first."""
    found = dict(start)
    for rule in rules:
        # A rule never renames what another one has made, so that two rules can swap names.
        if any(rule.apply(first) != first for first in start):
            for name, used in list(found.items())[:_MOST_CANDIDATES]:
                found.setdefault(rule.apply(name), (*used, rule.typed))
    return dict(sorted(found.items(), key=lambda item: -len(item[1])))


def _common_prefixes(names: Iterable[str]) -> list[str]:
    """The first parts that many of the names share, such as `model.`."""
    counts: Counter[str] = Counter()
    for name in names:
        parts = name.split(".")[:-1][:_DEEPEST_PREFIX]
        counts.update(".".join(parts[: depth + 1]) + "." for depth in range(len(parts)))
    return [prefix for prefix, _ in counts.most_common(_DEEPEST_PREFIX)]
