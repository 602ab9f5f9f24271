import math
import weakref

import numpy as np
import pytest
import torch

from hyperhooks.tensors import norms as norms_module
from hyperhooks.tensors.norms import DeviceBatch, Norms

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def extremes(dtype):
    """Tensors of 5,000 values, and whether each norm is finite and whether it is zero."""
    limits = torch.finfo(dtype)
    for position in 0, 4500, 4999:
        for odd in math.nan, math.inf, -math.inf, limits.tiny * limits.eps, -0.0:
            tensor = torch.zeros(5000, dtype=dtype)
            tensor[position] = odd
            yield tensor, math.isfinite(odd), odd == 0
    yield torch.full((5000,), limits.max, dtype=dtype), True, False


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_norm_is_finite_or_zero_exactly_when_the_values_are(host_path, dtype):
    tensors, finite, zero = zip(*extremes(dtype), strict=True)
    norms, _ = Norms(tensors).result()
    assert tuple(np.isfinite(norms)) == finite
    assert tuple(norms == 0) == zero


@pytest.mark.parametrize("has_float64", [True, False])
def test_the_same_holds_for_the_devices_operators(monkeypatch, has_float64):
    monkeypatch.setattr(norms_module, "NO_FLOAT64", set() if has_float64 else {"cpu"})
    cases = [case for dtype in FLOATS[: 3 + has_float64] for case in extremes(dtype)]
    tensors, finite, zero = zip(*cases, (torch.tensor([3.0, 4.0]), True, False), strict=True)
    batch, norms, scalars = DeviceBatch(), np.zeros(len(tensors)), [0.0, 0.0]
    for number, tensor in enumerate(tensors):
        batch.add_tensor(number, tensor)
    batch.add_scalar(1, torch.tensor([2.5], dtype=torch.bfloat16))
    batch.add_scalar(0, torch.tensor(7))
    batch.start(torch.device("cpu"))
    batch.finish(norms, scalars)
    assert tuple(np.isfinite(norms)) == finite
    assert tuple(norms == 0) == zero
    assert (norms[-1], scalars) == (5, [7, 2.5])


@pytest.mark.parametrize("bytes_left", [0, 8])
def test_one_tensor_without_its_memory_among_ordinary_ones_is_not_read(host_path, bytes_left):
    freed = torch.ones(2**20)[1000:]
    freed.untyped_storage().resize_(bytes_left)
    norms = Norms([torch.ones(4), freed, torch.ones(9)])
    assert (norms.result()[0].tolist(), norms.readable) == ([2, 0, 3], False)


def test_norms_match_float64(host_path):
    base = torch.randn(600, 501, generator=torch.Generator().manual_seed(0))
    tensors = [
        base,
        base.T,
        base[:, ::2],
        base[0].expand(3, -1),
        base[0, 0],
        base[:0],
        base * 1e-25,
        base * 1e30,
    ]
    tensors += [base[:9].to(dtype) for dtype in [*FLOATS, torch.float8_e4m3fn, torch.int32]]
    expected = [tensor.double().norm().item() for tensor in tensors]
    tensors += [torch.complex(base, base).conj(), torch.full((4,), 1e200, dtype=torch.float64)]
    norms, _ = Norms(tensors).result()
    assert norms.dtype == np.float64
    assert norms == pytest.approx([*expected, expected[0] * math.sqrt(2), 2e200], rel=1e-6, abs=0)


def test_the_values_are_those_at_construction_and_no_tensor_is_kept():
    gradient, loss = torch.tensor([3.0, 4.0]), torch.tensor([1.5], requires_grad=True) * 2
    references = [weakref.ref(gradient), weakref.ref(loss)]
    norms = Norms([gradient], [loss, torch.tensor(math.inf)])
    gradient.zero_()
    del gradient, loss
    assert [reference() for reference in references] == [None, None]
    assert norms.readable
    assert (norms.result()[0].tolist(), norms.result()[1]) == ([5], [3, math.inf])


def test_a_view_on_the_meta_device_is_not_readable_though_its_address_is_not_zero():
    assert not Norms([torch.ones(4, 3, device="meta")[2:]]).readable


def test_no_tensors():
    norms, scalars = Norms([]).result()
    assert (norms.tolist(), scalars) == ([], [])


def test_a_scalar_without_a_value_is_not_readable():
    assert not Norms([torch.ones(2)], [torch.ones((), device="meta")]).readable
