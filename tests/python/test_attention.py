"""flashgen.attention against PyTorch in float64, at sizes that only a GPU can take."""

import pytest

import flashgen

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")


def draw(*shapes, dtype=torch.bfloat16):
    torch.manual_seed(0)
    return [torch.randn(*shape, device="cuda", dtype=dtype) for shape in shapes]


def reference(q, k, v, causal=False, scale=None):
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    s = torch.einsum("bihd,bjhd->bhij", q, k) * (q.shape[-1] ** -0.5 if scale is None else scale)
    if causal:
        shift = 0 if causal == "top_left" else k.shape[1] - q.shape[1]
        s = s.masked_fill(~torch.ones_like(s[0, 0], dtype=torch.bool).tril(shift), -torch.inf)
    return torch.einsum("bhij,bjhd->bihd", s.softmax(-1), v), s.logsumexp(-1)


def ours(*inputs, **options):
    return flashgen.attention(*inputs, return_lse=True, **options)


def with_gradients(attend, q, k, v, *grads, **options):
    """O, dQ, dK and dV. `grads` is dO, and perhaps dLSE."""
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    outputs = attend(*inputs, **options)
    return [outputs[0].detach(), *torch.autograd.grad(outputs[: len(grads)], inputs, grads)]


def exact(*tensors, **options):
    return with_gradients(reference, *(x.double() for x in tensors), **options)


def errors(got, want):
    return [float((a - b).norm() / b.norm()) for a, b in zip(got, want, strict=True)]


def assert_close(got, want):
    found = errors(got, want)
    assert all(error < 3.5e-3 for error in found), found


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize(
    ("dtype", "forward", "backward"),
    [(torch.bfloat16, 2.5e-3, 2.6e-3), (torch.float16, 3.2e-4, 3.3e-4)],
)
@pytest.mark.parametrize(
    "target", [{}, {"family": "sm80"}, {"family": "sm80", "shared_limit": 101376}]
)
def test_accuracy_at_4096(dtype, forward, backward, deterministic, target):
    x = draw(*[(4, 4096, 16, 128)] * 4, dtype=dtype)
    got = with_gradients(ours, *x, deterministic=deterministic, **target)
    want = [
        torch.cat(parts)
        for parts in zip(*(exact(*(t[b : b + 1] for t in x)) for b in range(4)), strict=True)
    ]
    found = errors(got, want)
    print(f"{dtype}, {target}, O, dQ, dK, dV:", *(f"{error:.3e}" for error in found))
    assert found[0] <= forward
    assert all(error <= backward for error in found[1:])


@pytest.mark.parametrize("options", [{}, {"causal": True, "scale": -0.05}, {"causal": "top_left"}])
def test_lse_and_its_gradient(options):
    q, k, v, d_o, d_lse = draw(
        (2, 300, 6, 192), (2, 500, 2, 192), (2, 500, 2, 128), (2, 300, 6, 128), (2, 6, 300)
    )
    x = q, k, v, d_o, d_lse.float()
    assert_close(with_gradients(ours, *x, **options), exact(*x, **options))
    lse = reference(q.double(), k.double(), v.double(), **options)[1]
    assert (ours(q, k, v, **options)[1] - lse).abs().max() < 1e-4

    q.requires_grad_()
    (dq,) = torch.autograd.grad(ours(q, k, v, **options)[1].sum(), q)
    assert_close([dq], exact(q, k, v, d_o * 0, torch.ones_like(d_lse), **options)[1:2])


def test_any_layout_gives_the_same_bits():
    qkv, d_o = draw((2, 32, 3, 4, 128), (1, 1, 1, 1))
    q, k, v = qkv[:, :, 0], qkv[:, :, 1, :1], qkv[:, :, 2, :1]
    d_o = d_o.expand(q.shape)
    want = with_gradients(ours, *(x.contiguous() for x in (q, k, v, d_o)), deterministic=True)

    def shifted(x, by):
        return torch.cat([x.new_zeros(by), x.flatten()])[by:].view(x.shape)

    sequence_major = d_o.transpose(0, 1).contiguous().transpose(0, 1)
    for x in ((q, k, v, d_o), (shifted(q, 1), shifted(k, 2), shifted(v, 3), sequence_major)):
        assert all(map(torch.equal, with_gradients(ours, *x, deterministic=True), want))


def test_packed_sequences_and_padding():
    offsets = [0, 144, 144, 432, 944]
    x = draw(*[(946, 16, 64)] * 4)
    cu = torch.tensor(offsets, device="cuda", dtype=torch.int32)
    got = with_gradients(ours, *x, causal=True, cu_seqlens_q=cu, cu_seqlens_k=cu)
    for rows in (slice(0, 144), slice(144, 432), slice(432, 944)):
        assert_close([t[None, rows] for t in got], exact(*(t[None, rows] for t in x), causal=True))
    assert not any(t[944:].any() for t in got)


@pytest.mark.parametrize(("batch", "len_q", "len_k"), [(0, 5, 5), (2, 0, 5), (2, 5, 0)])
def test_empty_tensors(batch, len_q, len_k):
    x = draw(*((batch, n, 2, 64) for n in (len_q, len_k, len_k, len_q)))
    got = with_gradients(ours, *x)
    assert [t.shape for t in got[1:]] == [t.shape for t in x[:3]]
    assert not any(t.any() for t in got)


def test_offsets_beyond_32_bits():
    q, d_o, k, v = draw(*[(704, 256, 1, 128)] * 2, *[(24000, 704, 1, 128)] * 2)
    x = q, k.transpose(0, 1), v.transpose(0, 1), d_o
    got = with_gradients(ours, *x)
    for b in (slice(0, 1), slice(703, 704)):
        assert_close([t[b] for t in got], exact(*(t[b] for t in x)))


def test_a_workspace_beyond_32_bits():
    x = draw(*[(4400, 256, 8, 128)] * 4)
    got = with_gradients(ours, *x)
    assert_close([t[-2:] for t in got], exact(*(t[-2:] for t in x)))


@pytest.mark.parametrize(("batch", "d"), [(65536, 64), (300_000, 8)])
def test_batches_beyond_a_grid_axis(batch, d):
    x = draw(*[(batch, 4, 8, d)] * 4, dtype=torch.float16)
    assert_close(with_gradients(ours, *x), exact(*x))


def test_the_same_bits_on_every_run():
    x = draw(*((2, 2048, heads, 128) for heads in (16, 2, 2, 16)))
    first = with_gradients(ours, *x, causal=True, deterministic=True)
    for _ in range(100):
        assert all(
            map(torch.equal, with_gradients(ours, *x, causal=True, deterministic=True), first)
        )


def test_a_first_call_inside_a_graph():
    x = draw(*[(2, 333, 4, 40)] * 4)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        got = with_gradients(ours, *x, causal=True)
    for _ in range(2):
        x[0].normal_()
        graph.replay()
        assert_close(got, exact(*x, causal=True))


def test_cpu_tensors_are_refused():
    with pytest.raises(ValueError, match="q is on cpu; it must be on a CUDA device"):
        flashgen.attention(*[torch.zeros(1, 8, 2, 64, dtype=torch.bfloat16)] * 3)
