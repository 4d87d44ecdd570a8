import copy
import inspect
import io
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from models import Routed, offloaded_and_plain, stack
from torch import nn

import uvm
from uvm import MIB
from uvm.torch import offload
from uvm.torch._weight import home_of

pytestmark = pytest.mark.usefixtures("inference")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("budget", [6 * MIB, 10 * MIB])
def test_outputs_are_identical_and_nothing_is_copied_back(device, dtype, budget):
    model, x = stack(dtype=dtype), torch.randn(3, 728, dtype=dtype, device=device)
    offloaded, plain = offloaded_and_plain(model, budget, device)
    for _ in range(3):
        assert torch.equal(model(x), plain(x))
    counters = offloaded.runtime.counters()
    assert counters.evictions > 0
    assert counters.bytes_to_host == 0
    assert counters.peak_device_bytes == budget


def test_a_model_that_fits_is_copied_once(device):
    model, x = stack(4), torch.randn(728, device=device)
    offloaded = offload(model, "10M", device=device)
    for _ in range(3):
        model(x)
    counters = offloaded.runtime.counters()
    assert (counters.bytes_to_device, counters.evictions) == (10 * MIB, 0)


@pytest.mark.parametrize("route", [range(12), [7, 2, 9, 0, 11, 4, 1, 6, 10, 3, 8, 5]])
def test_a_pass_brings_in_little_more_than_what_does_not_fit(device, route):
    model, x = Routed(), torch.randn(512, dtype=torch.float64, device=device)
    model.layers = nn.ModuleList(nn.Linear(512, 512, False, dtype=x.dtype) for _ in range(12))
    offloaded = offload(model, "18M", device=device)
    for _ in range(3):
        model(x, route)
    before = offloaded.runtime.counters()
    for _ in range(10):
        model(x, route)
    # Three of the twelve chunks do not fit, and the window takes the place of two more.
    assert offloaded.runtime.counters().since(before).migrations <= 10 * (3 + 2) + 2


def test_layers_that_never_run_give_up_their_room(device):
    model, x = Routed(), torch.randn(728, device=device)
    offloaded = offload(model, "12M", device=device)
    for _ in range(2):
        model(x, [11, 10, 9])
    before = offloaded.runtime.counters()
    for _ in range(5):
        model(x, [11, 10, 9])
    # Only requests that were under way when the order was learnt can still arrive.
    assert offloaded.runtime.counters().since(before).migrations <= 2


def test_an_order_that_changes_every_time_is_still_right(device):
    model, x = Routed(), torch.randn(728, device=device)
    _, plain = offloaded_and_plain(model, "10M", device)
    for route in torch.randint(12, (20, 6)).tolist():
        assert torch.equal(model(x, route), plain(x, route))


def test_tied_weights_are_stored_once_and_stay_tied(device):
    model, x = stack(3), torch.randn(728, device=device)
    model[2].weight = model[0].weight
    model[4].weight = nn.Parameter(model[0].weight.data.t())
    expected = copy.deepcopy(model).to(device)(x)
    offloaded = offload(model, "4M", device=device)
    assert offloaded.nbytes < 2.1 * MIB
    torch.testing.assert_close(model(x), expected)
    for _ in range(2):
        assert model[2].weight is model[0].weight
        assert model[4].weight.data_ptr() == model[0].weight.data_ptr()
        offloaded.remove()


def test_thousands_of_tiny_tensors_share_chunks(device):
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(1500)))
    offloaded, plain = offloaded_and_plain(model, "2M", device)
    x = torch.randn(8, device=device)
    assert torch.equal(model(x), plain(x))
    assert offloaded.nbytes <= 3000 * 256


def test_a_layer_may_be_larger_than_the_budget(device):
    model = nn.Sequential(nn.Embedding(2000, 1024), nn.Linear(1024, 2000), nn.Linear(2000, 8))
    offloaded, plain = offloaded_and_plain(model, "4M", device)
    tokens = torch.tensor([0, 1999, 700], device=device)
    for each in [model, plain]:
        assert each[1].weight.mul_(2) is each[1].weight
    assert torch.equal(model(tokens), plain(tokens))
    assert offloaded.runtime.counters().peak_device_bytes == 4 * MIB


def test_an_operation_may_take_more_weights_than_fit(device):
    model = stack(4)
    _, plain = offloaded_and_plain(model, "6M", device)
    ours, theirs = ([layer.weight for layer in each[::2]] for each in [model, plain])
    torch._foreach_add_(ours, 1)
    assert torch.equal(torch.stack(ours), torch.stack(theirs) + 1)


class Unusual(nn.Module):
    """Uses weights outside the modules that own them."""

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(728, 4)
        self.listed = nn.ParameterList(torch.randn(728, 728) / 27 for _ in range(8))
        self.never_called = nn.Linear(728, 728)
        self.norm = nn.BatchNorm1d(728)
        self.empty = nn.Parameter(torch.zeros(0))
        self.frozen = nn.Parameter(torch.arange(728), requires_grad=False)

    def forward(self, x):
        view = self.never_called.weight.T[:3]
        x = self.attention(x, x, x)[0]
        for weight in self.listed:
            x = x @ weight
        return torch.cat([self.norm(x + view + self.frozen).flatten(), self.empty])


