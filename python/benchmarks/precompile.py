"""Compiles a benchmark's kernels on all cores, where its first calls would take them one by one."""

from __future__ import annotations

import ctypes
import time
from collections.abc import Sequence

from flashgen import _native

Kernel = _native.Problem


def kernel(batch: int, heads: int, n: int, d: int, **fields: object) -> Kernel:
    """In bf16 and with one length, head count and head dim, unless fg_problem's `fields` differ."""
    shape = {"batch": batch, "heads": heads, "heads_kv": heads, "len_q": n, "len_k": n}
    return Kernel(**{"dtype": _native.BF16, "head_dim": d, "head_dim_v": d, **shape, **fields})


def warm(kernels: Sequence[Kernel]) -> None:
    """A failure is only printed: the call that needs that kernel meets it again."""
    library, start = _native.library(), time.perf_counter()
    pointers = (ctypes.POINTER(Kernel) * len(kernels))(*map(ctypes.pointer, kernels))
    if library.fg_warm(None, pointers, ctypes.c_int64(len(kernels)), 0):
        print("a kernel was not compiled:", library.fg_last_error().decode(errors="replace"))
    print(f"kernels for {len(kernels)} problems took {time.perf_counter() - start:.0f} s")
