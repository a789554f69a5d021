"""Attention from a KV cache, writing to one, and combining partial results."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, overload

import torch
from torch import Tensor

from flashgen import _native, _operators, _options
from flashgen._attention import autocast
from flashgen._options import Causal, Features, Options, Tensors

if TYPE_CHECKING:
    from typing_extensions import Unpack


def _scales(device: torch.device, **scales: Tensor | float | None) -> Tensors:
    return _options.given(
        **{
            name: torch.full((), x, dtype=torch.float32, device=device)
            if isinstance(x, (int, float))
            else x
            for name, x in scales.items()
        }
    )


@overload
def attention_with_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    *,
    seqused_k: Tensor | None = ...,
    block_table: Tensor | None = ...,
    cu_seqlens_q: Tensor | None = ...,
    k_scale: Tensor | float | None = ...,
    v_scale: Tensor | float | None = ...,
    tree: Tensor | None = ...,
    out: Tensor | None = ...,
    return_lse: Literal[False] = ...,
    causal: Causal = ...,
    scale: float | None = ...,
    decode: bool | None = ...,
    **features: Unpack[Features],
) -> Tensor: ...
@overload
def attention_with_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    *,
    seqused_k: Tensor | None = ...,
    block_table: Tensor | None = ...,
    cu_seqlens_q: Tensor | None = ...,
    k_scale: Tensor | float | None = ...,
    v_scale: Tensor | float | None = ...,
    tree: Tensor | None = ...,
    out: Tensor | None = ...,
    return_lse: Literal[True],
    causal: Causal = ...,
    scale: float | None = ...,
    decode: bool | None = ...,
    **features: Unpack[Features],
) -> tuple[Tensor, Tensor]: ...
def attention_with_cache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    *,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    tree: Tensor | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
    causal: Causal = False,
    scale: float | None = None,
    decode: bool | None = None,
    **features: Unpack[Features],
) -> Tensor | tuple[Tensor, Tensor]:
    """Attends to the first seqused_k[request] keys of a cache, without gradients.

    q is [batch, length, heads, d], or with cu_seqlens_q [tokens, heads, d]. The caches are
    [batch, rows, heads, d], or with block_table [pages, rows, heads, d], with any strides. Then key
    j of a request is row j % rows of the page block_table[request, j // rows].

    A float8_e4m3fn cache holds its values divided by k_scale and v_scale, which broadcast to
    [batch, heads]. tree says which of the last `length` keys each query sees: booleans
    [batch, length, length], or the same as bits in int32 [batch, length, words].

    decode=True asks for the kernel that is made for a few queries a request. That is the default
    for dense queries up to a length of 16. O is written to `out` if there is one. The other
    keywords and the result are those of attention.
    """
    t = {"q": q, "k_cache": k_cache, "v_cache": v_cache}
    _options.require_tensors(t if out is None else {**t, "out": out})
    t.update(
        _options.given(
            seqused_k=seqused_k, block_table=block_table, cu_seqlens_q=cu_seqlens_q, tree=tree
        )
    )
    if k_scale is not None or v_scale is not None:
        t.update(_scales(q.device, k_scale=k_scale, v_scale=v_scale))
    options = _options.read(t, causal, scale, features, decode=decode)
    autocast(t, "q")
    results = _operators.attention_with_cache(options, t, out, return_lse)
    return (results[0], results[1]) if return_lse else results[0]


def append(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    *,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
    q: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = False,
    positions: Tensor | None = None,
) -> Tensor | None:
    """Writes k and v as the last rows of their requests, so seqused_k counts them already.

    The caches and the first keywords are those of attention_with_cache.

    rotary_cos and rotary_sin are [positions, pairs]. They turn the first 2 * pairs elements of k
    and q: i with i + pairs, or if rotary_interleaved 2i with 2i + 1. `positions` has an entry for
    each new row, and defaults to its place in the cache.

    Returns the turned copy of q, if there is a q. Then k and v may be None.
    """
    _options.require_tensors({"k_cache": k_cache, "v_cache": v_cache})
    if (k is None) != (v is None) or (k is None and q is None):
        raise ValueError("give both k and v, or with a q neither")
    if rotary_cos is None and (positions is not None or rotary_interleaved):
        raise ValueError("positions or rotary_interleaved is given, but rotary_cos is not")
    t = _options.given(
        q=q,
        k=k,
        v=v,
        seqused_k=seqused_k,
        block_table=block_table,
        cu_seqlens_q=cu_seqlens_q,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        positions=positions,
    )
    t.update(_scales(k_cache.device, k_scale=k_scale, v_scale=v_scale))
    autocast(t, "q", "k", "v")
    options = Options(rotary=_native.INTERLEAVED if rotary_interleaved else _native.HALVES)
    return _operators.append(options, t, k_cache, v_cache)


def merge(o_a: Tensor, lse_a: Tensor, o_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    """Combines the results of attending to two sets of keys into (O, LSE), differentiably.

    An infinite LSE, of either sign, marks a row that saw no key. Give sinks to one part only.
    """
    t = {"o_a": o_a, "lse_a": lse_a, "o_b": o_b, "lse_b": lse_b}
    _options.require_tensors(t)
    o, lse = _operators.merge(t)
    return o, lse
