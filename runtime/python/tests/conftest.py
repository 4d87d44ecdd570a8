import os
import subprocess
import sys
import textwrap

import pytest

import uvm

# Root's system calls can fault managed memory in, which would hide what users run into.
os.environ["UVM_USER_MODE_ONLY"] = "1"


def open_gpu(capacity, **options):
    """A runtime on the first GPU. With none the test is skipped, unless UVM_REQUIRE_GPU is set."""
    try:
        return uvm.Runtime(uvm.CudaDevice(capacity=capacity, **options))
    except uvm.Error as error:
        if error.kind != uvm.ErrorKind.DEVICE_NOT_FOUND or os.environ.get("UVM_REQUIRE_GPU"):
            raise
    pytest.skip("there is no GPU")


@pytest.fixture
def gpu():
    return open_gpu("16M")


@pytest.fixture(params=["threads", "cuda"])
def rt(request):
    """A runtime with a device of 16 MiB, of each kind in turn."""
    return open_gpu("16M") if request.param == "cuda" else uvm.Runtime(uvm.ThreadDevice("16M"))


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """PyTorch's name for each kind of device in turn."""
    if request.param == "cuda":
        open_gpu("2M")
    return request.param


@pytest.fixture(params=[False, True], ids=["plain", "compressed"])
def compress(request):
    return request.param


@pytest.fixture
def inference():
    import torch

    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def run(tmp_path):
    """Runs a program in a new interpreter, checks its exit status and returns its output."""

    def run(source, *arguments, status=0):
        program = tmp_path / "program.py"
        program.write_text(textwrap.dedent(source))
        ended = subprocess.run(
            [sys.executable, program, *arguments],
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=600,
        )
        assert ended.returncode == status, ended.stdout
        return ended.stdout

    return run
