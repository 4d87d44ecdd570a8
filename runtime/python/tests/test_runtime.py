import importlib.metadata
import importlib.resources
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

import uvm
from uvm import HOST, MIB, Advice, ErrorKind


def places(rt, array):
    return [set(chunk) for chunk in rt.query(array).chunks]


def test_the_package_is_installed_with_its_types():
    assert uvm.__version__ == importlib.metadata.version("uvm")
    assert not Path(uvm.__file__).is_relative_to(Path(__file__).parents[1] / "python")
    assert importlib.resources.files(uvm).joinpath("py.typed").is_file()


def test_the_stub_matches_the_native_module(run):
    run("import sys; from mypy.stubtest import main; sys.exit(main())", "uvm._native")


def test_pytorch_is_optional(run):
    run("""
        import sys
        sys.modules["torch"] = None
        import uvm
        rt = uvm.Runtime(uvm.ThreadDevice("2M"))
        with rt.device().lend(rt.zeroed(1)):
            pass
    """)


def test_a_later_entry_of_a_batch_wins(rt):
    x = rt.alloc_from(np.ones(8 * MIB, np.uint8))
    event = rt.stream().prefetch_batch([(x, rt.device()), (x[:0], HOST), (x[-1:], HOST)])
    event.wait()
    assert event.is_finished()
    assert event.duration() > 0
    assert places(rt, x) == [{0}, {0}, {0}, {HOST}]
    assert rt.query(x).bytes_at(rt.device()) == 6 * MIB
    assert rt.query(x[:1]).last_prefetch == 0


def test_a_slice_moves_every_chunk_that_it_overlaps(rt):
    x = rt.zeroed(8 * MIB, np.uint8)
    stream = rt.stream()
    stream.prefetch(x[4 * MIB - 1 : 4 * MIB + 1], 0)
    stream.prefetch_batch([])
    rt.synchronize()
    assert stream.is_idle()
    assert places(rt, x) == [set(), {0}, {0}, set()]


def test_a_runtime_waits_for_a_stream_that_was_deleted(rt):
    x = rt.alloc_from(np.ones(MIB))
    rt.stream().prefetch(x, 0)
    rt.synchronize()
    assert rt.query(x).bytes_at(0) == x.nbytes


def test_a_stream_can_wait_for_another(rt):
    x, first, second = rt.alloc_from(np.ones(MIB)), rt.stream(), rt.stream()
    first.prefetch(x, 0)
    second.wait_for(first.record())
    second.prefetch(x, HOST)
    second.synchronize()
    assert rt.counters().bytes_to_host == x.nbytes


def test_a_bad_entry_refuses_the_whole_batch(rt):
    x, stream = rt.zeroed(1), rt.stream()
    foreign = uvm.Runtime(uvm.ThreadDevice("2M")).zeroed(1)
    for entry in [(rt.host_buffer(1), 0), (x, 1), (x[:0], 1), (foreign, 0)]:
        with pytest.raises(uvm.Error, match="prefetch entry 2") as raised:
            stream.prefetch_batch([(x[:0], 0), (x, 0), entry])
        assert (raised.value.kind, raised.value.code) == (ErrorKind.INVALID_VALUE, -30)
    stream.synchronize()
    assert places(rt, x) == [set()]


def test_advice_is_reported_until_it_is_withdrawn(rt):
    def advice():
        info = rt.query(x)
        return info.read_mostly, info.preferred_location, info.accessed_by

    x = rt.zeroed(1)
    rt.advise(x, Advice.READ_MOSTLY)
    rt.advise(x, Advice.PREFERRED_LOCATION, HOST)
    rt.advise(x, Advice.ACCESSED_BY, rt.device())
    assert advice() == (True, HOST, (0,))
    rt.advise(x, Advice.UNSET_READ_MOSTLY)
    rt.advise(x, Advice.UNSET_PREFERRED_LOCATION)
    rt.advise(x, Advice.ACCESSED_BY, HOST)
    assert rt.query(x).accessed_by_host
    rt.advise(x, Advice.UNSET_ACCESSED_BY, 0)
    assert advice() == (False, None, ())


def test_read_mostly_data_is_duplicated_until_it_is_written(rt):
    x = rt.alloc_from([1, 2])
    rt.advise(x, Advice.READ_MOSTLY)
    rt.stream().prefetch(x, 0).wait()
    assert np.asarray(x)[1] == 2
    assert places(rt, x) == [{HOST, 0}]
    np.asarray(x)[1] = 5
    assert places(rt, x) == [{HOST}]


