import subprocess
import sys
import textwrap

import pytest
import torch
from support import clean_environment

from hyperhooks.records import Stats
from hyperhooks.tensors import kernel, kernel_name
from hyperhooks.tensors.measure import measure
from hyperhooks.tensors.norms import Norms

needs_kernel = pytest.mark.skipif(kernel.native is None, reason="the C kernel is not built")


def run_python(code):
    command = [sys.executable, "-c", textwrap.dedent(code)]
    done = subprocess.run(command, capture_output=True, text=True, env=clean_environment(), timeout=240)
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@needs_kernel
def test_the_name_says_which_path_runs():
    assert kernel_name() in ("native (avx512)", "native (avx2)", "native (portable)")
    assert not kernel.native.use("mmx")


def test_neither_threads_nor_strides_change_a_bit(host_path, set_threads, check):
    tensor = torch.randn(3, 333, 301, generator=torch.Generator().manual_seed(0))
    tensor[1, 100:200, ::7] = -torch.inf
    views = [tensor, tensor.mT.contiguous().mT, torch.stack([tensor, tensor], -1)[..., 0]]
    results = set()
    for threads in 1, 2, 3:
        set_threads(threads)
        results |= {
            (measure(view, True)[1], Norms([tensor[0], tensor[2]] * 2).result()[0].tobytes())
            for view in views
        }
    assert len(results) == 1
    check(Stats.unpack(*measure(tensor, True)), tensor, True)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "shape", [(16, 16), (3, 17, 45), (1500, 50), (50, 1500), (70_001, 17), (768, 259), (1024, 65)], ids=str
)
@pytest.mark.parametrize("host_path", ["avx512", "avx2", "portable"], indirect=True)
def test_transposed_tensors_are_read_in_bands(host_path, dtype, shape):
    tensor = torch.rand(shape, generator=torch.Generator().manual_seed(0)).mul(200).to(dtype).mT
    assert measure(tensor, True)[1] == measure(tensor.contiguous(), True)[1]


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(("row_size", "row_bytes"), [(2049, 4200), (40_001, 296), (140_001, 136)])
@pytest.mark.parametrize("host_path", ["avx512", "avx2", "portable"], indirect=True)
def test_transposed_tensors_larger_than_the_cache_or_the_window(host_path, dtype, row_size, row_bytes):
    generator = torch.Generator().manual_seed(0)
    tensor = torch.randint(64, (row_size, row_bytes), generator=generator, dtype=torch.uint8).view(dtype).T
    assert measure(tensor)[1] == measure(tensor.contiguous())[1]


@needs_kernel
@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
def test_nothing_is_read_before_or_after_a_tensor():
    run_python("""
        import ctypes, itertools, mmap, numpy
        from hyperhooks.tensors import kernel, tensor_stats
        size, page = 9 << 20, mmap.PAGESIZE
        memory = numpy.frombuffer(mmap.mmap(-1, size + 2 * page), "u1")
        memory[:] = 60
        for fence in memory[:page], memory[-page:]:
            assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), page, 0) == 0
        for path, dtype in itertools.product(["avx512", "avx2", "portable"], ["u1", "f2", "f4", "f8"]):
            kernel.native.use(path)
            values = memory[page:-page].view(dtype)
            for rows, columns in (1, 64), (17, 19), (65, 531), (len(values) // 1031, 1031):
                for part in values[: rows * columns], values[-rows * columns :]:
                    matrix = part.reshape(rows, columns)
                    assert tensor_stats(matrix).max == tensor_stats(matrix.T).max == values[0]
    """)


@needs_kernel
def test_indices_and_counts_past_32_bits():
    stats = Stats.unpack(*measure(torch.zeros(1024, dtype=torch.uint8).expand(2**22 + 1, 1024)))
    assert stats.zeros == stats.numel == 2**32 + 1024


@needs_kernel
def test_a_long_sum_loses_nothing():
    stats = Stats.unpack(*measure(torch.full((1024,), 0.1).expand(32768, 1024)))
    assert stats.mean == pytest.approx(0.1, rel=2e-6)
    assert stats.norm == pytest.approx(0.1 * 2**12.5, rel=2e-6)


@needs_kernel
def test_malformed_arguments_are_refused():
    with pytest.raises(ValueError, match="not a plan"):
        kernel.native.measure(0, b"\0" * 72, False, True, 1)
    with pytest.raises(ValueError, match="not a buffer"):
        kernel.native.norms([0], [1], [99], 1)


@needs_kernel
def test_threads_work_in_a_child_forked_before_or_after_the_kernel_was_loaded():
    lines = run_python("""
        import os, signal, torch
        torch.set_num_threads(2)
        tensor = torch.arange(3e6).sin()  # starts the OpenMP threads

        def report():
            from hyperhooks.tensors import tensor_stats
            print(tensor_stats(tensor).checksum, flush=True)

        for _ in range(2):
            if os.fork() == 0:
                signal.alarm(120)
                report()
                os._exit(0)
            assert os.wait()[1] == 0
            report()
    """)
    assert len(lines) == 4
    assert len(set(lines)) == 1


def test_arrays_need_neither_torch_nor_the_extension():
    lines = run_python("""
        import sys
        sys.modules["hyperhooks.tensors._kernel"] = None
        from hyperhooks.tensors import kernel_name, tensor_stats
        print(kernel_name())
        assert "numpy" not in sys.modules
        import numpy
        print(hex(tensor_stats(numpy.arange(3000, dtype="float32")).checksum))
        assert "torch" not in sys.modules
    """)
    assert "slow" in lines[0]
    assert lines[1] == "0xbf3994806d9e8000"
