"""The public function: its argument checks and its gradient."""

from __future__ import annotations

from typing import Any, Literal

import torch
from torch import Tensor

from flashgen import _native, _passes

_CAUSAL = {
    False: _native.NOT_CAUSAL,
    True: _native.BOTTOM_RIGHT,
    "bottom_right": _native.BOTTOM_RIGHT,
    "top_left": _native.TOP_LEFT,
}


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, settings: _passes.Settings
    ) -> tuple[Tensor, Tensor]:
        o, lse = _passes.forward(q, k, v, settings)
        # The offsets are saved too, so that autograd notices if they are changed in place.
        ctx.save_for_backward(q, k, v, o, lse, *(settings.cu_seqlens or ()))
        ctx.settings = settings
        ctx.set_materialize_grads(False)
        return o, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_o: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors[:5]
        if d_o is None:
            d_o = torch.zeros_like(saved[3])
        return *_passes.backward(saved, d_o, d_lse, ctx.settings), None


def _check_tensors(q: Tensor, k: Tensor, v: Tensor, packed: bool) -> None:
    axes = ["tokens", "heads", "d"] if packed else ["batch", "length", "heads", "d"]
    for name, x in {"q": q, "k": k, "v": v}.items():
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} is a {type(x).__name__}; it must be a tensor")
        if x.dim() != len(axes):
            raise ValueError(f"{name} has shape {list(x.shape)}; it must be [{', '.join(axes)}]")
        if x.dtype not in _passes.DTYPES:
            raise ValueError(f"{name} has dtype {x.dtype}; allowed: torch.float16, torch.bfloat16")
        if x.dtype != q.dtype or x.device != q.device:
            raise ValueError(f"{name} is {x.dtype} on {x.device}, but q is {q.dtype} on {q.device}")
    if k.shape[:-1] != v.shape[:-1] or 0 in (k.shape[-2], v.shape[-1]):
        raise ValueError(
            f"k has shape {list(k.shape)} and v {list(v.shape)}; they need heads and a head dim, "
            "and may differ only in the latter"
        )
    if q.shape[:-3] != k.shape[:-3] or q.shape[-1] != k.shape[-1]:
        raise ValueError(
            f"q has shape {list(q.shape)} and k {list(k.shape)}; batch and head dim must agree"
        )
    if not q.is_cuda:
        raise ValueError(f"q is on {q.device}; it must be on a CUDA device")


def _read_offsets(
    device: torch.device, for_q: Tensor | None, for_k: Tensor | None
) -> tuple[Tensor, Tensor]:
    if for_q is None or for_k is None:
        raise ValueError("give both cu_seqlens_q and cu_seqlens_k, or neither")
    for name, x in {"cu_seqlens_q": for_q, "cu_seqlens_k": for_k}.items():
        if not isinstance(x, Tensor) or x.dtype != torch.int32 or x.device != device:
            raise ValueError(f"{name} must be an int32 tensor on {device}")
        if x.dim() != 1 or len(x) == 0 or x.shape != for_q.shape:
            raise ValueError(f"{name} has shape {list(x.shape)}; both offsets must be [batch + 1]")
    return for_q.contiguous(), for_k.contiguous()


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool | Literal["bottom_right", "top_left"] = False,
    scale: float | None = None,
    return_lse: bool = False,
    deterministic: bool = False,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
) -> Any:
    """Computes softmax(scale * q k') v, differentiably.

    q is [batch, length, heads, d]. k and v may have another length and any divisor of its heads,
    and v another head dim. With cu_seqlens_q and cu_seqlens_k, the int32 offsets of packed
    sequences, the tensors are [tokens, heads, d].

    causal=True aligns the mask bottom-right. scale defaults to 1 / sqrt(d). deterministic=True, or
    torch.use_deterministic_algorithms, makes the gradients the same on every run.

    Returns O, or with return_lse (O, LSE). LSE is float32, [batch, heads, length] or
    [heads, tokens]. A row that sees no key gives O = 0 and LSE = -inf.
    """
    packed = cu_seqlens_q is not None or cu_seqlens_k is not None
    if causal not in _CAUSAL:
        raise ValueError(f"causal is {causal!r}; allowed: {', '.join(map(repr, _CAUSAL))}")
    if isinstance(scale, Tensor) and scale.requires_grad:
        raise ValueError("scale requires a gradient; multiply q by it instead")
    _check_tensors(q, k, v, packed)
    settings = _passes.Settings(
        causal=_CAUSAL[causal],
        scale=None if scale is None else float(scale),
        deterministic=bool(deterministic) or torch.are_deterministic_algorithms_enabled(),
        cu_seqlens=_read_offsets(q.device, cu_seqlens_q, cu_seqlens_k) if packed else None,
    )
    o, lse = _Attention.apply(q, k, v, settings)
    return (o, lse) if return_lse else o
