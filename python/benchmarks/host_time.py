"""The host's time: for a first compile, and for an eager call beside PyTorch's own attention.

The call's problem is so small that the GPU keeps up, and the clock stops before waiting for it.
"""

from __future__ import annotations

import json
import os
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping

import precompile
import timing
import torch
from results import Row
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import flashgen
from flashgen import _locations, _native
from flashgen.flash_attn import flash_attn_func

CALLS, ROUNDS = 50, 41
SHAPE = 1, 128, 8, 64
ON_FLASH = "PyTorch held to FlashAttention-2"


def one_round(run: timing.Run) -> float:
    run()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        run()
    return (time.perf_counter() - start) / CALLS * 1e6


def microseconds(candidates: Mapping[str, timing.Run]) -> dict[str, float]:
    order = random.Random(0)
    times: dict[str, list[float]] = {name: [] for name in candidates}
    for _ in range(ROUNDS):
        for name in order.sample(list(candidates), len(candidates)):
            if name == ON_FLASH:
                with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
                    times[name].append(one_round(candidates[name]))
            else:
                times[name].append(one_round(candidates[name]))
    return {name: statistics.median(t) for name, t in times.items()}


def candidates(gradients: bool, backward: bool) -> dict[str, timing.Run]:
    def bind(attend: Callable[..., Tensor], heads_first: bool, **keywords: bool) -> timing.Run:
        tensors = [torch.randn(SHAPE, device="cuda", dtype=torch.bfloat16) for _ in range(4)]
        q, k, v, d_o = (x.transpose(1, 2) if heads_first else x for x in tensors)
        inputs = [x.requires_grad_(gradients) for x in (q, k, v)]
        if backward:
            return lambda: torch.autograd.grad(attend(q, k, v, **keywords), inputs, d_o)
        return lambda: attend(q, k, v, **keywords)

    return {
        "PyTorch": bind(scaled_dot_product_attention, True, is_causal=True),
        ON_FLASH: bind(scaled_dot_product_attention, True, is_causal=True),
        "flashgen.attention": bind(flashgen.attention, False, causal=True),
        "flashgen.scaled_dot_product_attention": bind(
            flashgen.scaled_dot_product_attention, True, is_causal=True
        ),
        "flash_attn_func": bind(flash_attn_func, False, causal=True),
    }


def kernels() -> list[precompile.Kernel]:
    batch, n, heads, d = SHAPE
    return [
        precompile.kernel(batch, heads, n, d, pass_=which, causal=causal)
        for which in (_native.FORWARD, _native.BACKWARD)
        for causal in (_native.BOTTOM_RIGHT, _native.TOP_LEFT)
    ]


def start_up() -> dict[str, float]:
    """The microseconds of a compile into an empty cache, and of a hit in a new process."""
    command = [str(_locations.program()), "compile", "--d", "128", "--causal", "--json"]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"FLASHGEN_CACHE_DIR": cache}
        return {
            state: json.loads(subprocess.check_output(command, env=environment))["seconds"] * 1e6
            for state in ("cold", "warm")
        }


def run_suite() -> Iterator[Row]:
    times = start_up()
    print(f"Compile: {times['cold'] / 1e6:.2f} s cold, {times['warm'] / 1e6:.3f} s from the cache")
    yield Row("compile", {}, times)
    for title, gradients, backward in (
        ("Forward", False, False),
        ("Forward under autograd", True, False),
        ("Forward and backward", True, True),
    ):
        print(title)
        times = microseconds(candidates(gradients, backward))
        for name, us in times.items():
            print(f"  {name:42}{us:7.1f} us {us / times['PyTorch']:5.2f}x", flush=True)
        yield Row("call", {"title": title}, times)


def main() -> None:
    timing.begin()
    list(run_suite())


if __name__ == "__main__":
    main()
