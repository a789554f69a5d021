"""FP8 products: e4m3 tensors with scales, and the quantiser."""

import itertools

import pytest

torch = pytest.importorskip("torch")

import unfused
from conftest import WHOLE_SWEEPS
from manual import blocks
from unfused import DEVICE, draw, ints

import flashgen
from flashgen import flash_attn_interface as fa3

HOPPER = DEVICE == "cpu" or torch.cuda.get_device_capability()[0] == 9
pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.skipif(not HOPPER, reason="no Hopper")]
slow = pytest.mark.skipif(DEVICE == "cpu" and not WHOLE_SWEEPS, reason="not in the sample")

E4M3 = torch.float8_e4m3fn
OF_WEIGHTS = 3e-2  # the relative error that their rounding may cause
QUANTIZED = 4.5e-2  # and with the quantiser's rounding of Q, K and V
ALL_IN_E4M3 = 6e-2  # or with all three rounded to e4m3


def e4m3(*shapes, seed=0):
    return [x.to(E4M3) for x in draw(*shapes, seed=seed)]


def scales(*shapes):
    return [x.sigmoid() + 0.4 for x in draw(*shapes, dtype=torch.float32, seed=1)]


def exact(q, k, v, **features):
    return unfused.attention(q.double(), k.double(), v.double(), **features)


def error(got, wanted):
    assert got.shape == wanted.shape
    return float((got.double() - wanted).norm() / wanted.norm())


def test_scales_by_tensor_and_head_and_an_exact_lse():
    q, k, v = e4m3((2, 70, 2, 64), *[(2, 150, 1, 64)] * 2)
    of_q, of_v = scales((2, 2), (2, 1))
    given = {"causal": True, "q_scale": of_q, "k_scale": 0.75, "v_scale": of_v}
    o, lse = flashgen.attention(q, k, v, return_lse=True, **given)
    wide = (
        q.double() * of_q[:, None, :, None],
        k.double() * 0.75,
        v.double() * of_v[..., None, None],
    )
    wanted, wanted_lse = exact(*wide, causal=True, return_lse=True)
    assert o.dtype == torch.bfloat16
    assert error(o, wanted) < OF_WEIGHTS
    assert (lse - wanted_lse).abs().max() < 2e-3
    assert torch.equal(flashgen.attention(q, k, v, **given), o)


