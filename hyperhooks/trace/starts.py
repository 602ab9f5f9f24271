"""Tells weights that were just drawn at random from those that have been trained."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable

from hyperhooks.trace.model import Model, Parameter


def _has_default_spread(parameter: Parameter, matrix: Parameter) -> bool:
    """torch draws the weights and biases of linear and convolution layers evenly within 1 / √fan-in."""
    start, bound = parameter.start, max(math.prod(matrix.shape[1:]), 1) ** -0.5
    return start is not None and 0.8 * bound < start.peak < 1.01 * bound and 0.45 < start.rms / bound < 0.7


def untrained_layers(parameters: Iterable[Parameter]) -> dict[tuple[Parameter, ...], bool]:
    """For each layer that shows it, whether it was untrained when it was first seen.

    It has torch's own spread then, or its biases and gains are still all 0 or all 1.
    """
    layers: dict[object, list[Parameter]] = defaultdict(list)
    for parameter in parameters:
        layers[parameter.model, parameter.layer_name].append(parameter)
    found = {}
    for own in layers.values():
        vectors = [p.start for p in own if p.start and not p.is_matrix and p.size > 1]
        if any(_has_default_spread(p, matrix) for matrix in own if matrix.is_matrix for p in own):
            found[tuple(own)] = True
        elif vectors:
            found[tuple(own)] = all(start.constant in (0, 1) for start in vectors)
    return found


def starts_untrained(model: Model | None) -> bool:
    """Whether most of its layers do. Without biases or gains, nothing says otherwise."""
    if model is None:
        return False
    verdicts = untrained_layers(p for p in model.parameters if not p.is_adapter).values()
    return 2 * sum(verdicts) >= len(verdicts)
