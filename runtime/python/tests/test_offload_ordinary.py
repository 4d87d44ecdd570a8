"""An offloaded model behaves as an ordinary one, or refuses and stays as it was."""

import copy
import io
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import greenlet
import numpy as np
import pytest
import torch
from models import offloaded_and_plain, stack
from torch import nn
from torch.nn.utils import parametrize, prune

import uvm
from uvm.torch import _store, offload
from uvm.torch._layout import storage_of
from uvm.torch._weight import home_of

pytestmark = pytest.mark.usefixtures("inference")


@pytest.fixture
def x(device):
    return torch.randn(2, 728, device=device)


def gradient_of_input(model, x):
    with torch.enable_grad():
        x = x.clone().requires_grad_()
        model.requires_grad_(False)(x).sum().backward()
    return x.grad


def under_autocast(model, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return model(x)


def in_inference_mode(model, _):
    with torch.inference_mode():
        return model[2].weight.t().reshape(-1).to(torch.float64)


def with_a_hook(model, x):
    with model[0].register_forward_hook(lambda _, __, y: y @ model[6].weight):
        return model(x)


def with_a_default_device(model, x):
    with x.device:
        return model(x)


def pickled(model, x):
    torch.save(model, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=False).to(x.device)(x)


USES = {
    "as_tensor": lambda model, _: torch.as_tensor(model[4].weight.data, dtype=torch.half),
    "asarray": lambda model, _: torch.asarray(model[4].weight.data, copy=True),
    "tensor of items": lambda model, _: torch.tensor([model[6].weight[9, 9].item()]),
    "tolist": lambda model, _: torch.tensor(model[6].weight[5].tolist()),
    "numpy": lambda model, _: torch.tensor(np.asarray(model[6].weight.data.cpu())),
    "dlpack": lambda model, _: torch.from_dlpack(model[6].weight.data).clone(),
    "source of a copy": lambda model, x: x.clone().copy_(model[8].weight[:2]),
    "split": lambda model, _: sum(model[8].weight.chunk(4)),
    "max": lambda model, _: model[8].weight.max(0).values,
    "complex": lambda model, _: model[8].weight.data.view(torch.complex64).conj() * 2,
    "new parameter": lambda model, _: nn.Parameter(model[8].weight) + 1,
    "forward by name": lambda model, x: model[4].forward(x),
    "functional_call": lambda model, x: torch.func.functional_call(
        model[0], dict(model[6].named_parameters()), x
    ),
    "weight as an input": lambda model, _: model[0](model[8].weight),
    "hook": with_a_hook,
    "vmap": lambda model, x: torch.vmap(model)(x),
    "jacfwd": lambda model, x: torch.func.jvp(model, (x,), (x,))[1],
    "backward": gradient_of_input,
    "autocast": under_autocast,
    "inference mode": in_inference_mode,
    "compile": lambda model, x: torch.compile(model, backend="aot_eager")(x),
    "compile a caller": lambda model, x: torch.compile(
        lambda x: model(x) @ model[0].weight, backend="aot_eager"
    )(x),
    "compile a scaling": lambda model, x: torch.compile(
        lambda x: model[8].bias * x, backend="aot_eager"
    )(x),
    "default device": with_a_default_device,
    "copy of a layer": lambda model, x: copy.deepcopy(model[2]).double()(x.double()),
    "shallow copy": lambda model, x: copy.copy(model)(x),
    "pickle": pickled,
}


@pytest.mark.parametrize("use", USES)
def test_any_use_finds_its_weights_on_the_device(device, x, use):
    model = stack(5)
    offloaded, plain = offloaded_and_plain(model, "6M", device)
    assert torch.equal(model(x), plain(x))
    torch.testing.assert_close(USES[use](model, x), USES[use](plain, x))
    assert offloaded.runtime.counters().faults == 0


def test_a_thread_device_faults_where_a_gpu_would_fail():
    """This is what lets the test above stand in for a GPU."""
    model = stack(5)
    offloaded = offload(model, "6M", device="cpu")
    model(torch.ones(728))
    for parameter in model.parameters():
        torch.empty(0).set_(storage_of(parameter)).sum()
    assert offloaded.runtime.counters().faults > 0


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def swap_data_and_back(model):
    old = model[0].weight.data
    model[0].weight.data = torch.ones_like(old)
    model[2].weight.data, model[0].weight.data = model[0].weight.data.clone(), old


def tie(model):
    model[2].weight.data = model[0].weight.data
    model[0].weight.data *= 2


def patch_instance(model):
    earlier = model[2].forward
    model[2].forward = lambda x: earlier(x) + 1


def new_state(model, **options):
    state = {key: (2 * value).clone() for key, value in model.state_dict().items()}
    model.load_state_dict(state, **options)


CHANGES = {
    "data": lambda model: setattr(model[0].weight, "data", 2 * model[0].weight.data),
    "data and back": swap_data_and_back,
    "tie": tie,
    "patch": patch_instance,
    "hook": lambda model: model[2].register_forward_hook(lambda _, __, y: -y),
    "load": new_state,
    "assign": lambda model: new_state(model, assign=True),
    "assign a layer": lambda model: new_state(model[4], assign=True),
    "parametrize": lambda model: parametrize.register_parametrization(
        model[2], "weight", Doubled()
    ),
    "prune": lambda model: prune.l1_unstructured(model[2], "weight", 0.5),
    "same dtype": lambda model: model.float(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_has_its_usual_effect_within_the_budget(device, x, change):
    model = stack(5)
    offloaded, plain = offloaded_and_plain(model, "6M", device)
    for each in [model, plain]:
        each(x)
        CHANGES[change](each)
    assert torch.equal(model(x), plain(x))
    assert all(map(home_of, model.parameters())) or change == "data and back"
    offloaded.remove()
    assert all(type(parameter) is nn.Parameter for parameter in model.parameters())
    assert torch.equal(model.to(device)(x), plain(x))


def test_forward_can_be_patched_on_the_class(device, x, monkeypatch):
    model = stack(5)
    _, plain = offloaded_and_plain(model, "6M", device)
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: x @ self.weight)
    assert torch.equal(model(x), plain(x))


@pytest.mark.parametrize(
    "convert",
    [
        nn.Module.half,
        lambda model: model.to("meta"),
        lambda model: model.load_state_dict(copy.deepcopy(model).half().state_dict(), assign=True),
        lambda model: setattr(model[1][0].weight, "data", torch.ones(3)),
    ],
)
def test_a_refused_conversion_changes_nothing(device, x, convert):
    model = nn.Sequential(nn.BatchNorm1d(728, affine=False), stack(4)).eval()
    model[0].running_mean += 0.1234567
    _, plain = offloaded_and_plain(model, "6M", device)
    with pytest.raises(uvm.Error, match=r"remove\(\)"):
        convert(model)
    assert torch.equal(model(x), plain(x))


def test_views_that_the_model_keeps_follow_their_weight(device):
    model = stack(4)
    model.register_buffer("row", model[0].weight.data[1], persistent=False)
    model.transposed, model.listed = model[2].weight.data.t(), [model[4].weight.data[:, 1]]
    offloaded = offload(model, "6M", device=device)
    for value in [1.0, 2.0]:
        for parameter in model.parameters():
            parameter.fill_(value)
        assert {view.mean().item() for view in [model.row, model.transposed, *model.listed]} == {
            value
        }
        offloaded.remove()


def test_a_graph_from_before_does_not_get_in_the_way(device, x):
    model = stack(4).to(device)
    with torch.enable_grad():
        expected = model(x)
        model(x).sum().backward()
    gradient = model[0].weight.grad
    offloaded = offload(model, "6M", device=device)
    assert torch.equal(model(x), expected)
    offloaded.remove()
    assert model[0].weight.grad is gradient


def test_fused_attention_with_padding_matches(device):
    layer = nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 4).eval(), torch.randn(2, 5, 256, device=device)
    _, plain = offloaded_and_plain(model, "8M", device)
    padding = torch.tensor([[0, 0, 0, 1, 1], [0, 0, 0, 0, 1]], device=device).bool()
    torch.testing.assert_close(*(each(x, src_key_padding_mask=padding) for each in [model, plain]))


def test_autocast_keeps_no_copy_of_the_weights(device, x):
    model = stack(3)
    offload(model, "6M", device=device)
    with torch.autocast(device, torch.bfloat16):
        before = model(x)
        model[0].weight.data.zero_()
        # A cached copy would still have the old values.
        assert not torch.equal(model(x), before)


class Ensemble(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.members, self.own = nn.ModuleList([stack(2), stack(3)]), nn.Parameter(torch.ones(size))

    def forward(self, x):
        with ThreadPoolExecutor(2) as threads:
            return sum(threads.map(lambda member: member(x) * self.own[0], self.members))


def test_a_forward_may_wait_for_threads_that_use_the_model(device, x):
    model = Ensemble(1)
    _, plain = offloaded_and_plain(model, "8M", device)
    assert torch.equal(model(x), plain(x))


def test_threads_that_can_never_get_room_fail_instead_of_hanging(device, x, monkeypatch):
    monkeypatch.setattr(_store, "PATIENCE", 0.05)
    model = Ensemble(1 << 20)
    _, plain = offloaded_and_plain(model, "6M", device)
    with pytest.raises(uvm.Error, match="raise the budget"):
        model(x)
    assert torch.equal(model.members[1](x), plain.members[1](x))


def interrupt_at(count, calls):
    """A trace function that acts as Ctrl-C would, at the offloader's call of that number."""

    def trace(frame, event, _):
        if "uvm/torch" in frame.f_code.co_filename and next(calls) == count:
            raise KeyboardInterrupt

    return trace


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_at_any_point_leaves_the_model_usable(device, x, compress):
    model, x = stack(6, torch.bfloat16), x.bfloat16()
    # This layer's operations are dispatched, and the others take the shortcut.
    model[2].register_forward_hook(lambda *_: None)
    offloaded, plain = offloaded_and_plain(
        model, "8M" if compress else "6M", device, compress=compress
    )
    with ThreadPoolExecutor(1) as other_thread:
        for count in itertools.count():
            sys.settrace(interrupt_at(count, calls := itertools.count()))
            try:
                model(x)
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(None)
            assert torch.equal(other_thread.submit(model, x).result(), plain(x))
            if next(calls) <= count:
                break
    assert count > 20
    assert offloaded.runtime.counters().faults == 0


def test_system_calls_can_read_a_weight_through_its_address(tmp_path):
    from safetensors.torch import load_file, save_file

    model, x = stack(5), torch.randn(728)
    _, plain = offloaded_and_plain(model, "6M", "cpu")
    for _ in range(2):
        assert torch.equal(model(x), plain(x))
        save_file(model.state_dict(), tmp_path / "model")
        torch.testing.assert_close(load_file(tmp_path / "model"), plain.state_dict())


def is_kept(weight):
    home = home_of(weight)
    return home.pager.keeps(home.step)


def test_a_look_at_one_row_does_not_change_what_a_call_keeps(device):
    class Probe(nn.Linear):
        def forward(self):
            return is_kept(self.weight)

    model = nn.Sequential(Probe(2048, 1024), nn.Linear(2048, 1024))
    offload(model, "14M", device=device)
    model[0].weight[0].sum()
    assert model[0]()


def test_a_lookup_does_not_change_what_a_tied_module_keeps(device):
    class Probe(nn.Linear):
        def forward(self, _):
            return is_kept(self.weight)

    model = nn.Sequential(nn.Embedding(4096, 728), stack(4), Probe(728, 4096))
    model[2].weight = model[0].weight
    offload(model, "18M", device=device)
    assert all(model(torch.tensor([7], device=device)) for _ in range(3))


def test_calls_on_one_thread_may_end_in_any_order(device):
    class Switching(nn.Linear):
        def forward(self, other):
            return other.switch() or is_kept(self.weight)

    model = nn.Sequential(*(Switching(1024, 512, False) for _ in range(6)))
    offload(model, "8M", device=device)
    main = greenlet.getcurrent()
    later = greenlet.greenlet(lambda: model[4](main))
    assert model[0](later)
    assert later.switch() is True


def test_a_child_that_is_forked_beside_a_pass_gets_an_error(run):
    run("""
        import os, signal, threading, torch, uvm.torch

        model = torch.nn.Sequential(*(torch.nn.Linear(728, 728) for _ in range(12)))
        uvm.torch.offload(model.requires_grad_(False), "6M", device="cpu")
        x, done = torch.randn(728), threading.Event()

        def work():
            while not done.is_set():
                model(x)

        threading.Thread(target=work).start()
        statuses = []
        for _ in range(20):
            if os.fork() == 0:
                signal.alarm(60)
                try:
                    model(x)
                except uvm.Error:
                    os._exit(7)
                os._exit(1)
            statuses.append(os.waitstatus_to_exitcode(os.wait()[1]))
        done.set()
        assert statuses == [7] * 20, statuses
    """)


@pytest.mark.parametrize("share", [lambda it, new: setattr(it, "data", new), torch.Tensor.set_])
def test_an_ordinary_tensor_can_share_a_weights_memory(device, compress, share):
    model, x = stack(8, torch.bfloat16), torch.randn(728, dtype=torch.bfloat16, device=device)
    offloaded, plain = offloaded_and_plain(model, "4M", device, compress=compress)
    results = []
    for each in [model, plain]:
        other = x.clone()
        share(other, each[2].weight.data)
        each(x)
        other *= 2
        results.append(each(x) + other[3])
    assert torch.equal(*results)
    assert offloaded.runtime.counters().faults == 0
    offloaded.remove()
    assert torch.equal(model.to(device)(x), plain(x))
