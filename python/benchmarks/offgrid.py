"""Times flashgen beside cuDNN on seeded random problems with real models' heads."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import math
import random
from collections.abc import Iterator

import timing
import torch
from bench import PEERS, backward_of, forward_of
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import flashgen

MOST_FLOPS = 6e12  # of a forward pass; larger problems are drawn again


@dataclasses.dataclass(frozen=True)
class Model:
    name: str
    heads: int
    key_heads: int
    d: int
    dv: int
    causal: bool = True


MODELS = [
    Model("GPT-2", 12, 12, 64, 64),
    Model("Llama 3.1 8B", 32, 8, 128, 128),
    Model("Llama 4 Scout", 40, 8, 128, 128),
    Model("Qwen2.5 7B", 28, 4, 128, 128),
    Model("Falcon 7B", 71, 1, 64, 64),
    Model("Gemma 2 9B", 16, 8, 256, 256),
    Model("gpt-oss", 64, 8, 64, 64),
    Model("DeepSeek-V3", 128, 128, 192, 128),
    Model("Wan 2.1 14B", 40, 40, 128, 128, causal=False),
    Model("SigLIP So400m", 16, 16, 72, 72, causal=False),
]


def problems(count: int, seed: int) -> Iterator[tuple[Model, int, int]]:
    """Each model in turn, with a batch and a length that are uniform in their logarithms."""
    draw = random.Random(seed)
    for i in range(count):
        model = MODELS[i % len(MODELS)]
        while True:
            batch = int(math.exp(draw.uniform(0, math.log(65))))
            n = int(math.exp(draw.uniform(math.log(200), math.log(32768))))
            flops = batch * model.heads * n**2 * (model.d + model.dv) * (1 if model.causal else 2)
            if n % 16 and flops <= MOST_FLOPS:
                break
        yield model, batch, n


def cudnn(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    with sdpa_kernel(PEERS["cudnn"]):
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        o = scaled_dot_product_attention(*heads_first, is_causal=causal, enable_gqa=True)
    return o.transpose(1, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--phase-ms", type=float, default=120)
    options = parser.parse_args()
    timing.begin()
    passes = {"forward": forward_of, "backward": backward_of}
    ratios: dict[str, list[float]] = {name: [] for name in passes}
    for m, batch, n in problems(options.count, options.seed):
        shapes = (m.heads, m.d), (m.key_heads, m.d), (m.key_heads, m.dv), (m.heads, m.dv)
        x = [torch.randn(batch, n, *s, device="cuda", dtype=torch.bfloat16) for s in shapes]
        print(f"{m.name:14} b={batch:<2} n={n:<5}", end="")
        for name, run_of in passes.items():
            runs = {
                "flashgen": run_of(functools.partial(flashgen.attention, causal=m.causal), x),
                "cudnn": run_of(functools.partial(cudnn, causal=m.causal), x),
            }
            t = timing.microseconds(runs, phase_ms=options.phase_ms)
            ratios[name].append(t["cudnn"] / t["flashgen"])
            print(f"  {name} {t['flashgen']:8.1f} us, {ratios[name][-1]:.2f}x cuDNN", end="")
        print(flush=True)
    for name, values in ratios.items():
        print(f"speed of {name} / cudnn: {timing.summarise(values)}")


if __name__ == "__main__":
    main()
