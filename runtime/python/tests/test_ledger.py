"""What the package remembers of loans and streams. It runs on the simulated CUDA driver too."""

import contextlib
import json
import random
import sys

import numpy as np
import pytest

import uvm
from uvm import CHUNK_SIZE
from uvm._stream import BusyStreams


def can_view(array):
    try:
        np.asarray(array)
    except uvm.Error as error:
        if "lent to a GPU" not in str(error):
            raise
        return False
    return True


def python_steps(work):
    """The number of calls that Python makes for `work`."""
    steps = 0

    def count(*_):
        nonlocal steps
        steps += 1

    sys.setprofile(count)
    try:
        work()
    finally:
        sys.setprofile(None)
    return steps


def test_a_chunk_can_be_viewed_exactly_when_no_loan_of_it_is_shared(gpu):
    x, choose, capsules = gpu.zeroed((4, CHUNK_SIZE), np.uint8), random.Random(1), []
    for _ in range(300):
        if capsules and choose.random() < 0.6:
            del capsules[choose.randrange(len(capsules))]
        else:
            start, stop = sorted(choose.choices(range(5), k=2))
            part = choose.choice([x, x.read_only()])[start:stop]
            with gpu.device().lend(part) as (lent,):
                capsules.append((range(start, stop), lent.__dlpack__(max_version=(1, 0))))
        free = [not any(row in rows for rows, _ in capsules) for row in range(4)]
        assert [can_view(x[row : row + 1]) for row in range(4)] == free


def test_a_loan_costs_the_same_beside_many_others(rt):
    x, device = rt.zeroed(1), rt.device()
    with contextlib.ExitStack() as loans:

        def lend():
            loans.enter_context(device.lend(x))

        lend()
        beside_one = python_steps(lend)
        for _ in range(200):
            lend()
        assert python_steps(lend) <= beside_one


def test_queueing_does_not_ask_every_busy_stream():
    asked = []

    class Stream:
        idle = False

        def is_idle(self):
            asked.append(self)
            return self.idle

    busy, streams = BusyStreams(), [Stream() for _ in range(1000)]
    for stream in streams * 2:
        busy.add(stream)
    assert len(asked) <= 2 * len(streams)

    Stream.idle = True
    for _ in streams:
        busy.add(Stream())
    assert len(busy._streams) == 1


@pytest.mark.parametrize("count", [1, 2])
def test_a_loan_is_known_by_the_line_that_made_it(tmp_path, count):
    trace = tmp_path / "trace.jsonl"
    rt = uvm.Runtime(uvm.ThreadDevice("4M"), trace=trace)
    with rt.device().lend(*(rt.zeroed(1) for _ in range(count))):
        line = sys._getframe().f_lineno - 1
    del rt
    records = map(json.loads, trace.read_text().splitlines())
    sites = [record["site"] for record in records if record.get("type") == "loan"]
    assert sites
    assert all(site == {"file": __file__, "line": line} for site in sites)
