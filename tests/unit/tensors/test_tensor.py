import copy
import gc
import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from corkage import Tensor
from corkage.tensors.decoding import tensor_from_raw

FROM_BYTES = [
    (1080000, "FP32", (1, 3, 300, 300), (1, 3, 300, 300), (1080000, 360000, 1200, 4), "f", 4),
    (1080000, "FP32", (270000,), (270000,), (4,), "f", 4),
    (3072, "my_string_type", (3,), (3072,), (1,), "B", 1),
    (30720, "my_string_type", (10, 3), (30720,), (1,), "B", 1),
]
FORMATS = dict(
    zip(
        ["BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64", "FP16", "FP32", "FP64"],
        "?BHIQbhiqefd",
        strict=True,
    )
)


def address(buffer):
    return np.asarray(memoryview(buffer)).ctypes.data


def from_request(name, content, shape, datatype):
    return tensor_from_raw(name, datatype, shape, content)


@pytest.mark.parametrize("build", [Tensor, from_request])
@pytest.mark.parametrize(("size", "datatype", "shape", "buffer_shape", "strides", "format", "itemsize"), FROM_BYTES)
def test_bytes_become_a_view_and_that_view_another(
    build, size, datatype, shape, buffer_shape, strides, format, itemsize
):
    content = np.random.default_rng(0).bytes(size)
    tensor = build("input", content, shape, datatype)
    again = Tensor("again", tensor)
    assert (tensor.name, tensor.datatype, tensor.shape) == ("input", datatype, shape)
    assert (again.name, again.datatype, again.shape) == ("again", "FP32" if format == "f" else "UINT8", buffer_shape)
    for each in (tensor, again):
        for view in (memoryview(each), each.data):
            assert (view.shape, view.strides, view.format, view.itemsize) == (buffer_shape, strides, format, itemsize)
            assert view.readonly
        assert each.size == size
        assert each.ptr == address(each) == address(content)
        assert bytes(each) == content


@pytest.mark.parametrize(("datatype", "format"), FORMATS.items())
def test_formats_map_to_datatypes_and_back(datatype, format):
    buffer = np.zeros(3, format)
    assert Tensor("t", memoryview(buffer)).datatype == datatype
    assert memoryview(from_request("t", buffer.tobytes(), (3,), datatype)).format == format


def test_long_formats_map_by_item_size():
    assert Tensor("t", memoryview(bytes(16)).cast("l")).datatype == "INT64"
    assert Tensor("t", memoryview(bytes(16)).cast("L")).datatype == "UINT64"
    assert memoryview(Tensor("t", np.arange(3))).format == "q"


def test_an_unmapped_format_is_its_own_datatype():
    assert Tensor("t", np.zeros(2, np.complex64)).datatype == "Zf"


BASE = np.arange(24, dtype=np.float32).reshape(2, 3, 4)


@pytest.mark.parametrize(
    "strided", [BASE.T, BASE[:, ::2, 1:], BASE[::-1], np.asfortranarray(BASE), np.broadcast_to(BASE[0, 0], (5, 4))]
)
def test_strides_are_kept_and_the_wire_gets_row_major_order(strided):
    tensor = Tensor("t", strided)
    assert memoryview(tensor).strides == strided.strides
    assert np.shares_memory(np.asarray(tensor), strided)
    assert bytes(tensor) == bytes(tensor.row_major_bytes()) == strided.copy(order="C").tobytes()
    assert tensor.conformed().array.flags.c_contiguous


@given(arrays.arrays(st.sampled_from([">f4", "<f4", ">i2", "<u8", "?"]), arrays.array_shapes(min_dims=0, min_side=0)))
def test_any_byte_order_reaches_the_wire_little_endian(array):
    assert (
        bytes(Tensor("t", array.T).conformed().row_major_bytes())
        == array.T.astype(array.dtype.newbyteorder("<")).tobytes()
    )


def test_it_keeps_its_memory_alive_and_leaves_the_owner_writable():
    owner = bytearray(b"abcd")
    tensor = Tensor("t", owner)
    owner[0] = ord("A")
    del owner
    gc.collect()
    assert bytes(tensor) == b"Abcd"
    with pytest.raises(ValueError, match="read-only"):
        np.asarray(tensor)[0] = 0
    with pytest.raises(AttributeError):
        tensor.name = "other"


