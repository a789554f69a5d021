"""Times FP8 products beside flashgen's bf16 and cuBLAS's e4m3 rate, and measures their error."""

from __future__ import annotations

import argparse
import functools
import itertools

import precompile
import timing
import torch
from torch import Tensor

import flashgen
from flashgen import _native

E4M3 = torch.float8_e4m3fn
TOKENS, WIDTH, PRODUCT = 16384, 2048, 8192
VIDEO = 1, 32760, 40, 128  # batch, length, heads, d
CELLS = [
    ((TOKENS // n, n, WIDTH // d, d), causal)
    for d, causal, n in itertools.product((64, 128, 256), (False, True), (4096, 16384))
]


def kernels() -> list[precompile.Kernel]:
    kinds: list[dict[str, int]] = [{}, {"q_dtype": _native.E4M3}, {"quantize": 1}]
    return [
        precompile.kernel(batch, heads, n, d, causal=causal, **kind)
        for (batch, n, heads, d), causal in CELLS
        for kind in kinds
    ]


def normal(*shape: int) -> list[Tensor]:
    return [torch.randn(*shape, device="cuda", dtype=torch.bfloat16) for _ in range(3)]


def cublas_rate(phase_ms: float, rounds: int) -> float:
    a, b, _ = (x.to(E4M3) for x in normal(PRODUCT, PRODUCT))
    one = torch.ones((), device="cuda")
    run = functools.partial(torch._scaled_mm, a, b.t(), one, one, out_dtype=torch.bfloat16)
    return 2e-6 * PRODUCT**3 / timing.microseconds({"cuBLAS": run}, phase_ms, rounds)["cuBLAS"]


def compare(
    shape: tuple[int, int, int, int], causal: bool, names: list[str], phase_ms: float, rounds: int
) -> float:
    """Prints TFLOP/s, and returns how many times faster the first of `names` is than bf16."""
    batch, n, heads, d = shape
    wide = normal(*shape)
    narrow = [x.to(E4M3) for x in wide]
    attend = functools.partial(flashgen.attention, causal=causal)
    runs = {
        "bf16": functools.partial(attend, *wide),
        "e4m3": functools.partial(attend, *narrow),
        "with LSE": functools.partial(attend, *narrow, return_lse=True),
        "quantised": functools.partial(attend, *wide, quantize=True),
    }
    times = timing.microseconds({name: runs[name] for name in ("bf16", *names)}, phase_ms, rounds)
    work = (2e-6 if causal else 4e-6) * batch * heads * n * n * d
    rates = (f"{name} {work / t:.0f} ({times['bf16'] / t:.2f}x)" for name, t in times.items())
    print(f"d={d} n={n} heads={heads} causal={causal}:", ", ".join(rates))
    return times["bf16"] / times[names[0]]


def speed(phase_ms: float, rounds: int, brief: bool) -> None:
    names = ["e4m3"] if brief else ["e4m3", "with LSE", "quantised"]
    ratios = [compare(shape, causal, names, phase_ms, rounds) for shape, causal in CELLS]
    print("e4m3 over bf16:", timing.summarise(ratios))
    compare(VIDEO, False, ["quantised"], phase_ms, rounds)
    print(f"cuBLAS in e4m3, {PRODUCT}^3: {cublas_rate(phase_ms, rounds):.0f} TFLOP/s")


def error(got: Tensor, *tensors: Tensor) -> float:
    """Relative to float64, in the L2 norm."""
    q, k, v = (x.double().transpose(1, 2) for x in tensors)
    exact = (q @ k.mT * q.shape[-1] ** -0.5).softmax(-1) @ v
    return float((got.transpose(1, 2) - exact).norm() / exact.norm())


def accuracy() -> None:
    for mean, keys in itertools.product((0, 1), (1024, 131072)):
        q, (k, v, _) = normal(1, 128, 32, 128)[0], normal(1, keys, 32, 128)
        q, k, v = q.to(E4M3), k.to(E4M3), (v + mean).to(E4M3)
        print(f"V of mean {mean}, {keys} keys: {error(flashgen.attention(q, k, v), q, k, v):.2e}")
    for d, n in itertools.product((64, 128, 256), (1024, 4096, 16384)):
        shape = 1, n, 32768 // n, d
        wide = [
            x + 10 * y * (torch.rand(shape, device="cuda") < 1e-3)
            for x, y in zip(normal(*shape), normal(*shape), strict=True)
        ]
        scales = [x.abs().max().float() / 448 for x in wide]
        q, k, v = ((x.float() / s).to(E4M3) for x, s in zip(wide, scales, strict=True))
        o = flashgen.attention(q, k, v, q_scale=scales[0], k_scale=scales[1], v_scale=scales[2])
        simple, ours = error(o, *wide), error(flashgen.attention(*wide, quantize=True), *wide)
        print(f"outliers, n={n} d={d}: one scale {simple:.2e}, quantised {ours:.2e}", end=" ")
        print(f"({ours / simple:.2f} of that)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    timing.add_phase_flag(parser)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--brief", action="store_true", help="time e4m3 tensors only, without LSE")
    args = parser.parse_args()
    timing.begin()
    precompile.warm(kernels())
    speed(args.phase_ms, args.rounds, args.brief)
    accuracy()


if __name__ == "__main__":
    main()
