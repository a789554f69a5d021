"""Masks as model code writes them, through PyTorch's interface. test_extremes.c has the kernels."""

import pytest

torch = pytest.importorskip("torch")

from torch.nn.attention import SDPBackend, sdpa_kernel

import flashgen


def results(attend, tensors, mask):
    inputs = [x.detach().requires_grad_() for x in tensors[:3]]
    o = attend(*inputs, mask)
    return [o, *torch.autograd.grad(o, inputs, tensors[3])]


def assert_like_math(tensors, clean, mask):
    """The reference is in fp32, since float64 would keep the scores beside a huge mask."""
    wide = mask if mask.dtype == torch.bool else mask.float()
    with sdpa_kernel(SDPBackend.MATH):
        attend = torch.nn.functional.scaled_dot_product_attention
        expected = results(attend, [x.float() for x in clean], wide)
    found = results(flashgen.scaled_dot_product_attention, tensors, mask)
    for got, want in zip(found, expected, strict=True):
        assert (got.float() - want).norm() < 6e-3 * want.norm()


def draw(device, dtype):
    random = torch.Generator().manual_seed(1)
    return [torch.randn(1, 2, 48, 64, generator=random).to(device, dtype) for _ in range(4)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_left_padding_under_the_least_number(device, dtype):
    """The first queries see nothing but that number, and so weigh all keys."""
    seen = torch.ones(48, 48, dtype=torch.bool, device=device).tril()
    seen[:, :11] = False
    mask = torch.where(seen, 0.0, torch.finfo(dtype).min).to(dtype)
    tensors = draw(device, dtype)
    assert_like_math(tensors, tensors, mask)


@pytest.mark.parametrize(
    ("fill", "spoilt"), [(None, (1, 2)), (-torch.inf, (1, 2)), (-1e9, (2,))], ids=str
)
def test_padding_may_hold_nan(device, fill, spoilt):
    """A finite mask hides no score, so only V may hold NaN under it."""
    real = torch.arange(48, device=device)[None] < 37
    mask = real if fill is None else torch.where(real, 0.0, fill).bfloat16()
    clean = draw(device, torch.bfloat16)
    tensors = [x.clone() for x in clean]
    for i in spoilt:
        tensors[i][:, :, 37:] = torch.nan
    assert_like_math(tensors, clean, mask)
