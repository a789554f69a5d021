"""Times the steps of an inference engine: packed causal forward from shuffled pages.

A step's ideal time is 6 us, plus for each request the longer of its FLOPs at flashgen's dense
causal rate and its bytes at the copy rate. Both rates are measured in the same run. Calls rotate
over caches, so that L2 serves nothing.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import itertools
import random
import statistics
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import precompile
import serving
import timing
import torch
from results import Row
from serving import Rotation
from torch import Tensor

import flashgen
from flashgen import _native

POOL_BYTES, MOST_CACHES = 3 << 30, 64
DENSE_BATCH, DENSE_WIDTH, DENSE_LENGTH = 4, 2048, 4096  # of the call that sets the dense rate


class Request(NamedTuple):
    new: int
    keys: int  # with the new ones

    def pairs(self) -> int:
        return self.new * self.keys - self.new * (self.new - 1) // 2


@dataclasses.dataclass(frozen=True)
class Step:
    name: str
    requests: Sequence[Request]
    heads: int = 32
    key_heads: int = 8
    d: int = 128
    page: int = 16
    fp8: bool = False
    shared: int = 0  # the keys with which all requests begin
    packed: bool = True
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    rotated_bytes: int = serving.ROTATED_BYTES

    def but(self, **changes: Any) -> Step:
        return dataclasses.replace(self, **changes)

    def case(self) -> dict[str, Any]:
        heads = f"{self.heads}/{self.key_heads}"
        return {"step": self.name, "heads": heads, "d": self.d, "page": self.page}

    def table_width(self) -> int:
        return -(-max(r.keys for r in self.requests) // self.page)

    def flops(self, r: Request) -> int:
        return 4 * self.d * self.heads * r.pairs()

    def moved_bytes(self, r: Request) -> int:
        return 2 * self.d * (2 * r.new * self.heads + r.keys * self.key_heads * (2 - self.fp8))


@dataclasses.dataclass(frozen=True)
class Method:
    phase_ms: float = timing.PHASE_MS
    rounds: int = 3
    tilings: Sequence[str] = ()  # to time beside the default


def alike(count: int, new: int, keys: int, **fields: Any) -> Step:
    return Step(f"{count} x ({new} of {keys})", [Request(new, keys)] * count, **fields)


def engine_steps() -> list[Step]:
    draw = random.Random(0)
    decodes = [Request(1, draw.randint(200, 6000)) for _ in range(96)]
    even = (1, 32, 32768), (1, 128, 32768), (1, 512, 65536), (8, 48, 8192), (32, 20, 2048)
    steps = [
        *(alike(*sizes) for sizes in (*even, (64, 100, 100))),
        Step("96 decodes", decodes),
        Step("96 decodes + (1024 of 9216)", [*decodes, Request(1024, 9216)]),
    ]
    return [s.but(heads=h, key_heads=k) for h, k in ((32, 8), (8, 1)) for s in steps]


def other_steps() -> list[Step]:
    """Seeded mixes of decodes, drafts and chunks, with other models' heads and other pages."""
    draw = random.Random(1)
    models = [(28, 4, 128), (40, 8, 128), (64, 8, 128), (16, 2, 128), (64, 8, 64), (16, 8, 256)]
    mixes = [(48, 0, 0), (0, 24, 0), (0, 0, 3), (24, 8, 1)]
    pages = [1, 16, 32, 64, 256]
    steps = []
    for i, (heads, key_heads, d) in enumerate(models * 2):
        counts = decodes, drafts, chunks = mixes[i % len(mixes)]
        sizes = zip(counts, ((1, 1), (2, 8), (16, 700)), strict=True)
        news = [draw.randint(*bounds) for count, bounds in sizes for _ in range(count)]
        requests = [Request(new, new + int(2 ** draw.uniform(7, 14))) for new in news]
        name = f"{decodes} decodes, {drafts} drafts, {chunks} chunks"
        steps.append(Step(name, requests, heads, key_heads, d, pages[i % len(pages)]))
    return steps


def prefill_steps() -> dict[str, Step]:
    step = alike(2, 4096, 4096, rotated_bytes=256 << 20)
    return {"pages of 16": step, "pages of 1": step.but(page=1), "e4m3": step.but(fp8=True)}


def prefix_steps() -> dict[str, Step]:
    step, on = alike(64, 1, 8500), {"shared_prefix": True}
    return {
        "none shared": step,
        "none shared, switch on": step.but(options=on),
        "8000 shared, switch off": step.but(shared=8000),
        "8000 shared": step.but(shared=8000, options=on),
        "8000 shared, dense queries": step.but(shared=8000, options=on, packed=False),
    }


def invariant_steps() -> list[Step]:
    decodes = [alike(*sizes, packed=False) for sizes in ((1, 1, 32768), (64, 1, 4096))]
    return [*decodes, engine_steps()[7], alike(1, 128, 32768), prefill_steps()["pages of 16"]]


