"""The stand-ins for FlashAttention-2's and PyTorch's functions."""

import pytest

torch = pytest.importorskip("torch")

import unfused
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from unfused import DEVICE, assert_matches, draw, ints

import flashgen
from flashgen import flash_attn

pytestmark = pytest.mark.usefixtures("device")


def compare_with_pytorch(*inputs, gradients=True, **keywords):
    def theirs(*x):
        # In the inputs' own dtype, as the rule for errors has it.
        allow = getattr(torch.backends.cuda, "allow_fp16_bf16_reduction_math_sdp", lambda _: None)
        allow(True)
        try:
            with sdpa_kernel(SDPBackend.MATH):
                return torch.nn.functional.scaled_dot_product_attention(*x, **keywords)
        finally:
            allow(False)

    def ours(*x):
        return flashgen.scaled_dot_product_attention(*x, **keywords)

    assert_matches(ours, theirs, *inputs, gradients=gradients)


@pytest.mark.parametrize(
    ("query", "key", "value", "keywords"),
    [
        ((2, 3), (2, 3), (2, 3), {}),
        ((2, 3), (2, 3), (2, 3), {"is_causal": True, "scale": 0.3}),
        ((), (), (), {}),
        ((3,), (3,), (3,), {}),
        ((2, 3, 2), (2, 1, 2), (3, 2), {}),
        ((2, 4), (1, 1), (1, 1), {}),
        ((2, 1), (2, 3), (2, 3), {}),
        ((2, 6), (2, 2), (2, 2), {"enable_gqa": True}),
        ((2, 6), (2, 2), (2, 3), {"enable_gqa": True}),
    ],
)
def test_sdpa_shapes(query, key, value, keywords):
    compare_with_pytorch(*draw((*query, 9, 64), (*key, 20, 64), (*value, 20, 64)), **keywords)


def test_sdpa_pads_odd_head_dims():
    compare_with_pytorch(*draw((2, 3, 9, 60), (2, 3, 20, 60), (2, 3, 20, 57)))


@pytest.mark.parametrize("shape", [(9, 20), (2, 1, 1, 1, 20), (2, 3, 2, 9, 20)])
def test_sdpa_masks(shape):
    *inputs, noise = draw((2, 3, 2, 9, 64), *[(2, 3, 2, 20, 64)] * 2, shape)
    compare_with_pytorch(*inputs, attn_mask=noise > 0)
    compare_with_pytorch(*inputs, noise)


@pytest.mark.parametrize("is_causal", [False, True])
def test_sdpa_in_generation(is_causal):
    inputs = draw((2, 4, 2, 64), *[(2, 2, 50, 64)] * 2)
    compare_with_pytorch(*inputs, gradients=False, enable_gqa=True, is_causal=is_causal)


@pytest.mark.parametrize("gradients", [True, False])
def test_sdpa_applies_a_mask_and_is_causal_together(gradients):
    *inputs, noise = draw((2, 2, 9, 64), *[(2, 2, 20, 64)] * 2, (9, 20))
    seen = torch.ones_like(noise, dtype=torch.bool).tril()
    assert_matches(
        lambda *x: flashgen.scaled_dot_product_attention(*x, noise > -1, is_causal=True),
        lambda *x: unfused.attention(
            *(t.transpose(1, 2) for t in x), mask=seen & (noise > -1)
        ).transpose(1, 2),
        *inputs,
        gradients=gradients,
    )


def test_sdpa_can_drop_every_weight():
    results = unfused.with_gradients(
        lambda *x: flashgen.scaled_dot_product_attention(*x, dropout_p=1.0),
        draw(*[(2, 2, 9, 64)] * 3),
    )
    assert not any(x.any() for x in results)


def test_sdpa_on_jagged_tensors():
    offsets = ints([0, 7, 20]).long()

    def ours(*x):
        nested = (torch.nested.nested_tensor_from_jagged(t, offsets).transpose(1, 2) for t in x)
        o = flashgen.scaled_dot_product_attention(*nested, is_causal=True)
        return o.transpose(1, 2).values()

    def plain(*x):
        parts = zip(*(t[None].split([7, 13], 1) for t in x), strict=True)
        return torch.cat([unfused.attention(*part, causal=True)[0] for part in parts])

    assert_matches(ours, plain, *draw(*[(20, 2, 64)] * 3))


def test_sdpa_causal_biases():
    inputs = draw((2, 2, 9, 64), *[(2, 2, 20, 64)] * 2)
    for bias, causal in ((causal_lower_right, True), (causal_upper_left, "top_left")):
        got = flashgen.scaled_dot_product_attention(*inputs, bias(9, 20))
        want = flashgen.attention(*(x.transpose(1, 2) for x in inputs), causal=causal)
        assert torch.equal(got.transpose(1, 2), want)


def test_dropout_reaches_the_kernel():
    (x,) = draw((2, 9, 9, 64))
    outputs = []
    for attend in (
        lambda: flashgen.attention(x, x, x, dropout=0.5),
        lambda: flash_attn.flash_attn_func(x, x, x, 0.5),
        lambda: flashgen.scaled_dot_product_attention(
            *[x.transpose(1, 2)] * 3, None, 0.5
        ).transpose(1, 2),
    ):
        torch.manual_seed(0)
        outputs.append(attend())
    assert all(torch.equal(o, outputs[0]) for o in outputs)


