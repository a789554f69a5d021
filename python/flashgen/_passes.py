"""The two passes on PyTorch tensors whose shapes have been checked."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass

import torch
from torch import Tensor

from flashgen import _native

DTYPES = {torch.float16: _native.F16, torch.bfloat16: _native.BF16}


@dataclass(frozen=True)
class Settings:
    causal: int = _native.NOT_CAUSAL
    scale: float | None = None
    deterministic: bool = False
    cu_seqlens: tuple[Tensor, Tensor] | None = None
    tiling: str = ""


def _readable(x: Tensor) -> Tensor:
    """x itself if the kernels can take it as it lies, else a copy."""
    *outer, inner = x.stride()
    aligned = x.data_ptr() % 16 == 0 and all(
        stride % 8 == 0 or size == 1 for stride, size in zip(outer, x.shape, strict=False)
    )
    return x if inner == 1 and aligned else x.clone(memory_format=torch.contiguous_format)


def _bind(args: _native.Args, name: str, x: Tensor, packed: bool) -> None:
    strides = (0, *x.stride()) if packed else x.stride()
    batch, row, head = (strides[0], strides[2], strides[1]) if "lse" in name else strides[:3]
    setattr(args, name, x.data_ptr())
    setattr(args, f"{name}_strides", _native.Strides(batch, row, head))


def _run(which: int, settings: Settings, tensors: dict[str, Tensor]) -> None:
    q, k, v = tensors["q"], tensors["k"], tensors["v"]
    packed = settings.cu_seqlens is not None
    args = _native.Args(size=ctypes.sizeof(_native.Args), batch=q.shape[0])
    args.len_q, args.heads = q.shape[-3:-1]
    args.len_k, args.heads_kv = k.shape[-3:-1]
    if settings.scale is not None:
        args.has_scale, args.scale = 1, settings.scale
    if settings.cu_seqlens is not None:
        args.batch = len(settings.cu_seqlens[0]) - 1
        args.cu_seqlens_q, args.cu_seqlens_k = (x.data_ptr() for x in settings.cu_seqlens)
    for name, x in tensors.items():
        _bind(args, name, x, packed)

    sequences = max(args.batch, 1) if packed else 1
    kind = which, DTYPES[q.dtype], packed, settings.causal, settings.deterministic
    shape = args.batch, args.heads, args.heads_kv, args.len_q // sequences, args.len_k // sequences
    with torch.cuda.device(q.device):
        plan = _native.plan(
            q.device.index, settings.tiling, *kind, q.shape[-1], v.shape[-1], *shape
        )
        if size := plan.workspace_size(args):
            workspace = torch.empty(size, dtype=torch.uint8, device=q.device)
            args.workspace, args.workspace_bytes = workspace.data_ptr(), size
        plan.execute(args, torch.cuda.current_stream().cuda_stream)


def forward(q: Tensor, k: Tensor, v: Tensor, settings: Settings) -> tuple[Tensor, Tensor]:
    """Returns O and LSE."""
    o = q.new_empty((*q.shape[:-1], v.shape[-1]))
    lse = q.new_empty((*q.shape[:-3], q.shape[-2], q.shape[-3]), dtype=torch.float32)
    inputs = {"q": _readable(q), "k": _readable(k), "v": _readable(v)}
    _run(_native.FORWARD, settings, {**inputs, "o": o, "lse": lse})
    return o, lse


def backward(
    saved: tuple[Tensor, ...], d_o: Tensor, d_lse: Tensor | None, settings: Settings
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns dQ, dK and dV. `saved` is Q, K, V, O and LSE."""
    q, k, v, o, lse = saved
    tensors = {
        name: _readable(x) for name, x in {"q": q, "k": k, "v": v, "o": o, "d_o": d_o}.items()
    }
    if d_lse is not None:
        tensors["d_lse"] = d_lse
    dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
    _run(_native.BACKWARD, settings, {**tensors, "lse": lse, "dq": dq, "dk": dk, "dv": dv})
    return dq, dk, dv
