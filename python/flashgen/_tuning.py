"""The tuner, which needs no PyTorch."""

from __future__ import annotations

import ctypes
import os
import queue
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, byref, c_char_p, c_double, c_int32, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from pathlib import Path

from flashgen import _native, _variant_files

_RESULT = 1
Value = bool | int | str | os.PathLike[str]


@dataclass(frozen=True)
class TuningResult:
    """What became of one problem. `outcome` is "tuned", "default", "recorded" or "skipped", or
    in a dry run "pending".
    """

    gpu: str
    spec: str
    shape: str
    tiling: str
    outcome: str
    microseconds: float
    default_microseconds: float


class Event(ctypes.Structure):
    _fields_ = (
        ("size", c_uint32),
        *((name, c_int32) for name in ("kind", "problem", "problems")),
        *((name, c_char_p) for name in ("gpu", "spec", "shape", "tiling", "outcome")),
        *((name, c_double) for name in ("microseconds", "tflops")),
        *((name, c_double) for name in ("default_microseconds", "default_tflops")),
    )


_Listener = ctypes.CFUNCTYPE(c_int32, c_void_p, POINTER(Event))


class Options(ctypes.Structure):
    _fields_ = (
        ("size", c_uint32),
        *((name, c_int32) for name in ("again", "exhaustive", "dry_run")),
        *((name, c_double) for name in ("budget_seconds", "candidate_seconds")),
        ("listener", _Listener),
        ("user", c_void_p),
    )


def _as_lua(value: object) -> str:
    if isinstance(value, list | tuple):
        return "{" + ", ".join(map(_as_lua, value)) + "}"
    text = str(value).removeprefix("torch.").encode(errors="surrogateescape")
    return '"' + "".join(f"\\{byte:03}" for byte in text) + '"'


def _variant_texts(variant: object) -> object:
    if isinstance(variant, list | tuple):
        return [_variant_texts(x) for x in variant]
    return _variant_files.text_of(str(variant)) if _variant_files.is_path(variant) else variant


def _as_manifest(problem: Mapping[str, object]) -> bytes:
    values = {key: _variant_texts(x) if key == "variant" else x for key, x in problem.items()}
    entry = ", ".join(f"[{_as_lua(key.rstrip('_'))}] = {_as_lua(x)}" for key, x in values.items())
    return f"kernels {{ {entry} }}".encode()


def _current_device() -> int:
    torch = sys.modules.get("torch")
    return int(torch.cuda.current_device()) if torch and torch.cuda.is_initialized() else 0


def _run(
    manifest: c_void_p,
    device: int,
    options: Options,
    progress: Callable[[TuningResult], object] | None,
) -> list[TuningResult]:
    """Tunes on another thread, so that Ctrl-C or an error in `progress` can stop it."""
    arrivals: queue.Queue[TuningResult | None] = queue.Queue()
    stop = threading.Event()

    def listen(_user: int, event: ctypes._Pointer[Event]) -> bool:
        e = event.contents
        if e.kind == _RESULT:
            gpu, spec, shape, tiling, outcome = map(
                os.fsdecode, (e.gpu, e.spec, e.shape, e.tiling, e.outcome)
            )
            times = e.microseconds, e.default_microseconds
            arrivals.put(TuningResult(gpu, spec, shape, tiling, outcome, *times))
        return stop.is_set()

    def work() -> None:
        try:
            _native.check(_native.library().fg_tune(None, manifest, device, byref(options)))
        finally:
            arrivals.put(None)

    options.listener = _Listener(listen)
    results = []
    with ThreadPoolExecutor(1) as pool:
        done = pool.submit(work)
        try:
            while result := arrivals.get():
                results.append(result)
                if progress:
                    progress(result)
        finally:
            stop.set()
    done.result()
    return results


def tune(
    manifest: str | os.PathLike[str] | None = None,
    *,
    device: int | None = None,
    budget: float | None = None,
    again: bool = False,
    dry_run: bool = False,
    progress: Callable[[TuningResult], object] | None = None,
    **problem: Value | Sequence[Value],
) -> list[TuningResult]:
    """Finds this GPU's fastest tilings, which later calls in any process then use.

    Give the path of a manifest, or a manifest's keys as keywords, such as d=[64, 128], causal=True,
    n=4096 and pass_="backward". `variant` may be a path, as in attention. With neither, the
    standard suite is tuned. `budget` is in seconds. `progress` sees each result as it comes.
    `dry_run` only says which problems would be searched.
    """
    if manifest is not None and problem:
        raise ValueError("give a manifest or a problem's keywords, not both")
    if budget is not None and not budget > 0:
        raise ValueError(f"budget is {budget}; it must be a positive number of seconds")
    text = _as_manifest(problem) if manifest is None else Path(manifest).read_bytes()
    options = Options(ctypes.sizeof(Options), again, dry_run=dry_run, budget_seconds=budget or 0)
    lib, handle = _native.library(), c_void_p()
    try:
        if manifest is not None or problem:
            _native.check(lib.fg_manifest_create(byref(handle)))
            name = os.fsencode(manifest or "tune()")
            _native.check(lib.fg_manifest_read(handle, text, c_uint64(len(text)), name))
        return _run(handle, _current_device() if device is None else device, options, progress)
    finally:
        lib.fg_manifest_destroy(handle)
        _native.prepared.clear()
