"""PyTorch's own attention function."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from flashgen import _options, _shims
from flashgen._attention import attention


def _read_mask(mask: Tensor, is_causal: bool, features: dict[str, Any]) -> _options.Causal:
    """Returns the causal mask, and adds any other to `features`."""
    _options.require_tensors({"attn_mask": mask})
    if type(mask).__name__ == "CausalBias":  # of torch.nn.attention.bias; it holds no values
        if is_causal:
            raise ValueError("attn_mask is a CausalBias, so is_causal must be False")
        return "top_left" if mask.variant.name == "UPPER_LEFT" else True
    if mask.dtype != torch.bool and not mask.dtype.is_floating_point:
        raise ValueError(f"attn_mask has dtype {mask.dtype}; it must be boolean or floating-point")
    features["mask" if mask.dtype == torch.bool else "bias"] = mask
    return "top_left" if is_causal else False


def _share_heads(heads: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Gives key and value the same number of heads, a divisor of `heads`."""
    for name, x in (("key", key), ("value", value)):
        if x.shape[-3] == 0 or heads % x.shape[-3]:
            raise ValueError(f"{name} has {x.shape[-3]} heads; they must divide query's {heads}")
    if key.shape[-3] == value.shape[-3]:
        return key, value
    fewer, more = min(key.shape[-3], value.shape[-3]), max(key.shape[-3], value.shape[-3])
    common = heads if more % fewer else more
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


def _attend_jagged(
    t: _options.Tensors,
    causal: _options.Causal,
    scale: float | None,
    features: dict[str, Any],
    enable_gqa: bool,
) -> Tensor:
    for name, x in t.items():
        if (
            x.layout != torch.jagged
            or x.dim() != 4
            or x._ragged_idx != 2
            or x.lengths() is not None
        ):
            raise ValueError(
                f"with nested tensors, {name} must be jagged [batch, heads, length, d], "
                "without gaps between its sequences"
            )
    if "mask" in features or "bias" in features:
        raise ValueError("attn_mask does not work with nested tensors")
    query, key, value = t.values()
    if key.shape[2] != value.shape[2]:
        raise ValueError("key and value are nested, so they must share their offsets")
    if not enable_gqa and query.shape[1] != key.shape[1]:
        raise ValueError("query and key differ in their heads, but enable_gqa is False")
    q, k, v = (x.transpose(1, 2).values() for x in t.values())
    offsets = {"cu_seqlens_q": query.offsets(), "cu_seqlens_k": key.offsets()}
    o = attention(q, k, v, causal=causal, scale=scale, **offsets, **features)
    return torch.nested.nested_tensor_from_jagged(o, query.offsets()).transpose(1, 2)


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
    if dropout_p == 1:  # every weight is dropped
        return 0 * scaled_dot_product_attention(
            query, key, value, attn_mask, 0.0, is_causal, scale=scale, enable_gqa=enable_gqa
        )
    t = {"query": query, "key": key, "value": value}
    _options.require_tensors(t)
    features: dict[str, Any] = {"dropout": dropout_p} if dropout_p else {}
    causal: _options.Causal = "top_left" if is_causal else False
    if attn_mask is not None:
        causal = _read_mask(attn_mask, is_causal, features)
    if query.is_nested or key.is_nested or value.is_nested:
        return _attend_jagged(t, causal, scale, features, enable_gqa)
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
