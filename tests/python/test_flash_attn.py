"""The arguments that FlashAttention-2 takes at the edges, and that its own tests give it."""

import pytest

torch = pytest.importorskip("torch")

import unfused
from unfused import DEVICE, assert_near, draw, ints

from flashgen import flash_attn
from flashgen.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache

pytestmark = pytest.mark.usefixtures("device")


@pytest.mark.parametrize(
    "spell",
    [list, torch.tensor, ints, lambda x: tuple(torch.tensor(x)), lambda x: ints(x).cpu().numpy()],
)
@pytest.mark.parametrize("window", [(7, 3), (-1, -1)])
def test_a_window_is_any_pair_of_integers(spell, window):
    q, k, v, angles = draw(*[(2, 20, 2, 64)] * 3, (20, 16))

    def step(size):
        new = q[:, :3], q[:, 3:6], angles.cos(), angles.sin()
        return flash_attn_with_kvcache(q[:, :3], k.clone(), v.clone(), *new, 12, window_size=size)

    for attend in (lambda size: flash_attn_func(q, k, v, window_size=size), step):
        assert torch.equal(attend(spell(window)), attend(window))


def test_a_negative_softcap_is_none():
    x = draw(*[(2, 20, 2, 64)] * 3)
    assert torch.equal(flash_attn_func(*x, softcap=-1.0), flash_attn_func(*x))


def test_autocast_leaves_16_bits_as_they_are():
    q, k, v = draw((2, 1, 2, 64), *[(2, 20, 2, 64)] * 2)
    offsets = ints([0, 1]), ints([0, 20]), 1, 20

    def outputs():
        packed = flash_attn_varlen_func(q[0], k[0], v[0], *offsets)
        return (
            flash_attn_func(q, k, v),
            packed,
            flash_attn_with_kvcache(q, k, v, q, q, cache_seqlens=7),
        )

    outputs()  # after which the cache changes no more
    want = outputs()
    with torch.autocast(DEVICE, torch.float16):
        torch.testing.assert_close(outputs(), want)
        torch.testing.assert_close(torch.compile(outputs, fullgraph=True, backend="eager")(), want)


def test_any_number_of_splits_is_a_hint():
    x = draw((2, 1, 2, 64), *[(2, 20, 2, 64)] * 2)
    assert torch.equal(flash_attn_with_kvcache(*x, num_splits=4), flash_attn_with_kvcache(*x))


@pytest.mark.parametrize("compiled", [False, True])
def test_with_pages_only_the_backward_raises(compiled):
    q, k, v = draw((5, 4, 64), *[(2, 16, 2, 64)] * 2)
    lengths, table = (ints([0, 5]), ints([0, 27]), 5, 27), ints([[1, 0]])

    def attend(q):
        return flash_attn_varlen_func(q, k, v, *lengths, causal=True, block_table=table)

    want = attend(q)
    function = torch.compile(attend, backend="aot_eager", fullgraph=True) if compiled else attend
    got = function(q.requires_grad_())
    assert torch.equal(got, want)
    with pytest.raises(RuntimeError, match="no gradient passes through a KV cache"):
        got.sum().backward()