def test_all_six_forms_of_flash_attention():
    (slopes,) = draw((2,), dtype=torch.float32)
    settings = 0.0, 0.2, True, (7, 3), 4.0, slopes.abs()
    same = {"scale": 0.2, "causal": True, "window": (7, 0), "softcap": 4.0}
    cu, fa = ints([0, 20, 40]), flash_attn

    def rows(x):
        return x.flatten(0, 1)

    for form in (
        lambda x: fa.flash_attn_func(*x.unbind(2), *settings),
        lambda x: fa.flash_attn_qkvpacked_func(x, *settings),
        lambda x: fa.flash_attn_kvpacked_func(x[:, :, 0], x[:, :, 1:], *settings),
        lambda x: fa.flash_attn_varlen_func(*rows(x).unbind(1), cu, cu, 20, 20, *settings),
        lambda x: fa.flash_attn_varlen_qkvpacked_func(rows(x), cu, 20, *settings),
        lambda x: fa.flash_attn_varlen_kvpacked_func(
            rows(x)[:, 0], rows(x)[:, 1:], cu, cu, 20, 20, *settings
        ),
    ):
        assert_matches(
            lambda x, form=form: form(x).view(2, 20, 2, 64),
            lambda x: unfused.attention(*x.unbind(2), alibi_slopes=slopes.abs(), **same),
            *draw((2, 20, 3, 2, 64)),
        )


def test_return_attn_probs_gives_the_lse():
    inputs = draw(*[(2, 20, 2, 64)] * 3)
    o, lse, weights = flash_attn.flash_attn_func(*inputs, return_attn_probs=True)
    assert all(map(torch.equal, (o, lse), flashgen.attention(*inputs, return_lse=True)))
    assert weights.numel() == 0


def test_varlen_with_a_block_table():
    def ours(q, k, v):
        lengths = ints([0, 5]), ints([0, 27]), 5, 27
        table = ints([[1, 0]])
        return flash_attn.flash_attn_varlen_func(q, k, v, *lengths, causal=True, block_table=table)

    def plain(q, k, v):
        keys = (x.flip(0).flatten(0, 1)[None, :27] for x in (k, v))
        return unfused.attention(q[None], *keys, causal=True)[0]

    assert_matches(ours, plain, *draw((5, 4, 64), *[(2, 16, 2, 64)] * 2), gradients=False)


@pytest.mark.parametrize(
    ("causal", "rows", "entries", "padding"),
    [(True, 3, None, None), (False, 3, [2, 0], None), (True, 1, [1, 2], [4, 0])],
)
def test_with_kvcache(causal, rows, entries, padding):
    before, (angles,) = [10, 25], draw((32, 16), dtype=torch.float32)
    given = {"cache_batch_idx": entries, "cache_leftpad": padding, "cache_seqlens": before}
    keywords = {name: ints(x) for name, x in given.items() if x}

    def ours(q, k_cache, v_cache, k, v):
        caches = k_cache.clone(), v_cache.clone()
        o = flash_attn.flash_attn_with_kvcache(
            q, *caches, k, v, angles.cos(), angles.sin(), causal=causal, **keywords
        )
        return o, *caches

    def plain(q, k_cache, v_cache, k, v):
        k_cache, v_cache, outputs = k_cache.clone(), v_cache.clone(), []
        for b, (entry, first, n) in enumerate(
            zip(entries or [0, 1], padding or [0, 0], before, strict=True)
        ):
            new = slice(n, n + rows)
            k_cache[entry, new] = unfused.rotate(k[b, None], angles[None, new], True)[0]
            v_cache[entry, new] = v[b]
            places = n + torch.arange(3, device=DEVICE) * causal
            turned = unfused.rotate(q[b, None], angles[None, places], True)
            seen = (x[entry, None, first : n + rows] for x in (k_cache, v_cache))
            outputs.append(unfused.attention(turned, *seen, causal=causal))
        return torch.cat(outputs), k_cache, v_cache

    inputs = draw((2, 3, 4, 64), *[(3, 32, 2, 64)] * 2, *[(2, rows, 2, 64)] * 2)
    assert_matches(ours, plain, *inputs, gradients=False)


def test_what_is_not_honoured_is_named():
    (x,) = draw((2, 4, 4, 64))
    sdpa, with_kvcache = flashgen.scaled_dot_product_attention, flash_attn.flash_attn_with_kvcache
    plain, table = (x, x, x), ints([[0], [1]])
    for function, inputs, keywords, words in [
        (sdpa, (x, x[:, :2], x[:, :2]), {}, "enable_gqa is False"),
        (sdpa, (x, x[:, :3], x[:, :2]), {"enable_gqa": True}, "key has 3 heads"),
        (sdpa, (*plain, causal_upper_left(4, 4), 0.0, True), {}, "is_causal must be False"),
        (sdpa, plain, {"attn_mask": table}, "attn_mask has dtype"),
        (sdpa, (x.float(),) * 3, {}, "dtype torch.float32"),
        (flash_attn.flash_attn_qkvpacked_func, (x,), {}, "qkv has shape"),
        (with_kvcache, plain, {"block_table": table, "cache_leftpad": table[0]}, "cache_leftpad"),
        (with_kvcache, plain, {"rotary_cos": x, "rotary_sin": x}, "need new keys"),
        (with_kvcache, (*plain, x, x), {}, "need cache_seqlens"),
    ]:
        with pytest.raises(ValueError, match=words):
            function(*inputs, **keywords)
