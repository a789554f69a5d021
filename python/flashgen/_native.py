"""libflashgen, through ctypes. The structs mirror flashgen/flashgen.h."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from ctypes import (
    POINTER,
    byref,
    c_char_p,
    c_double,
    c_int32,
    c_int64,
    c_uint32,
    c_uint64,
    c_void_p,
)
from pathlib import Path

FORWARD, BACKWARD = 0, 1
F16, BF16 = 1, 2
NOT_CAUSAL, BOTTOM_RIGHT, TOP_LEFT = 0, 1, 2
_INVALID, _UNSUPPORTED = 1, 2

Strides = c_int64 * 3


class Error(RuntimeError):
    """A call into the library failed. `status` is its fg_status."""

    status: int


class _ArgumentError(Error, ValueError):
    """The library refused an argument."""


class Problem(ctypes.Structure):
    _fields_ = (
        ("size", c_uint32),
        *((name, c_int32) for name in ("pass_", "dtype", "layout", "causal", "deterministic")),
        *((name, c_int32) for name in ("head_dim", "head_dim_v")),
        *((name, c_int64) for name in ("batch", "heads", "heads_kv", "len_q", "len_k")),
        ("tiling", c_char_p),
        ("arch", c_char_p),
    )


def _tensor_fields(*names: str) -> list[tuple[str, type]]:
    strides: list[tuple[str, type]] = [(f"{name}_strides", POINTER(c_int64)) for name in names]
    return [*((name, c_void_p) for name in names), *strides]


class Args(ctypes.Structure):
    _fields_ = (
        ("size", c_uint32),
        ("has_scale", c_int32),
        ("scale", c_double),
        *((name, c_int64) for name in ("batch", "heads", "heads_kv", "len_q", "len_k")),
        *((name, c_void_p) for name in ("cu_seqlens_q", "cu_seqlens_k", "workspace")),
        ("workspace_bytes", c_uint64),
        *_tensor_fields("q", "k", "v"),
        *_tensor_fields("o", "lse"),
        *_tensor_fields("d_o", "d_lse", "dq", "dk", "dv"),
    )


def _library_path() -> str:
    if chosen := os.environ.get("FLASHGEN_LIBRARY"):
        return chosen
    built = Path(__file__).resolve().parent.parent.parent / "build" / "libflashgen.so"
    return str(built) if built.exists() else "libflashgen.so.0"


def _preload_nvrtc() -> None:
    """Loads the NVRTC of PyTorch's own wheels, which the library then finds by name."""
    for folder in sys.path:
        for path in sorted(Path(folder).glob("nvidia/*/lib/libnvrtc.so.1[23]")):
            ctypes.CDLL(str(path))


@functools.cache
def library() -> ctypes.CDLL:
    try:
        lib = ctypes.CDLL(_library_path())
    except OSError as error:
        advice = "build it with `./dev build`, or set FLASHGEN_LIBRARY"
        raise ImportError(f"cannot load libflashgen ({error}); {advice}") from error
    if not os.environ.get("FLASHGEN_NVRTC"):
        _preload_nvrtc()
    lib.fg_last_error.restype = lib.fg_plan_tiling.restype = c_char_p
    lib.fg_plan_create.argtypes = [c_void_p, POINTER(Problem), c_int32, POINTER(c_void_p)]
    lib.fg_plan_destroy.argtypes = lib.fg_plan_tiling.argtypes = [c_void_p]
    lib.fg_workspace_size.argtypes = [c_void_p, POINTER(Args), POINTER(c_uint64)]
    lib.fg_execute.argtypes = [c_void_p, POINTER(Args), c_void_p]
    return lib


def check(status: int) -> None:
    if status:
        kind = _ArgumentError if status in (_INVALID, _UNSUPPORTED) else Error
        error = kind(library().fg_last_error().decode(errors="replace"))
        error.status = status
        raise error


class Plan:
    """Owns an fg_plan of the default engine, whose kernels stay loaded for good."""

    def __init__(self, problem: Problem, device: int) -> None:
        self._handle = c_void_p()
        self._lib = library()
        problem.size = ctypes.sizeof(Problem)
        check(self._lib.fg_plan_create(None, problem, device, byref(self._handle)))

    def __del__(self) -> None:
        if self._handle:
            self._lib.fg_plan_destroy(self._handle)

    @property
    def tiling(self) -> str:
        return str(self._lib.fg_plan_tiling(self._handle).decode())

    def workspace_size(self, args: Args) -> int:
        size = c_uint64()
        check(self._lib.fg_workspace_size(self._handle, args, byref(size)))
        return size.value

    def execute(self, args: Args, stream: int) -> None:
        check(self._lib.fg_execute(self._handle, args, stream))


@functools.lru_cache(maxsize=1024)
def plan(device: int, tiling: str, *fields: int) -> Plan:
    """`fields` are those of a Problem, from pass_ on."""
    return Plan(Problem(0, *fields, tiling=tiling.encode()), device)
