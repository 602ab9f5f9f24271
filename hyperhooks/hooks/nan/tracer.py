"""Follows non-finite values from operator to operator, each with the place of its birth.

Healthy code makes such values too, so none is a fault until it reaches the loss or a gradient.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from torch import Tensor

from hyperhooks._torch.operators import named_arguments
from hyperhooks.analysis.operator_call import OperatorCall
from hyperhooks.analysis.replay import MOST_INPUT_BYTES
from hyperhooks.events.operators import Operator, Site
from hyperhooks.hooks.nan.entries import Kept
from hyperhooks.hooks.nan.values import address_of, count_bad, only_minus_infinity
from hyperhooks.records import Stats
from hyperhooks.tensors import tensor_stats
from hyperhooks.tensors.nested import flatten
from hyperhooks.tensors.origins import ByStorage
from hyperhooks.tensors.raw import size_in_bytes
from hyperhooks.tensors.unwrap import local, readable, storage_of, unobserved

_IGNORE_SELF = ("copy_", "fill_", "zero_", "bernoulli_", "normal_", "uniform_", "random_", "exponential_")
_NORMALISERS = ("softmax", "logsumexp", "attention")
ARITHMETIC = ("mul", "div", "add", "sub", "rsub")


class Place(NamedTuple):
    operator: str
    site: Site | None
    node: str | None


@dataclass(frozen=True, eq=False)
class Birth:
    """An operator whose result was the first to be bad."""

    order: int
    micro: int
    place: Place
    inputs: dict[str, Stats]
    output: Stats
    numbers: dict[str, float]
    """Its arguments that are non-finite Python numbers."""
    call: OperatorCall | None
    """With copies of its tensors, unless they are over the size cap."""


@dataclass(frozen=True)
class Taint:
    birth: Birth
    may_be_mask: bool = False
    """It is -inf and nothing else, and did not come of an overflow."""
    address: int | None = None
    """The memory of an argument that was bad before any traced operator wrote it."""
    argument: str = ""
    kept: Kept | None = None
    mask: Taint | None = None
    """The mask that the operator could not cope with."""
    then: Place | None = None
    """Where an infinity turned into NaN, or where backward picked up what forward had made."""

    @property
    def crossed_gap(self) -> bool:
        """It came bad out of code that is not on the tape, and so was not born here."""
        return self.kept is not None and (self.kept.computed or not self.kept.address)


class _Bad(NamedTuple):
    name: str
    tensor: Tensor
    nan: int
    inf: int
    taint: Taint | None


def _is_read(operator: str, name: str, arguments: dict[str, Any]) -> bool:
    if name == "self":
        return not (operator in _IGNORE_SELF or operator.endswith("_like") or operator.startswith("new_"))
    # In training, batch norm only writes its running statistics.
    return name != "out" and not (name.startswith("running_") and _is_training(arguments))


def _is_training(arguments: dict[str, Any]) -> bool:
    return bool(arguments.get("training", arguments.get("train", True)))


class Tracer:
    def __init__(self) -> None:
        self._taints: ByStorage[Taint] = ByStorage()
        self._labels: ByStorage[Kept] = ByStorage()
        self._births = 0
        self.spread: Taint | None = None
        """The last that backward carried beyond its birth, for where gradients cannot be followed."""

    def forget(self) -> None:
        self._taints.clear()
        self._labels.clear()
        self.spread = None

    def label(self, tensor: Tensor, kept: Kept) -> None:
        self._labels.set(tensor, kept)

    def pass_on(self, tensor: Tensor, copy: Tensor) -> None:
        """For a copy that was made unseen."""
        if (taint := self._taints.get(tensor)) is not None:
            self._taints.set(copy, taint)
        if (kept := self._labels.get(tensor)) is not None:
            self._labels.set(copy, kept)

    def taint_of(self, tensor: Tensor) -> Taint | None:
        taint = self._taints.get(tensor)
        return taint if taint is not None and any(count_bad(tensor)) else None

    def see(self, event: Operator) -> None:
        made = [tensor for tensor, _ in event.overwritten] if event.result is None else event.result
        for _, tensor in flatten(made):
            nan, inf = count_bad(tensor)
            if (nan or inf) and storage_of(tensor) is not None:
                self._taints.set(tensor, self._explain(event, tensor, bool(nan)))

    def _explain(self, event: Operator, output: Tensor, has_nan: bool) -> Taint:
        place = Place(event.operator, event.site, event.node)
        arguments = named_arguments(event.function, event.args, event.kwargs)
        earlier = {id(tensor): copy for tensor, copy in event.overwritten if copy is not None}
        bad = self._bad_arguments(event.operator, arguments, earlier)
        suspects = [item for item in bad if (item.nan if has_nan else item.inf)] or (bad if has_nan else [])
        if not suspects:
            birth = self._birth(event, arguments, earlier, output)
            on_purpose = bool(birth.numbers) or event.operator.rstrip("_") == "log"
            return Taint(birth, on_purpose and only_minus_infinity(output))
        taints = [
            (item.taint or self._found(event, arguments, earlier, output, item), item) for item in suspects
        ]
        taint, item = min(taints, key=lambda pair: (pair[0].may_be_mask, pair[0].birth.order))
        turns = has_nan and not item.nan
        if turns and taint.may_be_mask and _must_cope_with_masks(event.operator, taint):
            return Taint(self._birth(event, arguments, earlier, output), mask=taint)
        born = taint.birth.place
        if place.node is not None and (place.site, place.node) != (born.site, born.node):
            self.spread = taint if not taint.may_be_mask else self.spread
        if turns or (taint.then is None and place.node is not None and born.node is None):
            then = taint.then or (place if place != born else None)
            return replace(taint, then=then, may_be_mask=taint.may_be_mask and not turns)
        return taint

    def _bad_arguments(self, operator: str, arguments: dict[str, Any], earlier: Any) -> list[_Bad]:
        found = []
        for name, tensor in flatten(arguments):
            if _is_read(operator, name, arguments):
                values = earlier.get(id(tensor), tensor)
                nan, inf = count_bad(values)
                if nan or inf:
                    found.append(_Bad(name, tensor, nan, inf, self._taints.get(tensor)))
        return found

    def _found(self, event: Operator, arguments: Any, earlier: Any, output: Tensor, item: _Bad) -> Taint:
        return Taint(
            self._birth(event, arguments, earlier, output),
            only_minus_infinity(earlier.get(id(item.tensor), item.tensor)),
            address_of(item.tensor),
            item.name,
            self._labels.get(item.tensor),
        )

    def _birth(self, event: Operator, arguments: dict[str, Any], earlier: Any, output: Tensor) -> Birth:
        def copied(value: Any) -> Any:
            if isinstance(value, (list, tuple)):
                return [copied(item) for item in value]
            if not isinstance(value, Tensor):
                return value
            values = readable(local(earlier.get(id(value), value)))
            return None if values is None else values.clone()

        tensors = [(name, earlier.get(id(tensor), tensor)) for name, tensor in flatten(arguments)]
        call = None
        if sum(size_in_bytes(tensor) for _, tensor in tensors) <= MOST_INPUT_BYTES:
            with unobserved():
                call = OperatorCall(
                    str(event.function), {key: copied(item) for key, item in arguments.items()}
                )
        self._births += 1
        return Birth(
            self._births,
            event.micro,
            Place(event.operator, event.site, event.node),
            {name: tensor_stats(tensor) for name, tensor in tensors[:16]},
            tensor_stats(output),
            {
                key: item
                for key, item in arguments.items()
                if isinstance(item, float) and not math.isfinite(item)
            },
            call,
        )


def _must_cope_with_masks(operator: str, taint: Taint) -> bool:
    """Whether the fault is this operator's use of a mask, and not the -inf itself."""
    if any(word in operator for word in _NORMALISERS):
        return True
    return operator.rstrip("_") in ARITHMETIC and taint.kept is None and taint.birth.place.node is None
