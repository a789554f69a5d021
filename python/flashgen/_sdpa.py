"""PyTorch's own attention function."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from flashgen import _options, _shims


def _read_mask(mask: Tensor | None, is_causal: bool) -> dict[str, Any]:
    if mask is None:
        return {"causal": "top_left" if is_causal else False}
    _options.require_tensors({"attn_mask": mask})
    if is_causal:
        raise ValueError("attn_mask is given, so is_causal must be False")
    if type(mask).__name__ == "CausalBias":  # of torch.nn.attention.bias; it holds no values
        return {"causal": "top_left" if mask.variant.name == "UPPER_LEFT" else True}
    if mask.dtype != torch.bool and not mask.dtype.is_floating_point:
        raise ValueError(f"attn_mask has dtype {mask.dtype}; it must be boolean or floating-point")
    return {"mask" if mask.dtype == torch.bool else "bias": mask}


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


def _attend(query: Tensor, key: Tensor, value: Tensor, keywords: dict[str, Any]) -> Tensor:
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    return _shims.attend(q, k, v, **keywords).transpose(1, 2)


def _attend_broadcast(t: _options.Tensors, enable_gqa: bool, keywords: dict[str, Any]) -> Tensor:
    for name, x in t.items():
        if x.dim() < 2 + enable_gqa or x.is_nested:
            raise ValueError(f"{name} must be an ordinary tensor [..., heads, length, d]")
    rank = max([x.dim() for x in t.values()])
    batch = tuple(torch.broadcast_shapes(*[x.shape[:-3] for x in t.values()]))
    query, key, value = (_flatten_batch(x, batch) for x in t.values())
    if not enable_gqa:
        counts = [x.shape[1] for x in (query, key, value)]
        if any(count not in (1, max(counts)) for count in counts):
            raise ValueError(f"query, key and value have {counts} heads, but enable_gqa is False")
        query = query.expand(-1, max(counts), -1, -1)
    for name in ("mask", "bias"):
        if name in keywords and keywords[name].dim() > 3:
            keywords[name] = _flatten_batch(keywords[name], batch)
    o = _attend(query, *_share_heads(query.shape[1], key, value), keywords)
    return o.reshape((*batch, *o.shape[1:])[-rank:])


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
    keywords = _read_mask(attn_mask, is_causal)
    keywords["scale"] = scale
    if dropout_p:
        keywords["dropout"] = dropout_p
    if query.dim() == key.dim() == value.dim() == 4 and not query.is_nested:
        q, k, v = query.shape, key.shape, value.shape
        if q[0] == k[0] == v[0] and k[1] == v[1] and (enable_gqa or q[1] == k[1]):
            return _attend(query, key, value, keywords)
    return _attend_broadcast(t, bool(enable_gqa), keywords)
