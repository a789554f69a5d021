"""Variants against PyTorch's autograd, in float64, of the same formula."""

import math
import random
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

import unfused
from unfused import DEVICE, assert_matches, draw, ints

import flashgen

pytestmark = pytest.mark.usefixtures("device")

EXAMPLES = Path(__file__).parents[2] / "examples" / "variants"
ON_GPU = DEVICE == "cuda"
LEN_Q, LEN_K, D = (700, 900, 128) if ON_GPU else (70, 140, 64)
BATCH, HEADS = 2, 4


def axis(length, place):
    return torch.arange(length, device=DEVICE).view(-1, *[1] * (3 - place))


def plain(q, k, v, score=None, mask=None):
    """Unfused attention in the dtype of q, with functions of (s,) b, h, q, k."""
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    s = torch.einsum("bihd,bjhd->bhij", q, k) * q.shape[-1] ** -0.5
    at = [axis(length, place) for place, length in enumerate(s.shape)]
    if score:
        s = score(s if s.dtype == torch.float64 else s.float(), *at).to(s.dtype)
    if mask:
        s = s.masked_fill(~mask(*at), -torch.inf)
    empty = s.isneginf().all(-1, keepdim=True)
    weights = s.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)
    return torch.einsum("bhij,bjhd->bihd", weights, v)


def qkv(len_q=LEN_Q, len_k=LEN_K, dtype=torch.bfloat16):
    return draw((BATCH, len_q, HEADS, D), *[(BATCH, len_k, 2, D)] * 2, dtype=dtype)


def check_mask(variant, inputs, mask, tensors, **keywords):
    assert_matches(
        lambda *x: flashgen.attention(*x, variant=variant, inputs=inputs, **keywords),
        lambda *x: plain(*x, mask=mask),
        *tensors,
    )


