"""The public functions of FlashAttention-2, with the same arguments.

    from flashgen.flash_attn import flash_attn_func

The max_seqlen arguments only size the weights of return_attn_probs. A row that sees no key has an
LSE of -inf, not +inf, and the LSE under causal ALiBi is that of -slope * |distance|, with no shift.
"""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor

from flashgen import _attn_probs, _device, _kvcache, _options, _shims
from flashgen._attention import attend
from flashgen._serving import attention_with_cache

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

# FlashAttention's tests ask for this by its private name, to decode the weights.
_get_block_size_n = _attn_probs.block_size


def _features(
    window_size: Any, softcap: float, alibi_slopes: Tensor | None, dropout_p: float = 0.0
) -> dict[str, Any]:
    """Only those that are on, since each takes time to read."""
    features: dict[str, Any] = {}
    if not isinstance(window_size, (tuple, list)):  # such as a tensor
        features["window"] = None if window_size is None else tuple(window_size)
    elif window_size != (-1, -1):
        features["window"] = window_size
    if softcap and not softcap < 0:
        features["softcap"] = softcap
    if alibi_slopes is not None:
        _options.require_tensors({"alibi_slopes": alibi_slopes})
        features["alibi_slopes"] = alibi_slopes.detach()  # FlashAttention gives it no gradient
    if dropout_p:
        features["dropout"] = dropout_p
    return features


def _own_dtype(q: Tensor, k: Tensor, v: Tensor) -> Any:
    """FlashAttention ignores autocast, so here it only serves the dtypes that would be refused."""
    if torch.is_autocast_enabled(_device.TYPE) and q.dtype == k.dtype == v.dtype != torch.float32:
        return torch.autocast(_device.TYPE, enabled=False)
    return contextlib.nullcontext()


def _unpack(name: str, x: Tensor, rank: int) -> tuple[Tensor, ...]:
    _options.require_tensors({name: x})
    if x.dim() != rank or x.shape[-3] != len(name):
        rows = "batch, length" if rank == 5 else "tokens"
        raise ValueError(
            f"{name} has shape {list(x.shape)}; it must be [{rows}, {len(name)}, heads, d]"
        )
    return tuple(x.unbind(-3))


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention on [batch, length, heads, d]. Returns O, or with return_attn_probs a triple.

    That is O, LSE and the weights, which are negative where dropped, and empty without dropout.
    """
    t = {"q": q, "k": k, "v": v}
    _options.require_tensors(t)
    features = _features(window_size, softcap, alibi_slopes, dropout_p)
    with _own_dtype(q, k, v):
        if not return_attn_probs:
            return _shims.attend(q, k, v, bool(causal), softmax_scale, features, deterministic)
        options = _options.read(t, bool(causal), softmax_scale, features, deterministic)
        return *attend(options, t, True), _attn_probs.dense(options, t)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """flash_attn_func on [batch, length, 3, heads, d]."""
    q, k, v = _unpack("qkv", qkv, 5)
    rest = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_func(q, k, v, *rest, deterministic, return_attn_probs)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """flash_attn_func with keys and values in [batch, length, 2, heads, d]."""
    k, v = _unpack("kv", kv, 5)
    rest = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_func(q, k, v, *rest, deterministic, return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention on packed [tokens, heads, d]. With block_table, k and v are paged caches."""
    t = {"q": q, "k": k, "v": v, "cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    _options.require_tensors(t)
    if block_table is not None:
        t = {"q": q, "k_cache": k, "v_cache": v, "cu_seqlens_q": cu_seqlens_q}
        t.update(_options.given(seqused_k=cu_seqlens_k.diff(), block_table=block_table))
    features = _features(window_size, softcap, alibi_slopes, dropout_p)
    options = _options.read(t, bool(causal), softmax_scale, features, deterministic)
    with _own_dtype(q, k, v):
        if not return_attn_probs:
            return attend(options, t, False)
        return *attend(options, t, True), _attn_probs.packed(options, t, max_seqlen_q, max_seqlen_k)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """flash_attn_varlen_func on [tokens, 3, heads, d]."""
    q, k, v = _unpack("qkv", qkv, 4)
    inputs = q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    return flash_attn_varlen_func(
        *inputs,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """flash_attn_varlen_func with keys and values in [tokens, 2, heads, d]."""
    k, v = _unpack("kv", kv, 4)
    inputs = q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return flash_attn_varlen_func(
        *inputs,
        dropout_p,
        softmax_scale,
        causal,
        window_size,
        softcap,
        alibi_slopes,
        deterministic,
        return_attn_probs,
    )


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends k and v at cache_seqlens, if they are given, and attends to the cache.

    Pages may have any size. num_splits=1 selects flashgen's batch-invariant mode; for any other
    value, flashgen splits the keys as suits the GPU. There is no gradient.
    """
    _options.require_tensors({"q": q, "k_cache": k_cache, "v_cache": v_cache})
    given = _options.given(k=k, v=v, rotary_cos=rotary_cos, rotary_sin=rotary_sin)
    if (k is None) != (v is None):
        raise ValueError("give both k and v, or neither")
    if k is None and len(given) > 0:
        raise ValueError("rotary_cos and rotary_sin need new keys and values, k and v")
    if cache_seqlens is None and k is not None:
        raise ValueError("k and v need cache_seqlens, which says where they go")
    keywords = _features(window_size, softcap, alibi_slopes)
    rotary = None
    if rotary_cos is not None or rotary_sin is not None:
        advancing = causal or _kvcache.is_bounded(keywords.get("window"))
        rotary = _kvcache.Rotary(rotary_cos, rotary_sin, rotary_interleaved, bool(advancing))

    with torch.no_grad(), _own_dtype(q, k_cache, v_cache):
        cache = _kvcache.locate(q, k_cache, v_cache, block_table, cache_batch_idx, cache_leftpad)
        used = None
        if cache_seqlens is not None:
            used = _kvcache.lengths(cache_seqlens, cache, q, k, rotary)
            if k is not None and v is not None:
                q, used = _kvcache.append_and_rotate(cache, q, k, v, used, rotary)
        if cache_leftpad is not None:
            cache, used = _kvcache.past_padding(cache, used, cache_leftpad)
        keywords.update({"causal": bool(causal), "scale": softmax_scale})
        keywords.update({"return_lse": return_softmax_lse, "batch_invariant": num_splits == 1})
        return attention_with_cache(
            q, cache.k, cache.v, seqused_k=used, block_table=cache.table, **keywords
        )
