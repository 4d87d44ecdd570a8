"""Real architectures. distilgpt2 and SmolLM2 are downloaded from the Hugging Face Hub, once."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from models import moved, offloaded_and_plain

from uvm import MIB
from uvm.torch import offload

PROMPT = [[464, 2068, 7586, 21831, 18045, 625, 262]]


@torch.no_grad()
def test_distilgpt2_gives_the_same_logits_under_a_budget(device):
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").to(device)
    size = sum(parameter.nbytes for parameter in model.parameters())
    prompt = torch.tensor(PROMPT, device=device)
    options = {"max_new_tokens": 3, "do_sample": False, "pad_token_id": 0}
    logits, text = model(prompt).logits, model.generate(prompt, **options)

    offloaded = offload(model, "200M", device=device)
    assert torch.equal(model(prompt).logits, logits)
    assert torch.equal(model.generate(prompt, **options), text)
    counters = offloaded.runtime.counters()
    assert size > 300 * MIB
    assert offloaded.nbytes < size + MIB
    assert counters.evictions > 0
    assert counters.bytes_to_host == 0
    assert counters.peak_device_bytes <= 200 * MIB


@torch.no_grad()
def test_smollm2_generates_the_same_tokens(device, compress):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    size, prompt = model.get_memory_footprint(), torch.tensor(PROMPT, device=device)
    offloaded, plain = offloaded_and_plain(model, "128M", device, compress=compress)
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    ours, theirs = model.generate(prompt, **options), plain.generate(prompt, **options)
    assert torch.equal(ours.sequences, theirs.sequences)
    assert torch.equal(torch.stack(ours.logits), torch.stack(theirs.logits))
    assert offloaded.nbytes / size == pytest.approx(0.71 if compress else 1, abs=0.015)


@torch.no_grad()
@pytest.mark.parametrize("kernel", ["eager", "grouped_mm", "batched_mm"])
def test_a_mixture_of_experts_moves_only_those_that_run(device, kernel, compress):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 512, "intermediate_size": 1024}
    config = transformers.MixtralConfig(num_hidden_layers=2, num_local_experts=16, **sizes)
    build = transformers.AutoModelForCausalLM.from_config
    model = build(config, dtype=torch.bfloat16, experts_implementation=kernel).eval()
    offloaded, plain = offloaded_and_plain(model, "16M", device, compress=compress)

    def check(token):
        tokens = torch.tensor([[token]], device=device)
        assert torch.equal(model(tokens).logits, plain(tokens).logits)

    costs = [moved(offloaded, lambda token=token: check(token)) for token in range(14)]
    assert sum(costs[8:]) / 6 < offloaded.nbytes / 3
    assert offloaded.runtime.counters().faults == 0


def test_lora_trains_as_on_the_plain_model(device, compress):
    import peft

    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=512, hidden_size=512, intermediate_size=1024, num_hidden_layers=3
    )
    base = transformers.LlamaForCausalLM(config).to(torch.bfloat16)
    model = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False))
    _, plain = offloaded_and_plain(model, "8M", device, compress=compress)
    tokens, gradients = torch.tensor([[5, 6, 7, 8]], device=device), []
    for each in [model, plain]:
        each(tokens, labels=tokens).loss.backward()
        gradients.append([it.grad for it in each.parameters() if it.requires_grad])
    torch.testing.assert_close(*gradients, rtol=0, atol=0)


def test_a_checkpoint_is_never_in_memory_twice(run, tmp_path, compress):
    config = transformers.LlamaConfig(
        vocab_size=512, hidden_size=1024, intermediate_size=4096, num_hidden_layers=8
    )
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).to(torch.bfloat16)
    model.to_empty(device="cpu").save_pretrained(tmp_path / "model")
    run(f"""
        import re, threading, time
        from pathlib import Path
        import transformers, uvm.torch

        def owned():
            status = Path("/proc/self/status").read_text()
            return 1024 * int(re.search(r"RssAnon:\\s*(\\d+)", status)[1])

        def watch():
            while True:
                seen.append(owned())
                time.sleep(0.002)

        load, seen = transformers.LlamaForCausalLM.from_pretrained, [owned()]
        threading.Thread(target=watch, daemon=True).start()
        model = load("model")
        uvm.torch.offload(model, "8M", device="cpu", compress={compress})
        assert max(seen) - seen[0] < 1.3 * model.get_memory_footprint(), (max(seen), seen[0])
    """)


@torch.no_grad()
def test_an_encoder_decoder_generates_the_same_tokens(device):
    torch.manual_seed(0)
    config = transformers.T5Config(
        vocab_size=512, d_model=256, d_ff=1024, num_layers=3, num_heads=4, decoder_start_token_id=0
    )
    model = transformers.T5ForConditionalGeneration(config).to(torch.bfloat16).eval()
    plain, prompt = copy.deepcopy(model).to(device), torch.tensor([[5, 6, 7]], device=device)
    offloaded = offload(model, "6M", device=device)
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    ours, theirs = model.generate(prompt, **options), plain.generate(prompt, **options)
    assert torch.equal(torch.stack(ours.logits), torch.stack(theirs.logits))
    assert offloaded.runtime.counters().evictions > 0


def test_the_benchmark_runs(device):
    places = (folder / "benches" / "offload.py" for folder in Path(__file__).parents)
    benchmark = next(filter(Path.exists, places))
    # Only a GPU has graphs. For those, rounding must not keep the packed weights from fitting.
    layers, rows = (16, 11) if device == "cuda" else (3, 10)
    options = f"--layers {layers} --width 512 --vocabulary 512 --longest 4 --passes 1 --peers"
    command = [sys.executable, benchmark, "--device", device, *options.split()]
    lines = subprocess.check_output(command, text=True).splitlines()
    ours = [line for line in lines if line.startswith("  uvm") and " ms (" in line]
    assert len(ours) == rows
    assert all(line.endswith("identical") for line in ours)