@unfused.needs_gpu
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("name", ["softcap", "alibi_slopes", "window", "chunk", "mask"])
def test_each_fixed_feature(name, causal):
    noise, slopes = draw((BATCH, 1, LEN_Q, LEN_K), (HEADS,), dtype=torch.float32)
    mask = (noise > -1) & (axis(LEN_K, 3) // 200 != axis(LEN_Q, 2) // 300) | (axis(LEN_K, 3) < 130)
    values = {"softcap": 2.5, "window": (300, 70), "chunk": 333, "mask": mask}
    keywords = {name: values.get(name, slopes.abs() / 16), "causal": causal, "return_lse": True}
    assert_matches(
        lambda *x: flashgen.attention(*x, **keywords),
        lambda *x: unfused.attention(*x, **keywords),
        *qkv(dtype=torch.float16 if causal else torch.bfloat16),
    )


@unfused.needs_gpu
@pytest.mark.parametrize(
    ("name", "shape"),
    [("bias", (BATCH, HEADS, LEN_Q, LEN_K)), ("bias", (HEADS, 1, LEN_K)), ("sinks", (HEADS,))],
)
def test_each_learned_feature(name, shape):
    def bind(function):
        return lambda q, k, v, x: function(q, k, v, causal=True, return_lse=True, **{name: x})

    assert_matches(bind(flashgen.attention), bind(unfused.attention), *qkv(), *draw(shape, seed=2))


def test_prefix_lm():
    prefix = ints([LEN_K // 2 + 30, 3])

    def mask(b, h, q, k):
        return (k < prefix[b]) | (k <= q + LEN_K - LEN_Q)

    check_mask(EXAMPLES / "prefix_lm.lua", {"prefix": prefix}, mask, qkv())


@pytest.mark.parametrize("causal", [False, True])
def test_documents(causal):
    cuts = ints([[1, LEN_K // 3, LEN_K // 3 + 5], [128, 128, LEN_K - 1]])
    ids = (torch.arange(LEN_K, device=DEVICE)[:, None] >= cuts[:, None]).sum(-1).int()

    def mask(b, h, q, k):
        return (ids[b, q] == ids[b, k]) & ((k <= q) | (not causal))

    check_mask(EXAMPLES / "documents.lua", {"document": ids}, mask, qkv(LEN_K), causal=causal)


def test_neighbourhood():
    height, width, radius = (40, 23, 4) if ON_GPU else (13, 11, 2)

    def near(q, k, length):
        return (k - q.clamp(radius, length - 1 - radius)).abs() <= radius

    def mask(b, h, q, k):
        return near(q // width, k // width, height) & near(q % width, k % width, width)

    inputs, tensors = {"width": width, "radius": radius}, qkv(height * width, height * width)
    check_mask(EXAMPLES / "neighbourhood.lua", inputs, mask, tensors)


def test_an_empty_variant_is_not_taken_for_none(tmp_path):
    (tmp_path / "empty.lua").touch()
    for variant in ("", tmp_path / "empty.lua"):
        with pytest.raises(ValueError, match="is empty"):
            flashgen.attention(*qkv(), variant=variant)


def test_relative_bias():
    def theirs(q, k, v, table):
        def score(s, b, h, q, k):
            distance = q + LEN_K - LEN_Q - k
            size = distance.abs()
            far = 8 + (torch.log(size.clamp(8).double() / 8) / math.log(16) * 8 + 1e-9).long()
            return (
                s + table[h, torch.where(size < 8, size, far.clamp(max=15)) + 16 * (distance < 0)]
            )

        return plain(q, k, v, score)

    def ours(q, k, v, table):
        variant = EXAMPLES / "relative_bias.lua"
        return flashgen.attention(q, k, v, variant=variant, inputs={"table": table})

    assert_matches(ours, theirs, *qkv(), *draw((HEADS, 32), dtype=torch.float32, seed=2))


@pytest.mark.parametrize("scale", [1, 30])
def test_attention_without_softmax(scale):
    text = "function score(s, b, h, q, k) return logsigmoid(s - 2) end"

    def ours(q, k, v):
        o, lse = flashgen.attention(q, k, v, variant=text, return_lse=True)
        return (o * lse.exp().transpose(1, 2)[..., None]).to(q.dtype)

    def theirs(q, k, v):
        k, v = (x.repeat_interleave(HEADS // 2, 2) for x in (k, v))
        s = torch.einsum("bihd,bjhd->bhij", q, k) * D**-0.5
        return torch.einsum("bhij,bjhd->bihd", (s - 2).sigmoid(), v)

    q, k, v = qkv()
    assert_matches(ours, theirs, q * scale, k, v)


def test_a_score_of_minus_infinity_has_no_gradient():
    text = "function score(s, b, h, q, k) return log(max(s, 0)) end"
    assert_matches(
        lambda *x: flashgen.attention(*x, variant=text),
        lambda *x: plain(*x, lambda s, *_: s.relu().log()),
        *qkv(),
    )


def test_tensors_of_every_type_and_stride():
    text = """
    local wide, flag = tensor("wide", "int64", 1), tensor("flag", "bool", 2)
    local byte, half = tensor("byte", "uint8", 1), tensor("half", "float16", 3)
    local bf16 = tensor("bf16", "bfloat16", 2, { gradient = true })
    function score(s, b, h, q, k) return s * bf16[k][h] + half[b][q][k % 5] + byte[k] / 200 end
    function mask(b, h, q, k) return wide[q] ~= wide[k] and flag[k][b] end
    """
    wide = (torch.arange(LEN_K, device=DEVICE) % 3) << 40
    noise, half, bf16 = draw((BATCH, LEN_K), (5, LEN_Q, BATCH), (HEADS, 2 * LEN_K), seed=2)
    flag, byte = (noise > -1).T, torch.arange(2 * LEN_K, device=DEVICE).byte()[::2]
    half = half.half().permute(2, 1, 0)

    def ours(q, k, v, bf16):
        inputs = {"wide": wide, "flag": flag, "byte": byte, "half": half, "bf16": bf16.T[::2]}
        return flashgen.attention(q, k, v, variant=text, inputs=inputs)

    def theirs(q, k, v, bf16):
        return plain(
            q,
            k,
            v,
            lambda s, b, h, q, k: s * bf16.to(s)[h, 2 * k] + half[b, q, k % 5] + byte[k] / 200,
            lambda b, h, q, k: (wide[q] != wide[k]) & flag[k, b],
        )

    assert_matches(ours, theirs, *qkv(), bf16)


# Expressions that read alike in Lua and in Python. I, F and B stand for others of their type.
LEAVES = {
    "I": "q; k; (q - k); (k + 3 * h); (q + b); n",
    "F": "s; s; (gain * s); entry(h, I % 9); (I / 500)",
    "B": "(I < I); (I >= I); (I % 3 == 0)",
}
BRANCHES = {
    "I": "(I + I); (I - I); (I // 7); (I // n); (I % 61); (I % -n); abs(I); min(I, I); (I & 44); "
    "where(B, I, I); (2 * I)",
    "F": "(F + F); (F - F); (F * tanh(F)); (F / (2 + sin(F))); exp(tanh(F)); sigmoid(F); (-F); "
    "log(1 + abs(F)); sqrt(1 + exp(cos(F))); where(B, F, F)",
    "B": "both(B, B); either(B, B); negate(B); (I <= I); (I % 5 > 1)",
}
PROLOGUE = """
local n, gain = int("n"), float("gain")
local table = tensor("table", "float32", 2, { gradient = true })
local function entry(h, i) return table[h][i] end
local function both(a, b) return a and b end
local function either(a, b) return a or b end
local function negate(a) return not a end
"""


def expression(rng, kind, depth):
    form = rng.choice((BRANCHES if depth > 0 else LEAVES)[kind].split("; "))
    return "".join(expression(rng, c, depth - 1) if c in LEAVES else c for c in form)


def random_variant(seed):
    """Its two expressions, and its text."""
    rng = random.Random(seed)
    score = f"s / 2 + entry(h, k % 9) * tanh({expression(rng, 'F', 3)})"
    mask = f"either(k == q, {expression(rng, 'B', 3)})"
    text = f"""{PROLOGUE}
    function score(s, b, h, q, k) return {score} end
    function mask(b, h, q, k) return {mask} end"""
    return score, mask, text


@pytest.mark.parametrize("seed", range(6 if ON_GPU else 2))
def test_sweep_expressions(seed):
    score, mask, text = random_variant(seed)

    def ours(q, k, v, table):
        inputs = {"n": 37, "gain": 0.75, "table": table}
        return flashgen.attention(q, k, v, variant=text, inputs=inputs)

    def theirs(q, k, v, table):
        names = vars(torch) | {"n": torch.tensor(37, device=DEVICE), "gain": 0.75}
        names |= {"both": torch.logical_and, "either": torch.logical_or, "min": torch.minimum}
        names |= {"negate": torch.logical_not, "entry": lambda h, i: table[h, i]}
        functions = eval(f"lambda s, b, h, q, k: {score}, lambda b, h, q, k: {mask}", names)
        return plain(q, k, v, *functions)

    assert_matches(ours, theirs, *qkv(), *draw((HEADS, 9), dtype=torch.float32, seed=2))
