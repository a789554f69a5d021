"""The public functions of FlashAttention-2, with the same arguments.

    from flashgen.flash_attn import flash_attn_func

The max_seqlen arguments are bounds that flashgen has no need of. A row that sees no key has an LSE
of -inf, not +inf, and the LSE under causal ALiBi is that of -slope * |distance|, with no shift.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from flashgen import _options, _shims
from flashgen._attention import attention
from flashgen._serving import append, attention_with_cache

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]


def _features(
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: Tensor | None,
    dropout_p: float = 0.0,
    return_attn_probs: bool = False,
) -> dict[str, Any]:
    """Only those that are on, since each takes time to read."""
    if return_attn_probs and dropout_p:
        raise ValueError("return_attn_probs does not work with dropout_p; no weights are stored")
    features: dict[str, Any] = {} if window_size == (-1, -1) else {"window": window_size}
    if softcap:
        features["softcap"] = softcap
    if alibi_slopes is not None:
        features["alibi_slopes"] = alibi_slopes
    if dropout_p:
        features["dropout"] = dropout_p
    return features


def _with_probs(result: Any) -> Any:
    """Without dropout, FlashAttention's third result is empty too."""
    return (*result, result[0].new_empty(0)) if isinstance(result, tuple) else result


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
    """Attention on [batch, length, heads, d]. Returns O, or with return_attn_probs (O, LSE, _)."""
    _options.require_tensors({"q": q, "k": k, "v": v})
    features = _features(window_size, softcap, alibi_slopes, dropout_p, return_attn_probs)
    return _with_probs(
        _shims.attend(
            q,
            k,
            v,
            bool(causal),
            softmax_scale,
            features,
            deterministic,
            return_lse=return_attn_probs,
        )
    )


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
    _options.require_tensors({"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k})
    keywords = _features(window_size, softcap, alibi_slopes, dropout_p, return_attn_probs)
    keywords.update(
        {"causal": bool(causal), "scale": softmax_scale, "return_lse": return_attn_probs}
    )
    keywords["cu_seqlens_q"] = cu_seqlens_q
    if block_table is None:
        return _with_probs(
            attention(q, k, v, cu_seqlens_k=cu_seqlens_k, deterministic=deterministic, **keywords)
        )
    used = cu_seqlens_k.diff()
    return _with_probs(
        attention_with_cache(q, k, v, seqused_k=used, block_table=block_table, **keywords)
    )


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


def _append_and_rotate(
    q: Tensor,
    caches: tuple[Tensor, Tensor],
    new: tuple[Tensor, Tensor],
    before: Tensor,
    table: Tensor | None,
    rotary: dict[str, Any],
    advancing: bool,
) -> tuple[Tensor, Tensor]:
    """Returns the queries, and the lengths afterwards. Queries that do not advance all stand where
    the first new key does."""
    rows, queries = new[0].shape[1], q.shape[1]
    after = before + rows
    together = bool(rotary) and queries == rows and (advancing or queries == 1)
    along = q if together else None
    turned = append(*caches, *new, seqused_k=after, block_table=table, q=along, **rotary)
    if rotary and not together:
        steps = torch.arange(queries, dtype=before.dtype, device=q.device) * int(advancing)
        places = before[:, None] + steps
        turned = append(*caches, None, None, block_table=table, q=q, positions=places, **rotary)
    return q if turned is None else turned, after


def _past_padding(
    caches: tuple[Tensor, Tensor], table: Tensor | None, padding: Tensor
) -> tuple[tuple[Tensor, Tensor], Tensor]:
    """The caches as pages of one row, with a table that starts after each request's padding."""
    rows = caches[0].shape[1]
    entries = torch.arange(len(padding), device=padding.device)[:, None] if table is None else table
    table = entries * rows + padding[:, None] + torch.arange(rows, device=padding.device)
    return (caches[0].flatten(0, 1)[:, None], caches[1].flatten(0, 1)[:, None]), table.int()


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

    Pages may have any size. num_splits=1 selects flashgen's batch-invariant mode, and larger values
    are refused. There is no gradient.
    """
    _options.require_tensors({"q": q, "k_cache": k_cache, "v_cache": v_cache})
    if num_splits not in (0, 1):
        raise ValueError(f"num_splits is {num_splits}; allowed: 0, or 1 for batch invariance")
    if block_table is not None and (cache_batch_idx is not None or cache_leftpad is not None):
        raise ValueError("block_table does not work with cache_batch_idx or cache_leftpad")
    if (k is None) != (v is None):
        raise ValueError("give both k and v, or neither")
    rotary: dict[str, Any] = _options.given(rotary_cos=rotary_cos, rotary_sin=rotary_sin)
    if rotary and k is None:
        raise ValueError("rotary_cos and rotary_sin need new keys and values, k and v")
    if rotary:
        rotary["rotary_interleaved"] = rotary_interleaved
    if cache_seqlens is None and k is not None:
        raise ValueError("k and v need cache_seqlens, which says where they go")
    used = (
        k_cache.shape[1] if cache_seqlens is None and cache_leftpad is not None else cache_seqlens
    )
    if used is not None and not isinstance(used, Tensor):
        used = torch.full(q.shape[:1], used, dtype=torch.int32, device=q.device)

    caches = k_cache, v_cache
    table = block_table if cache_batch_idx is None else cache_batch_idx[:, None]
    keywords = _features(window_size, softcap, alibi_slopes)
    keywords.update(
        {"causal": bool(causal), "scale": softmax_scale, "return_lse": return_softmax_lse}
    )
    keywords["batch_invariant"] = num_splits == 1
    with torch.no_grad():
        if k is not None and v is not None and used is not None:
            advancing = causal or max(window_size) >= 0
            q, used = _append_and_rotate(q, caches, (k, v), used, table, rotary, advancing)
        if cache_leftpad is not None:
            caches, table = _past_padding(caches, table, cache_leftpad)
            used = used - cache_leftpad
        return attention_with_cache(q, *caches, seqused_k=used, block_table=table, **keywords)
