"""Attention in plain PyTorch, and the rule by which flashgen's results are judged against it."""

import pytest
import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="no GPU")


def draw(*shapes, dtype=torch.bfloat16, seed=0):
    random = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=random).to(DEVICE, dtype) for shape in shapes]


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def attention(q, k, v, *, causal=False, scale=None, return_lse=False, keep=None, **features):
    """As flashgen.attention, in the dtype of q. `keep` multiplies the weights."""
    heads, len_q, len_k = q.shape[2], q.shape[1], k.shape[1]
    k, v = (x.to(q.dtype).repeat_interleave(heads // k.shape[2], 2) for x in (k, v))
    s = torch.einsum("bihd,bjhd->bhij", q, k) * (q.shape[-1] ** -0.5 if scale is None else scale)
    p = torch.arange(len_q, device=q.device)[:, None] + (causal != "top_left") * (len_k - len_q)
    j = torch.arange(len_k, device=q.device)
    if cap := features.pop("softcap", None):
        s = cap * torch.tanh(s / cap)
    if (slopes := features.pop("alibi_slopes", None)) is not None:
        s = s - (slopes[..., None, None] * (p - j).abs()).to(s.dtype)
    if (bias := features.pop("bias", None)) is not None:
        s = s + bias.to(s.dtype)
    seen = (j <= p) | (not causal)
    left, right = features.pop("window", (-1, -1))
    seen = seen & ((j >= p - left) | (left < 0)) & ((j <= p + right) | (right < 0))
    if chunk := features.pop("chunk", None):
        seen = seen & (j // chunk == p // chunk)
    s = s.masked_fill(~(seen & features.pop("mask", True)), -torch.inf)
    if (sinks := features.pop("sinks", None)) is not None:
        s = torch.cat([s, sinks.to(s.dtype)[:, None, None].expand(*s.shape[:-1], 1)], -1)
    assert not features
    empty = s.isneginf().all(-1)
    s = s.masked_fill(empty[..., None], 0)
    weights = s.softmax(-1).masked_fill(empty[..., None], 0)[..., :len_k]
    o = torch.einsum("bhij,bjhd->bihd", weights if keep is None else weights * keep.to(s.dtype), v)
    return (o, s.logsumexp(-1).masked_fill(empty, -torch.inf)) if return_lse else o


def rotate(x, angles, interleaved):
    """Rotary embedding of [batch, length, heads, d] by angles [batch, length, pairs]."""
    n = angles.shape[-1]
    a, b = (slice(0, 2 * n, 2), slice(1, 2 * n, 2)) if interleaved else (slice(n), slice(n, 2 * n))
    cos, sin, turned = angles.cos()[:, :, None], angles.sin()[:, :, None], x.clone()
    turned[..., a] = x[..., a] * cos - x[..., b] * sin
    turned[..., b] = x[..., a] * sin + x[..., b] * cos
    return turned


def with_gradients(function, inputs):
    """The outputs, and the gradients of a fixed random projection of them."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    outputs = function(*inputs)
    outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    directions = draw(*(x.shape for x in outputs), seed=1)
    directions = [d.to(x.dtype) for d, x in zip(directions, outputs, strict=True)]
    return [*(x.detach() for x in outputs), *torch.autograd.grad(outputs, inputs, directions)]


def assert_near(got, rough, exact):
    """The largest error is at most twice that of `rough`, plus one ulp of the largest value."""
    assert got.shape == exact.shape
    finite = exact.isfinite()
    assert torch.equal(got[~finite].double(), exact[~finite].double())
    error, allowed = ((x.double() - exact)[finite].abs().max() for x in (got, rough))
    assert error <= 2 * allowed + torch.finfo(got.dtype).eps * exact[finite].abs().max()


def assert_matches(ours, plain, *inputs, gradients=True):
    """Compares two functions of these tensors, of which `plain` runs in float64 as well."""

    def run(function, tensors):
        if gradients:
            return with_gradients(function, tensors)
        with torch.no_grad():
            outputs = function(*tensors)
        return outputs if isinstance(outputs, tuple) else [outputs]

    results = run(ours, inputs), run(plain, inputs), run(plain, [x.double() for x in inputs])
    for got, rough, exact in zip(*results, strict=True):
        assert_near(got, rough, exact)
