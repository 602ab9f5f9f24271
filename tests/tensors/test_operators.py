"""The path for accelerators. Meta tensors have no values, so any read on the host would raise."""

import weakref

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hyperhooks.records import PACKED, Stats
from hyperhooks.tensors import operators, transfer
from hyperhooks.tensors.geometry import Place
from hyperhooks.tensors.measure import describe, measure
from hyperhooks.tensors.norms import DeviceBatch
from hyperhooks.tensors.transfer import Fetch


class Launches(TorchDispatchMode):
    """Counts the operators that are not views, and the most bytes that their results held at once."""

    def __init__(self):
        super().__init__()
        self.names, self.held, self.peak = [], 0, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        if not operator.is_view:
            self.names.append(operator.__name__)
            if isinstance(result, torch.Tensor) and not any(result is argument for argument in args):
                self.held += result.nbytes
                self.peak = max(self.peak, self.held)
                weakref.finalize(result.untyped_storage(), self.release, result.nbytes)
        return result

    def release(self, size):
        self.held -= size


def records_of(tensor, per_sample=False):
    return operators.measure_blocks([(tensor, Place.whole(tensor.shape))], per_sample, True)


@pytest.mark.parametrize(
    "dtype",
    [torch.bfloat16, torch.float8_e4m3fn, torch.float4_e2m1fn_x2, torch.complex64, torch.int64, torch.bool],
    ids=str,
)
def test_no_value_is_read_on_the_host(dtype):
    records = records_of(torch.empty(5, 7, 300, dtype=dtype, device="meta").mT, per_sample=True)
    assert records.is_meta
    assert records.nbytes == PACKED.size


def test_a_tensor_takes_few_launches():
    tensor = torch.empty(4, 32, 64, device="meta")
    records_of(tensor)
    with Launches() as launches:
        records_of(tensor)
    assert len(launches.names) <= 40, launches.names


def test_temporary_memory_does_not_grow_with_the_tensor():
    peaks = []
    for rows in 2, 12:
        tensor = torch.empty(operators.PIECE, rows, dtype=torch.bfloat16, device="meta").T
        with Launches() as launches:
            records_of(tensor)
        peaks.append(launches.peak)
    assert peaks[1] < 1.05 * peaks[0]
    assert peaks[1] < 200e6


def test_the_guard_launches_as_much_for_300_tensors_as_for_6():
    def launches_for(count):
        batch = DeviceBatch()
        for number in range(count):
            dtype = torch.float32 if number % 2 else torch.bfloat16
            batch.add_tensor(number, torch.empty(number + 1, dtype=dtype, device="meta"))
        batch.add_scalar(0, torch.empty((), device="meta"))
        with Launches() as launches:
            assert batch.launch().shape == (count + 1,)
        return launches.names

    assert launches_for(300) == launches_for(6)
    assert len(launches_for(6)) <= 7


def test_a_fetch_is_one_copy_and_keeps_the_order(monkeypatch, check):
    monkeypatch.setattr(operators, "PIECE", 1024)
    tensors = [torch.arange(size * 1.0) for size in (3000, 5, 1024)]
    pending, copies = [records_of(tensor) for tensor in tensors], []
    real_copy = transfer.HostCopy
    monkeypatch.setattr(transfer, "HostCopy", lambda tensor: copies.append(tensor) or real_copy(tensor))
    fetch = Fetch(pending)
    assert fetch.ready()
    for tensor, packed in zip(tensors, fetch.result(), strict=True):
        check(Stats.unpack(describe(tensor), packed), tensor)
    assert len(copies) == 1
    assert Fetch([]).result() == []


@pytest.mark.parametrize("per_sample", [False, True])
def test_blocks_add_up_to_the_whole(monkeypatch, check, per_sample):
    monkeypatch.setattr(operators, "PIECE", 2500)
    tensor = torch.arange(5 * 9 * 130.0).view(5, 9, 130).cos()
    whole = Place.whole(tensor.shape)
    views = [tensor[:2], tensor[2:, :4], tensor[2:, 4:, :1], tensor[2:, 4:, 1:]]
    blocks = [(view, whole._replace(start=view.storage_offset())) for view in views]
    packed = Fetch([operators.measure_blocks(blocks, per_sample, True)]).result()[0]
    check(Stats.unpack(describe(tensor), packed), tensor, per_sample)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_on_a_real_device_only_the_result_waits(check):
    from hyperhooks.tensors.norms import Norms

    tensor = torch.randn(300, 500)
    on_device = tensor.cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        info, pending = measure(on_device)
        fetch, norms = Fetch([pending]), Norms([on_device], [on_device[0, 0]])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    check(Stats.unpack(info, fetch.result()[0]), tensor)
    assert norms.result()[0] == pytest.approx([tensor.double().norm().item()])
    assert norms.result()[1] == [tensor[0, 0].item()]
