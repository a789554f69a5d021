"""Times causal backward with grouped heads at d=128 beside cuDNN."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

import bench
import precompile
import serving
import timing
from results import Row

import flashgen
from flashgen import _native

D = 128
HEADS = (32, 8), (40, 8), (28, 4), (32, 4)
SIZES = (4, 1500), (2, 4096), (1, 16384)  # batch and length
CELLS = [(*heads, *sizes) for heads, sizes in itertools.product(HEADS, SIZES)]


def kernels() -> list[precompile.Kernel]:
    return [
        precompile.kernel(batch, heads, n, D, heads_kv=heads_kv, causal=True, pass_=which)
        for heads, heads_kv, batch, n in CELLS
        for which in (_native.FORWARD, _native.BACKWARD)
    ]


def run_suite(phase_ms: float) -> Iterator[Row]:
    """Prints each row as it yields it."""
    attentions: dict[str, bench.Attention] = {
        "flashgen": functools.partial(flashgen.attention, causal=True),
        "cudnn": bench.peer("cudnn", True, enable_gqa=True),
    }
    speeds = []
    for heads, heads_kv, batch, n in CELLS:
        x = [serving.normal(batch, n, h, D) for h in (heads, heads_kv, heads_kv, heads)]
        runs = {who: bench.backward_of(attend, x) for who, attend in attentions.items()}
        case = {"heads": f"{heads}/{heads_kv}", "batch": batch, "n": n}
        row = Row(
            "grouped", case, timing.microseconds(runs, phase_ms), 5 * D * batch * heads * n * n
        )
        speeds.append(row.speed("flashgen", "cudnn"))
        print(f"{case}: {row.tflops('flashgen'):.0f} TFLOP/s, {speeds[-1]:.2f}x cuDNN")
        yield row
    print(f"speed over cuDNN's: {timing.summarise(speeds)}")
