"""Times builds of flashgen side by side, to show what a change or another NVRTC costs.

A build is NAME=LIBRARY, a libflashgen.so. NAME=LIBRARY,PACK takes its kernels from a pack alone,
and NAME=LIBRARY,FOLDER from a folder of templates. Speeds are given relative to the first build.
`--manifest` prints the manifest for such a pack.
"""

from __future__ import annotations

import argparse
import ctypes
import os
from collections.abc import Iterator, Sequence
from ctypes import byref, c_int64, c_uint64, c_void_p
from pathlib import Path
from unittest import mock

import bench
import precompile
import timing
import torch
from torch import Tensor

from flashgen import _native

# Requests, keys and new tokens of each, with heads 32/8, d=128 and pages of 16.
STEPS = [(1, 4096, 1), (8, 1024, 1), (64, 4096, 1), (256, 512, 1), (32, 4096, 4), (2, 4096, 4096)]
PAGE_SIZE = 16


class Build:
    def __init__(self, text: str) -> None:
        self.name, _, paths = text.partition("=")
        library, _, kernels = paths.partition(",")
        self.library = ctypes.CDLL(library)
        self.library.fg_last_error.restype = ctypes.c_char_p
        self.engine = c_void_p()
        self.packed = Path(kernels).is_file()
        self.settings = {"FLASHGEN_TEMPLATE_DIR": kernels} if kernels and not self.packed else {}
        with mock.patch.dict(os.environ, FLASHGEN_PACKS_ONLY=f"{self.packed:d}"):
            self.call("fg_engine_create", None, byref(self.engine))
        if self.packed:
            self.call("fg_engine_add_pack_file", self.engine, kernels.encode())

    def call(self, function: str, *arguments: object) -> None:
        if getattr(self.library, function)(*arguments):
            raise SystemExit(f"{self.name}: {self.library.fg_last_error().decode()}")

    def warm(self, problems: Sequence[_native.Problem]) -> None:
        pointers = (ctypes.POINTER(_native.Problem) * len(problems))(*map(ctypes.pointer, problems))
        with mock.patch.dict(os.environ, self.settings):
            self.call("fg_warm", self.engine, pointers, c_int64(len(problems)), 0)

    def prepare(
        self, problem: _native.Problem, tensors: dict[str, Tensor], **sizes: int
    ) -> timing.Run:
        plan, size = c_void_p(), c_uint64()
        with mock.patch.dict(os.environ, self.settings):
            self.call("fg_plan_create", self.engine, byref(problem), 0, byref(plan))
        shape = {f: getattr(problem, f) for f in ("batch", "heads", "heads_kv", "len_q", "len_k")}
        args = _native.Args(**shape, **sizes, **{n: x.data_ptr() for n, x in tensors.items()})
        self.call("fg_workspace_size", plan, byref(args), byref(size))
        workspace = torch.empty(size.value, dtype=torch.uint8, device="cuda")

        def run() -> None:
            args.workspace, args.workspace_bytes = workspace.data_ptr(), size.value
            stream = c_void_p(torch.cuda.current_stream().cuda_stream)
            self.call("fg_execute", plan, byref(args), stream)

        return run


Cases = Iterator[tuple[str, dict[str, timing.Run]]]


def dense_cases(builds: list[Build], pass_: int, family: bytes | None, spread: float) -> Cases:
    cells = bench.grid()
    for build in builds:
        build.warm([cell.kernel(pass_=p, family=family) for cell in cells for p in {0, pass_}])
    for cell in cells:
        q, k, v, d_o = cell.tensors()
        q *= spread
        lse = torch.empty(cell.batch, cell.heads, cell.n, device="cuda")
        tensors = {"q": q, "k": k, "v": v, "o": torch.empty_like(q), "lse": lse}
        if pass_ == _native.BACKWARD:
            builds[0].prepare(cell.kernel(family=family), tensors)()
            tensors |= {"d_o": d_o} | {name: torch.empty_like(q) for name in ("dq", "dk", "dv")}
        problem = cell.kernel(pass_=pass_, family=family)
        yield str(cell), {build.name: build.prepare(problem, tensors) for build in builds}


def serving_cases(builds: list[Build], family: bytes | None) -> Cases:
    problems = [
        precompile.kernel(
            batch, 32, keys, 128, heads_kv=8, len_q=new, causal=1, kv_cache=1, family=family
        )
        for batch, keys, new in STEPS
    ]
    for build in builds:
        build.warm(problems)
    for (batch, keys, new), problem in zip(STEPS, problems, strict=True):
        pages = batch * keys // PAGE_SIZE
        q = torch.randn(batch, new, 32, 128, device="cuda", dtype=torch.bfloat16)
        k, v = torch.randn(2, pages, PAGE_SIZE, 8, 128, device="cuda", dtype=torch.bfloat16)
        tensors = {"q": q, "o": torch.empty_like(q), "k_cache": k, "v_cache": v}
        tensors["block_table"] = torch.randperm(pages, device="cuda", dtype=torch.int32)
        tensors["seqused_k"] = torch.full((batch,), keys, device="cuda", dtype=torch.int32)
        yield (
            f"{batch} x ({new} of {keys})",
            {b.name: b.prepare(problem, tensors, pages=pages, page_size=PAGE_SIZE) for b in builds},
        )


def compare(cases: Cases, phase_ms: float, rounds: int) -> None:
    ratios: dict[str, list[float]] = {}
    for label, runs in cases:
        (_, first), *others = timing.microseconds(runs, phase_ms, rounds).items()
        for name, time in others:
            ratios.setdefault(name, []).append(first / time)
        print(f"{label:36}{first:9.1f} us", *(f"{name} {r[-1]:.3f}" for name, r in ratios.items()))
    for name, values in ratios.items():
        print(f"{name}: {timing.summarise(values)}")


def print_manifest() -> None:
    for cell in bench.grid():
        shape = f"d = {cell.d}, n = {cell.n}, batch = {cell.batch}, heads = {cell.heads}"
        kinds = f'pass = {{ "forward", "backward" }}, causal = {str(cell.causal).lower()}'
        print(f'kernels {{ dtype = "bf16", arch = "sm_90a", {kinds}, {shape} }}')


def main() -> None:
    suites = ("forward", "backward", "serving")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("builds", nargs="*", type=Build, metavar="NAME=LIBRARY[,KERNELS]")
    parser.add_argument("--suite", nargs="+", choices=suites, default=suites[:2])
    parser.add_argument("--family", type=str.encode, help="forces a kernel family")
    parser.add_argument("--spread", type=float, default=1, help="the scores' standard deviation")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--manifest", action="store_true")
    timing.add_phase_flag(parser)
    options = parser.parse_args()
    if options.manifest:
        return print_manifest()
    if len(options.builds) < 2:
        parser.error("give at least two builds")
    timing.begin()
    for suite in options.suite:
        print(f"\n{suite}, as speed relative to {options.builds[0].name}")
        if suite == "serving":
            cases = serving_cases(options.builds, options.family)
        else:
            cases = dense_cases(options.builds, suites.index(suite), options.family, options.spread)
        compare(cases, options.phase_ms, options.rounds)


if __name__ == "__main__":
    main()
