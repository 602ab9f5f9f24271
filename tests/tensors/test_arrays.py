import numpy as np
import pytest
import torch

from hyperhooks.records import Stats
from hyperhooks.tensors import tensor_stats
from hyperhooks.tensors.arrays import measure_array
from hyperhooks.tensors.measure import measure

VALUES = np.arange(-700, 1400).reshape(3, 700)


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64", "int64", "uint8", "bool", "complex64"])
@pytest.mark.parametrize("per_sample", [False, True])
def test_an_array_measures_as_the_same_tensor(dtype, per_sample):
    for array in VALUES.astype(dtype), VALUES.astype(dtype).T, VALUES.astype(dtype)[0]:
        assert measure_array(array, per_sample=per_sample) == measure(torch.from_numpy(array), per_sample)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e5m2", "float4_e2m1fn_x2"])
def test_integers_can_stand_for_a_dtype_that_numpy_lacks(name):
    bits = (VALUES % 100).astype("uint16" if name == "bfloat16" else "uint8")
    ours = Stats.unpack(*measure_array(bits, name))
    theirs = tensor_stats(torch.from_numpy(bits).view(getattr(torch, name)))
    assert ours == theirs


def test_reversed_swapped_and_unaligned_memory():
    array = VALUES.astype("float32")
    unaligned = np.frombuffer(b"x" + array.tobytes(), "float32", offset=1).reshape(array.shape)
    for same in array[::-1, ::-1].copy()[::-1, ::-1], array.astype(">f4"), unaligned:
        assert measure_array(same)[1] == measure_array(array)[1]


def test_scalars_and_empty_arrays():
    assert (tensor_stats(np.float32(2)).max, tensor_stats(np.complex64(2j)).max) == (2, 2)
    assert tensor_stats(np.zeros((0, 3))).min is None


@pytest.mark.parametrize(
    ("array", "name"), [(np.array(["a"]), None), (np.array([None]), "int64"), (np.ones(2), "bfloat16")]
)
def test_what_is_no_number_of_that_width_is_refused(array, name):
    with pytest.raises(TypeError, match=f"array of {array.dtype}"):
        measure_array(array, name)
