"""Weights that are kept packed give the same bits, however they are used."""

import copy

import pytest
import torch
from models import moved, offloaded_and_plain, stack
from torch import nn

from uvm import MIB
from uvm.torch import offload

pytestmark = pytest.mark.usefixtures("inference")


@pytest.fixture
def x(device):
    return torch.randn(2, 728, dtype=torch.bfloat16, device=device)


def bits(tensor):
    return tensor.detach().view(torch.int16).cpu()


@pytest.mark.parametrize(("dtype", "share"), [(torch.bfloat16, 0.72), (torch.float16, 0.9)])
@pytest.mark.parametrize("budget", ["2M", "6M", "20M"])
def test_outputs_are_identical_and_the_weights_shrink(device, x, dtype, share, budget):
    model, x = stack(dtype=dtype), x.to(dtype)
    size = sum(parameter.nbytes for parameter in model.parameters())
    offloaded, plain = offloaded_and_plain(model, budget, device, compress=True)
    for _ in range(2):
        assert torch.equal(model(x), plain(x))
    assert offloaded.nbytes < share * size
    counters = offloaded.runtime.counters()
    assert (counters.bytes_to_host, counters.faults) == (0, 0)


def test_fewer_bytes_cross_the_link(device, x):
    def cost(compress):
        model = stack(40, torch.bfloat16)
        offloaded = offload(model, "20M", device=device, compress=compress)
        return [moved(offloaded, lambda: [model(x) for _ in range(4)]) for _ in range(2)][1]

    assert cost(True) < 0.6 * cost(False)


@pytest.mark.parametrize("common", [1, 3, 7, 15, 31, 63])
def test_every_bit_pattern_comes_back_from_any_part(device, common):
    usual = torch.randint(common << 7, (3 * MIB + 77,), dtype=torch.int16)
    patterns = torch.cat([torch.arange(-(1 << 15), 1 << 15).to(torch.int16), usual])
    patterns = patterns[torch.randperm(len(patterns))]
    model = nn.ParameterList([patterns.view(torch.bfloat16).clone()])
    offloaded = offload(model, "4M", device=device, compress=True)
    assert offloaded.nbytes < patterns.nbytes
    for part in [slice(None), slice(5), slice(MIB // 2 - 1, MIB + 1), slice(-3, None), slice(0)]:
        assert torch.equal(bits(model[0][part].clone()), patterns[part])
    offloaded.remove()
    assert torch.equal(bits(model[0]), patterns)


@pytest.mark.parametrize("varied", [0, 17 * MIB // 2, -MIB // 4])
def test_a_large_weight_comes_back_whichever_part_shrinks_least(device, varied):
    patterns = torch.randint(1 << 7, (20 * MIB,), dtype=torch.int16)
    patterns[varied:][: MIB // 4].random_(31 << 7)
    model = nn.ParameterList([patterns.view(torch.bfloat16).clone()])
    assert offload(model, "40M", device=device, compress=True).nbytes < 0.9 * patterns.nbytes
    assert torch.equal(bits(model[0].clone()), patterns)


def test_weights_that_do_not_shrink_stay_as_they_are(device):
    noise = torch.randint(-(1 << 15), 1 << 15, (MIB,), dtype=torch.int16)
    model = nn.ParameterList([noise.view(torch.float16).clone(), torch.ones(MIB)])
    assert offload(model, "4M", device=device, compress=True).nbytes == 6 * MIB
    assert torch.equal(bits(model[0].clone()), noise)


def write_through_numpy(model):
    if model[2].weight.is_cpu:
        model[2].weight.data.view(torch.int16).numpy()[5] = 0


WRITES = {
    "in place": lambda model: model[0].weight.mul_(2),
    "a row": lambda model: model[2].weight.data[700].zero_(),
    "out": lambda model: torch.neg(model[0].weight, out=model[2].weight.data),
    "data": lambda model: setattr(model[0].weight, "data", -model[0].weight.data),
    "load": lambda model: model.load_state_dict({k: -v for k, v in model.state_dict().items()}),
    "numpy": write_through_numpy,
}


@pytest.mark.parametrize("write", WRITES)
def test_a_written_weight_is_never_read_stale(device, x, write):
    model = stack(8, torch.bfloat16)
    offloaded, plain = offloaded_and_plain(model, "4M", device, compress=True)
    views = [each[2].weight.data.t() for each in [model, plain]]
    for each in [model, plain]:
        each(x)
        WRITES[write](each)
    for _ in range(2):
        assert torch.equal(model(x), plain(x))
        assert torch.equal(*views)
    offloaded.remove()
    assert torch.equal(model.to(device)(x), plain(x))


def test_it_can_be_saved_copied_and_differentiated(device, x, tmp_path):
    from safetensors.torch import load_file, save_file

    model = stack(6, torch.bfloat16).requires_grad_(False)
    _, plain = offloaded_and_plain(model, "4M", device, compress=True)
    with torch.enable_grad():
        x.requires_grad_()
        assert torch.equal(*(torch.autograd.grad(each(x).sum(), x)[0] for each in [model, plain]))
    assert torch.equal(copy.deepcopy(model)(x), plain(x))
    save_file(model.state_dict(), tmp_path / "model")
    saved = load_file(tmp_path / "model", device)
    torch.testing.assert_close(saved, plain.state_dict(), rtol=0, atol=0)
    assert torch.equal(model(x), plain(x))


def test_code_that_gets_past_the_dispatcher_is_told_what_to_do(device):
    model = stack(1, torch.bfloat16)
    _, plain = offloaded_and_plain(model, "4M", device, compress=True)
    with pytest.raises(RuntimeError, match="compressed"), torch._C._DisableTorchDispatch():
        model[0].weight.sum()
    model[0].weight.data_ptr()
    with torch._C._DisableTorchDispatch():
        assert torch.equal(model[0].weight, plain[0].weight)


def test_a_weight_may_be_unpacked_between_the_two_passes_of_a_gradient(device, x):
    model = stack(3, torch.bfloat16).requires_grad_(False)
    _, plain = offloaded_and_plain(model, "4M", device, compress=True)
    with torch.enable_grad():
        x.requires_grad_()
        sums = [each(x).sum() for each in [model, plain]]
        model[2].weight.data_ptr()
        assert torch.equal(*(torch.autograd.grad(each, x)[0] for each in sums))
