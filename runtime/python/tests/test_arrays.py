import copy
import dataclasses
import gc
import pickle

import ml_dtypes
import numpy as np
import pytest

import uvm
from uvm import CHUNK_SIZE, MIB


def test_a_view_shares_the_memory_and_keeps_it_alive():
    rt = uvm.Runtime(uvm.ThreadDevice("4M"))
    x = rt.zeroed((1024, 768), np.float32)
    view = np.asarray(x)
    assert (view.ctypes.data, view.shape, view.dtype) == (x.address, (1024, 768), np.float32)
    assert not view.any()
    view[...] = 3
    rt.stream().prefetch(x, 0).wait()
    row = view[1000]
    del x, view, rt
    gc.collect()
    assert (row == 3).all()


def test_memory_is_freed_with_its_last_view(run):
    # The address space, which a process shares between its runtimes, has room for only one.
    run("""
        import numpy as np
        import pytest
        import uvm

        rt = uvm.Runtime(uvm.ThreadDevice("2M"))
        view = np.asarray(rt.zeroed(2 * uvm.TIB, np.uint8)[5:10])
        with pytest.raises(uvm.Error):
            rt.zeroed(2 * uvm.TIB, np.uint8)
        del view
        rt.zeroed(2 * uvm.TIB, np.uint8)
    """)


@pytest.mark.parametrize("make", ["alloc_from", "host_buffer_from"])
@pytest.mark.parametrize(
    "values",
    [
        np.arange(24).reshape(2, 3, 4).T,
        np.float16(2.5),
        np.zeros((3, 0), np.int8),
        np.array([1.5, -2], ml_dtypes.bfloat16),
        np.array([(1, 2.0)], [("a", ">i2"), ("b", "f8")]),
        np.array(["2020-02-29"], "datetime64[D]"),
        np.array(["text"]),
        [[True], [False]],
    ],
)
def test_any_plain_data_can_be_copied_in(rt, make, values):
    x = getattr(rt, make)(values)
    np.testing.assert_array_equal(np.asarray(x), np.asarray(values), strict=True)
    assert x.is_force_host == (make == "host_buffer_from")


def test_numpy_copies_only_when_it_is_asked_to(rt):
    x = rt.alloc_from([1, 2, 3])
    assert np.array(x).ctypes.data != x.address
    assert np.from_dlpack(x).ctypes.data == x.address
    assert np.asarray(x, np.float32).tolist() == [1, 2, 3]
    with pytest.raises(ValueError, match="copy"):
        np.asarray(x, np.float32, copy=False)


@pytest.mark.parametrize("rows", [slice(2, 5), slice(-3, None), slice(7, 3), slice(4, 99)])
def test_slices_are_numpys(rt, rows):
    values = np.arange(30).reshape(10, 3)
    x = rt.alloc_from(values)
    np.testing.assert_array_equal(np.asarray(x[rows]), values[rows], strict=True)
    np.asarray(x[rows])[...] = values[rows] = -1
    np.testing.assert_array_equal(x, values)


def test_a_read_only_array_gives_read_only_views(rt):
    x = rt.zeroed(4).read_only()
    for view in [np.asarray(x), np.asarray(x[1:]), np.from_dlpack(x)]:
        with pytest.raises(ValueError, match="read-only"):
            view[0] = 1


def test_a_read_only_array_cannot_be_made_writable(rt):
    x = rt.zeroed(4).read_only()
    assert not dataclasses.is_dataclass(x)
    with pytest.raises(AttributeError):
        x.writable = True


def test_showing_an_array_does_not_move_it(rt):
    x = rt.zeroed((2, 3), np.int16)
    assert repr(x) == f"<uvm.Array (2, 3) int16, managed, at {x.address:#x}>"
    assert rt.query(x).chunks == (frozenset(),)


def test_an_array_larger_than_the_device_keeps_its_values(rt):
    values = np.arange(3 * MIB)
    x, stream = rt.alloc_from(values), rt.stream()
    for start in range(0, len(x), MIB):
        stream.prefetch(x[start : start + MIB], rt.device()).wait()
    counters = rt.counters()
    assert counters.bytes_to_device == 24 * MIB
    assert counters.evictions * CHUNK_SIZE == 8 * MIB
    assert counters.peak_device_bytes == rt.device().capacity == 16 * MIB
    np.testing.assert_array_equal(x, values)
    assert rt.counters().since(counters).bytes_to_host == 16 * MIB


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda rt: rt.zeroed(3, object), TypeError, "plain data"),
        (lambda rt: rt.zeroed(3, str), TypeError, "fixed size"),
        (lambda rt: rt.alloc_from([{}]), TypeError, "plain data"),
        (lambda rt: rt.zeroed((2, -1)), uvm.Error, "shape: -1 is negative"),
        (lambda rt: rt.zeroed(1e3), TypeError, "shape must be a whole number"),
        (lambda rt: rt.zeroed((1 << 40, 1 << 40)), uvm.Error, "too large"),
        (lambda rt: rt.zeroed(uvm.TIB), uvm.Error, "3 TiB"),
        (lambda rt: rt.zeroed(4)[::2], TypeError, "numpy.asarray"),
        (lambda rt: rt.zeroed(4)[0], TypeError, "numpy.asarray"),
        (lambda rt: rt.zeroed(())[:1], TypeError, "no axes"),
        (lambda rt: pickle.dumps(rt.zeroed(4)), TypeError, "cannot be pickled"),
        (lambda rt: copy.deepcopy(rt.zeroed(4)), TypeError, "or copied"),
    ],
)
def test_bad_input_is_named(rt, call, error, message):
    with pytest.raises(error, match=message):
        call(rt)


def test_numpy_saves_an_array_wherever_its_chunks_are(rt, tmp_path):
    values = np.arange(2.0**20).reshape(-1, 64)
    array = rt.alloc_from(values)
    rt.stream().prefetch(array[len(array) // 2 :], 0).wait()
    np.save(tmp_path / "a.npy", array)
    np.save(tmp_path / "b.npy", arr=array[:0])
    assert np.array_equal(np.load(tmp_path / "a.npy"), values)
    assert np.load(tmp_path / "b.npy").shape == (0, 64)
    assert np.concatenate([array, values]).sum() == 2 * np.sum(array)


@pytest.mark.parametrize(
    ("view", "held"),
    [
        (lambda view: view, [0, 1, 2, 3]),
        (lambda view: view[2:0:-1, ::-3], [1, 2]),
        (lambda view: view[3].view(np.uint8).reshape(2, -1).T, [3]),
        (lambda view: np.lib.stride_tricks.sliding_window_view(view[1], 4), [1]),
    ],
)
def test_a_hold_takes_a_numpy_view(rt, view, held):
    array = rt.alloc_from(np.ones((4, 1 << 18)))
    with rt.hold(view(np.asarray(array))):
        rt.stream().prefetch(array, 0).wait()
        assert [index for index, at in enumerate(rt.query(array).chunks) if 0 not in at] == held
    with pytest.raises(TypeError, match=r"uvm\.Array"), rt.hold(np.ones(3)):
        pass


def test_dlpack_copies_when_it_is_asked_to(rt):
    array = rt.alloc_from(np.arange(5))
    copy = np.from_dlpack(array, copy=True)
    copy[0] = 9
    assert (copy.tolist(), np.asarray(array)[0]) == ([9, 1, 2, 3, 4], 0)
