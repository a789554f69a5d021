"""PyTorch's own attention function."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from flashgen import _options, _shims


def _read_mask(mask: Tensor, is_causal: bool, features: dict[str, Any]) -> _options.Causal:
    """Adds it to `features`, unless it is only an alignment of the causal mask."""
    _options.require_tensors({"attn_mask": mask})
    if is_causal:
        raise ValueError("attn_mask is given, so is_causal must be False")
    if type(mask).__name__ == "CausalBias":  # of torch.nn.attention.bias; it holds no values
        return "top_left" if mask.variant.name == "UPPER_LEFT" else True
    if mask.dtype != torch.bool and not mask.dtype.is_floating_point:
        raise ValueError(f"attn_mask has dtype {mask.dtype}; it must be boolean or floating-point")
    features["mask" if mask.dtype == torch.bool else "bias"] = mask
    return False


def _share_heads(heads: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Gives key and value the same number of heads, a divisor of `heads`."""
    for name, x in (("key", key), ("value", value)):
        if x.shape[-3] == 0 or heads % x.shape[-3]:
            raise ValueError(f"{name} has {x.shape[-3]} heads; they must divide query's {heads}")
    if key.shape[-3] == value.shape[-3]:
        return key, value
    common = math.lcm(key.shape[-3], value.shape[-3])
    key, value = (x.repeat_interleave(common // x.shape[-3], -3) for x in (key, value))
    return key, value


def _flatten_batch(x: Tensor, batch: tuple[int, ...]) -> Tensor:
    """[..., a, b, c] as [batch, a, b, c]."""
    last = (1, 1, 1, *x.shape)[-3:]
    return x.expand(*batch, *last).reshape(math.prod(batch), *last)


def _broadcast(t: _options.Tensors, batch: tuple[int, ...], enable_gqa: bool) -> list[Tensor]:
    for name, x in t.items():
        if x.dim() < 2 + enable_gqa:
            raise ValueError(
                f"{name} has shape {list(x.shape)}; it must be [..., heads, length, d]"
            )
    query, key, value = (_flatten_batch(x, batch) for x in t.values())
    if not enable_gqa:
        counts = [x.shape[1] for x in (query, key, value)]
        if any(count not in (1, max(counts)) for count in counts):
            raise ValueError(f"query, key and value have {counts} heads, but enable_gqa is False")
        query = query.expand(-1, max(counts), -1, -1)
    return [query, *_share_heads(query.shape[1], key, value)]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As torch.nn.functional.scaled_dot_product_attention, for fp16 and bf16 on a GPU.

    Tensors are [..., heads, length, d], and is_causal aligns the mask top-left.
    """
    t = {"query": query, "key": key, "value": value}
    _options.require_tensors(t)
    features: dict[str, Any] = {"dropout": dropout_p} if dropout_p else {}
    causal: _options.Causal = "top_left" if is_causal else False
    if attn_mask is not None:
        causal = _read_mask(attn_mask, is_causal, features)
    if query.is_nested:
        raise ValueError("query is nested; use flashgen.attention with cu_seqlens_q")
    q, k, v = query.shape, key.shape, value.shape
    usual = len(q) == len(k) == len(v) == 4 and q[0] == k[0] == v[0] and k[1] == v[1]
    if usual and (enable_gqa or q[1] == k[1]):
        return _shims.attend(query, key, value, causal, scale, features, heads_first=True)

    batch = tuple(torch.broadcast_shapes(q[:-3], k[:-3], v[:-3]))
    for name in ("mask", "bias"):
        if name in features and features[name].dim() > 3:
            features[name] = _flatten_batch(features[name], batch)
    query, key, value = _broadcast(t, batch, bool(enable_gqa))
    o = _shims.attend(query, key, value, causal, scale, features, heads_first=True)
    return o.reshape((*batch, *o.shape[1:])[-max(len(q), len(k), len(v)) :])
