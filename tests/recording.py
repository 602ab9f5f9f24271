"""Small runs for the tests of the store and its readers, made without torch."""

import numpy as np

from hyperhooks.records import PACKED, SKETCH_SIZE, Layout, Row, TensorInfo, cells_of
from hyperhooks.store.writer import RunWriter


def row(data=(1.0, 2.0), name="layer", kind="output", step=0, layout=None, **fields):
    """A row for `data`. Its checksum and sketch ignore positions, so they add up over any cut."""
    values = np.asarray(data, np.float64)
    finite = values[np.isfinite(values)]
    spread = (finite.min(initial=np.inf), finite.max(initial=-np.inf), finite.sum(), (finite**2).sum())
    counts = (np.isnan(values).sum(), np.isinf(values).sum(), (values == 0).sum(), 0)
    checksum = sum(values.reshape(-1).view(np.uint64).tolist()) * 3 % 2**64
    sketch = [finite.sum() * (index + 1) for index in range(SKETCH_SIZE)]
    info = TensorInfo("float64", values.shape, values.size, (layout or Layout()).dumps())
    packed = PACKED.pack(*spread, *counts, checksum, *sketch)
    return Row(step, "model", name, kind, 0, 0, "", 0, info, packed)._replace(**fields)


def record(folder, rows_by_rank, name="run"):
    """A finished run with these rows on its ranks."""
    for rank, rows in enumerate(rows_by_rank):
        writer = open_writer(folder, name, rank, len(rows_by_rank))
        writer.add_rows(cells_of(rows))
        writer.close("finished")
        assert writer.failures == []
    return writer.path


def open_writer(folder, name="run", rank=0, world_size=1):
    failures = []
    writer = RunWriter(folder, name, rank, world_size, failures.append)
    writer.failures = failures
    return writer
