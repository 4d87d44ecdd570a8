import contextlib
import signal

import ml_dtypes
import numpy as np
import pytest
import torch

import uvm
from uvm import HOST, MIB


def is_lent(rt, array):
    """Whether a prefetch to the host has to leave `array` on the device."""
    # A loan to a GPU ends a moment after its last tensor. Asking for a view waits for that.
    with contextlib.suppress(uvm.Error):
        np.asarray(array)
    rt.stream().prefetch(array, HOST).wait()
    return rt.query(array).bytes_at(0) > 0


def keep_gpu_busy():
    torch.cuda._sleep(200_000_000)


def test_numpy_sees_what_pytorch_computed_at_the_same_address(rt):
    values = np.arange(MIB, dtype=np.float32).reshape(1024, -1)
    x, y = rt.alloc_from(values), rt.zeroed(values.shape, np.float32)
    result = np.asarray(y)
    with rt.device().lend(x.read_only(), y) as lent:
        assert rt.query(x).bytes_at(0) == x.nbytes
        dx, dy = map(torch.from_dlpack, lent)
        assert (dx.data_ptr(), dx.shape) == (x.address, x.shape)
        assert dx.is_cuda == (rt.device().kind == "cuda")
        torch.mul(dx, 2, out=dy)
        del dx, dy
    np.testing.assert_array_equal(result, 2 * values)
    counters = rt.counters()
    assert (counters.bytes_to_device, counters.bytes_to_host) == (x.nbytes, y.nbytes)


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "int16", "int64", "float16", "bfloat16", "float64", "complex64"]
)
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3, 4)])
def test_dtypes_and_shapes_carry_over(rt, dtype, shape):
    x = rt.zeroed(shape, getattr(ml_dtypes, dtype, dtype))
    with rt.device().lend(x) as (lent,):
        tensor = torch.from_dlpack(lent).fill_(1)
        assert (tensor.dtype, tensor.shape) == (getattr(torch, dtype), shape)
        assert tensor.is_contiguous()
        del tensor
    assert (np.asarray(x) == 1).all()


def test_a_lent_array_describes_itself_and_is_no_host_view(rt):
    x = rt.zeroed((2, 3), np.int16)
    with rt.device().lend(x) as (lent,):
        assert (lent.shape, lent.dtype) == ((2, 3), np.int16)
        assert (lent.address, lent.nbytes) == (x.address, 12)
        with pytest.raises(TypeError, match="from_dlpack"):
            np.asarray(lent)


def test_an_array_larger_than_the_device_is_lent_in_slices(rt):
    values = np.arange(3 * MIB)
    x = rt.alloc_from(values)
    for start in range(0, len(x), 700_000):
        with rt.device().lend(x[start : start + 700_000]) as (lent,):
            torch.from_dlpack(lent).add_(1)
    assert rt.counters().evictions > 0
    np.testing.assert_array_equal(x, values + 1)


def test_a_read_only_loan_of_read_mostly_data_copies_nothing_back(rt):
    x = rt.alloc_from(np.ones(3 * MIB))
    rt.advise(x, uvm.Advice.READ_MOSTLY)
    for start in range(0, len(x), MIB):
        with rt.device().lend(x[start : start + MIB].read_only()) as (lent,):
            assert torch.from_dlpack(lent).sum().item() == MIB
    assert np.asarray(x).sum() == len(x)
    assert rt.counters().evictions > 0
    assert rt.counters().bytes_to_host == 0


def test_a_kept_tensor_keeps_its_own_range_lent(rt):
    x, y = rt.alloc_from([1, 2]), rt.alloc_from([3])
    with rt.device().lend(x, y) as (lent, _):
        kept = torch.from_dlpack(lent)[1:]
    assert (is_lent(rt, x), is_lent(rt, y)) == (True, False)
    kept += 5
    del kept
    assert not is_lent(rt, x)
    assert np.asarray(x).tolist() == [1, 7]


def test_a_tensor_keeps_the_memory_alive(rt):
    with rt.device().lend(rt.alloc_from([4])) as (lent,):
        kept = torch.from_dlpack(lent)
    del lent
    rt.alloc_from([9])
    assert kept.item() == 4


