"""A CUDA graph uses the weights when uvm cannot see it."""

import pytest
import safetensors.torch
import torch
from models import offloaded_and_plain, stack
from torch import nn

import uvm

pytestmark = pytest.mark.usefixtures("gpu", "inference")


@pytest.fixture
def x():
    return torch.randn(2, 728, dtype=torch.bfloat16, device="cuda")


def capture(work, stream=None):
    """A function that does the kernels of `work` again, and returns its result."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        result = work()
    return lambda: graph.replay() or result


@pytest.mark.parametrize("budget", ["16M", None])
@pytest.mark.parametrize("warm_up", [1, 2, 5])
def test_a_model_that_fits_can_be_captured_on_the_stream_that_it_ran_on(
    x, compress, budget, warm_up
):
    model, stream = stack(dtype=torch.bfloat16), torch.cuda.Stream()
    _, plain = offloaded_and_plain(model, budget, "cuda", compress=compress)
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(warm_up):
            model(x)
    replay = capture(lambda: model(x), stream)
    for _ in range(8):
        x.normal_()
        assert torch.equal(replay(), plain(x))
        assert torch.equal(model[0](x), plain[0](x))


def test_a_graph_is_refused_weights_that_do_not_fit_and_the_model_goes_on(x, compress):
    model = stack(dtype=torch.bfloat16)
    _, plain = offloaded_and_plain(model, "6M", "cuda", compress=compress)
    model(x)
    for work in (lambda: model(x.clone()), lambda: x.clone() @ model[0].weight):
        with pytest.raises(uvm.Error, match="CUDA graph needs all the weights"):
            capture(work)
    assert torch.equal(model(x), plain(x))


def test_a_graph_sees_a_write_and_cannot_make_one(x):
    model = stack(dtype=torch.bfloat16)
    _, plain = offloaded_and_plain(model, "16M", "cuda")
    model(x)
    replay = capture(lambda: model(x))
    for each in model, plain:
        each[2].weight.mul_(2)
    assert torch.equal(replay(), plain(x))
    with pytest.raises(uvm.Error, match="cannot write"):
        capture(lambda: model[2].weight.add_(x[0].clone()))


def test_a_packed_weight_that_a_graph_reads_can_be_saved_and_not_written(x):
    model = stack(dtype=torch.bfloat16)
    offloaded, plain = offloaded_and_plain(model, "14M", "cuda", compress=True)
    model(x)
    replay = capture(lambda: model(x))
    assert safetensors.torch.save(model.state_dict()) == safetensors.torch.save(plain.state_dict())
    with pytest.raises(uvm.Error, match="reads its packed form"):
        model[2].weight.mul_(2)
    assert torch.equal(replay(), plain(x))
    offloaded.remove()
    assert torch.equal(model.cuda()(x), plain(x))


def test_a_weight_keeps_the_memory_that_a_graph_reads(x, compress):
    model, other = stack(dtype=torch.bfloat16), torch.empty(1, dtype=torch.bfloat16, device="cuda")
    _, plain = offloaded_and_plain(model, "16M", "cuda", compress=compress)
    model(x)

    def share():
        x.clone()
        other.set_(model[2].weight)

    with pytest.raises(uvm.Error, match="other memory"):
        capture(share)
    replay = capture(lambda: model(x))
    with pytest.raises(uvm.Error, match="other memory"):
        share()
    assert torch.equal(replay(), plain(x))


def test_a_graph_can_choose_from_a_packed_table():
    model = nn.ParameterList([torch.randn(16, 1024, 512, dtype=torch.bfloat16)])
    _, plain = offloaded_and_plain(model, "20M", "cuda", compress=True)
    chosen = torch.tensor([3], device="cuda")
    assert torch.equal(model[0][chosen], plain[0][chosen])
    replay = capture(lambda: model[0][chosen])
    chosen += 9
    assert torch.equal(replay(), plain[0][chosen])


def test_the_weights_outlast_a_graph_that_is_running(x):
    model = nn.Linear(728, 728, dtype=torch.bfloat16)
    offloaded, plain = offloaded_and_plain(model, "8M", "cuda")
    model(x)
    replay = capture(lambda: torch.cuda._sleep(400_000_000) or model(x))
    with torch.cuda.stream(torch.cuda.Stream()):
        result = replay()
    offloaded.remove()
    torch.cuda.synchronize()
    assert torch.equal(result, plain(x))
