"""Measures the suites of docs/performance.md into a JSON file, for render.py.

The file is written after each row, and keeps the suites that are not measured anew. A suite that
fails does not stop the others.
"""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import dataclasses
import functools
import os
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

import accuracy
import bench
import block_sparse
import cache_types
import engine
import grouped
import headline
import host_time
import odd
import offgrid
import precompile
import results
import scores
import serving
import timing
import torch
import training
import variants
from results import Row

from flashgen import _native

# For the suites in which the power limit matters less, or the differences are large.
SHORT_PHASE_MS = 30.0
NVRTC_PART = 1


@dataclasses.dataclass(frozen=True)
class Recipe:
    phase_ms: float
    kernels: Callable[[], list[precompile.Kernel]]
    run: Callable[[float], Iterator[Row]]


def recipes(peers: list[str], baselines: dict[str, bench.Baseline]) -> dict[str, Recipe]:
    """The suites that matter most come first."""

    def of_bench(phase_ms: float, *names: str) -> Recipe:
        return Recipe(
            phase_ms,
            lambda: [kernel for name in names for kernel in bench.kernels(name)],
            lambda ms: (row for n in names for row in bench.run_suite(n, ms, peers, baselines)),
        )

    def in_turn(*suites: Callable[[float], Iterator[Row]]) -> Callable[[float], Iterator[Row]]:
        return lambda ms: (row for suite in suites for row in suite(ms))

    def steps(ms: float) -> Iterator[Row]:
        return (row for suite in engine.SUITES.values() for row in suite(engine.Method(ms)))

    requests = in_turn(serving.shapes_suite, serving.prefill_suite)
    masks = in_turn(variants.lua_suite, variants.window_suite, variants.documents_suite)
    return {
        "forward": of_bench(timing.PHASE_MS, "forward"),
        "backward": of_bench(timing.PHASE_MS, "backward"),
        "grouped": Recipe(timing.PHASE_MS, grouped.kernels, grouped.run_suite),
        "offgrid": Recipe(timing.PHASE_MS, offgrid.kernels, offgrid.run_suite),
        "decode": Recipe(SHORT_PHASE_MS, serving.kernels, serving.decode_suite),
        "requests": Recipe(timing.PHASE_MS, serving.kernels, requests),
        "engine": Recipe(timing.PHASE_MS, engine.kernels, steps),
        "odd": Recipe(timing.PHASE_MS, odd.kernels, odd.run_suite),
        "scores": Recipe(timing.PHASE_MS, scores.kernels, in_turn(*scores.SUITES.values())),
        "blocks": Recipe(timing.PHASE_MS, block_sparse.kernels, block_sparse.run_suite),
        "types": Recipe(SHORT_PHASE_MS, cache_types.kernels, cache_types.suite),
        "accuracy": Recipe(0, accuracy.kernels, lambda _: accuracy.run_suite()),
        "host": Recipe(0, host_time.kernels, lambda _: host_time.run_suite()),
        "flex": Recipe(SHORT_PHASE_MS, variants.kernels, variants.flex_suite),
        "masks": Recipe(timing.PHASE_MS, variants.kernels, masks),
        "sm80": of_bench(SHORT_PHASE_MS, "sm80-forward", "sm80-backward"),
        "layouts": of_bench(SHORT_PHASE_MS, "dims", "layouts"),
        "unfused": Recipe(timing.PHASE_MS, headline.kernels, headline.run_suite),
        "training": Recipe(0, training.kernels, lambda _: training.run_suite()),
    }


def driver_version() -> str:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    with contextlib.suppress(OSError, subprocess.SubprocessError, IndexError):
        return subprocess.check_output(command, text=True, timeout=20).split()[0]
    return "unknown"


def versions() -> dict[str, str]:
    library, nvrtc = _native.library(), ctypes.create_string_buffer(4096)
    _native.check(library.fg_describe(NVRTC_PART, 0, nvrtc, ctypes.c_uint64(len(nvrtc))))
    library.fg_version.restype = ctypes.c_char_p
    cudnn = torch.backends.cudnn.version()
    return {
        "flashgen": library.fg_version().decode(),
        "driver": driver_version(),
        "NVRTC": nvrtc.value.split()[1].decode(),
        "PyTorch": str(torch.__version__).partition("+")[0],
        "cuDNN": f"{cudnn // 10000}.{cudnn // 100 % 100}.{cudnn % 100}",
    }


def read_options() -> argparse.Namespace:
    names = list(recipes([], {}))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--suite", nargs="+", choices=names, default=names)
    bench.add_flags(parser)
    parser.set_defaults(peers=["cudnn"], phase_ms=None)
    parser.add_argument("--failed", action="append", default=[], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if "cudnn" not in options.peers:
        parser.error("--peers lacks cudnn, with which the page compares")
    options.suite = list(dict.fromkeys(options.suite))
    return options


def go_on_without(name: str, options: argparse.Namespace) -> None:
    """Runs the later suites in a new process, since a fault leaves CUDA unusable in this one."""
    later = options.suite[options.suite.index(name) + 1 :]
    if later:
        sys.stdout.flush()
        os.execv(sys.executable, [sys.executable, *sys.argv, f"--failed={name}", "--suite", *later])


def main() -> None:
    options, start = read_options(), time.perf_counter()
    suites = results.load(options.file) if options.file.exists() else {}
    results.save(suites, options.file)
    baselines = dict(options.baseline)
    book = recipes(options.peers, baselines)
    timing.begin()
    new_suite = functools.partial(results.Suite, torch.cuda.get_device_name(), versions())
    with variants.compiling_flex() if "flex" in options.suite else contextlib.nullcontext():
        precompile.warm([kernel for name in options.suite for kernel in book[name].kernels()])

    for name in options.suite:
        print(f"\n== {name}, from second {time.perf_counter() - start:.0f}", flush=True)
        phase_ms = book[name].phase_ms and (options.phase_ms or book[name].phase_ms)
        suite = suites[name] = new_suite(phase_ms, list(baselines) if name == "forward" else [])
        try:
            for row in book[name].run(phase_ms):
                suite.rows.append(row)
                results.save(suites, options.file)
        except Exception:
            traceback.print_exc()
            go_on_without(name, options)
            options.failed.append(name)
        else:
            suite.finished = True
            results.save(suites, options.file)

    print(f"\nwrote {options.file} by second {time.perf_counter() - start:.0f}")
    if options.failed:
        raise SystemExit(f"these suites failed: {', '.join(options.failed)}")


if __name__ == "__main__":
    main()
