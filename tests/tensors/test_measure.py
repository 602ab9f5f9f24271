"""Every kind of tensor, and no trace left in the user's program."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from hyperhooks.records import Stats
from hyperhooks.tensors import tensor_stats
from hyperhooks.tensors.measure import describe, measure
from hyperhooks.tensors.norms import Norms

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # torch calls half of these kinds beta


class Tagged(torch.Tensor):
    @classmethod
    def __torch_function__(cls, *arguments, **options):
        raise AssertionError("the subclass saw an operator")


def matrix():
    values = torch.arange(-600.0, 1800).view(40, 60)
    return values.where(values % 7 < 2, 0)


SAME_VALUES = {
    "parameter": torch.nn.Parameter,
    "with history": lambda x: x.requires_grad_() * 1,
    "subclass": lambda x: x.as_subclass(Tagged),
    "negative view": lambda x: torch._neg_view(-x),
    "imaginary part of a conjugate": lambda x: torch.complex(x, -x).conj().imag,
    "coo": lambda x: x.to_sparse(),
    "hybrid coo": lambda x: x.to_sparse(1),
    "csr": lambda x: x.to_sparse_csr(),
    "csc": lambda x: x.to_sparse_csc(),
    "bsr": lambda x: x.to_sparse_bsr((2, 3)),
    "bsc": lambda x: x.to_sparse_bsc((2, 3)),
    "mkldnn": lambda x: x.to_mkldnn() if torch.backends.mkldnn.is_available() else x,
    "quantized": lambda x: torch.quantize_per_tensor(x, 0.5, 0, torch.qint32),
    "inference": torch.inference_mode()(torch.clone),
}
FLATTENED = {
    "nested": lambda x: torch.nested.nested_tensor([x[:3], x[3:]]),
    "jagged": lambda x: torch.nested.nested_tensor([x[:3], x[3:]], layout=torch.jagged),
    "batched csr": lambda x: x[None].to_sparse_csr(),
}


@pytest.mark.parametrize("kind", [*SAME_VALUES, *FLATTENED])
def test_each_layout_measures_as_its_dense_form(check, kind):
    tensor = (SAME_VALUES | FLATTENED)[kind](matrix())
    check(tensor_stats(tensor), matrix())
    assert describe(tensor) == measure(tensor)[0]
    assert Norms([tensor]).result()[0] == pytest.approx([matrix().double().norm().item()])
    if kind in SAME_VALUES:
        assert describe(tensor).shape == (40, 60)
        check(Stats.unpack(*measure(tensor, per_sample=True)), matrix(), per_sample=True)


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor(2.5),
        torch.empty(0, 6),
        torch.empty(3, 0, dtype=torch.int64),
        torch.tensor([True, False, True] * 50),
        torch.full((70,), math.nan),
        torch.tensor(3.0).expand(50, 50),
        torch.arange(2 * 3 * 4 * 5.0).view(2, 3, 4, 5).contiguous(memory_format=torch.channels_last),
        torch._efficientzerotensor(5)[2:],
    ],
    ids=["0-dim", "empty shard", "empty rows", "bool", "all NaN", "expanded", "channels last", "zero tensor"],
)
def test_edge_shapes(host_path, check, tensor):
    check(tensor_stats(tensor), tensor)


def test_sparse_entries_that_repeat_are_added_and_missing_ones_are_zeros(check):
    repeated = torch.sparse_coo_tensor([[1, 1, 3]], [1.0, 1.0, math.inf], (5,))
    for tensor in repeated, torch.zeros(4, 4).to_sparse(), torch.ones(2, 2).to_sparse():
        check(tensor_stats(tensor), tensor.to_dense())
    assert not repeated.is_coalesced()
    huge = tensor_stats(torch.sparse_coo_tensor([[5], [7]], [2.0], (10**6, 10**6)))
    assert (huge.zeros, huge.max) == (10**12 - 1, 2)


@pytest.mark.parametrize("dtype", [torch.complex32, torch.complex64, torch.complex128], ids=str)
def test_complex_statistics_are_of_magnitudes_and_fingerprints_of_parts(dtype):
    tensor = torch.tensor([3 + 4j, 0, 12j, complex(math.inf, math.nan), complex(1, math.inf)]).to(dtype)
    stats, parts = tensor_stats(tensor), tensor_stats(torch.view_as_real(tensor))
    assert (stats.numel, stats.nan, stats.inf, stats.zeros) == (5, 1, 1, 1)
    assert (stats.min, stats.max, stats.norm) == (0, 12, 13)
    assert (stats.checksum, stats.sketch) == (parts.checksum, parts.sketch)
    assert tensor_stats(tensor.conj()).sketch != stats.sketch


def test_sparse_complex():
    tensor = torch.complex(matrix(), matrix().flip(0))
    sparse, dense = (Stats.unpack(*measure(item, True)) for item in (tensor.to_sparse(), tensor))
    assert (sparse.checksum, sparse.sketch, sparse.zeros) == (dense.checksum, dense.sketch, dense.zeros)


def test_float4_holds_two_values_in_each_byte():
    stats = tensor_stats(torch.tensor([0x10, 0xF5], dtype=torch.uint8).view(torch.float4_e2m1fn_x2))
    assert (stats.dtype, stats.shape, stats.numel) == ("float4_e2m1fn_x2", (2,), 4)
    assert (stats.min, stats.max, stats.mean, stats.zeros, stats.saturated) == (-6, 3, -0.625, 1, 1)


def test_no_dtype_of_torch_is_left_out():
    for dtype in {value for value in vars(torch).values() if isinstance(value, torch.dtype)}:
        if str(dtype).startswith("torch.q"):
            tensor = torch.quantize_per_tensor(torch.ones(4), 1.0, 0, dtype)
        else:
            tensor = torch.ones(4 * dtype.itemsize, dtype=torch.uint8).view(dtype)
        stats = tensor_stats(tensor)
        assert f"torch.{stats.dtype}" == str(dtype)
        assert stats.max > 0, dtype
        assert Norms([tensor]).result()[0] == pytest.approx([stats.norm], rel=1e-6, abs=0) or not stats.norm


def test_fp8_keeps_its_dtype_and_gives_shares():
    stats = tensor_stats(torch.tensor([448, -448, 1e-9, 1]).to(torch.float8_e4m3fn))
    assert (stats.dtype, stats.saturated_share, stats.zero_share) == ("float8_e4m3fn", 0.5, 0.25)


def test_the_layout_is_recorded_and_shared():
    layout = tensor_stats(torch.ones(2, 3).T).layout
    assert (layout.device, layout.strides, layout.storage, layout.placements) == (
        "cpu",
        (1, 3),
        "strided",
        None,
    )
    assert tensor_stats(torch.ones(2, 3).to_sparse_csr()).layout.storage == "sparse_csr"
    assert measure(torch.ones(2, 3))[0] is describe(torch.zeros(2, 3))


@pytest.mark.parametrize("tensor", [matrix(), matrix().to_sparse()], ids=["dense", "sparse"])
def test_without_fingerprint_the_rest_is_the_same(host_path, tensor):
    plain = Stats.unpack(*measure(tensor, fingerprint=False))
    assert plain == replace(tensor_stats(tensor), checksum=0, sketch=(0,) * 16)


def test_tensors_without_values_are_described_only():
    with FakeTensorMode():
        fake = torch.ones(2, 3)
    freed = torch.ones(4, 3)[2:]
    freed.untyped_storage().resize_(0)
    opaque = TwoTensor(torch.ones(2, 3), torch.zeros(2, 3))
    for tensor in torch.ones(2, 3, device="meta"), fake, freed, opaque:
        stats = tensor_stats(tensor)
        assert (stats.shape, stats.norm, stats.checksum) == ((2, 3), None, None)
        assert not Norms([tensor]).readable


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad, torch.func.functionalize])
def test_inside_a_function_transform(transform):
    seen, outer = [], torch.ones(2, dtype=torch.complex64)

    def function(x):
        seen.extend([measure(x[1:])[1], Norms([x[1:]]).readable, tensor_stats(outer).max])
        return x.sum()

    transform(function)(torch.ones(3, 2))
    assert seen == [None, False, 1]


class Spy:
    def _see(self, function, types, args=(), kwargs=None):
        self.seen.append(function)
        return function(*args, **kwargs or {})


class FunctionSpy(Spy, TorchFunctionMode):
    __torch_function__ = Spy._see


class DispatchSpy(Spy, TorchDispatchMode):
    __torch_dispatch__ = Spy._see


@pytest.mark.parametrize("spy", [FunctionSpy(), DispatchSpy()], ids=["function", "dispatch"])
def test_modes_autocast_autograd_and_the_rng_notice_nothing(spy):
    tensors = [make(matrix()) for make in (SAME_VALUES | FLATTENED).values()] + [matrix().cfloat()]
    expected = [measure(tensor) for tensor in tensors]
    spy.seen, state, nodes = [], torch.get_rng_state(), torch.autograd._get_sequence_nr()
    scalar = torch.ones((), requires_grad=True)
    with torch.autocast("cpu"), spy:
        measured = [measure(tensor) for tensor in tensors]
        described = [describe(tensor) for tensor in tensors]
        Norms(tensors, [scalar]).result()
    assert spy.seen == []
    assert measured == expected
    assert described == [info for info, _ in expected]
    assert torch.equal(state, torch.get_rng_state())
    assert nodes == torch.autograd._get_sequence_nr()


def test_selective_checkpointing_never_hands_our_results_to_the_model():
    def gradient(observe):
        weight, observers = torch.linspace(1, 2, 8, requires_grad=True), [observe]

        def block(x):
            while observers:  # in the first pass only
                observers.pop()(other)
            return (x.sum() * x).sin()

        saving_sums = partial(create_selective_checkpoint_contexts, [torch.ops.aten.sum.default])
        checkpoint(block, weight, use_reentrant=False, context_fn=saving_sums).sum().backward()
        return weight.grad

    other = torch.ones(8, dtype=torch.complex64)
    assert torch.equal(gradient(measure), gradient(id))


def test_other_things_are_refused_by_name():
    with pytest.raises(TypeError, match="not list"):
        tensor_stats([1.0])