def test_packed_blocks():
    q, k, v = e4m3(*[(200, 1, 64)] * 3)
    offsets, given = [0, 70, 200], scales(*[(1, 200 // 64 + 2)] * 3)
    keywords = dict(zip(("q_scale", "k_scale", "v_scale"), given, strict=True))
    keywords |= {"cu_seqlens_q": ints(offsets), "cu_seqlens_k": ints(offsets)}
    o = flashgen.attention(q, k, v, scale_block=64, out_dtype=torch.float16, **keywords)
    assert o.dtype == torch.float16
    for b, (start, end) in enumerate(itertools.pairwise(offsets)):
        block = start // 64 + b + torch.arange(end - start) // 64
        wide = (
            x[None, start:end].double() * s[0, block, None, None]
            for x, s in zip((q, k, v), given, strict=True)
        )
        assert error(o[None, start:end], exact(*wide)) < OF_WEIGHTS
    keywords["cu_seqlens_k"] = ints([0, 999, 200])
    o = flashgen.attention(q, k, v, scale_block=64, out_dtype=torch.float16, **keywords)
    assert o.isnan().all()


@pytest.mark.parametrize("mean", [0, 1])
def test_the_error_does_not_grow_with_the_length(mean):
    def error_at(keys):
        q, k, v = draw((1, 64 if DEVICE == "cpu" else 1024, 1, 64), *[(1, keys, 1, 64)] * 2)
        q, k, v = q.to(E4M3), k.to(E4M3), (v + mean).to(E4M3)
        return error(flashgen.attention(q, k, v), exact(q, k, v))

    short, long = (
        error_at(1024),
        error_at(16384 if DEVICE == "cpu" and not WHOLE_SWEEPS else 131072),
    )
    assert max(short, long) < OF_WEIGHTS
    assert long < 1.05 * short  # two samples of one error differ by that much


def test_keys_far_below_a_sink_keep_their_weight():
    """Each is 2^-19 of the sink, which one scale for all weights would round to zero."""
    q, k, v = torch.zeros(3, 1, 16384, 1, 64, device=DEVICE)
    q[..., 0], k[:, -1, :, 0], v[:, :-1] = 13, 8, 1
    q, k, v = q[:, :1].to(E4M3), k.to(E4M3), v.to(E4M3)
    assert error(flashgen.attention(q, k, v), exact(q, k, v)) < OF_WEIGHTS


@pytest.mark.parametrize("factor", [-1.0, 0.0, 1e-25, 1e6])
def test_any_scale(factor):
    q, k, v = e4m3((1, 64, 1, 64), *[(1, 200, 1, 64)] * 2)
    q, k = (x.float().round().to(E4M3) for x in (q, k))  # whose products lose no bits
    o = flashgen.attention(q, k, v, k_scale=factor)
    assert error(o, exact(q, k.double() * factor, v)) < OF_WEIGHTS


@pytest.mark.parametrize("features", [{}, pytest.param({"softcap": 30.0}, marks=slow)])
def test_a_mean_of_k_costs_nothing_and_changes_nothing(features):
    q, k, v, mean = draw((1, 64, 2, 72), *[(1, 200, 1, 72)] * 2, (72,), dtype=torch.float16)
    k, features = k + 10 * mean, {"sinks": draw((2,))[0], **features}
    o, lse = flashgen.attention(q, k, v, quantize=True, return_lse=True, **features)
    wanted, wanted_lse = exact(q, k, v, return_lse=True, **features)
    assert o.dtype == torch.float16
    assert error(o, wanted) < QUANTIZED
    assert (lse - wanted_lse).abs().max() < 0.05


@pytest.mark.parametrize(
    ("n", "d"), [(1024, 64), *(pytest.param(*x, marks=slow) for x in ((1024, 256), (4096, 128)))]
)
def test_outliers_cost_half_of_what_they_do_with_one_scale(n, d):
    shapes = [(1, n, 1 if DEVICE == "cpu" else 8, d)] * 3
    parts = draw(*shapes), draw(*shapes, seed=1), draw(*shapes, seed=2)
    tensors = [x + 10 * y * (z > 3.09) for x, y, z in zip(*parts, strict=True)]  # 0.1% of them
    of_q, of_k, of_v = given = [float(x.abs().max()) / 448 for x in tensors]
    narrow = [(x.float() / s).to(E4M3) for x, s in zip(tensors, given, strict=True)]
    simple = flashgen.attention(*narrow, q_scale=of_q, k_scale=of_k, v_scale=of_v)
    wanted = exact(*tensors)
    assert error(flashgen.attention(*tensors, quantize=True), wanted) < error(simple, wanted) / 2


@pytest.mark.parametrize("quantize", [False, True])
def test_nan_reaches_just_the_rows_that_see_it(quantize):
    d = 48 if quantize else 64  # the quantiser spreads that over 64 columns
    q, k, v = (draw if quantize else e4m3)((2, 70, 2, d), *[(2, 150, 1, d)] * 2)
    wanted = exact(q, k, v, causal=True)
    q[0, 3, 1, 5] = k[0, 140, 0, 9] = v[1, 130, 0, 7] = torch.nan
    o = flashgen.attention(q, k, v, causal=True, quantize=quantize)
    spoilt = torch.zeros_like(o, dtype=torch.bool)
    spoilt[0, 3, 1] = spoilt[0, 60:] = spoilt[1, 50:, :, 7] = True
    assert torch.equal(o.isnan(), spoilt)
    assert error(o[~spoilt], wanted[~spoilt]) < (QUANTIZED if quantize else OF_WEIGHTS)


def test_the_quantiser_takes_any_size_and_saturates_at_infinity():
    q, k, v = draw((2, 70, 2, 64), *[(2, 150, 1, 64)] * 2)
    o = flashgen.attention(q * 2**-40, k * 2**40, v * 2**30, causal=True, quantize=True)
    assert torch.equal(o * 2**-30, flashgen.attention(q, k, v, causal=True, quantize=True))
    q[0, 3, 1, 5] = k[0, 10, 0, 9] = v[1, 13, 0, 7] = torch.inf
    assert flashgen.attention(q, k, v, causal=True, quantize=True).isfinite().all()


@pytest.mark.parametrize("spoilt", [False, True], ids=["main loop", "slow path"])
def test_a_large_key_costs_its_neighbours_no_precision(spoilt):
    q, k, v = draw((2, 70, 2, 64), *[(2, 150, 1, 64)] * 2)
    k[:, ::3] /= 4
    k[:, -1] *= 50  # only the last query sees it
    wanted = exact(q, k, v, causal=True)
    if spoilt:
        v[:, -1] = torch.nan
    o = flashgen.attention(q, k, v, causal=True, quantize=True)
    assert error(o[:, :-1], wanted[:, :-1]) < QUANTIZED


def test_large_scores_keep_their_order():
    k, v = draw(*[(1, 150, 1, 64)] * 2)
    for scale in (10.0, 1e6):  # either side of the limit for one FMA
        o = flashgen.attention(k[:, :70], k, v, scale=scale, quantize=True)
        assert error(o, v[:, :70].double()) < OF_WEIGHTS


def test_pages_with_nan_behind_a_window():
    q, k, v = e4m3((1, 40, 2, 64), *[(40, 16, 1, 64)] * 2)
    table, (of_q,) = ints([list(range(39, -1, -1))]), scales((1, 1))
    dense = (x.double()[table].flatten(1, 2)[:, :630] for x in (k, v))
    wanted = 3 * exact(q.double() * of_q, *dense, causal=True, window=(400, 0))
    k[0, 6:] = v[0, 6:] = k[29] = v[29] = torch.nan
    given = {"q_descale": of_q, "v_descale": torch.full_like(of_q, 3), "window_size": (400, 0)}
    o = fa3.flash_attn_with_kvcache(
        q, k, v, cache_seqlens=630, page_table=table, causal=True, **given
    )
    assert error(o, wanted) < OF_WEIGHTS
    given = {"q_scale": of_q, "v_scale": 3, "seqused_k": ints([630]), "block_table": table}
    out = torch.empty_like(o)
    flashgen.attention_with_cache(q, k, v, causal=True, window=(400, 0), out=out, **given)
    assert torch.equal(out, o)


def test_flash_attention_3s_descales():
    q, k, v = e4m3((2, 70, 4, 64), *[(2, 150, 2, 64)] * 2)
    of_q, of_k, of_v = scales(*[(2, 2)] * 3)
    given = {"q_scale": of_q.repeat_interleave(2, 1), "k_scale": of_k, "v_scale": of_v}
    o = fa3.flash_attn_func(q, k, v, None, True, None, of_q, of_k, of_v)
    assert torch.equal(o, flashgen.attention(q, k, v, causal=True, **given))
    if DEVICE != "cpu" or WHOLE_SWEEPS:
        packed = *(x.flatten(0, 1) for x in (q, k, v)), ints([0, 70, 140]), ints([0, 150, 300])
        descales = {"q_descale": of_q, "k_descale": of_k, "v_descale": of_v}
        same = fa3.flash_attn_varlen_func(*packed, 70, 150, causal=True, **descales)
        assert torch.equal(same, o.flatten(0, 1))


@slow
def test_under_torch_compile():
    def both(q, k, v):
        narrow = (x.to(E4M3) for x in (q, k, v))
        return (
            flashgen.attention(q, k, v, causal=True, quantize=True),
            flashgen.attention(*narrow, causal=True, k_scale=0.5, out_dtype=torch.float16),
        )

    tensors = draw((2, 70, 2, 64), *[(2, 150, 1, 64)] * 2)
    compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, compiled(*tensors), both(*tensors)))


def test_mistakes_are_named():
    q, k, v = draw((2, 70, 2, 64), *[(2, 150, 1, 64)] * 2)
    narrow = [x.to(E4M3) for x in (q, k, v)]
    for tensors, keywords, words in [
        ((q, k, v), {"k_scale": 2.0}, "k_scale is given, but q is not float8_e4m3fn"),
        ((q, k, v), {"out_dtype": torch.float16}, "out_dtype is given"),
        ((narrow[0], k, v), {}, "k has dtype torch.bfloat16; allowed: torch.float8_e4m3fn"),
        (narrow, {"quantize": True}, "quantize takes 16-bit tensors"),
        (narrow, {"out_dtype": torch.float32}, "out_dtype is torch.float32; allowed"),
        (narrow, {"q_scale": scales((3,))[0]}, r"q_scale has shape \[3\]; it must broadcast"),
        (narrow, {"v_scale": scales((2,))[0], "scale_block": 64}, r"broadcast to \[2, 1, 3\]"),
    ]:
        with pytest.raises(ValueError, match=words):
            flashgen.attention(*tensors, **keywords)
    o = flashgen.attention(q.requires_grad_(), k, v, causal=True, quantize=True)
    with pytest.raises(RuntimeError, match="FP8 products have no backward"):
        o.sum().backward()


@slow
def test_the_page():
    names = {}
    for _, code in blocks("docs/fp8.md", "python"):
        exec(code.replace("cuda", DEVICE).replace("8192, 16", "200, 2"), names)
    wanted = exact(*(names[x] for x in "qkv"), causal=True)
    assert error(names["o"], wanted) < QUANTIZED
    assert error(names["from_e4m3"], wanted) < ALL_IN_E4M3
