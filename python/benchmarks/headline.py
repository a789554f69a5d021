"""FlashAttention's headline comparison: forward and backward against unfused attention.

Reports wall clock, peak memory and HBM traffic at n=4096, d=128, fp16, batch 4 and 16 heads, and
then flashgen's peak memory from n=1k to n=128k. Traffic needs Nsight Compute (ncu) on the PATH.
"""

from __future__ import annotations

import argparse
import csv
import shutil
import subprocess
import sys
from collections.abc import Iterator

import bench
import precompile
import timing
import torch
from results import Row
from torch import Tensor

import flashgen
from flashgen import _native

CELL = bench.Cell(n=4096, d=128, causal=False, dtype=torch.float16)
LENGTHS = [1024 << i for i in range(8)]
METRIC = "dram__bytes.sum"


def kernels() -> list[precompile.Kernel]:
    return [
        precompile.kernel(batch, CELL.heads, n, CELL.d, dtype=_native.F16, pass_=which)
        for batch, n in [(CELL.batch, CELL.n), *((1, n) for n in LENGTHS)]
        for which in (_native.FORWARD, _native.BACKWARD)
    ]


def unfused(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """On [batch, heads, length, d]. Scaling Q spares it a pass over the scores."""
    return torch.softmax((q * q.shape[-1] ** -0.5) @ k.transpose(-1, -2), dim=-1) @ v


def training_step(attend: bench.Attention, tensors: list[Tensor]) -> timing.Run:
    inputs = [x.detach().requires_grad_() for x in tensors[:3]]
    return lambda: torch.autograd.grad(attend(*inputs), inputs, tensors[3])


def candidates() -> dict[str, timing.Run]:
    x = CELL.tensors()
    return {
        "unfused": training_step(unfused, [t.transpose(1, 2).contiguous() for t in x]),
        "cudnn": training_step(bench.peer("cudnn", False), x),
        "flashgen": training_step(flashgen.attention, x),
    }


def peak_bytes(run: timing.Run) -> int:
    """What a step allocates on top of its inputs, with its results."""
    run()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    run()
    return int(torch.cuda.max_memory_allocated() - before)


def run_for_profiler() -> None:
    """Runs each candidate once, after a spin kernel that marks where its own kernels begin."""
    runs = candidates()
    for run in runs.values():
        run()
    torch.cuda.synchronize()
    with torch.cuda.profiler.profile():
        for run in runs.values():
            torch.cuda._sleep(1)
            run()
        torch.cuda.synchronize()


def traffic() -> list[float]:
    """Bytes for each candidate, or nothing if they cannot be counted."""
    if not shutil.which("ncu"):
        print("HBM traffic is left out: ncu is not on the PATH")
        return []
    flags = ["--csv", "--print-units=base", "--profile-from-start=off", "--clock-control=none"]
    command = ["ncu", *flags, f"--metrics={METRIC}", sys.executable, __file__, "--profiled"]
    try:
        done = subprocess.run(command, capture_output=True, text=True, check=False, timeout=90)
    except subprocess.TimeoutExpired as error:
        print(f"HBM traffic is left out: {error}")
        return []
    totals: list[float] = []
    for row in csv.DictReader(line for line in done.stdout.splitlines() if line.startswith('"')):
        if "spin_kernel" in row["Kernel Name"]:
            totals.append(0)
        elif totals:
            totals[-1] += float(row["Metric Value"].replace(",", ""))
    if done.returncode or not totals:
        print(
            f"HBM traffic is left out, since ncu failed:\n{done.stdout[-500:]}{done.stderr[-500:]}"
        )
        return []
    return totals


def run_suite(phase_ms: float) -> Iterator[Row]:
    """Prints each row as it yields it."""
    runs = candidates()
    peaks = {name: peak_bytes(run) for name, run in runs.items()}
    times = timing.microseconds(runs, phase_ms)
    moved = dict(zip(runs, traffic(), strict=False))
    print(f"\nforward + backward, fp16, {CELL}")
    for name, time in times.items():
        line = f"{name:9}{time / 1e3:7.2f} ms ({times['unfused'] / time:.2f}x)"
        line += f"{peaks[name] / 1e9:7.2f} GB at peak"
        if moved:
            change = moved[name] / moved["unfused"] - 1
            line += f"{moved[name] / 1e9:7.2f} GB of HBM traffic ({change:+.1%})"
        print(line)
    yield Row("step", {"n": CELL.n}, times, moved_bytes=moved, peak_bytes=dict(peaks))

    print("flashgen's peak memory, for one sequence of 16 heads")
    for n in LENGTHS:
        x = [torch.randn(1, n, 16, 128, device="cuda", dtype=torch.float16) for _ in range(4)]
        peak = peak_bytes(training_step(flashgen.attention, x))
        print(f"  n={n:<7}{peak / 1e6:8.1f} MB, {peak / n:.0f} bytes a token")
        yield Row("memory", {"n": n}, peak_bytes={"flashgen": peak})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profiled", action="store_true", help=argparse.SUPPRESS)
    timing.add_phase_flag(parser)
    options = parser.parse_args()
    timing.begin()
    if options.profiled:
        run_for_profiler()
    else:
        list(run_suite(options.phase_ms))


if __name__ == "__main__":
    main()
