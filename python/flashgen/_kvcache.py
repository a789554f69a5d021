"""flash_attn_with_kvcache's ways to address a cache, as block tables and lengths.

An index that is out of range on the device becomes a page of -1 or a length that no cache has,
which the kernels answer with NaN.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from flashgen import _options, _shapes
from flashgen._serving import append

_TOO_LONG = 2**31 - 1


class Cache(NamedTuple):
    k: Tensor
    v: Tensor
    table: Tensor | None


class Rotary(NamedTuple):
    cos: Tensor | None
    sin: Tensor | None
    interleaved: bool
    advancing: bool  # if not, all queries stand where the first new key does


def is_bounded(window: Sequence[Any] | None) -> bool:
    return window is not None and any(bound is not None and bound >= 0 for bound in window)


def locate(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor | None,
    entries: Tensor | None,
    padding: Tensor | None,
) -> Cache:
    """Each entry of a contiguous cache counts as one page."""
    _shapes.expect({"q": q}, "q", "batch", "length", "heads", "d")
    _shapes.expect({"k_cache": k_cache}, "k_cache", "pages or batch", "rows", "heads", "d")
    t = _options.given(block_table=block_table, cache_batch_idx=entries, cache_leftpad=padding)
    if block_table is not None and len(t) > 1:
        raise ValueError("block_table does not work with cache_batch_idx or cache_leftpad")
    for name in t:
        _shapes.expect_indices(t, name, q, *(("pages",) if name == "block_table" else ()))
    if padding is not None:
        if entries is None:
            _shapes.expect_requests(k_cache, q.shape[0])
            entries = torch.arange(q.shape[0], device=q.device)
        entries = entries.masked_fill((padding < 0) | (padding > k_cache.shape[1]), -1)
    return Cache(k_cache, v_cache, block_table if entries is None else entries[:, None])


def lengths(
    cache_seqlens: int | Tensor, cache: Cache, q: Tensor, k: Tensor | None, rotary: Rotary | None
) -> Tensor:
    """cache_seqlens as a tensor. A plain number is checked here."""
    if k is not None:
        _shapes.expect({"k": k}, "k", q.shape[0], "length", "heads", "d")
    if isinstance(cache_seqlens, Tensor):
        _shapes.expect_indices({"cache_seqlens": cache_seqlens}, "cache_seqlens", q)
        return cache_seqlens
    before = _options.whole("cache_seqlens", cache_seqlens)
    new = 0 if k is None else k.shape[1]
    room = cache.k.shape[1] * (1 if cache.table is None else cache.table.shape[1])
    if not 0 <= before <= room - new:
        raise ValueError(
            f"cache_seqlens is {before}, with {new} new keys, but a request holds 0 to {room} keys"
        )
    if rotary is not None and rotary.cos is not None:
        end = before + max(new, q.shape[1] if rotary.advancing else 1)
        if end > len(rotary.cos):
            raise ValueError(
                f"cache_seqlens is {before}, so rotary_cos needs {end} positions, "
                f"but it has {len(rotary.cos)}"
            )
    return torch.full(q.shape[:1], before, dtype=torch.int32, device=q.device)


def append_and_rotate(
    cache: Cache, q: Tensor, k: Tensor, v: Tensor, before: Tensor, rotary: Rotary | None
) -> tuple[Tensor, Tensor]:
    """Returns the queries, and the lengths afterwards."""
    rows, queries = k.shape[1], q.shape[1]
    after = torch.threshold(before + rows, rows - 1, _TOO_LONG)  # where `before` is negative
    keywords: dict[str, Any] = {"seqused_k": after, "block_table": cache.table}
    if rotary is None:
        append(cache.k, cache.v, k, v, **keywords)
        return q, after
    keywords.update({"rotary_cos": rotary.cos, "rotary_sin": rotary.sin})
    keywords["rotary_interleaved"] = rotary.interleaved
    if queries == rows and (rotary.advancing or queries == 1):
        return append(cache.k, cache.v, k, v, q=q, **keywords), after
    append(cache.k, cache.v, k, v, **keywords)
    steps = torch.arange(queries, dtype=before.dtype, device=q.device) * int(rotary.advancing)
    del keywords["seqused_k"]
    places = before[:, None] + steps
    return append(cache.k, cache.v, None, None, q=q, positions=places, **keywords), after


def past_padding(cache: Cache, used: Tensor | None, padding: Tensor) -> tuple[Cache, Tensor]:
    """The cache as pages of one row, with a table that starts after each request's padding."""
    assert cache.table is not None
    count, rows = cache.k.shape[:2]
    entries = cache.table.long()
    places = padding.long()[:, None] + torch.arange(rows, device=padding.device)
    exists = (entries >= 0) & (entries < count) & (places < rows)
    table = torch.where(exists, entries * rows + places, -1)
    end = torch.full_like(padding, rows) if used is None else used
    left = torch.where((padding >= 0) & (padding <= end), end - padding, _TOO_LONG)
    return Cache(cache.k.flatten(0, 1)[:, None], cache.v.flatten(0, 1)[:, None], table), left