def test_a_hold_keeps_an_array_on_the_host(rt):
    x = rt.alloc_from([1])
    with rt.hold(x):
        rt.stream().prefetch(x, 0).wait()
        assert places(rt, x) == [{HOST}]
        with rt.device().lend(x):
            assert places(rt, x) == [{HOST}]
    with rt.hold(x):  # waits for the loan to end
        pass
    rt.stream().prefetch(x, 0).wait()
    assert places(rt, x) == [{0}]


def test_devices_are_numbered_in_order():
    rt = uvm.Runtime(uvm.ThreadDevice(2 * MIB), uvm.ThreadDevice("5 mb"), eviction="fifo")
    facts = [(d.index, d.kind, d.capacity, d.ordinal) for d in rt.devices()]
    assert facts == [(0, "threads", 2 * MIB, None), (1, "threads", 4 * MIB, None)]
    assert rt.device().extent == uvm.CHUNK_SIZE
    x = rt.alloc_from([7])
    rt.stream(1).prefetch(x, rt.device(1)).wait()
    assert places(rt, x) == [{1}]


def test_a_device_equals_itself_and_its_number(rt):
    x = rt.zeroed(1)
    rt.stream(rt.device()).prefetch(x, 0).wait()
    assert rt.device() == rt.device() == rt.query(x).last_prefetch
    assert rt.device() in rt.query(x).chunks[0]
    assert rt.device() not in (1, HOST, uvm.Runtime(uvm.ThreadDevice("2M")).device())


def test_another_runtimes_device_is_no_location(rt):
    x, foreign = rt.zeroed(1), uvm.Runtime(uvm.ThreadDevice("2M")).device()
    for use in [
        lambda: rt.stream(foreign),
        lambda: rt.stream().prefetch(x, foreign),
        lambda: rt.advise(x, Advice.ACCESSED_BY, foreign),
        lambda: rt.query(x).bytes_at(foreign),
    ]:
        with pytest.raises(uvm.Error, match="another runtime"):
            use()


def test_every_counter_and_status_of_the_c_interface_is_there(rt):
    counters = rt.counters()
    assert (counters.device_faults, counters.in_place_faults, counters.thrash_faults) == (0, 0, 0)
    assert uvm.Error("why", -3000).kind == ErrorKind.INTERNAL


def test_a_trace_names_the_programs_lines(run, tmp_path):
    run("""\
        import uvm
        rt = uvm.Runtime(uvm.ThreadDevice("2M"), trace="run.trace")
        x = rt.alloc_from([1])
        rt.set_name(x, "prices")
    """)
    trace = (tmp_path / "run.trace").read_text()
    assert 'program.py","line":3' in trace
    assert "prices" in trace


def test_an_error_can_be_sent_to_another_process():
    error = pickle.loads(pickle.dumps(uvm.Error("why", ErrorKind.IO)))
    assert (str(error), error.kind) == ("why", ErrorKind.IO)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda _: uvm.Runtime(), uvm.Error, "device"),
        (lambda _: uvm.Runtime("1G"), TypeError, "ThreadDevice"),
        (lambda _: uvm.Runtime(uvm.ThreadDevice("lots")), uvm.Error, 'capacity: "lots"'),
        (lambda _: uvm.Runtime(uvm.ThreadDevice(512)), uvm.Error, "at least 2 MiB"),
        (lambda _: uvm.Runtime(uvm.ThreadDevice("2M"), eviction="lru"), uvm.Error, "lru"),
        (lambda _: uvm.Runtime(uvm.CudaDevice(99)), uvm.Error, "GPU|CUDA"),
        (lambda rt: rt.device(1), uvm.Error, "no device 1"),
        (lambda rt: rt.stream().prefetch(rt.zeroed(1), -1), uvm.Error, "negative"),
        (lambda rt: rt.stream().prefetch(rt.zeroed(1), sys.maxsize), uvm.Error, "no device"),
        (lambda rt: rt.stream().prefetch(rt.zeroed(1), "cuda"), TypeError, "uvm.HOST"),
        (lambda rt: rt.stream().wait_for(None), TypeError, "uvm.Event"),
        (lambda rt: rt.query(rt.zeroed(1)).bytes_at(7), uvm.Error, "no device 7"),
        (lambda rt: rt.query(np.zeros(1)), TypeError, "uvm.Array"),
        (lambda rt: rt.advise(rt.zeroed(1), "read-mostly"), TypeError, "uvm.Advice"),
        (lambda rt: rt.advise(rt.zeroed(1), Advice.PREFERRED_LOCATION), uvm.Error, "needs a"),
        (lambda rt: rt.advise(rt.zeroed(1), Advice.READ_MOSTLY, HOST), uvm.Error, "cannot name"),
        (lambda rt: rt.advise(rt.host_buffer(1), Advice.READ_MOSTLY), uvm.Error, "force-host"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(uvm.Runtime(uvm.ThreadDevice("2M")))
