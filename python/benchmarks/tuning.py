"""Tunes for an engine's steps and for shapes far from square, and times what that gains.

The tuner is given each call's typical shape, as the usage log would have it. Its pick is then timed
on the call itself, beside the default. Give it an empty FLASHGEN_CACHE_DIR.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import bench
import engine
import odd
import precompile
import timing

import flashgen
from flashgen import _native


@dataclasses.dataclass(frozen=True)
class Case:
    title: str
    kernel: precompile.Kernel
    run_with: Callable[[str], timing.Run]  # a tiling

    def problem(self) -> dict[str, Any]:
        k = self.kernel
        sizes = {"batch": k.batch, "heads": k.heads, "kv_heads": k.heads_kv, "d": k.head_dim}
        kind = {"packed": bool(k.layout), "causal": bool(k.causal), "kv_cache": bool(k.kv_cache)}
        pass_ = "backward" if k.pass_ == _native.BACKWARD else "forward"
        return {"pass_": pass_, "n": k.len_q, "nk": k.len_k, **sizes, **kind}


def odd_run(shape: odd.Shape, name: str, tiling: str) -> timing.Run:
    knob = {"tiling" if name == "forward" else "backward_tiling": tiling}
    attend = functools.partial(odd.candidates(shape)["flashgen"], **knob)
    return bench.PASSES[name](attend, shape.tensors())


def engine_cases() -> Iterator[Case]:
    for step in engine.engine_steps():
        title = f"{step.name}, {step.heads}/{step.key_heads}"
        yield Case(title, engine.cached_kernel(step), functools.partial(engine.paged, step, False))


def odd_cases() -> Iterator[Case]:
    passes = {"forward": _native.FORWARD, "backward": _native.BACKWARD}
    for shape, name in itertools.product(odd.SHAPES, passes):
        run_with = functools.partial(odd_run, shape, name)
        yield Case(f"{shape} {name}", shape.kernel(passes[name]), run_with)


def compare(cases: list[Case], budget: float | None, phase_ms: float) -> None:
    defaults = [flashgen.tune(dry_run=True, **case.problem())[0] for case in cases]
    if any(default.outcome != "pending" for default in defaults):
        raise SystemExit("some of these are tuned already; set FLASHGEN_CACHE_DIR to a new folder")
    speeds = []
    for case, default in zip(cases, defaults, strict=True):
        (tuned,) = flashgen.tune(budget=budget, **case.problem())
        tilings = dict.fromkeys((default.tiling, tuned.tiling))
        changes = set(tuned.tiling.split(",")) - set(default.tiling.split(","))
        runs = {tiling: case.run_with(tiling) for tiling in tilings} if changes else {}
        times = timing.microseconds(runs, phase_ms)
        speeds.append(times[default.tiling] / times[tuned.tiling] if changes else 1)
        print(f"{case.title:48}{speeds[-1]:6.3f}  {','.join(sorted(changes)) or 'the default'}")
    print(f"tuned over default: {timing.summarise(speeds)}, most {max(speeds):.3f}")


def main() -> None:
    suites = {"engine": engine_cases, "odd": odd_cases}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", nargs="+", choices=suites, default=list(suites))
    parser.add_argument("--budget", type=float, help="seconds of search for each problem")
    timing.add_phase_flag(parser)
    options = parser.parse_args()
    timing.begin()
    for name in options.suite:
        compare(list(suites[name]()), options.budget, options.phase_ms)


if __name__ == "__main__":
    main()