def decode_weights(signed, q, k, **features):
    """The softmax of one sequence [1, length, heads, d], and which of its weights were kept."""
    queries, keys = q.shape[1], k.shape[1]
    one_hot = (
        torch.eye(keys).to(q.device, torch.float64)[None, :, None].expand(-1, -1, k.shape[2], -1)
    )
    exact = unfused.attention(q.double(), k, one_hot, **features).transpose(1, 2)
    size = flash_attn._get_block_size_n(q.device, q.shape[-1], True, False)
    largest = [exact[..., j // size * size :].amax(-1) for j in range(keys)]
    found = signed[None, :, :queries, :keys]
    torch.testing.assert_close(found.abs() * torch.stack(largest, -1), exact, rtol=2**-7, atol=0)
    return ~found.signbit()


@pytest.mark.parametrize("packed", [False, True])
def test_the_weights_under_dropout(packed):
    q, k, v = draw((2, 40, 4, 64), *[(2, 150, 2, 64)] * 2)
    slopes = torch.linspace(0.01, 0.05, 4, device=DEVICE).requires_grad_()
    lengths = [(33, 150), (40, 70)] if packed else [(40, 150)] * 2
    settings = 0.25, None, True, (100, -1), 0.0, slopes, False, True
    features = {"causal": True, "window": (100, 0), "alibi_slopes": slopes.detach()}
    each = [(q[b, :m], k[b, :n], v[b, :n]) for b, (m, n) in enumerate(lengths)]
    if packed:
        rows = (torch.cat(parts) for parts in zip(*each, strict=True))
        offsets = ints([0, 33, 73]), ints([0, 150, 220])
        o, _, signed = flash_attn_varlen_func(*rows, *offsets, 40, 150, *settings)
        o = o.split([33, 40])
    else:
        o, _, signed = flash_attn_func(q, k, v, *settings)
    assert (signed.shape, signed.dtype) == ((2, 4, 128, 256), q.dtype)
    for b, sequence in enumerate(each):
        x = [t[None] for t in sequence]
        kept = decode_weights(signed[b], *x[:2], **features)
        assert abs(kept.float().mean() - 0.75) < 0.02
        plain = (
            unfused.attention(x[0].to(dtype), *x[1:], keep=kept / 0.75, **features)[0]
            for dtype in (q.dtype, torch.float64)
        )
        assert_near(o[b], *plain)


def a_step(**keywords):
    """Appends three rows to two of three entries of a cache. Returns O, and the entries changed."""
    q, k, v, *caches = draw((2, 3, 4, 64), *[(2, 3, 2, 64)] * 2, *[(3, 32, 2, 64)] * 2)
    before = caches[0].clone()
    keywords = {"cache_seqlens": ints([10, 20])} | keywords
    o = flash_attn_with_kvcache(q, *caches, k, v, causal=True, **keywords)
    return o, (caches[0] != before).flatten(1).any(1).tolist()


@pytest.mark.parametrize(
    "indices",
    [
        {"cache_seqlens": [-1, 20]},
        {"cache_seqlens": [32, 20]},
        {"cache_seqlens": [2**32 + 10, 20]},
        {"cache_batch_idx": [3, 1]},
        {"cache_batch_idx": [-1, 1]},
        {"cache_batch_idx": [2**32, 1]},
        {"cache_leftpad": [-1, 0]},
        {"cache_leftpad": [33, 0]},
        {"cache_leftpad": [2**32, 0]},
        {"cache_leftpad": [4, 0], "cache_seqlens": [32, 20]},
        {"cache_leftpad": [0, 0], "cache_batch_idx": [2**59, 1]},
    ],
    ids=str,
)
def test_an_index_out_of_range_gives_nan_and_writes_nothing(indices):
    o, changed = a_step(**{name: torch.tensor(x, device=DEVICE) for name, x in indices.items()})
    assert o[0].isnan().all()
    torch.testing.assert_close(o[1], a_step()[0][1])
    assert changed == [False, True, False]


def test_mistakes_that_the_host_can_see_are_named():
    (angles,) = draw((12, 16))
    rotary = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}
    assert a_step(cache_seqlens=29)[0].isfinite().all()
    assert a_step(cache_seqlens=9, **rotary)[0].isfinite().all()
    for keywords, words in [
        ({"cache_seqlens": -1}, "cache_seqlens is -1"),
        ({"cache_seqlens": 30}, "a request holds 0 to 32 keys"),
        ({"cache_seqlens": 10, **rotary}, "rotary_cos needs 13 positions"),
        ({"cache_seqlens": ints([1])}, "cache_seqlens has shape"),
        ({"cache_leftpad": ints([1])}, "cache_leftpad has shape"),
        ({"cache_batch_idx": ints([0, 1]).float()}, "cache_batch_idx is torch.float32"),
    ]:
        with pytest.raises(ValueError, match=words):
            a_step(**keywords)


@pytest.mark.parametrize("causal", [True, False])
def test_a_compiled_step_with_rotary(causal):
    q, k, v, *caches = draw((2, 3, 4, 64), *[(2, 3, 2, 64)] * 2, *[(3, 32, 2, 64)] * 2)
    (angles,) = draw((32, 16))
    given = angles.cos(), angles.sin(), ints([10, 20]), ints([2, 0]), ints([3, 0])

    def step(*caches):
        return flash_attn_with_kvcache(q, *caches, k, v, *given, causal=causal), *caches

    want = step(*(x.clone() for x in caches))
    torch.compiler.reset()
    got = torch.compile(step, backend="aot_eager", fullgraph=True)(*caches)
    assert all(map(torch.equal, got, want))
