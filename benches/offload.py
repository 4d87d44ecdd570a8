"""Tokens per second of a transformer under a GPU memory budget: uvm, Accelerate, and no budget.

The model is a Llama with random bf16 weights. Each case decodes greedily from the same prompt, with
a cache, and reports the median time of a token. Its logits are compared with the resident model's.
"""

import argparse
import dataclasses
import gc
import json
import statistics
import sys
import time

import accelerate
import torch
import transformers

import uvm.torch

WARM_UP = 2
"""Forward passes that are not timed, of which the first reads the prompt."""


@dataclasses.dataclass
class Case:
    method: str
    budget: float
    """As a share of the model's size."""
    tokens_per_second: float
    fastest_ms: float
    median_ms: float
    slowest_ms: float
    identical: bool
    bytes_per_pass: int | None = None
    """What uvm copied to the device, on average, after filling it."""


class Benchmark:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.device = options, torch.device(options.device)
        self.config = transformers.LlamaConfig(
            vocab_size=options.vocabulary,
            hidden_size=options.width,
            intermediate_size=options.width * 43 // 16,
            num_hidden_layers=options.layers,
            num_attention_heads=max(1, options.width // 128),
        )
        torch.manual_seed(0)
        self.prompt = torch.randint(options.vocabulary, (options.batch, 16)).to(self.device)
        self.weights = {
            name: self.random(parameter.shape)
            for name, parameter in self.empty().named_parameters()
        }
        self.size = sum(weight.nbytes for weight in self.weights.values())
        self.expected: torch.Tensor | None = None

    def random(self, shape: torch.Size) -> torch.Tensor:
        weight = torch.empty(shape, dtype=torch.bfloat16, device=self.device)
        return weight.normal_(mean=1 if len(shape) == 1 else 0, std=0.02).cpu()

    def empty(self) -> torch.nn.Module:
        with accelerate.init_empty_weights():
            return transformers.LlamaForCausalLM(self.config).eval()

    def model(self) -> torch.nn.Module:
        """A new model on the host. Moving it leaves `weights` as they are."""
        gc.collect()
        torch.cuda.empty_cache()
        model = self.empty()
        model.load_state_dict(self.weights, assign=True)
        return model

    @torch.no_grad()
    def decode(self, model: torch.nn.Module, method: str, budget: float) -> Case:
        tokens, cache, logits, times = self.prompt, None, [], []
        for _ in range(WARM_UP + self.options.tokens):
            start = time.perf_counter()
            output = model(tokens, past_key_values=cache, use_cache=True)
            tokens, cache = output.logits[:, -1:].argmax(-1), output.past_key_values
            tokens.tolist()  # Waits for the GPU.
            times.append(1000 * (time.perf_counter() - start))
            logits.append(output.logits[:, -1])
        result, times = torch.stack(logits), times[WARM_UP:]
        if self.expected is None:
            self.expected = result
        median = statistics.median(times)
        rate = 1000 * self.options.batch / median
        identical = torch.equal(result, self.expected)
        return Case(method, budget, rate, min(times), median, max(times), identical)

    def resident(self) -> Case:
        model = self.model().to(self.device)
        # Libraries plan once for each length of the cache, which no case should pay for.
        self.decode(model, "resident", 1)
        return self.decode(model, "resident", 1)

    def with_uvm(self, budget: float) -> Case:
        model = self.model()
        runtime = uvm.torch.offload(model, int(budget * self.size), device=self.device).runtime
        with torch.no_grad():
            model(self.prompt)
        before = runtime.counters()
        case = self.decode(model, "uvm", budget)
        copied = runtime.counters().since(before).bytes_to_device
        return dataclasses.replace(case, bytes_per_pass=copied // (WARM_UP + self.options.tokens))

    def with_accelerate(self, budget: float) -> Case:
        model = self.model()
        device_map = accelerate.infer_auto_device_map(
            model,
            max_memory={self.device.index or 0: int(budget * self.size), "cpu": 2 * self.size},
            no_split_module_classes=["LlamaDecoderLayer"],
        )
        model = accelerate.dispatch_model(model, device_map, main_device=self.device.index or 0)
        return self.decode(model, "accelerate", budget)


def show(cases: list[Case]) -> None:
    theirs = {case.budget: case.median_ms for case in cases if case.method == "accelerate"}
    print("method      budget  tokens/s  ms a pass (range)        GB/s  vs Accelerate  logits")
    for case in cases:
        times = f"{case.median_ms:.1f} ({case.fastest_ms:.1f} to {case.slowest_ms:.1f})"
        link = f"{case.bytes_per_pass / case.median_ms / 1e6:.1f}" if case.bytes_per_pass else ""
        compared = case.method == "uvm" and case.budget in theirs
        ratio = f"{theirs[case.budget] / case.median_ms:.1f}x" if compared else ""
        print(
            f"{case.method:<11} {case.budget:>6.0%} {case.tokens_per_second:>9.2f}  {times:<24}"
            f"{link:>5} {ratio:>14}  {'identical' if case.identical else 'DIFFERENT'}"
        )


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--device", default="cuda", help="cpu leaves Accelerate out")
    parser.add_argument("--budgets", type=float, nargs="+", default=[0.8, 0.5], help="shares")
    parser.add_argument("--layers", type=int, default=13, help="decoder layers")
    parser.add_argument("--width", type=int, default=4096, help="hidden size")
    parser.add_argument("--vocabulary", type=int, default=32000, help="distinct tokens")
    parser.add_argument("--batch", type=int, default=1, help="sequences decoded together")
    parser.add_argument("--tokens", type=int, default=12, help="forward passes to time")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    options = parser.parse_args()
    gpu = torch.device(options.device).type == "cuda"
    if gpu and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    if min(options.layers, options.width, options.vocabulary, options.batch, options.tokens) < 1:
        parser.error("sizes and counts must be 1 or more")

    benchmark = Benchmark(options)
    cases = [benchmark.resident()]
    for budget in options.budgets:
        cases.append(benchmark.with_uvm(budget))
        if gpu:
            cases.append(benchmark.with_accelerate(budget))

    name = torch.cuda.get_device_name(options.device) if gpu else "thread device"
    if options.json:
        report = {"device": name, "model_bytes": benchmark.size, "cases": list(map(vars, cases))}
        print(json.dumps(report, indent=2))
    else:
        print(f"{name}, {benchmark.size / 1e9:.2f} GB of weights, batch of {options.batch}")
        show(cases)
    return 0 if all(case.identical for case in cases) else 1


if __name__ == "__main__":
    sys.exit(main())
