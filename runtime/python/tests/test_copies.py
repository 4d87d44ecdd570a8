"""Copies and fills. They run on the simulated CUDA driver too."""

import gc
import weakref

import numpy as np
import pytest

import uvm

WORDS = uvm.CHUNK_SIZE // 8


def test_a_copy_passes_through_every_kind_of_memory(rt):
    source = np.arange(20 * WORDS)
    result = np.zeros_like(source)
    first, second = (rt.zeroed(source.shape, source.dtype) for _ in range(2))
    pinned, stream = rt.host_buffer(source.shape, source.dtype), rt.stream()
    stream.prefetch(first[: 4 * WORDS], 0)
    for to, from_ in [(first, source), (second, first), (pinned, second), (result, pinned)]:
        stream.copy(to, from_)
    stream.synchronize()
    assert np.array_equal(result, source)
    assert rt.query(first).bytes_at(0) == 4 * uvm.CHUNK_SIZE
    assert rt.counters().migrations == 0


def test_a_loan_larger_than_the_pool_can_be_filled_and_read(rt):
    x, stream, result = rt.zeroed(20 * WORDS), rt.stream(), np.zeros(20 * WORDS)
    with rt.device(0).lend(x) as (lent,):
        stream.fill(lent, 2.5)
        stream.copy(result, lent).wait()
    assert (result == 2.5).all()


@pytest.mark.parametrize(("dtype", "value"), [("u1", 7), ("f2", -1.5), ("c8", 1j), ("c16", 0)])
def test_a_fill_sets_its_slice_alone(rt, dtype, value):
    x = rt.alloc_from(np.ones(9, dtype))
    rt.stream().fill(x[1:-1], value).wait()
    assert np.asarray(x).tolist() == [1, *[value] * 7, 1]


def test_an_array_lasts_until_its_copy_has_ended_and_no_longer(rt):
    source, x, stream = np.arange(4 * WORDS), rt.zeroed(4 * WORDS, int), rt.stream()
    alive = weakref.ref(source)
    stream.copy(x, source)
    del source
    stream.synchronize()
    assert np.array_equal(x, np.arange(4 * WORDS))
    stream.is_idle()
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize(
    ("to", "from_", "message"),
    [
        (np.zeros(3), np.zeros(4), r"cannot copy \(4,\) float64"),
        (np.zeros(3), np.zeros(3, int), "int64"),
        (np.zeros(6)[::2], np.zeros(3), "not C-contiguous"),
        (b"abc", bytearray(3), "read-only"),
        ([0, 0], np.zeros(2), "list"),
        (np.empty(2, object), np.empty(2, object), "plain data"),
    ],
)
def test_a_copy_that_makes_no_sense_is_refused(rt, to, from_, message):
    with pytest.raises((uvm.Error, TypeError), match=message):
        rt.stream().copy(to, from_)


def test_tensors_are_copied_after_their_own_work(device):
    import torch

    rt = uvm.Runtime(uvm.ThreadDevice("16M"))
    x, stream = rt.zeroed(WORDS, np.float32), rt.stream()
    tensor = torch.zeros(WORDS, device=device)
    for _ in range(100):
        tensor += 1
    stream.copy(x, tensor)
    stream.fill(tensor, 3).wait()
    assert (np.asarray(x) == 100).all()
    assert (tensor == 3).all()
