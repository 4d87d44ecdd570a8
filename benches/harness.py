"""What the Python benchmarks share: timing passes, each method in a process of its own."""

import dataclasses
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers

Pass = Callable[[], torch.Tensor]

_ANSWER = "answer:"
"""Tells a worker's own lines from what its libraries print."""


@dataclasses.dataclass
class Result:
    times_ms: list[float]
    digests: list[float]
    """The sum of each pass's output."""
    peak_bytes: int
    """Of the GPU's memory."""

    @property
    def median_ms(self) -> float:
        return statistics.median(self.times_ms)

    def __add__(self, later: "Result") -> "Result":
        peak = max(self.peak_bytes, later.peak_bytes)
        return Result(self.times_ms + later.times_ms, self.digests + later.digests, peak)

    def __str__(self) -> str:
        return f"{self.median_ms:7.1f} ms ({min(self.times_ms):.1f}-{max(self.times_ms):.1f})"


def time_passes(run: Pass, warm_up: int, passes: int) -> Result:
    times, digests = [], []
    for _ in range(warm_up + passes):
        start = time.perf_counter()
        digests.append(run().double().sum().item())
        times.append((time.perf_counter() - start) * 1e3)
    peak = torch.cuda.max_memory_reserved() if torch.cuda.is_available() else 0
    return Result(times[warm_up:], digests[warm_up:], peak)


def link_speed() -> float:
    """Of a pinned copy to the GPU, in bytes a millisecond."""
    host = torch.empty(1 << 29, dtype=torch.uint8, pin_memory=True)
    card, best = torch.empty_like(host, device="cuda"), float("inf")
    for _ in range(10):
        start = time.perf_counter()
        card.copy_(host)
        best = min(best, time.perf_counter() - start)
    return host.nbytes / best / 1e3


def verdict(ratio: float, sign: str, target: float) -> str:
    is_met = ratio <= target if sign == "<=" else ratio >= target
    return f"ratio {ratio:5.2f}  target {sign} {target} {'met' if is_met else 'MISSED'}"


class Worker:
    """This program again. It loads its libraries at once, and uses the GPU only when asked to."""

    def __init__(self, prefix: list[str], settings: Mapping[str, str] | None = None) -> None:
        self._process = subprocess.Popen(
            [*prefix, sys.executable, *sys.argv, "--worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**os.environ, **(settings or {})},
            text=True,
        )

    def wait_until_loaded(self) -> None:
        self._hear()

    def ask(self, request: object) -> list[Result]:
        """Leaves the process running, for further requests."""
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return [Result(**result) for result in self._hear()]

    def run(self, request: object) -> list[Result]:
        """Asks, and ends the process."""
        results = self.ask(request)
        self.end()
        return results

    def end(self) -> None:
        self._process.communicate()
        if self._process.returncode:
            sys.exit(f"a worker ended with status {self._process.returncode}")

    def _hear(self) -> Any:
        assert self._process.stdout
        for line in self._process.stdout:
            if line.startswith(_ANSWER):
                return json.loads(line.removeprefix(_ANSWER))
        sys.exit(f"a worker ended early, with status {self._process.wait()}")


def serve(measure: Callable[[Any], list[Result]]) -> None:
    """The other side of `Worker`."""
    _ = transformers.LlamaForCausalLM
    print(_ANSWER, "null", flush=True)
    for request in sys.stdin:
        results = [dataclasses.asdict(result) for result in measure(json.loads(request))]
        print(_ANSWER, json.dumps(results), flush=True)
