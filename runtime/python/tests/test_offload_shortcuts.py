"""Products and scalings that are not dispatched give what the dispatched ones would."""

import contextlib
import copy
import gc
import random
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from models import offloaded_and_plain
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode

from uvm import MIB
from uvm.torch import offload
from uvm.torch._packing import Packed
from uvm.torch._stage import _Room

pytestmark = pytest.mark.usefixtures("inference")

LAYERS = 10


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(728) + 2)

    def forward(self, x):
        return self.weight * x


class Network(nn.Module):
    """Packed, it takes 8 MiB. Every third layer has a bias."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(728, 728, not index % 3) for index in range(LAYERS))
        self.scale = Scale()
        self.bfloat16()

    def forward(self, x, route=range(LAYERS), between=contextlib.nullcontext):
        for index in route:
            with between():
                x = self.scale(self.layers[index](x)).tanh()
        return x


@pytest.fixture
def x(device):
    return torch.randn(2, 728, dtype=torch.bfloat16, device=device)


@pytest.fixture
def copies(monkeypatch):
    """The packed weights that have been copied one at a time."""
    made, copy_of = [], Packed.copy_of
    monkeypatch.setattr(Packed, "copy_of", lambda *args: made.append(None) or copy_of(*args))
    return made


def warmed_up(device, x, budget="12M"):
    model = Network()
    offloaded, plain = offloaded_and_plain(model, budget, device, compress=True)
    for _ in range(4):
        assert torch.equal(model(x), plain(x))
    return model, plain, offloaded


@pytest.mark.parametrize(("budget", "is_staged"), [("8M", False), ("10M", True), ("40M", True)])
def test_only_the_spare_budget_is_used_for_unpacking_ahead(device, x, copies, budget, is_staged):
    _, _, offloaded = warmed_up(device, x, budget)
    assert 6 * MIB < offloaded.nbytes <= 8 * MIB
    assert len(copies) == (0 if is_staged else 4 * LAYERS)
    assert offloaded.runtime.counters().faults == 0


def test_weights_that_are_unpacked_for_good_take_the_room_back(device, x, copies):
    model, plain, _ = warmed_up(device, x)
    for layer in model.layers[:3]:
        layer.weight.data_ptr()
    assert torch.equal(model(x), plain(x))
    assert len(copies) == LAYERS - 3


def test_the_room_is_done_without_if_there_is_no_memory_for_it(device, x, copies, monkeypatch):
    def empty(size, real=torch.empty, **options):
        if size == 4 * MIB:
            raise torch.cuda.OutOfMemoryError
        return real(size, **options)

    monkeypatch.setattr(torch, "empty", empty)
    warmed_up(device, x)
    assert len(copies) == 4 * LAYERS


def test_any_order_is_right_whatever_was_expected(device, x):
    model, plain, _ = warmed_up(device, x)
    choose = random.Random(0)
    for _ in range(20):
        route = choose.choices(range(LAYERS), k=choose.randint(1, 6)) * choose.randint(1, 4)
        for _ in range(3):
            assert torch.equal(model(x, route), plain(x, route))


def with_the_same_attributes(layer, _):
    old, layer.weight = layer.weight, nn.Parameter(layer.weight.flip(0))
    vars(layer.weight).update(vars(old))


def there_and_back(layer, other):
    old = layer.weight.data
    layer.weight.data = other.weight.data
    layer.weight.data = old.t() if old.dim() == 2 else old[:1]


CHANGES = {
    "restride": lambda it, _: it.weight.as_strided_(it.weight.shape, [0] * it.weight.dim()),
    "own view": lambda it, _: setattr(it.weight, "data", it.weight.data[:1].expand_as(it.weight)),
    "set": lambda it, other: it.weight.set_(other.weight.data),
    "set ordinary": lambda it, _: it.weight.set_(-it.weight.data),
    "set storage": lambda it, _: it.weight.set_((-it.weight).untyped_storage(), 0, it.weight.shape),
    "write": lambda it, _: it.weight.neg_(),
    "data": lambda it, _: setattr(it.weight, "data", -it.weight.data),
    "share": lambda it, _: it.weight.new_empty(0).set_(it.weight.data).neg_(),
    "same attributes": with_the_same_attributes,
    "there and back": there_and_back,
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["layers.1", "layers.3", "scale"])
def test_a_change_to_a_weight_is_seen(device, x, change, name):
    model, plain, _ = warmed_up(device, x)
    before = plain(x)
    for each in [model, plain]:
        other = copy.copy(each.layers[2])
        if name == "scale":
            other._parameters = {"weight": each.layers[0].bias}
        CHANGES[change](each.get_submodule(name), other)
    assert torch.equal(model(x), plain(x))
    assert not torch.equal(model(x), before)


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
@pytest.mark.parametrize(
    "resize", [lambda it: it.resize_(1), lambda it: torch.neg(it[:1].clone(), out=it)]
)
def test_a_resized_weight_is_seen(device, x, resize):
    model, plain, _ = warmed_up(device, x)
    for each in [model, plain]:
        resize(each.scale.weight.requires_grad_(False))
    assert torch.equal(model(x), plain(x))


def test_a_weight_may_have_a_tangent(device, x, compress):
    model = Network()
    _, plain = offloaded_and_plain(model, "12M", device, compress=compress)
    model(x)

    def tangent(each, name):
        weight = each.get_parameter(name)
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(weight, torch.ones_like(weight))
            return forward_ad.unpack_dual(torch.func.functional_call(each, {name: dual}, x)).tangent

    for name in ["layers.1.weight", "layers.3.bias", "scale.weight"]:
        assert torch.equal(tangent(model, name), tangent(plain, name))


def with_fake_tensors(model, x):
    with FakeTensorMode(allow_non_fake_inputs=True):
        return model(x, []).shape


@pytest.mark.parametrize(
    "first", [with_fake_tensors, lambda model, x: torch.func.jvp(model, (x,), (x,))[1].tolist()]
)
def test_the_first_pass_may_be_intercepted(device, x, first):
    model = Network()
    _, plain = offloaded_and_plain(model, "12M", device, compress=True)
    assert first(model, x) == first(plain, x)
    assert torch.equal(model(x), plain(x))


def test_the_room_is_freed_although_a_view_of_a_weight_is_kept(device, x):
    gc.collect()
    model, _, offloaded = warmed_up(device, x)
    [room] = [weakref.ref(it.memory) for it in gc.get_objects() if type(it) is _Room]
    view = model.layers[1].weight.data
    offloaded.remove()
    assert room() is None
    assert torch.equal(view.cpu(), model.layers[1].weight)


def test_a_model_that_was_compiled_can_be_collected(device):
    model = Network()
    model.compile(backend="aot_eager")
    offload(model, "12M", device=device)
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


class Keeping(TorchFunctionMode):
    """Keeps every tensor that it is shown."""

    def __init__(self):
        super().__init__()
        self.kept = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("linear", "mul", "__mul__"):
            self.kept += [it for it in args if isinstance(it, torch.Tensor)]
        return func(*args, **(kwargs or {}))


def test_a_mode_may_keep_what_it_is_shown(device, x):
    model, plain, offloaded = warmed_up(device, x)
    with Keeping() as ours:
        model(x)
    with Keeping() as theirs:
        plain(x)
    model(x)
    offloaded.remove()
    assert len(ours.kept) == len(theirs.kept) > 4 * LAYERS
    assert all(torch.equal(a.cpu(), b.cpu()) for a, b in zip(ours.kept, theirs.kept, strict=True))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch cannot trace")
def test_a_trace_records_the_weights_and_not_their_copies(device, x):
    model, plain, _ = warmed_up(device, x)
    model.requires_grad_(False)
    traced = torch.jit.trace(lambda x: model(x), x, check_trace=False)
    assert torch.equal(traced(-x), plain(-x))


def test_a_compiled_layer_may_call_the_others(device, x):
    model = nn.Sequential(Network())
    model[0].compile(backend="aot_eager")
    _, plain = offloaded_and_plain(model, "12M", device, compress=True)
    for _ in range(3):
        assert torch.equal(model(x), plain(x))


def test_threads_take_turns_with_the_room(device, x):
    model, plain, _ = warmed_up(device, x)
    routes = [range(LAYERS), range(LAYERS)[::-1], range(0, LAYERS, 2)] * 10
    with ThreadPoolExecutor(3) as threads:
        results = threads.map(torch.no_grad()(lambda route: model(x, route)), routes)
        assert all(map(torch.equal, results, (plain(x, route) for route in routes)))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_strided_batches_of_rows_give_the_same_bits(device, compress, mode, is_frozen):
    model = Network().requires_grad_(not is_frozen)
    _, plain = offloaded_and_plain(model, "12M", device, compress=compress)
    for shape in [(4, 728, 9), (2, 728, 300)]:
        rows = torch.randn(shape, dtype=torch.bfloat16, device=device).mT
        with mode():
            assert torch.equal(*(each(rows, [0]) for each in [model, plain]))
            assert torch.equal(*(each(rows, [1]) for each in [model, plain]))
            assert torch.equal(*(rows @ each.layers[1].weight for each in [model, plain]))
            assert torch.equal(*(each.layers[1].weight @ rows.mT for each in [model, plain]))


@pytest.mark.usefixtures("gpu")
def test_passes_and_layers_may_use_other_streams():
    x = torch.randn(2, 728, dtype=torch.bfloat16, device="cuda")
    model, plain, _ = warmed_up("cuda", x)
    streams = [torch.cuda.Stream() for _ in range(3)]

    @contextlib.contextmanager
    def aside():
        streams[2].wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(streams[2]):
            yield
        torch.cuda.current_stream().wait_stream(streams[2])

    def late():
        torch.cuda._sleep(1_000_000)
        return contextlib.nullcontext()

    torch.cuda.synchronize()
    results = []
    for stream in streams[:2] * 3:
        with torch.cuda.stream(stream):
            results.append(model(x, between=late))
    torch.cuda.synchronize()
    assert all(torch.equal(it, plain(x)) for it in [*results, model(x, between=aside)])
