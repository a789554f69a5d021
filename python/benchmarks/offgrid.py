"""Times flashgen beside cuDNN on seeded random problems with real models' heads."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import random
from collections.abc import Iterator

import precompile
import timing
import torch
from bench import PASSES, peer
from results import Row

import flashgen
from flashgen import _native

COUNT, SEED = 30, 0
SHORTEST, LONGEST, MOST_BATCH = 200, 32767, 64

# For the forward pass and the Q of a batch. A single sequence may go beyond them.
MOST_FLOPS, MOST_ELEMENTS = 2.5e13, 2**29


@dataclasses.dataclass(frozen=True)
class Model:
    name: str
    heads: int
    key_heads: int
    d: int
    dv: int
    causal: bool = True

    def flops(self, batch: int, n: int, backward: bool = False) -> float:
        per_score = 6 * self.d + 4 * self.dv if backward else 2 * (self.d + self.dv)
        return batch * self.heads * n**2 * per_score / (2 if self.causal else 1)

    def largest_batch(self, n: int) -> int:
        most = min(MOST_FLOPS / self.flops(1, n), MOST_ELEMENTS / (n * self.heads * self.d))
        return max(1, int(most))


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


def spread(low: int, high: int, count: int, draw: random.Random) -> list[int]:
    """Both ends, and between them one number from each of equal steps in the logarithm."""
    steps = count - 2
    places = [0, *((i + draw.random()) / steps for i in range(steps)), 1]
    return [round(low * (high / low) ** place) for place in places[:count]]


def problems(count: int = COUNT, seed: int = SEED) -> list[tuple[Model, int, int]]:
    """Models, batches and lengths, shortest first. Every ten in a row have every model.

    The batches are dealt out largest first, each to any problem that has room for it.
    """
    draw = random.Random(seed)
    lengths = [n + (n % 16 == 0) for n in spread(SHORTEST, LONGEST, count, draw)]
    models = [m for _ in range(0, count, len(MODELS)) for m in draw.sample(MODELS, len(MODELS))]
    room = {i: models[i].largest_batch(n) for i, n in enumerate(lengths)}
    batches = {}
    for wanted in reversed(spread(1, MOST_BATCH, count, draw)):
        batch = min(wanted, max(room.values()))
        chosen = draw.choice([i for i, most in room.items() if most >= batch])
        batches[chosen] = batch
        del room[chosen]
    return [(models[i], batches[i], n) for i, n in enumerate(lengths)]


def kernels(count: int = COUNT, seed: int = SEED) -> list[precompile.Kernel]:
    return [
        precompile.kernel(
            b, m.heads, n, m.d, pass_=which, causal=m.causal, heads_kv=m.key_heads, head_dim_v=m.dv
        )
        for m, b, n in problems(count, seed)
        for which in (_native.FORWARD, _native.BACKWARD)
    ]


def run_suite(phase_ms: float, count: int = COUNT, seed: int = SEED) -> Iterator[Row]:
    """Prints each row as it yields it."""
    print("\nreal models' shapes")
    ratios: dict[str, list[float]] = {name: [] for name in PASSES}
    for m, batch, n in problems(count, seed):
        shapes = (m.heads, m.d), (m.key_heads, m.d), (m.key_heads, m.dv), (m.heads, m.dv)
        x = [torch.randn(batch, n, *s, device="cuda", dtype=torch.bfloat16) for s in shapes]
        print(f"{m.name:14} b={batch:<2} n={n:<5}", end="")
        for name, run_of in PASSES.items():
            runs = {
                "flashgen": run_of(functools.partial(flashgen.attention, causal=m.causal), x),
                "cudnn": run_of(peer("cudnn", m.causal, enable_gqa=True), x),
            }
            t = timing.microseconds(runs, phase_ms)
            ratios[name].append(t["cudnn"] / t["flashgen"])
            print(f"  {name} {t['flashgen']:8.1f} us, {ratios[name][-1]:.2f}x cuDNN", end="")
            case = {"model": m.name, "batch": batch, "n": n}
            yield Row(name, case, t, m.flops(batch, n, name == "backward"))
        print(flush=True)
    for name, values in ratios.items():
        print(f"speed of {name} / cudnn: {timing.summarise(values)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=COUNT)
    parser.add_argument("--seed", type=int, default=SEED)
    timing.add_phase_flag(parser)
    options = parser.parse_args()
    if options.count < 1:
        parser.error(f"--count is {options.count}; it must be at least 1")
    timing.begin()
    precompile.warm(kernels(options.count, options.seed))
    list(run_suite(options.phase_ms, options.count, options.seed))


if __name__ == "__main__":
    main()
