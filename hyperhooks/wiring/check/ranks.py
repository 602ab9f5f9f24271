"""Rank 0 experiments. The others repeat each of its runs on their own batch, so that collectives match."""

from __future__ import annotations

import contextlib
import itertools
import math
import pickle
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from hyperhooks.experiments.lab.laboratory import Lab
from hyperhooks.runtime.peers import default_store

_PATIENCE_SECONDS = 20


class Ranks:
    def __init__(self) -> None:
        self._store = dist.PrefixStore("hyperhooks-check", default_store())
        self._size = dist.get_world_size()
        self._keys = map(str, itertools.count())

    def tell(self, order: Any) -> None:
        """None ends the experiments."""
        self._store.set(next(self._keys), pickle.dumps(order))  # type: ignore[arg-type]

    def follow(self, lab: Lab | None) -> None:
        if lab is not None:
            lab.deadline = math.inf  # only rank 0's clock counts
        for key in self._keys:
            self._store.wait([key], timedelta(days=1))
            if (order := pickle.loads(self._store.get(key))) is None:
                return
            place, conditions, gradients, trains = order
            # What fails here fails on rank 0 too, which reports it.
            with contextlib.suppress(Exception):
                assert lab is not None
                weights = [it for model in lab.whole_models for it in model.parameters() if it.requires_grad]
                lab.run(lab.tapes[place], conditions, gradients=gradients, weights=weights if trains else ())

    def wait_for_all(self) -> None:
        """Until each has closed its record."""
        end = time.monotonic() + _PATIENCE_SECONDS
        with contextlib.suppress(RuntimeError):  # the store has gone with its host
            self._store.add("closed", 1)
            while self._store.add("closed", 0) < self._size and time.monotonic() < end:
                time.sleep(0.05)
