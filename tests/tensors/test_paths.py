"""Every path against the reference."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from hyperhooks import tensor_stats
from hyperhooks.tensors.unwrap import TORCH_FORMATS

FLOAT8 = [dtype for dtype, form in TORCH_FORMATS.items() if form.name.startswith("float8_")]
FLOATS = [torch.float32, torch.bfloat16, torch.float16]
NARROW = [*FLOATS, *FLOAT8, torch.uint8, torch.int8, torch.int16, torch.uint16]
WIDE = [torch.int32, torch.uint32, torch.int64, torch.uint64, torch.float64]
ODD_VALUES = [0.0, -0.0, math.inf, -math.inf, math.nan, 1e-25, 1e-42, 1e30, -3.38e38, 448.0, 65504.0]
with_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=100)


@st.composite
def tensors(draw):
    """Stretches of ordinary, scaled, masked and odd values, under any view."""
    generator = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    shape = draw(st.lists(st.sampled_from([1, 2, 3, 7, 16, 33]), max_size=2))
    shape.insert(draw(st.integers(0, len(shape))), draw(st.sampled_from([1, 5, 64, 100, 1024, 1500])))
    while math.prod(shape) > 20_000:
        shape.remove(min(shape))
    values = torch.randn(shape, generator=generator)
    for stretch in values.view(-1).chunk(draw(st.integers(1, 4))):
        stretch *= draw(st.sampled_from([1, 1, 0, 1e-25, 1e-13, 200, 1e17, 1e30]))
        for odd in draw(st.lists(st.sampled_from(ODD_VALUES), max_size=2)):
            share = draw(st.sampled_from([0.001, 0.5, 1]))
            stretch[torch.rand(stretch.shape, generator=generator) < share] = odd
    values = values.to(draw(st.sampled_from([*FLOATS, *FLOATS, *FLOAT8])))
    values = values.permute(draw(st.permutations(range(len(shape)))))
    view = draw(st.sampled_from([..., ..., slice(1, None), (..., slice(None, None, 2)), None]))
    return values.expand(2, *values.shape) if view is None else values[view]


def test_the_published_test_vector(stats_of):
    stats = stats_of(torch.arange(3000.0))
    assert stats.checksum == 0xBF3994806D9E8000
    assert stats.sketch[0] == pytest.approx(7676, rel=1e-5)


@with_fixtures
@given(tensors(), st.booleans())
def test_any_values_under_any_view(stats_of, check, tensor, per_sample):
    check(stats_of(tensor, per_sample), tensor, per_sample)


@pytest.mark.parametrize("dtype", [*NARROW, *WIDE], ids=str)
def test_any_bits(stats_of, check, dtype):
    generator = torch.Generator().manual_seed(0)
    raw = torch.randint(256, (3, 1100 * dtype.itemsize), generator=generator, dtype=torch.uint8)
    tensor = raw.view(dtype)
    if dtype == torch.float64:
        tensor = tensor.where(tensor.abs() < 1e100, math.inf)
    check(stats_of(tensor), tensor)
    check(stats_of(tensor.T, True), tensor.T, True)


@pytest.mark.parametrize("dtype", [*FLOAT8, torch.uint8], ids=str)
def test_whole_rows_of_the_extreme_bytes(stats_of, check, dtype):
    for byte in [0, 1, 0x7B, 0x7C, 0x7E, 0x7F, 0x80, 0x81, 0xFB, 0xFC, 0xFE, 0xFF]:
        tensor = torch.full((1024,), byte, dtype=torch.uint8).view(dtype)
        check(stats_of(tensor), tensor)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64], ids=str)
@pytest.mark.parametrize("width", [16, 24, 192, 1008])
@pytest.mark.parametrize("samples", [2, 70])
def test_short_samples(stats_of, check, dtype, width, samples):
    tensor = torch.randn(samples, width, generator=torch.Generator().manual_seed(0)).mul(9).to(dtype)
    check(stats_of(tensor, True), tensor, True)


def test_float64_with_odd_values_in_some_rows(stats_of, check):
    tensor = torch.randn(9, 1030, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    for row, odd in enumerate([math.nan, 0.0, -math.inf, 1e150, math.inf, -0.0, 1e-300]):
        tensor[row, 5 * row :: 7] = odd
    check(stats_of(tensor), tensor)
    check(stats_of(tensor, True), tensor, True)


@pytest.mark.parametrize("odd", [-2.0, 2.0, -0.0, math.inf, math.nan])
def test_float64_with_one_odd_value_in_any_lane_of_a_later_row(stats_of, check, odd):
    for lane in range(16):
        tensor = torch.ones(3, 1024, dtype=torch.float64)
        tensor[1, 32 + lane] = odd
        check(stats_of(tensor), tensor)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_causal_masks(stats_of, check, dtype):
    for hidden in -math.inf, torch.finfo(dtype).min:
        mask = torch.full((96, 96), hidden, dtype=dtype).triu(1)
        check(stats_of(mask), mask)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_the_checksum_notices_sign_flips_and_swaps(stats_of, dtype):
    tensor = torch.linspace(1, 9, 2048, dtype=dtype)
    flipped = tensor.clone()
    flipped[[5, 1029]] *= -1
    variants = [tensor, -tensor, flipped, tensor.flip(0), tensor.roll(1024)]
    assert len({stats_of(variant).checksum for variant in variants}) == len(variants)


def test_per_sample_the_sketch_ignores_the_order_of_samples_and_the_checksum_does_not(stats_of):
    batch = torch.arange(4 * 700.0).view(4, 700).sin()
    first, second = stats_of(batch, True), stats_of(batch.flip(0), True)
    assert first.sketch == pytest.approx(second.sketch, abs=1e-3)
    assert first.checksum == stats_of(batch).checksum != second.checksum
    assert stats_of(batch).sketch != pytest.approx(stats_of(batch.flip(0)).sketch, abs=1)


@pytest.mark.parametrize("name", [name for name in dir(torch) if name.startswith("float8_")])
def test_each_float8_of_this_torch_is_read_as_its_values(name):
    stats = tensor_stats(torch.tensor([0.5, 2.0, torch.nan]).to(getattr(torch, name)))
    assert (stats.dtype, stats.min, stats.max, stats.nan) == (name, 0.5, 2.0, 1)