def test_numpy_is_not_misled_by_size_and_shape():
    tensor = Tensor("t", BASE)
    assert np.median(tensor) == 11.5
    assert tensor.mean() == 11.5
    assert type(tensor + 1) is np.ndarray
    assert np.concatenate([tensor, tensor]).shape == (4, 3, 4)
    assert tensor.reshape(6, 4).shape == (6, 4)
    assert tensor.T.shape == (4, 3, 2)
    assert tensor.transpose(1, 0, 2).shape == (3, 2, 4)
    assert tensor[:, [0, 2]].shape == (2, 2, 4)
    assert tensor.astype(np.int8).datatype == "INT8"
    assert np.array_equal(np.asarray(Tensor("again", tensor.T)), BASE.T)


def test_scalars_and_truth():
    assert bytes(Tensor("t", np.int32(3))) == b"\3\0\0\0"
    assert Tensor("t", np.int32(3)).shape == ()
    assert Tensor("t", np.zeros(5))
    assert Tensor("t", b"")


def test_slices_copies_and_pickles_keep_the_name():
    assert Tensor("t", BASE)[1].name == "t"
    assert Tensor("t", BASE)[1].shape == (3, 4)
    for clone in (copy.copy, copy.deepcopy, lambda tensor: pickle.loads(pickle.dumps(tensor))):
        twin = clone(Tensor("t", b"abc", [7], "mine"))
        assert (twin.name, twin.datatype, twin.shape, bytes(twin)) == ("t", "mine", (7,), b"abc")


def test_bf16_is_exported_as_flat_bytes():
    tensor = Tensor("t", np.array([[1.0, 0.3]], ml_dtypes.bfloat16))
    assert (tensor.datatype, tensor.shape, memoryview(tensor).shape) == ("BF16", (1, 2), (4,))
    assert bytes(tensor) == b"\x80\x3f\x9a\x3e"


def test_misaligned_request_data_gets_a_usable_format():
    tensor = from_request("t", memoryview(b"." + np.float32([1, 2]).tobytes())[1:], (2,), "FP32")
    assert memoryview(tensor).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("tensor", "complaint"),
    [
        (Tensor("t", BASE, [5, 5]), "96 bytes are not FP32 of shape"),
        (Tensor("t", BASE, datatype="INT32"), "its buffer holds float32"),
        (Tensor("t", BASE, [-1, 4]), "negative"),
    ],
)
def test_labels_that_misdescribe_the_buffer_never_reach_the_wire(tensor, complaint):
    with pytest.raises(ValueError, match=complaint):
        tensor.conformed()


@given(st.lists(st.binary(max_size=20)))
def test_elements_survive_framing(elements):
    assert Tensor.from_elements("t", elements).elements() == elements


@given(st.lists(st.binary(max_size=9), min_size=1))
def test_bytes_with_no_shape_have_as_many_elements_as_are_framed(elements):
    framed = b"".join(len(each).to_bytes(4, "little") + each for each in elements)
    assert Tensor("y", framed, datatype="BYTES").conformed().elements() == elements
    assert Tensor("y", framed + b"!", datatype="BYTES").conformed().shape == (len(framed) + 1,)


def test_tensors_are_told_apart_by_identity_as_in_ovms():
    inputs = first, twin, other = Tensor("a", np.ones(3)), Tensor("b", np.ones(3)), Tensor("c", np.ones(2))
    assert len({*inputs, first}) == 3
    assert [each.name for each in inputs if each != first] == ["b", "c"]
    assert (inputs.index(twin), other in inputs[:2], first in (None, twin)) == (1, False, False)


def test_a_tensor_is_compared_with_numbers_element_by_element():
    a = Tensor("a", np.array([1, 2]))
    assert ((a == 2).tolist(), (np.array([1, 3]) != a).tolist()) == ([False, True], [False, True])
    assert (a == Tensor("b", np.array([1, 2]))) is False
