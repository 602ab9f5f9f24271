"""The weights and batches that both versions of the model share."""

import numpy as np

SHAPES = {"up.weight": (32, 16), "up.bias": (32,), "down.weight": (4, 32), "down.bias": (4,)}
STEPS = 3

_random = np.random.default_rng(0)
WEIGHTS = {name: 0.3 * _random.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}
BATCHES = [
    (_random.standard_normal((8, 16), np.float32), _random.standard_normal((8, 4), np.float32))
    for _ in range(STEPS)
]