def test_weights_can_be_used_from_anywhere(device):
    model, x = Unusual(), torch.randn(3, 728, device=device)
    _, plain = offloaded_and_plain(model, "14M", device)
    for _ in range(2):
        assert torch.equal(model(x), plain(x))
    assert torch.equal(model.norm.running_mean, plain.norm.running_mean)


def test_a_view_is_brought_to_the_device_only_when_its_elements_are_used(device):
    model = stack()
    offloaded = offload(model, "6M", device=device)
    view = model[-2].weight.data.t()
    assert (view.shape, view.device.type) == ((728, 728), device)
    assert offloaded.runtime.counters().migrations == 0
    view.sum()
    assert offloaded.runtime.counters().migrations >= 2


def test_a_modules_weights_are_resident_for_its_forward_pass(device):
    class Probe(nn.Linear):
        def forward(self, x):
            return x + all(0 in chunk for chunk in offloaded.query(self.weight).chunks)

    model = nn.Sequential(*(Probe(728, 728) for _ in range(8)))
    offloaded = offload(model, "8M", device=device)
    assert [model(0), model(0)] == [8, 8]
    assert len(offloaded.query().chunks) == 9
    with pytest.raises(uvm.Error, match="not one of"):
        offloaded.query(torch.ones(1))


def test_writes_to_weights_survive_eviction(device):
    model, x = stack(6), torch.randn(728, device=device)
    offloaded, plain = offloaded_and_plain(model, "8M", device)
    state = stack(6).state_dict()
    for each in [model, plain]:
        each(x)
        each.load_state_dict(state)
        each[0].weight.data[3] += 1
        each[2].weight *= 2
        nn.init.constant_(each[4].bias, 0.5)
        torch.neg(each[6].weight, out=each[6].weight.data)
        nn.functional.relu(each[8].weight, inplace=True)
        nn.functional.embedding(torch.tensor([1], device=device), each[10].weight, max_norm=0.1)
    for _ in range(2):
        assert torch.equal(model(x), plain(x))
    assert offloaded.runtime.counters().bytes_to_host > 0


def test_the_state_can_be_saved_and_shown(device):
    model, file = stack(6), io.BytesIO()
    _, plain = offloaded_and_plain(model, "6M", device)
    torch.save(model.state_dict(), file)
    file.seek(0)
    for state in [torch.load(file), copy.deepcopy(model.state_dict())]:
        torch.testing.assert_close(state, plain.state_dict(), rtol=0, atol=0, check_device=False)
    assert repr(model[0].weight) == repr(plain[0].weight.data)
    assert inspect.signature(model[0].forward) == inspect.signature(plain[0].forward)


@pytest.mark.parametrize(
    ("mode", "made_for_inference"),
    [
        (torch.enable_grad, False),
        (torch.inference_mode, False),
        (torch.inference_mode, True),
        (torch.no_grad, True),
    ],
)
def test_any_grad_mode_works(device, mode, made_for_inference):
    with torch.inference_mode(made_for_inference):
        model = stack(4)
    plain, x = stack(4).to(device), torch.randn(728, device=device)
    plain.load_state_dict(model.state_dict())
    with mode():
        offloaded = offload(model, "6M", device=device)
        assert torch.equal(model(x), plain(x))
        offloaded.remove()
        assert torch.equal(model(x.cpu()), plain.cpu()(x.cpu()))


def test_training_is_refused_until_the_offload_is_removed(device):
    model, x = stack(4), torch.randn(728)
    expected, parameters = model(x), list(model.parameters())
    offloaded = offload(model, "6M", device=device)
    with torch.enable_grad():
        with pytest.raises(uvm.Error, match=r"for inference.*uvm exec"):
            model(x.to(device)).sum().backward()
        offloaded.remove()
        assert torch.equal(model(x), expected)
        model(x).sum().backward()
    assert all(type(p) is nn.Parameter and p.grad is not None for p in parameters)
    assert torch.equal(copy.deepcopy(model)(x), expected)


def test_a_model_can_start_on_the_device(device):
    model, x = stack(4).to(device), torch.randn(728, device=device)
    expected = model(x)
    offload(model, "6M", device=device)
    assert torch.equal(model(x), expected)


def test_an_interrupted_pass_leaves_the_model_usable(device):
    class Interrupted(nn.Linear):
        def forward(self, x):
            raise KeyboardInterrupt

    model, x = Routed(), torch.randn(728, device=device)
    model.layers[0] = Interrupted(728, 728)
    _, plain = offloaded_and_plain(model, "6M", device)
    with pytest.raises(KeyboardInterrupt):
        model(x, [5, 0])
    with ThreadPoolExecutor(1) as other_thread:
        assert torch.equal(other_thread.submit(model, x, [9, 3]).result(), plain(x, [9, 3]))


