"""The paths for accelerators that have no Triton, on an imitated one."""

import pytest
import torch
from devices import fetched, imitate_a_device
from torch.profiler import profile
from torch.utils._python_dispatch import TorchDispatchMode

from hyperhooks import tensor_stats
from hyperhooks.records import PACKED, Stats
from hyperhooks.tensors import operators, transfer
from hyperhooks.tensors.geometry import Place
from hyperhooks.tensors.measure import describe, measure
from hyperhooks.tensors.norms import DeviceBatch
from hyperhooks.tensors.packed import merge


class Launches(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names += [] if operator.is_view else [operator.__name__]
        return operator(*args, **kwargs or {})


def test_a_tensor_is_copied_once_and_nothing_else_runs_on_the_device(monkeypatch, check):
    tensor = torch.randn(6, 50, 70).bfloat16()
    with monkeypatch.context() as patch, profile(record_shapes=True) as recorded:
        imitate_a_device(patch)
        patch.setattr(operators, "PIECE", 4000)
        stats = fetched(tensor, per_sample=True)
    check(stats, tensor, per_sample=True)
    leaves = [event for event in recorded.events() if not event.cpu_children]
    work = [
        event
        for event in leaves
        if not any(map(event.name.count, ("strided", "view", "empty", "detach", "resolve")))
    ]
    assert {event.name for event in work} == {"aten::copy_"}
    assert sum(torch.Size(event.input_shapes[0]).numel() for event in work) == tensor.numel()


def test_copies_do_not_pile_up_and_later_writes_do_not_reach_them(monkeypatch):
    tensor = torch.randn(1000)
    expected = [tensor_stats(tensor + number).checksum for number in range(8)]
    imitate_a_device(monkeypatch)
    monkeypatch.setattr(transfer, "MOST_COPIED_BYTES", 2 * tensor.nbytes)
    changing, pending = torch.empty(1000), []
    for number in range(8):
        pending.append(measure(changing.copy_(tensor + number))[1])
        assert transfer.backlog.size <= 2 * tensor.nbytes
    assert [PACKED.unpack(packed)[8] for packed in transfer.Fetch(pending).result()] == expected


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.randn(40, 30, dtype=torch.complex64).T,
        lambda: torch.randn(40, 30).relu().to_sparse(),
        lambda: torch.arange(200, dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
    ],
    ids=["complex", "sparse", "float4"],
)
def test_odd_tensors_measure_as_on_the_host(monkeypatch, make):
    tensor = make()
    expected = tensor_stats(tensor)
    imitate_a_device(monkeypatch)
    assert tensor_stats(tensor) == expected


@pytest.mark.parametrize("dtype", [torch.float4_e2m1fn_x2, torch.complex64], ids=str)
def test_the_operators_read_no_value_on_the_host(dtype):
    tensor = torch.empty(5, 7, 300, dtype=dtype, device="meta").mT
    records = operators.measure_block(tensor, Place.whole(tensor.shape), True, True)
    assert records.is_meta
    assert records.nbytes == PACKED.size


@pytest.mark.parametrize("per_sample", [False, True])
def test_the_operators_blocks_add_up_to_the_whole(monkeypatch, check, per_sample):
    monkeypatch.setattr(operators, "PIECE", 2500)
    tensor = torch.arange(5 * 9 * 130.0).view(5, 9, 130).cos()
    whole = Place.whole(tensor.shape)
    views = [tensor[:2], tensor[2:, :4], tensor[2:, 4:, :1], tensor[2:, 4:, 1:]]
    records = [
        operators.measure_block(view, whole._replace(start=view.storage_offset()), per_sample, True)
        for view in views
    ]
    check(Stats.unpack(describe(tensor), merge(list(map(operators.finish, records)))), tensor, per_sample)


def test_the_guard_launches_as_much_for_300_tensors_as_for_6():
    def launches_for(count):
        batch = DeviceBatch()
        for number in range(count):
            dtype = torch.float32 if number % 2 else torch.bfloat16
            batch.add_tensor(number, torch.empty(number + 1, dtype=dtype, device="meta"))
        batch.add_scalar(0, torch.empty((), device="meta"))
        with Launches() as launches:
            assert batch.by_operators(torch.float64).shape == (count + 1,)
        return launches.names

    assert launches_for(300) == launches_for(6)
    assert len(launches_for(6)) <= 7
