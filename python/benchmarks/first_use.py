"""Times a first call, in a new process with an empty cache, once CUDA has started.

Run it on an installed wheel, whose bundled pack serves the common calls.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import flashgen

BATCH, LENGTH, HEADS, PAGE = 4, 2048, 16, 16
Case = Callable[[], Callable[[], Tensor]]  # makes the tensors, and returns the call


def dense(d: int, dtype: torch.dtype, **options: Any) -> Callable[[], Tensor]:
    q, k, v = torch.randn(3, BATCH, LENGTH, HEADS, d, dtype=dtype)
    return functools.partial(flashgen.attention, q, k, v, **options)


def mixed_step(d: int, **options: Any) -> Callable[[], Tensor]:
    """Three decodes and a chunk of prefill."""
    ints = functools.partial(torch.tensor, dtype=torch.int32)
    k, v = torch.randn(2, BATCH * LENGTH // PAGE, PAGE, HEADS // 4, d, dtype=torch.bfloat16)
    return functools.partial(
        flashgen.attention_with_cache,
        torch.randn(515, HEADS, d, dtype=torch.bfloat16),
        k,
        v,
        causal=True,
        cu_seqlens_q=ints([0, 1, 2, 3, 515]),
        seqused_k=ints([LENGTH] * BATCH),
        block_table=torch.arange(len(k), dtype=torch.int32).view(BATCH, -1),
        **options,
    )


CASES: dict[str, Case] = {
    **{
        f"{dtype} d={d} causal={causal}": functools.partial(dense, d, dtype, causal=causal)
        for dtype, d, causal in itertools.product(
            (torch.bfloat16, torch.float16), (64, 128), (False, True)
        )
    },
    "d=96": functools.partial(dense, 96, torch.bfloat16),
    "d=256 causal": functools.partial(dense, 256, torch.bfloat16, causal=True),
    "d=128 softcap": functools.partial(dense, 128, torch.bfloat16, causal=True, softcap=30.0),
    "mixed step d=128": functools.partial(mixed_step, 128),
    "mixed step d=128 window": functools.partial(mixed_step, 128, window=(1023, 0)),
    "mixed step d=256": functools.partial(mixed_step, 256),
}


def seconds(name: str) -> float:
    with torch.device("cuda"):
        call = CASES[name]()
    torch.cuda.synchronize()
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--child", choices=CASES, help=argparse.SUPPRESS)
    if name := parser.parse_args().child:
        return print(f"{name:36}{seconds(name):7.3f} s")
    for name in CASES:
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"FLASHGEN_CACHE_DIR": cache}
            subprocess.run([sys.executable, __file__, "--child", name], env=environment, check=True)


if __name__ == "__main__":
    main()
