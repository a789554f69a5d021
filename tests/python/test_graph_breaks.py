"""Rarer arguments compile as one graph too. Meta tensors keep this quick: no kernel runs."""

from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from torch.nn.attention.bias import causal_lower_right

import flashgen
from flashgen import flash_attn as fa

VARIANT = Path(__file__).parents[2] / "examples/variants/prefix_lm.lua"


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


q, k, v = empty(2, 3, 4, 64), empty(2, 40, 4, 64), empty(2, 40, 4, 64)
new, angles, slopes = empty(2, 3, 4, 64), empty(40, 16), empty(4, dtype=torch.float32)
fp8, mask = empty(2, 40, 4, 64, dtype=torch.float8_e4m3fn), empty(3, 40, dtype=torch.bool)
each, offsets, table = (empty(*shape, dtype=torch.int32) for shape in ([2], [3], [2, 1]))
packed, lse = (
    (empty(6, 4, 64), empty(80, 4, 64), empty(80, 4, 64)),
    empty(2, 4, 3, dtype=torch.float32),
)
first = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
window, rotary = torch.tensor([7, 3]), {"rotary_cos": angles, "rotary_sin": angles}
sdpa, with_kvcache = flashgen.scaled_dot_product_attention, fa.flash_attn_with_kvcache

CALLS = {
    "features": (
        flashgen.attention,
        (q, k, v),
        {"scale": 0.2, "softcap": 3.0, "dropout": 0.1, "chunk": 8, "window": [4, None]},
    ),
    "steered": (
        flashgen.attention,
        (q, k, v),
        {"causal": "top_left", "family": "sm80", "shared_limit": 101376, "batch_invariant": True},
    ),
    "variant-path": (
        flashgen.attention,
        (q, k, v),
        {"variant": VARIANT, "inputs": {"a": 3, "b": 0.5, "c": each}},
    ),
    "variant-name": (flashgen.attention, (q, k, v), {"variant": str(VARIANT)}),
    "fp8": (
        flashgen.attention_with_cache,
        (q, fp8, fp8),
        {"k_scale": 0.5, "v_scale": slopes, "block_table": table, "decode": True},
    ),
    "tree": (
        flashgen.attention_with_cache,
        (q, k, v),
        {"tree": mask[:, :3], "out": new, "return_lse": True},
    ),
    "append": (
        flashgen.append,
        (fp8, empty(*fp8.shape, dtype=fp8.dtype), new, new),
        {
            "q": q,
            "k_scale": 2.0,
            "positions": table.expand(2, 3),
            "rotary_interleaved": True,
            **rotary,
        },
    ),
    "merge": (flashgen.merge, (q, lse, new, lse), {}),
    "sdpa-mask": (sdpa, (*first, mask, 0.1, True), {"scale": 0.2}),
    "sdpa-bias": (sdpa, (*first, causal_lower_right(3, 40)), {}),
    "sdpa-broadcast": (
        sdpa,
        (empty(5, 2, 6, 3, 64), empty(2, 2, 40, 64), empty(1, 3, 40, 64), empty(5, 1, 1, 3, 40)),
        {"enable_gqa": True},
    ),
    "sdpa-few-axes": (sdpa, (empty(3, 64), empty(4, 40, 64), empty(40, 64), None, 1.0), {}),
    "func": (fa.flash_attn_func, (q, k, v, 0.1, 0.2, True, (7, 3), -1.0, slopes, True), {}),
    "func-window": (fa.flash_attn_func, (q, k, v), {"window_size": window}),
    "func-weights": (
        fa.flash_attn_func,
        (q, k, v, 0.1),
        {"causal": True, "return_attn_probs": True},
    ),
    "qkvpacked": (
        fa.flash_attn_qkvpacked_func,
        (empty(2, 9, 3, 4, 64),),
        {"return_attn_probs": True},
    ),
    "varlen-weights": (
        fa.flash_attn_varlen_func,
        (*packed, offsets, offsets, 3, 40, 0.1),
        {"return_attn_probs": True},
    ),
    "varlen-paged": (
        fa.flash_attn_varlen_func,
        (packed[0], k, v, offsets, offsets, 3, 40),
        {"block_table": table},
    ),
    "varlen-qkvpacked": (fa.flash_attn_varlen_qkvpacked_func, (empty(9, 3, 4, 64), offsets, 9), {}),
    "varlen-kvpacked": (
        fa.flash_attn_varlen_kvpacked_func,
        (packed[0], empty(80, 2, 4, 64), offsets, offsets, 3, 40),
        {},
    ),
    "kvcache-number": (
        with_kvcache,
        (q, k, v, new, new),
        {"cache_seqlens": 7, "window_size": (9, 0), **rotary},
    ),
    "kvcache-paged": (
        with_kvcache,
        (q, k, v, new, new),
        {"cache_seqlens": each, "block_table": table, "num_splits": 1, **rotary},
    ),
    "kvcache-padded": (
        with_kvcache,
        (q, k, v),
        {"cache_leftpad": each, "alibi_slopes": slopes, "return_softmax_lse": True},
    ),
    "kvcache-window": (
        with_kvcache,
        (q, k, v, new, new),
        {"cache_seqlens": each, "window_size": window, "causal": True, **rotary},
    ),
}


def shapes(result):
    return [x.shape for x in (result if isinstance(result, tuple) else [result])]


@pytest.mark.parametrize(
    ("name", "dynamic"),
    [(name, False) for name in CALLS] + [(name, True) for name in CALLS if "weights" not in name],
)
def test_one_graph(name, dynamic):
    """The weights under dropout take long to trace with symbolic lengths."""
    function, args, keywords = CALLS[name]
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=dynamic, backend="eager")
    assert shapes(compiled(*args, **keywords)) == shapes(function(*args, **keywords))
