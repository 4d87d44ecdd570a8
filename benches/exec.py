"""What `uvm exec` costs an unmodified PyTorch program, when everything fits and when it does not.

The model is a Llama with random bf16 weights. Each case runs in a process of its own, and its
results are compared with those of the same work without uvm.
"""

import argparse
import gc
import sys

import torch
import transformers
from harness import Pass, Result, Worker, link_speed, serve, time_passes, verdict

WARM_UP = 5
"""Passes that are not timed. uvm times the first launches, and learns their order."""

WORKS = {"1 token": (13, 1), "2,048 tokens": (13, 2048), "training step": (4, 2048)}
"""The layers and the tokens of each kind of work."""


def prepare(work: str) -> Pass:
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


def measure(work: str, passes: int, kept: dict[str, Pass]) -> Result:
    """`kept` has the work that was measured last, which needs only one pass to warm up again."""
    if work in kept:
        return time_passes(kept[work], 1, passes)
    kept.clear()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    kept[work] = prepare(work)
    return time_passes(kept[work], WARM_UP, passes)


def in_turns(workers: list[Worker], work: str, turns: int) -> list[Result]:
    """The speeds of the host and of the link change by more than some of what is measured."""
    rounds = [[worker.ask((work, 3))[0] for worker in workers] for _ in range(turns)]
    return [sum(rest, first) for first, *rest in zip(*rounds, strict=True)]


def report(case: str, ours: Result, native: Result, baseline_ms: float, target: float) -> bool:
    # The gradients of attention are summed in no fixed order.
    tolerance = 1e-2 if "training" in case else 0
    is_right = abs(ours.digests[0] - native.digests[0]) <= tolerance * abs(native.digests[0])
    print(
        f"{case:<26} {ours!s:<28} baseline {baseline_ms:6.1f} ",
        verdict(ours.median_ms / baseline_ms, "<=", target),
        "" if is_right else " WRONG RESULT",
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
        kept: dict[str, Pass] = {}
        return serve(lambda asked: [measure(*asked, kept)])

    command = [options.uvm, "exec"]
    plain, fitting = (Worker(prefix) for prefix in ([], [*command, "--"]))
    plain.wait_until_loaded()
    fitting.wait_until_loaded()
    native, right = {}, []
    for work in WORKS:
        native[work], ours = in_turns([plain, fitting], work, 3 * options.passes)
        right.append(report(f"all fits, {work}", ours, native[work], native[work].median_ms, 1.05))
    plain.end()
    fitting.end()

    def limited(work: str, share: float, moves: bool = True) -> Worker:
        size = int(native[work].peak_bytes * share)
        settings = {"UVM_EXEC_MOVES": "on" if moves else "off"}
        return Worker([*command, f"--device-memory={size}", "--"], settings)

    halves = {work: limited(work, 0.5) for work in ("1 token", "2,048 tokens")}
    training = [limited("training step", 0.62, moves) for moves in (True, False)]
    for worker in [*halves.values(), *training]:
        worker.wait_until_loaded()
    speed = link_speed()
    print(f"the link copies {speed / 1e6:.1f} GB/s")
    for (work, worker), target in zip(halves.items(), (1.2, 2.2), strict=True):
        bound = native[work].peak_bytes / 2 / speed
        [ours] = worker.run((work, options.passes))
        right.append(report(f"half fits, {work}", ours, native[work], bound, target))
    moving, in_place = in_turns(training, "training step", -(-options.passes // 3))
    for worker in training:
        worker.end()
    expected = native["training step"]
    right.append(report("62% fits, training step", moving, expected, in_place.median_ms, 0.6))
    print({work: f"{result.peak_bytes / 1e9:.2f} GB" for work, result in native.items()})
    sys.exit(not all(right))


if __name__ == "__main__":
    main()