def invariant(step: Step) -> Step:
    return step.but(options={"batch_invariant": True})


@functools.cache
def pool(fp8: bool) -> Tensor:
    """Noise that all caches are cut from."""
    if fp8:
        return pool(False).to(torch.float8_e4m3fn)
    return serving.normal(POOL_BYTES // 2)


def caches(step: Step, pages: int, rows: int) -> Tensor:
    """[caches, K and V, pages, rows, heads, d]"""
    noise, shape = pool(step.fp8), torch.Size((2, pages, rows, step.key_heads, step.d))
    wanted = -(-step.rotated_bytes // (shape.numel() * noise.element_size()))
    count = min(wanted, MOST_CACHES, noise.numel() // shape.numel())
    return noise[: count * shape.numel()].view(count, *shape)


def paged(step: Step, scheduled: bool = False, tiling: str | None = None) -> Rotation:
    device, common = pool(False).device, step.shared // step.page
    ints = functools.partial(torch.tensor, device=device, dtype=torch.int32)
    used = ints([r.keys for r in step.requests])
    own = torch.arange(step.table_width(), device=device) * step.page < used[:, None]
    own[1:, :common] = False
    pages = int(own.sum())
    table = torch.zeros_like(own, dtype=torch.int32)
    table[own] = torch.randperm(pages, device=device, dtype=torch.int32)
    table[1:, :common] = table[0, :common]

    offsets = [0, *itertools.accumulate(r.new for r in step.requests)]
    q = serving.normal(offsets[-1], step.heads, step.d)
    keywords = {"seqused_k": used, "block_table": table, "causal": True, "tiling": tiling}
    keywords |= step.options
    if step.packed:
        keywords["cu_seqlens_q"] = ints(offsets)
    else:
        q = q.unflatten(0, (len(step.requests), -1))
    stores = caches(step, pages, step.page)
    if scheduled:
        keywords["schedule"] = flashgen.schedule(q, *stores[0], **keywords)
    if step.fp8:
        keywords["k_scale"] = keywords["v_scale"] = torch.ones(1, 1, device=device)
    attend = functools.partial(flashgen.attention_with_cache, q, **keywords)
    if not attend(*stores[0]).isfinite().all():
        raise RuntimeError(f"{step.case()} gives results that are not finite")
    calls = [functools.partial(attend, k, v) for k, v in stores]
    return Rotation(calls, sum(map(step.moved_bytes, step.requests)))


def dense(step: Step) -> Rotation:
    batch, n = len(step.requests), step.requests[0].keys
    attend = functools.partial(flashgen.attention, serving.normal(batch, n, step.heads, step.d))
    calls = [functools.partial(attend, k, v, causal=True) for k, v in caches(step, batch, n)]
    return Rotation(calls, sum(map(step.moved_bytes, step.requests)))


def with_tilings(name: str, step: Step, method: Method) -> dict[str, Rotation]:
    """A tiling that does not fit the step is reported and left out."""
    runs = {name: paged(step)}
    for tiling in method.tilings:
        try:
            runs[f"{name} [{tiling}]"] = paged(step, tiling=tiling)
        except flashgen.ArgumentError as error:
            print(" ", error)
    return runs


def time_each(runs: dict[str, Rotation], method: Method) -> dict[str, float]:
    whole = timing.microseconds(runs, method.phase_ms, method.rounds)
    return {who: time / len(runs[who].calls) for who, time in whole.items()}


def report(kind: str, step: Step, times: dict[str, float], base: str) -> Row:
    """Prints each time, and its ratio to that of `base`."""
    title = f"{step.name}, {step.heads}/{step.key_heads}, d={step.d}, pages of {step.page}:"
    cells = (f"{who} {time:.1f} ({time / times[base]:.2f}) " for who, time in times.items())
    print(f"{title:62}", *cells, flush=True)
    return Row(kind, step.case(), times, flops=sum(map(step.flops, step.requests)))


def dense_step(d: int) -> Step:
    heads = DENSE_WIDTH // d
    sizes = DENSE_BATCH, DENSE_LENGTH, DENSE_LENGTH
    return alike(*sizes, heads=heads, key_heads=heads, d=d, rotated_bytes=1)


def against_ideal(kind: str, steps: Sequence[Step], method: Method) -> Iterator[Row]:
    print(f"\n{kind} steps, in microseconds (over the ideal time)")
    squares = {d: dense_step(d) for d in sorted({step.d for step in steps})}
    runs = {"copy": serving.copy()} | {f"d={d}": dense(step) for d, step in squares.items()}
    times = time_each(runs, method)
    copy_rate = runs["copy"].bytes_per_call / times["copy"]
    rates = {d: sum(map(s.flops, s.requests)) / times[f"d={d}"] for d, s in squares.items()}
    flop_rates = (f"d={d} {rate / 1e6:.0f} TFLOP/s" for d, rate in rates.items())
    print(f"copy {copy_rate / 1e6:.2f} TB/s; dense causal", *flop_rates)

    ratios: dict[str, list[float]] = {}
    for step in steps:
        ideal = timing.LAUNCH_MICROSECONDS + sum(
            max(step.flops(r) / rates[step.d], step.moved_bytes(r) / copy_rate)
            for r in step.requests
        )
        runs = with_tilings("flashgen", step, method) | {"scheduled": paged(step, scheduled=True)}
        times = time_each(runs, method)
        for who, time in times.items():
            ratios.setdefault(who, []).append(time / ideal)
        yield report(kind, step, {"ideal": ideal, **times}, "ideal")
    for who, values in ratios.items():
        mean = statistics.geometric_mean(values)
        print(
            f"  {who} / ideal: geometric mean {mean:.3f} of {len(values)}, worst {max(values):.3f}"
        )


def side_by_side(steps: dict[str, Step], method: Method) -> dict[str, Rotation]:
    groups = (with_tilings(name, step, method) for name, step in steps.items())
    return {who: run for runs in groups for who, run in runs.items()}


def engine_suite(method: Method) -> Iterator[Row]:
    return against_ideal("engine", engine_steps(), method)


def other_suite(method: Method) -> Iterator[Row]:
    return against_ideal("other", other_steps(), method)


def prefill_suite(method: Method) -> Iterator[Row]:
    print("\ncausal prefill, in microseconds (over the dense time)")
    steps = prefill_steps()
    step = steps["pages of 16"]
    runs = {"dense": dense(step), **side_by_side(steps, method)}
    yield report("prefill", step, time_each(runs, method), "dense")


def prefix_suite(method: Method) -> Iterator[Row]:
    print("\nshared prefixes, in microseconds (over the time with none)")
    steps = prefix_steps()
    runs = side_by_side(steps, method)
    runs["8000 shared, scheduled"] = paged(steps["8000 shared"], scheduled=True)
    yield report("prefix", steps["none shared"], time_each(runs, method), "none shared")


def invariant_suite(method: Method) -> Iterator[Row]:
    print("\nbatch invariance, in microseconds (over the plain time)")
    for step in invariant_steps():
        runs = {"plain": paged(step), **with_tilings("invariant", invariant(step), method)}
        yield report("invariant", step, time_each(runs, method), "plain")


SUITES = {
    "engine": engine_suite,
    "other": other_suite,
    "prefill": prefill_suite,
    "prefix": prefix_suite,
    "invariant": invariant_suite,
}


def kernel(step: Step, **fields: Any) -> precompile.Kernel:
    batch, tokens = len(step.requests), sum(r.new for r in step.requests)
    shape = batch, step.heads, -(-tokens // batch), step.d
    return precompile.kernel(*shape, heads_kv=step.key_heads, causal=True, **fields)


def cached_kernel(step: Step, tiling: str = "") -> precompile.Kernel:
    return kernel(
        step,
        pass_=_native.FORWARD if step.packed else _native.DECODE,
        layout=step.packed,
        len_k=step.table_width() * step.page,
        kv_cache=True,
        kv_dtype=_native.E4M3 * step.fp8,
        tiling=tiling.encode(),
        **step.options,
    )


def kernels(
    suites: Sequence[str] = tuple(SUITES), tilings: Sequence[str] = ()
) -> list[precompile.Kernel]:
    steps = {
        "engine": engine_steps(),
        "other": other_steps(),
        "prefill": list(prefill_steps().values()),
        "prefix": list(prefix_steps().values()),
        "invariant": [s for step in invariant_steps() for s in (step, invariant(step))],
    }
    squares = {
        **{name: [dense_step(step.d) for step in steps[name]] for name in ("engine", "other")},
        "prefill": steps["prefill"][:1],
    }

    return [
        *(kernel(step) for name in suites for step in squares.get(name, ())),
        *(
            cached_kernel(step, t)
            for name in suites
            for step in steps[name]
            for t in ("", *tilings)
        ),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", nargs="+", choices=SUITES, default=list(SUITES))
    timing.add_phase_flag(parser)
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=3, metavar="N")
    parser.add_argument("--tiling", action="append", default=[], help="to time beside the default")
    parser.add_argument(
        "--compile-only", action="store_true", help="fill the kernel cache, and end"
    )
    options = parser.parse_args()
    precompile.warm(kernels(options.suite, options.tiling))
    if options.compile_only:
        return
    timing.begin()
    for name in options.suite:
        list(SUITES[name](Method(options.phase_ms, options.rounds, options.tiling)))


if __name__ == "__main__":
    main()
