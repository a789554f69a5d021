"""Times attention from a paged KV cache beside cuDNN and FlashAttention-2 on a contiguous one.

Heads are 32/8 and d is 128. Calls rotate over 1 GiB of caches, so that L2 serves nothing.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import precompile
import timing
import torch
from bench import PEERS
from results import Row
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import flashgen
from flashgen import _native

HEADS, KEY_HEADS, D = 32, 8, 128
ROTATED_BYTES = 1 << 30
CELLS = [(1, 4096, 1), (1, 32768, 1), (8, 8192, 1), (64, 4096, 1), (256, 1024, 1), (16, 8192, 4)]
PREFILLS = [(16, 1024), (4, 4096)]


@dataclasses.dataclass(frozen=True)
class Rotation:
    """The same call on several caches."""

    calls: Sequence[timing.Run]
    bytes_per_call: int

    def __call__(self) -> None:
        for call in self.calls:
            call()


def normal(*shape: int) -> Tensor:
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


def rotate(
    attend: Callable[[Tensor, Tensor], object], pages: int, rows: int, fp8: bool = False
) -> Rotation:
    size = 2 * pages * rows * KEY_HEADS * D * (1 if fp8 else 2)
    caches = normal(-(-ROTATED_BYTES // size), 2, pages, rows, KEY_HEADS, D)
    if fp8:
        caches = caches.to(torch.float8_e4m3fn)
    return Rotation([functools.partial(attend, k, v) for k, v in caches], size)


def paged(
    lengths: list[int], queries: int = 1, page: int = 16, fp8: bool = False, **options: Any
) -> Rotation:
    """flashgen, on shuffled pages."""
    used = torch.tensor(lengths, device="cuda", dtype=torch.int32)
    held = torch.arange(0, max(lengths), page, device="cuda") < used[:, None]
    pages = int(held.sum())
    table = torch.zeros_like(held, dtype=torch.int32)
    table[held] = torch.randperm(pages, device="cuda", dtype=torch.int32)
    if fp8:
        options["k_scale"] = options["v_scale"] = torch.ones(1, 1, device="cuda")
    q = normal(len(lengths), queries, HEADS, D)
    attend = functools.partial(
        flashgen.attention_with_cache, q, seqused_k=used, block_table=table, causal=True, **options
    )
    return rotate(attend, pages, page, fp8)


def peer(name: str, batch: int, keys: int, queries: int) -> Rotation:
    q = normal(batch, queries, HEADS, D)

    def attend(k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(PEERS[name]):
            heads_first = (x.transpose(1, 2) for x in (q, k, v))
            return scaled_dot_product_attention(*heads_first, enable_gqa=True)

    return rotate(attend, batch, keys)


def copy() -> Rotation:
    """By a kernel: in a graph, a plain copy may go to a copy engine, which is slower."""
    source, target = normal(2, ROTATED_BYTES // 2)
    return Rotation([functools.partial(torch.neg, source, out=target)], 2 * ROTATED_BYTES)


def measure(kind: str, case: dict[str, Any], runs: dict[str, Rotation], phase_ms: float) -> Row:
    """Prints and returns the figures for one call of each."""
    whole = timing.microseconds(runs, phase_ms)
    times = {who: time / len(runs[who].calls) for who, time in whole.items()}
    row = Row(kind, case, times, moved_bytes={w: run.bytes_per_call for w, run in runs.items()})
    title = " ".join(f"{key}={value}" for key, value in case.items())
    rates = (f"{who} {t:.1f} ({row.terabytes_per_second(who):.2f}) " for who, t in times.items())
    print(f"{title:30}", *rates, flush=True)
    return row


def decode_suite(phase_ms: float) -> Iterator[Row]:
    print("\ndecode, in microseconds (TB/s)")
    ratios: dict[str, list[float]] = {}

    def note(what: str, ratio: float) -> None:
        ratios.setdefault(what, []).append(ratio)

    for batch, keys, queries in CELLS:
        ours = functools.partial(paged, [keys] * batch, queries)
        runs = {"flashgen": ours(), "pages of 1": ours(page=1), "sm80": ours(family="sm80")}
        runs["fa2"] = peer("fa2", batch, keys, queries)
        runs |= {"copy": copy()} if queries > 1 else {"cudnn": peer("cudnn", batch, keys, queries)}
        if batch >= 8:
            runs["e4m3"] = ours(fp8=True)
        row = measure("decode", {"batch": batch, "keys": keys, "queries": queries}, runs, phase_ms)
        yield row
        t = row.microseconds
        if queries == 1:
            note("flashgen / cudnn", t["cudnn"] / t["flashgen"])
        else:
            share = runs["flashgen"].bytes_per_call / runs["copy"].bytes_per_call
            note("drafts / copy", share * t["copy"] / t["flashgen"])
        note("pages of 1 / of 16", t["flashgen"] / t["pages of 1"])
        note("sm80 / fa2", t["fa2"] / t["sm80"])
        if batch >= 8:
            note("e4m3 / bf16", t["flashgen"] / t["e4m3"])
    for what, values in ratios.items():
        print(f"  speed of {what}: {timing.summarise(values)}")


def shapes_suite(phase_ms: float) -> Iterator[Row]:
    print("\ntrees and ragged batches, in microseconds (TB/s)")
    tree = torch.eye(16, dtype=torch.int32)
    for node in range(1, 16):
        tree[node] |= tree[(node - 1) // 2]
    words = (tree << torch.arange(16)).sum(1).to(torch.int32).view(1, 16, 1).cuda()
    drafts = functools.partial(paged, [8192] * 16, 16)
    trees = {"chain": drafts(), "tree": drafts(tree=words)}
    yield measure("tree", {"batch": 16, "keys": 8192, "queries": 16}, trees, phase_ms)
    ragged = {"64k and 512": paged([65536] + [512] * 63), "1520": paged([1520] * 64)}
    yield measure("ragged", {"batch": 64}, ragged, phase_ms)


def prefill_suite(phase_ms: float) -> Iterator[Row]:
    print("\ncausal prefill, in microseconds (TB/s)")
    for batch, n in PREFILLS:
        q = normal(batch, n, HEADS, D)
        dense = rotate(functools.partial(flashgen.attention, q, causal=True), batch, n)
        runs = {f"pages of {page}": paged([n] * batch, n, page) for page in (16, 256, 1)}
        yield measure("prefill", {"batch": batch, "n": n}, {"dense": dense, **runs}, phase_ms)


SUITES = {"decode": decode_suite, "shapes": shapes_suite, "prefill": prefill_suite}


def kernels() -> list[precompile.Kernel]:
    dense = functools.partial(precompile.kernel, heads=HEADS, d=D, heads_kv=KEY_HEADS, causal=True)
    decode = functools.partial(dense, pass_=_native.DECODE, kv_cache=True)
    kinds: list[dict[str, Any]] = [{}, {"family": b"sm80"}, {"kv_dtype": _native.E4M3}]
    return [
        *(decode(batch=b, n=q, len_k=keys, **kind) for b, keys, q in CELLS for kind in kinds),
        *(decode(batch=16, n=16, len_k=8192, features=tree) for tree in (0, _native.TREE)),
        *(decode(batch=64, n=1, len_k=keys) for keys in (65536, 1520)),
        *(dense(batch=b, n=n, kv_cache=cached) for b, n in PREFILLS for cached in (False, True)),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", nargs="+", choices=SUITES, default=list(SUITES))
    timing.add_phase_flag(parser)
    options = parser.parse_args()
    timing.begin()
    precompile.warm(kernels())
    for name in options.suite:
        list(SUITES[name](options.phase_ms))


if __name__ == "__main__":
    main()
