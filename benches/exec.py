"""What `uvm exec` costs an unmodified PyTorch program, when everything fits and when it does not.

The model is a Llama with random bf16 weights. Each case runs in a process of its own, and its
results are compared with those of the same work without uvm.
"""

import argparse
import dataclasses
import gc
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import torch
import transformers

WARM_UP = 5
"""Passes that are not timed. uvm times the first launches, and learns their order."""

WORKS = {"1 token": (13, 1), "2,048 tokens": (13, 2048), "training step": (4, 2048)}
"""The layers and the tokens of each kind of work."""


@dataclasses.dataclass
class Result:
    median_ms: float
    fastest_ms: float
    slowest_ms: float
    peak_bytes: int
    digest: float


def prepare(work: str) -> Callable[[], torch.Tensor]:
    """A function that does one pass of `work`."""
    layers, length = WORKS[work]
    torch.manual_seed(0)
    config = transformers.LlamaConfig(num_hidden_layers=layers, use_cache=False)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        tokens = torch.randint(config.vocab_size, (1, length))
    if work != "training step":
        return torch.no_grad()(lambda: model(tokens, logits_to_keep=1).logits)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)

    def step() -> torch.Tensor:
        loss: torch.Tensor = model(tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def measure(work: str, passes: int) -> Result:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    run, times, digests = prepare(work), [], []
    for _ in range(WARM_UP + passes):
        torch.cuda.synchronize()
        start = time.perf_counter()
        digests.append(run().double().sum().item())
        times.append((time.perf_counter() - start) * 1e3)
    times, peak = times[WARM_UP:], torch.cuda.max_memory_reserved()
    return Result(statistics.median(times), min(times), max(times), peak, digests[WARM_UP])


def link_speed() -> float:
    """Of a pinned copy to the GPU, in bytes a millisecond."""
    host = torch.empty(1 << 29, dtype=torch.uint8, pin_memory=True)
    card, best = torch.empty_like(host, device="cuda"), float("inf")
    for _ in range(5):
        start = time.perf_counter()
        card.copy_(host)
        best = min(best, time.perf_counter() - start)
    return host.nbytes / best / 1e3


class Worker:
    """A process that loads its libraries at once, and uses the GPU only when it is asked to."""

    def __init__(self, prefix: list[str], passes: int, moves: bool = True) -> None:
        self.process = subprocess.Popen(
            [*prefix, sys.executable, __file__, "--worker", f"--passes={passes}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"UVM_EXEC_MOVES": "on" if moves else "off"},
            text=True,
        )

    def wait_until_loaded(self) -> None:
        assert self.process.stdout
        self.process.stdout.readline()

    def run(self, *works: str) -> list[Result]:
        output, _ = self.process.communicate(json.dumps(works))
        if self.process.returncode:
            sys.exit(f"{self.process.args} ended with status {self.process.returncode}")
        return [Result(**result) for result in json.loads(output.splitlines()[-1])]


def report(case: str, ours: Result, native: Result, baseline_ms: float, target: float) -> bool:
    ratio = ours.median_ms / baseline_ms
    # The gradients of attention are summed in no fixed order.
    tolerance = 1e-2 if "training" in case else 0
    is_right = abs(ours.digest - native.digest) <= tolerance * abs(native.digest)
    print(
        f"{case:<32} {ours.median_ms:8.1f} ms ({ours.fastest_ms:.1f}-{ours.slowest_ms:.1f})"
        f"  baseline {baseline_ms:7.1f}  ratio {ratio:5.2f}"
        f"  target <= {target} {'met' if ratio <= target else 'MISSED'}"
        f"{'' if is_right else '  WRONG RESULT'}",
        flush=True,
    )
    return is_right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--uvm", default="uvm", help="the uvm command")
    parser.add_argument("--passes", type=int, default=11, help="how many passes are timed")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.worker:
        _ = transformers.LlamaForCausalLM
        print("loaded", flush=True)
        results = [measure(work, options.passes) for work in json.load(sys.stdin)]
        return print(json.dumps([dataclasses.asdict(result) for result in results]))

    command = [options.uvm, "exec"]
    plain, fitting = (Worker(prefix, 4 * options.passes) for prefix in ([], [*command, "--"]))
    plain.wait_until_loaded()
    fitting.wait_until_loaded()
    native, right = dict(zip(WORKS, plain.run(*WORKS), strict=True)), []
    for work, ours in zip(WORKS, fitting.run(*WORKS), strict=True):
        right.append(report(f"all fits, {work}", ours, native[work], native[work].median_ms, 1.05))

    def limited(work: str, share: float, moves: bool = True) -> Worker:
        size = int(native[work].peak_bytes * share)
        return Worker([*command, f"--device-memory={size}", "--"], options.passes, moves)

    halves = {work: limited(work, 0.5) for work in ("1 token", "2,048 tokens")}
    training = [limited("training step", 0.62, moves) for moves in (True, False)]
    for worker in [*halves.values(), *training]:
        worker.wait_until_loaded()
    speed = link_speed()
    print(f"the link copies {speed / 1e6:.1f} GB/s")
    for (work, worker), target in zip(halves.items(), (1.2, 2.2), strict=True):
        bound = native[work].peak_bytes / 2 / speed
        right.append(report(f"half fits, {work}", worker.run(work)[0], native[work], bound, target))
    moving, in_place = (worker.run("training step")[0] for worker in training)
    expected = native["training step"]
    right.append(report("62% fits, training step", moving, expected, in_place.median_ms, 0.6))
    print({work: f"{result.peak_bytes / 1e9:.2f} GB" for work, result in native.items()})
    sys.exit(not all(right))


if __name__ == "__main__":
    main()