def test_threads_can_share_a_model(device):
    model, inputs = stack(6), torch.randn(8, 728, device=device)
    _, plain = offloaded_and_plain(model, "6M", device)
    with ThreadPoolExecutor(4) as threads:
        assert all(map(torch.equal, threads.map(model, inputs), map(plain, inputs)))


@pytest.mark.usefixtures("gpu")
def test_weights_outlast_a_gpu_that_is_behind():
    model, x = stack(), torch.randn(728, device="cuda")
    _, plain = offloaded_and_plain(model, "10M", "cuda")
    expected = plain(x)
    outputs = []
    for stream in [torch.cuda.Stream() for _ in range(3)]:
        stream.wait_stream(torch.cuda.default_stream())
        with torch.cuda.stream(stream):
            torch.cuda._sleep(200_000_000)
            outputs.append(model(x))
    torch.cuda.synchronize()
    assert all(torch.equal(output, expected) for output in outputs)


class ScalesAside(nn.Module):
    """Uses its weight late, on a stream that it does not rejoin."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(MIB // 2))

    def forward(self, x, stream):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(100_000_000)
            return self.weight * x


@pytest.mark.usefixtures("gpu")
def test_a_weight_outlasts_a_stream_that_its_module_has_left_behind():
    model, x = nn.ModuleList(ScalesAside() for _ in range(8)), torch.randn(1, device="cuda")
    _, plain = offloaded_and_plain(model, "4M", "cuda")
    torch.cuda.synchronize()
    outputs = [layer(x, torch.cuda.Stream()) for layer in model]
    torch.cuda.synchronize()
    assert all(map(torch.equal, outputs, [layer.weight * x for layer in plain]))


@pytest.mark.usefixtures("gpu")
def test_a_kernel_can_take_the_addresses_of_two_weights(compress):
    cupy = pytest.importorskip("cupy")
    model = nn.Sequential(*(nn.Linear(2048, 2048, False, dtype=torch.half) for _ in range(6)))
    _, plain = offloaded_and_plain(model, "24M", "cuda", compress=compress)
    x = torch.randn(2048, dtype=torch.half, device="cuda")

    def seen(layer):
        memory = cupy.cuda.UnownedMemory(layer.weight.data_ptr(), layer.weight.nbytes, None, 0)
        return cupy.ndarray(layer.weight.shape, "float16", cupy.cuda.MemoryPointer(memory, 0))

    for first in 0, 2, 4:
        total = torch.from_dlpack(seen(model[first]) + seen(model[first + 1]))
        assert torch.equal(total, plain[first].weight + plain[first + 1].weight)
    assert torch.equal(model(x), plain(x))


def test_a_dropped_model_is_freed(device):
    model = stack(4)
    offloaded = offload(model, "6M", device=device)
    model(torch.randn(728, device=device))
    weight, pager = weakref.ref(model[0].weight), weakref.ref(home_of(model[0].weight).pager)
    del model, offloaded
    assert (weight(), pager()) == (None, None)


def test_no_second_copy_of_the_model_is_made(run):
    run("""
        import re
        from pathlib import Path
        import torch
        from uvm.torch import offload

        def memory(field):
            return int(re.search(field + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

        # Freeing a large block makes glibc keep later ones of that size when they are freed.
        torch.ones(4 << 20)
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 512) for _ in range(96)))
        Path("/proc/self/clear_refs").write_text("5")
        before = memory("VmRSS")
        size = offload(model, "8M", device="cpu").nbytes
        growth = (memory("VmHWM") - before) * 1024
        assert growth < size / 3, (growth, size)
    """)


@pytest.mark.parametrize(
    ("make", "options", "error", "message"),
    [
        (lambda: "gpt2", {}, TypeError, "torch.nn.Module"),
        (lambda: nn.Linear(2, 2), {"budget": 0.5}, TypeError, "budget"),
        (lambda: nn.Linear(2, 2), {"budget": "half"}, uvm.Error, "budget"),
        (lambda: nn.Linear(2, 2), {"device": "meta"}, uvm.Error, "a GPU or 'cpu'"),
        (lambda: nn.Linear(2, 2, device="meta"), {}, uvm.Error, "weight is on the meta device"),
        (lambda: nn.LazyLinear(2), {}, uvm.Error, "UninitializedParameter"),
        (lambda: nn.ParameterList([torch.eye(2).to_sparse()]), {}, uvm.Error, "not a dense"),
    ],
)
def test_bad_input_is_named(make, options, error, message):
    with pytest.raises(error, match=message):
        offload(make(), **{"budget": "2M"} | options)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this PyTorch has no TorchScript")
def test_torchscript_is_refused():
    with pytest.raises(uvm.Error, match="TorchScript"):
        offload(torch.jit.script(nn.Linear(2, 2)), "2M")


def test_a_model_is_offloaded_only_once():
    model = nn.Linear(2, 2)
    offload(model, "2M")
    with pytest.raises(uvm.Error, match="offloaded already"):
        offload(model, "4M")
