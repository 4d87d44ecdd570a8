"""Files, threads, forks and exits."""

import errno
import io
import os

import ml_dtypes
import numpy as np
import pytest

import uvm
from uvm import MIB


def test_a_system_call_needs_a_hold(rt, tmp_path):
    x = rt.alloc_from(np.arange(4, dtype=np.uint8))
    rt.stream().prefetch(x, 0).wait()
    with open(tmp_path / "x", "wb", buffering=0) as file:
        assert rt.is_user_mode_only()
        with pytest.raises(OSError, match=os.strerror(errno.EFAULT)):
            file.write(np.asarray(x))
        with rt.hold(x):
            file.write(np.asarray(x))
    assert (tmp_path / "x").read_bytes() == bytes(range(4))


@pytest.mark.parametrize(
    "values",
    [np.arange(3 * MIB), np.arange(12.0).reshape(3, 4).T, np.zeros((0, 2)), np.int8(3)],
)
def test_files_are_numpys(rt, tmp_path, values):
    np.save(tmp_path / "in.npy", values)
    x = rt.load(tmp_path / "in.npy")
    rt.stream().prefetch(x, 0).wait()
    uvm.save(tmp_path / "out.npy", x)
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), values, strict=True)


def test_a_dtype_that_the_format_lacks_can_be_named(rt, tmp_path):
    path, values = tmp_path / "x.npy", np.array([1.5, -2], ml_dtypes.bfloat16)
    uvm.save(path, rt.alloc_from(values))
    np.testing.assert_array_equal(np.asarray(rt.load(path, values.dtype)), values, strict=True)
    with pytest.raises(uvm.Error, match="V2, not float32"):
        rt.load(path, np.float32)
    np.save(path, np.ones(2, np.float16))
    assert rt.load(path, np.float16).dtype == np.float16
    with pytest.raises(uvm.Error, match="float16, not bfloat16"):
        rt.load(path, values.dtype)


def test_a_bad_file_is_named(rt, tmp_path):
    whole, pickled = io.BytesIO(), io.BytesIO()
    np.save(whole, np.arange(100))
    np.save(pickled, np.array([{}]))
    for contents in [b"", b"text", whole.getvalue()[:-1], pickled.getvalue()]:
        (tmp_path / "bad.npy").write_bytes(contents)
        with pytest.raises(uvm.Error, match=r"bad\.npy"):
            rt.load(tmp_path / "bad.npy")
    with pytest.raises(FileNotFoundError):
        rt.load(tmp_path / "absent.npy")


def test_a_refused_save_leaves_the_file(tmp_path):
    (tmp_path / "x.npy").write_text("precious")
    with pytest.raises(TypeError, match="plain data"):
        uvm.save(tmp_path / "x.npy", np.array([{}]))
    assert (tmp_path / "x.npy").read_text() == "precious"


def test_an_ordinary_user_can_save_load_and_lend(run):
    run("""
        import os, tempfile
        import numpy as np
        import uvm

        def round_trip(directory):
            np.save(f"{directory}/x.npy", np.arange(4))
            np.load(f"{directory}/x.npy", mmap_mode="r")

        # The interpreter's own files may be out of the user's reach, so NumPy loads them now.
        round_trip(".")
        del os.environ["UVM_USER_MODE_ONLY"]
        if os.geteuid() == 0:
            os.setgid(65534)
            os.setuid(65534)

        rt = uvm.Runtime(uvm.ThreadDevice("8M"))
        x = rt.alloc_from(np.arange(1 << 20))
        with rt.device().lend(x) as (lent,):
            np.from_dlpack(lent)[...] += 1
        with tempfile.TemporaryDirectory(dir="/tmp") as directory:
            uvm.save(f"{directory}/x.npy", x)
            assert np.array_equal(rt.load(f"{directory}/x.npy"), np.arange(1 << 20) + 1)
    """)


def test_a_fault_is_served_while_its_thread_has_the_gil(rt):
    x = rt.alloc_from([41])
    view = memoryview(np.asarray(x))
    rt.stream().prefetch(x, 0).wait()
    before = rt.counters()
    assert view[0] == 41
    assert rt.counters().since(before).faults > 0


@pytest.mark.parametrize("wait", ["rt.hold(x)", "rt.device().lend(y)"])
def test_a_wait_releases_the_gil(run, wait):
    # With so long an interval, the main thread runs again only when the waiter lets go of the GIL.
    run(f"""
        import sys, threading
        import uvm

        rt = uvm.Runtime(uvm.ThreadDevice("2M"))
        x, y, done = rt.zeroed(1), rt.zeroed(1), []

        def waiter():
            with {wait}:
                done.append(True)

        sys.setswitchinterval(10_000)
        thread = threading.Thread(target=waiter)
        with rt.device().lend(x):
            thread.start()
            thread.join(0.2)
            assert not done
        thread.join()
        assert done
    """)


def test_a_long_queue_holds_up_neither_a_signal_nor_a_deletion(run):
    # The queue would copy a terabyte, and the program leaves without it.
    run("""
        import os, signal
        import numpy as np
        import pytest
        import uvm

        rt = uvm.Runtime(uvm.ThreadDevice("256M"))
        x, stream = rt.alloc_from(np.ones(32 * uvm.MIB)), rt.stream()
        for location in [0, uvm.HOST] * 2048:
            last = stream.prefetch(x, location)

        def interrupt(wait):
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.05)
                wait()

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        interrupt(last.wait)
        interrupt(stream.synchronize)
        del stream
        interrupt(rt.synchronize)
        os._exit(last.is_finished())
    """)


def test_a_forked_child_gets_errors_and_leaves_the_parent_whole(run):
    run("""
        import os, sys
        import numpy as np
        import pytest
        import uvm

        rt = uvm.Runtime(uvm.ThreadDevice("2M"))
        x, stream = rt.alloc_from([5]), rt.stream()
        if os.fork() == 0:
            for use in [lambda: np.asarray(x), lambda: rt.zeroed(1), stream.synchronize]:
                with pytest.raises(uvm.Error, match="fork"):
                    use()
            sys.exit(0)
        assert os.wait()[1] == 0
        stream.prefetch(x, 0).wait()
        assert np.asarray(x)[0] == 5
    """)


def test_the_interpreter_can_exit_with_everything_in_use(run):
    output = run("""
        import numpy as np
        import uvm

        rt = uvm.Runtime(uvm.ThreadDevice("16M"))
        x, y, stream = rt.alloc_from(np.ones(1 << 20)), rt.zeroed(1), rt.stream()
        with rt.device().lend(y) as (lent,):
            kept, unused = np.from_dlpack(lent), lent.__dlpack__()
        for location in [0, uvm.HOST] * 10:
            stream.prefetch(x, location)
    """)
    assert output == ""


@pytest.mark.parametrize("first", [True, False])
def test_faulthandler_gets_only_wild_touches_where_signals_serve_faults(run, monkeypatch, first):
    monkeypatch.setenv("UVM_FAULTS", "signal")
    output = run(
        f"""
        import ctypes, faulthandler
        import numpy as np
        import uvm

        if {first}:
            faulthandler.enable()
        rt = uvm.Runtime(uvm.ThreadDevice("4M"))
        x = rt.alloc_from([7])
        view = np.asarray(x)
        for change in [faulthandler.enable, faulthandler.disable, faulthandler.enable]:
            rt.stream().prefetch(x, 0).wait()
            change()
            print(view[0], end=" ", flush=True)
        ctypes.string_at(8)
        """,
        status=-11,
    )
    assert output.startswith("7 7 7 Fatal Python error: Segmentation fault")
