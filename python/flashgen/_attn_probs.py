"""The weights that FlashAttention returns under dropout, for testing. They take quadratic memory.

They are [batch, heads, queries, keys], with both lengths rounded up to a multiple of 128. A weight
is exp(score - m), where m is the row's largest score in that block of keys and all later ones. It
is negative if it was dropped.
"""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import pad

from flashgen import _device, _operators, _options
from flashgen._options import Options, Tensors

_ROUNDING = 128
_PROBED = 64  # keys in a call, and so its head dim


def block_size(device: torch.device, head_dim: int, is_dropout: bool, is_causal: bool) -> int:
    """The keys in a block. Only its values under dropout bear on the weights."""
    return 128 if head_dim <= 32 else 32 if 96 < head_dim <= 128 else 64


def _kept(options: Options, q: Tensor, keys: int, seed: Tensor) -> Tensor:
    """Asks the kernel: with equal scores and one-hot values, O is 0 where a weight is dropped."""
    batch, queries, heads, _ = q.shape
    zeros = q.new_zeros(batch, queries, heads, _PROBED)
    one_hot = torch.eye(_PROBED, dtype=q.dtype, device=q.device).repeat(batch, 1, 1)[:, :, None]
    parts = []
    for first in range(0, keys, _PROBED):
        v = pad(one_hot, (0, 0, 0, 0, first, 0))
        t = {"q": zeros, "k": v, "v": v, "dropout_offset": seed}
        parts.append(_operators.attention(Options(dropout=options.dropout), t, False)[0] != 0)
    return torch.cat(parts, -1).transpose(1, 2)


def _scores(
    options: Options, t: Tensors, q: Tensor, k: Tensor, len_q: Tensor, len_k: Tensor
) -> Tensor:
    scale = q.shape[-1] ** -0.5 if options.scale is None else options.scale
    k = k.repeat_interleave(q.shape[2] // k.shape[2], 2)
    with torch.autocast(_device.TYPE, enabled=False):
        s = torch.einsum("bihd,bjhd->bhij", q.float(), k.float()) * scale
    if options.softcap:
        s = options.softcap * torch.tanh(s / options.softcap)
    i = torch.arange(q.shape[1], device=q.device)[:, None]
    j = torch.arange(k.shape[1], device=q.device)
    len_q, len_k = len_q.view(-1, 1, 1, 1), len_k.view(-1, 1, 1, 1)
    ahead = j - (i + len_k - len_q)
    if "alibi_slopes" in t:
        s = s - t["alibi_slopes"][..., None, None].float() * ahead.abs()
    seen = (i < len_q) & (j < len_k)
    if options.window_left >= 0:
        seen = seen & (-ahead <= options.window_left)
    if options.causal or options.window_right >= 0:
        seen = seen & (ahead <= (0 if options.causal else options.window_right))
    return s.masked_fill(~seen, -torch.inf)


def _rows(x: Tensor, starts: Tensor, longest: int) -> Tensor:
    """From [tokens, heads, d] to [batch, rounded length, heads, d]. The padding is junk."""
    steps = torch.arange(longest + -longest % _ROUNDING, device=x.device)
    return x.detach()[(starts[:, None] + steps).clamp(0, x.shape[0] - 1)]


def packed(options: Options, t: Tensors, max_seqlen_q: int, max_seqlen_k: int) -> Tensor:
    if not options.dropout or t["q"].numel() == 0 or t["k"].numel() == 0:
        return t["q"].new_empty(0)
    offsets_q, offsets_k = t["cu_seqlens_q"], t["cu_seqlens_k"]
    q = _rows(t["q"], offsets_q[:-1], _options.whole("max_seqlen_q", max_seqlen_q))
    k = _rows(t["k"], offsets_k[:-1], _options.whole("max_seqlen_k", max_seqlen_k))
    s = _scores(options, t, q, k, offsets_q.diff(), offsets_k.diff())
    blocks = s.unflatten(-1, (-1, block_size(q.device, q.shape[-1], True, bool(options.causal))))
    largest = blocks.amax(-1).flip(-1).cummax(-1).values.flip(-1).nan_to_num(neginf=0)
    weights = (blocks - largest[..., None]).exp().flatten(-2).to(q.dtype)
    return torch.where(_kept(options, q, k.shape[1], t["dropout_offset"]), weights, -weights)


def dense(options: Options, t: Tensors) -> Tensor:
    q, k = t["q"], t["k"]
    if not options.dropout:
        return q.new_empty(0)
    sequences = torch.arange(q.shape[0] + 1, device=q.device)
    flat = {**t, "q": q.flatten(0, 1), "k": k.flatten(0, 1)}
    flat.update({"cu_seqlens_q": sequences * q.shape[1], "cu_seqlens_k": sequences * k.shape[1]})
    return packed(options, flat, q.shape[1], k.shape[1])
