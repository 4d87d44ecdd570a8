"""What a model costs under a budget for its weights: with `uvm.torch.offload`, and with its peers.

The model is a Llama with random bf16 weights. Each method runs in a process of its own, and its
outputs are compared with the resident model's. The peers need `diffusers` and `flextensor`, and the
adapters need `peft`.
"""

import argparse
import gc
import statistics
import sys
from typing import NamedTuple

import torch
import transformers
from harness import Pass, Result, Worker, link_speed, serve, time_passes, verdict
from peers import PEERS, size_of

import uvm.torch

WARM_UP = 8
"""Passes that are not timed. uvm learns their order, and flextensor profiles them."""

GRAPH = "1 token, as a CUDA graph"
TOKENS = {"1 token": 1, GRAPH: 1, "2,048 tokens": 2048, "experts": 1, "LoRA step": 2048}
DENSE = "1 token", "2,048 tokens"
CAPTURABLE = "resident", "uvm, compressed", "in place"
"""The methods that copy nothing in a pass, if 80% fits."""


class Case(NamedTuple):
    """The works that one model does, with a share of its weights' size as the budget."""

    share: float
    works: tuple[str, ...]

    def works_of(self, method: str, device: str) -> list[str]:
        can_capture = method in CAPTURABLE and device == "cuda"
        return [work for work in self.works if work != GRAPH or can_capture]


CASES = {
    "half": Case(0.5, DENSE),
    "most": Case(0.8, (*DENSE, GRAPH)),
    "experts": Case(0.5, ("experts",)),
    "lora": Case(0.5, ("LoRA step",)),
}


def build(work: str, options: argparse.Namespace, device: str) -> torch.nn.Module:
    torch.manual_seed(0)
    sizes = {
        "vocab_size": options.vocabulary,
        "hidden_size": options.width,
        "intermediate_size": options.width * 43 // 16,
        "num_attention_heads": options.width // 128,
        "num_key_value_heads": options.width // 128,
        "use_cache": False,
    }
    if work == "experts":
        layers = -(-options.layers // 8)
        config = transformers.MixtralConfig(num_hidden_layers=layers, num_local_experts=16, **sizes)
    else:
        config = transformers.LlamaConfig(num_hidden_layers=options.layers, **sizes)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    if work == "LoRA step" and device != "meta":
        import peft

        return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False))
    return model


def one_pass(model: torch.nn.Module, work: str, options: argparse.Namespace) -> Pass:
    """Each pass has other tokens, so that it needs other experts and embeddings."""
    random, length = torch.Generator().manual_seed(0), min(TOKENS[work], options.longest)
    tokens = torch.zeros(1, length, dtype=torch.int64, device=options.device)

    def compute() -> torch.Tensor:
        if work != "LoRA step":
            with torch.no_grad():
                return model(tokens, logits_to_keep=1).logits
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        return loss.detach()

    step = captured(compute) if work == GRAPH else compute

    def run() -> torch.Tensor:
        tokens.copy_(torch.randint(options.vocabulary, (1, length), generator=random))
        return step()

    return run


def captured(compute: Pass) -> Pass:
    """The same kernels as a CUDA graph, which takes the host no time."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    # cuBLAS keeps a workspace for each stream, which should not split the graph's own memory.
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        compute()
    with torch.cuda.graph(graph, stream=stream):
        result = compute()

    def replay() -> torch.Tensor:
        graph.replay()
        return result

    return replay


def measure(method: str, case: Case, options: argparse.Namespace) -> list[Result]:
    model, gpu = build(case.works[0], options, options.device), options.device == "cuda"
    budget, offloaded = int(case.share * size_of(model)), None
    if method in PEERS:
        model = PEERS[method](model, budget)
    elif method != "resident":
        compress = method == "uvm, compressed"
        # The weight that is in use is unpacked beside the budget.
        budget -= compress * max(weight.nbytes for weight in model.parameters())
        offloaded = uvm.torch.offload(model, budget, device=options.device, compress=compress)
    results = []
    for work in case.works_of(method, options.device):
        gc.collect()
        if gpu:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        results.append(time_passes(one_pass(model, work, options), WARM_UP, options.passes))
        results[-1].peak_bytes += offloaded.runtime.counters().peak_device_bytes if offloaded else 0
    return results


def judge(work: str, share: float, results: dict[str, Result], bound: float) -> None:
    """Sets the times for one work beside their targets."""
    peers = [result.median_ms for method, result in results.items() if method in PEERS]
    if work == "experts":
        # Which experts are away is a matter of chance, so the mean counts.
        mean = statistics.mean(results["uvm"].times_ms)
        print("  the bound over uvm:", verdict(bound / mean, ">=", 3))
    elif work == "LoRA step":
        baseline = max(2 * bound, results["resident"].median_ms)
        ratio = results["uvm"].median_ms / baseline
        print(f"  uvm over {baseline:.1f} ms:", verdict(ratio, "<=", 1.25))
    elif share == 0.5:
        print("  uvm over the bound:", verdict(results["uvm"].median_ms / bound, "<=", 1.1))
    if peers and (share == 0.5 or TOKENS[work] == 1):
        gain = min(peers) / results["uvm, compressed"].median_ms
        print(
            "  the fastest peer over compressed:", verdict(gain, ">=", 1.7 if share == 0.5 else 2)
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), help="to run")
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS), help="to run")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu: no peers")
    parser.add_argument("--layers", type=int, default=13, help="decoder layers")
    parser.add_argument("--width", type=int, default=4096, help="hidden size")
    parser.add_argument("--vocabulary", type=int, default=32000, help="distinct tokens")
    parser.add_argument("--longest", type=int, default=2048, help="the most tokens in a pass")
    parser.add_argument("--passes", type=int, default=15, help="how many passes are timed")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    gpu = options.device == "cuda"
    if options.worker:
        return serve(
            lambda asked: [
                it for name in asked[1] for it in measure(asked[0], CASES[name], options)
            ]
        )
    if gpu and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")

    dense = [name for name in options.cases if DENSE[0] in CASES[name].works]
    plan = {"resident": options.cases, "uvm": options.cases, "uvm, compressed": dense}
    plan |= dict.fromkeys(options.peers if gpu else [], dense)
    workers = {method: Worker([]) for method, names in plan.items() if names}
    for worker in workers.values():
        worker.wait_until_loaded()
    speed, table = link_speed() if gpu else None, {}
    for method, worker in workers.items():
        cases = [CASES[name] for name in plan[method]]
        rows = [(it.share, work) for it in cases for work in it.works_of(method, options.device)]
        for row, result in zip(rows, worker.run([method, plan[method]]), strict=True):
            table.setdefault(row, {})[method] = result

    is_right = True
    for (share, work), results in table.items():
        size = size_of(build(work, options, "meta"))
        print(f"{work}, {share:.0%} of {size / 1e9:.2f} GB")
        for method, result in results.items():
            is_same = result.digests == results["resident"].digests
            is_right &= is_same or method in PEERS
            outputs = "identical" if is_same else "DIFFERENT"
            print(f"  {method:<18} {result!s:<28} {result.peak_bytes / 1e9:5.2f} GB  {outputs}")
        if speed is not None:
            bound = (1 - share) * size / speed
            print(f"  {'the bound':<18} {bound:7.1f} ms at {speed / 1e6:.1f} GB/s")
            judge(work, share, results, bound)
    sys.exit(not is_right)


if __name__ == "__main__":
    main()