@pytest.mark.parametrize("version", [None, (1, 0)])
def test_either_kind_of_capsule_ends_its_loan_whether_used_or_not(rt, version):
    x = rt.alloc_from([6])
    with rt.device().lend(x) as (lent,):
        unused, used = (lent.__dlpack__(max_version=version) for _ in range(2))
    assert ("versioned" in repr(used)) == (version is not None)
    assert torch.from_dlpack(used).item() == 6
    assert is_lent(rt, x)
    del unused
    assert not is_lent(rt, x)


def test_an_exception_ends_the_loan(rt):
    x = rt.alloc_from([1])
    with pytest.raises(KeyError), rt.device().lend(x) as (lent,):
        raise KeyError
    assert not is_lent(rt, x)
    with pytest.raises(BufferError, match="has ended"):
        torch.from_dlpack(lent)


def test_force_host_memory_is_used_in_place(rt):
    x = rt.host_buffer_from([1, 2])
    view = np.asarray(x)
    with rt.device().lend(x) as (lent,):
        if rt.device().kind == "cuda":
            keep_gpu_busy()
        torch.from_dlpack(lent).mul_(3)
    assert view.tolist() == [3, 6]
    assert rt.query(x).force_host
    assert rt.counters().migrations == 0


def test_a_loan_larger_than_the_pool_fills_it(rt):
    x, y = (rt.alloc_from(np.full(10 * MIB, value, np.uint8)) for value in (1, 2))
    with rt.device().lend(x, y):
        infos = [rt.query(x), rt.query(y)]
    assert sum(info.bytes_at(0) for info in infos) == 16 * MIB
    in_place = 0 if rt.device().ordinal is None else 4 * MIB
    assert sum(info.bytes_in_place for info in infos) == in_place <= rt.counters().bytes_in_place
    assert (np.asarray(x) == 1).all()
    assert (np.asarray(y) == 2).all()


def test_what_dlpack_cannot_say_is_refused(rt):
    with rt.device().lend(rt.zeroed(1, ">i4"), rt.zeroed(1)) as (swapped, plain):
        with pytest.raises(BufferError, match=">i4"):
            swapped.__dlpack__()
        with pytest.raises(BufferError, match="not on that device"):
            plain.__dlpack__(dl_device=(2, 7))


def test_the_host_waits_for_work_on_any_stream(gpu):
    x = gpu.zeroed(MIB, np.int32)
    view = np.asarray(x)
    with gpu.device().lend(x) as (lent,):
        tensor = torch.from_dlpack(lent)
        with torch.cuda.stream(torch.cuda.Stream()):
            keep_gpu_busy()
            tensor += 1
        del tensor
    assert (view == 1).all()


def test_a_block_follows_the_one_before_on_another_stream(gpu):
    x = gpu.alloc_from([1])
    with torch.cuda.stream(torch.cuda.Stream()), gpu.device().lend(x) as (lent,):
        keep_gpu_busy()
        torch.from_dlpack(lent).add_(1)
    with torch.cuda.stream(torch.cuda.Stream()), gpu.device().lend(x) as (lent,):
        torch.from_dlpack(lent).mul_(10)
    assert np.asarray(x)[0] == 20


def test_cupy_can_use_a_stream_that_is_gone_before_the_block_ends(gpu):
    cupy = pytest.importorskip("cupy")
    x = gpu.alloc_from(np.arange(MIB))
    with gpu.device().lend(x) as (lent,):
        with cupy.cuda.Stream(non_blocking=True):
            on_gpu = cupy.from_dlpack(lent)
            on_gpu *= 2
        assert on_gpu.data.ptr == x.address
        del on_gpu
    np.testing.assert_array_equal(x, 2 * np.arange(MIB))


def test_a_view_of_what_a_gpu_has_is_refused(gpu):
    x = gpu.zeroed(4 * MIB, np.uint8)
    with gpu.device().lend(x[:1]) as (lent,):
        kept = torch.from_dlpack(lent)
    with pytest.raises(uvm.Error, match="delete the tensors"):
        np.asarray(x)
    assert not np.asarray(x[2 * MIB :]).any()
    del kept
    assert not np.asarray(x).any()


@pytest.mark.usefixtures("gpu")
def test_a_touch_of_what_a_gpu_has_aborts_instead_of_hanging(run):
    program = """
        import numpy as np
        import uvm

        rt = uvm.Runtime(uvm.CudaDevice(capacity="2M"))
        x = rt.zeroed(1)
        view = np.asarray(x)
        with rt.device().lend(x):
            view[0] = 1
    """
    assert "end the loan first" in run(program, status=-signal.SIGABRT)
