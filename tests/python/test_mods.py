"""FlexAttention's score_mod and mask_mod, and lists of variants.

Kernels are slow to build on the emulator. So one pair of mods chooses among many by the batch.
"""

import functools
import math

import pytest

torch = pytest.importorskip("torch")
flex = pytest.importorskip("torch.nn.attention.flex_attention")

import torch.nn.functional as F
from unfused import DEVICE, assert_matches, assert_near, draw, ints

import flashgen

pytestmark = pytest.mark.usefixtures("device")

HEADS, LEN_Q, LEN_K, D = 2, 70, 90, 64


def positions(shape):
    return torch.meshgrid(*(torch.arange(n, device=DEVICE) for n in shape), indexing="ij")


def dense(q, k, v, score_mod=None, mask_mod=None):
    """The mods on the whole matrix of scores, in the dtype of q."""
    k, v = (x.repeat_interleave(q.shape[2] // k.shape[2], 2) for x in (k, v))
    s = torch.einsum("bihd,bjhd->bhij", q, k) * q.shape[-1] ** -0.5
    at = positions(s.shape)
    if score_mod:
        s = score_mod(s if s.dtype == torch.float64 else s.float(), *at).to(s.dtype)
    if mask_mod:
        s = s.masked_fill(~mask_mod(*at), -torch.inf)
    return torch.einsum("bhij,bjhd->bihd", s.softmax(-1), v)


def flex_attention(q, k, v, score_mod=None, mask_mod=None):
    sizes = q.shape[0], q.shape[2], q.shape[1], k.shape[1]
    blocks = mask_mod and flex.create_block_mask(mask_mod, *sizes, device=DEVICE)
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(flex, "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG", True, raising=False)
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        return flex.flex_attention(*heads_first, score_mod, blocks, enable_gqa=True).transpose(1, 2)


def qkv(batch=1):
    return draw((batch, LEN_Q, HEADS, D), *[(batch, LEN_K, 1, D)] * 2)


def common_mods(prefix=20, cap=2.0, lengths=(3, 40, 47)):
    """Each is a score_mod or a mask_mod, in the idiom of FlexAttention's users."""
    offsets = ints([0, *lengths]).cumsum(0)
    document_id = torch.repeat_interleave(ints(range(len(lengths))), ints(lengths))
    prefix_length = ints([prefix] * 8)

    def causal(b, h, q_idx, kv_idx):
        return q_idx >= kv_idx

    def within_window(b, h, q_idx, kv_idx):
        return q_idx - kv_idx <= 17

    def in_prefix(b, h, q_idx, kv_idx):
        return kv_idx < prefix_length[b]

    def document(b, h, q_idx, kv_idx):
        q_own, kv_own = (i - offsets[document_id[i]] for i in (q_idx, kv_idx))
        return (document_id[q_idx] == document_id[kv_idx]) & causal(b, h, q_own, kv_own)

    def alibi(score, b, h, q_idx, kv_idx):
        return score + (kv_idx - q_idx) * torch.exp2(-((h + 1) * 8.0 / HEADS))

    def softcap(score, b, h, q_idx, kv_idx):
        return cap * torch.tanh(score / cap)

    return {
        "causal": {"mask_mod": causal},
        "sliding window": {"mask_mod": flex.and_masks(within_window, causal)},
        "ALiBi": {"score_mod": alibi},
        "softcap": {"score_mod": softcap},
        "prefix": {"mask_mod": flex.or_masks(in_prefix, causal)},
        "document": {"mask_mod": document},
    }


def one_for_each_sequence(cases):
    def score_mod(score, b, *at):
        result = score
        for i, case in enumerate(cases):
            if "score_mod" in case:
                result = torch.where(b == i, case["score_mod"](score, b, *at), result)
        return result

    def mask_mod(b, h, q_idx, kv_idx):
        masks = ((i, case["mask_mod"]) for i, case in enumerate(cases) if "mask_mod" in case)
        return functools.reduce(
            torch.logical_and, ((b != i) | mask(b, h, q_idx, kv_idx) for i, mask in masks)
        )

    return {"score_mod": score_mod, "mask_mod": mask_mod}


def all_mods(table, **changes):
    """The six, and a learned table whose indices may be negative."""
    learned = {"score_mod": lambda score, b, h, q_idx, kv_idx: score + table[h, q_idx - kv_idx]}
    return one_for_each_sequence([*common_mods(**changes).values(), learned])


def learned_table(seed=2):
    return draw((HEADS, LEN_K), dtype=torch.float32, seed=seed)[0].requires_grad_()


def test_common_mods_in_both_passes():
    def by_sequence(function):
        return lambda q, k, v, table: function(q, k, v, **all_mods(table)).unbind()

    assert_matches(by_sequence(flashgen.attention), by_sequence(dense), *qkv(7), learned_table())


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_common_mods_against_flex_attention():
    tensors, mods = qkv(7), all_mods(learned_table())
    ours = flashgen.attention(*tensors, **mods).detach()
    exact = flex_attention(*(x.float() for x in tensors), **mods).double()
    for results in zip(ours, dense(*tensors, **mods).detach(), exact, strict=True):
        assert_near(*results)


def test_new_tensors_and_floats_take_effect_in_the_same_kernel():
    tensors, texts = qkv(7), set()
    for changes in ({}, {"prefix": 5, "cap": 0.5, "lengths": (60, 10, 10, 10)}):
        mods = all_mods(learned_table(len(changes)), **changes)
        texts.add(flashgen.trace_mods(**mods)[0])
        ours, plain = (functools.partial(f, **mods) for f in (flashgen.attention, dense))
        assert_matches(ours, plain, *tensors, gradients=False)
    assert len(texts) == 1


def test_a_new_integer_takes_effect():
    def near(b, h, q_idx, kv_idx):
        return q_idx - kv_idx <= width

    width = 5
    first, _ = flashgen.trace_mods(mask_mod=near)
    width = 6
    assert flashgen.trace_mods(mask_mod=near)[0] == first.replace("5", "6") != first


def test_under_torch_compile():
    tensors, mods = qkv(7), all_mods(learned_table())
    expected = flashgen.attention(*tensors, **mods)

    def attend(keywords):
        return flashgen.attention(*tensors, **keywords)

    assert torch.equal(torch.compile(attend, backend="eager")(mods), expected)
    torch.compiler.reset()
    whole = torch.compile(attend, backend="eager", fullgraph=True)
    with pytest.raises(RuntimeError, match=r"flashgen\.trace_mods"):
        whole(mods)
    variant, inputs = flashgen.trace_mods(**mods)
    assert torch.equal(whole({"variant": variant, "inputs": inputs}), expected)


def in_place(i, j, x):
    total = i + 0
    alias = total
    alias += j
    return total


def operations():
    """Functions of two integers of either sign, of which j is never 0, and of a float."""
    small, big = torch.arange(200, 240, device=DEVICE).byte(), ints(range(40)) * 50_000_000
    grid = torch.arange(280, device=DEVICE).view(40, 7).double()
    three = torch.tensor(3, device=DEVICE)
    return [
        lambda i, j, x: i // j + 7 // j + three // j,
        lambda i, j, x: i % j + -5 % j + three % j,
        lambda i, j, x: i / j + three / j - (three - i),
        lambda i, j, x: torch.div(i, j, rounding_mode="trunc") + 10 * torch.fmod(i, j),
        lambda i, j, x: x // 0.75 + x % j + x.fmod(1.5),
        lambda i, j, x: x.long() + 2 * x.floor() + 4 * x.ceil() + 8 * x.trunc(),
        lambda i, j, x: x.round() + 16 * torch.round(i / (2 * j)) + i.round() + (x * j).atan(),
        lambda i, j, x: (i >> 1) + (i >> j) + (i << j) + (~i & 5 | j ^ 3),
        lambda i, j, x: i**2 + 2 ** j.abs() + x**3 + 2.0**j + three ** (j / 2),
        lambda i, j, x: ((i > 0) + (j > 0)) * 3 + (~(i > j) ^ (x < 1)) + 8 * ((i > 0) == (j > 0)),
        lambda i, j, x: (True & (i > 2) | torch.logical_not(j + 1)) * x + (three < i),
        lambda i, j, x: (small[i] - small[j]) // 2 + (small[i] + 100),
        lambda i, j, x: big[i] * 3 % 11 + (i * 2**31 + j).int() % 7,
        lambda i, j, x: grid[i, j] + grid[2][j] + grid[i][-1],
        lambda i, j, x: i.clamp(-3, 4) + x.clamp(min=j) + torch.minimum(i, j) + F.relu(x),
        lambda i, j, x: x.where(i > j, 2) + x.masked_fill(j < 0, 9) + i.sign() + abs(x),
        lambda i, j, x: torch.where(i > 0, 1, 0.5) + torch.ones_like(i) / 2 + x.sigmoid(),
        lambda i, j, x: j.abs().rsqrt() + j.reciprocal() + j.abs().log10() + torch.special.erf(x),
        in_place,
    ]


def scores_of(score_mod, shape):
    """With one key of zeros, the LSE is the score."""
    batch, heads, length = shape
    q = torch.zeros(batch, length, heads, D, dtype=torch.bfloat16, device=DEVICE)
    return flashgen.attention(q, q[:, :1], q[:, :1], score_mod=score_mod, return_lse=True)[1]


def test_operations_mean_what_they_do_in_pytorch():
    functions = operations()

    def score_mod(score, b, h, q_idx, kv_idx):
        i, j = q_idx - 20, 2 * h - 3
        for number, function in enumerate(functions):
            score = torch.where(b == number, function(i, j, i / 4), score)
        return score

    shape = len(functions), 4, 40
    at = [x.flatten() for x in positions(shape)]
    expected = torch.vmap(score_mod)(at[0] * 0.0, *at, at[0]).view(shape).float()
    torch.testing.assert_close(scores_of(score_mod, shape), expected, rtol=1e-5, atol=1e-5)


def test_functions_and_their_slopes_at_extreme_scores():
    functions = [F.logsigmoid, F.softplus, torch.sigmoid, torch.erf, torch.atan]
    functions += [lambda x: x.abs().log1p(), lambda x: x.abs().log2(), lambda x: (-x.abs()).exp2()]
    sizes = torch.tensor([1e-20, 1e-6, 0.01, 0.24, 0.26, 1, 3, 17, 80, 200, 1e4, 1e30])
    x = torch.cat([sizes, -sizes]).to(DEVICE).repeat(len(functions), 1).requires_grad_()

    def score_mod(score, b, h, q_idx, kv_idx):
        for number, function in enumerate(functions):
            score = torch.where(b == number, function(x[b, q_idx]), score)
        return score

    ours = scores_of(score_mod, (len(x), 1, x.shape[1]))[:, 0]
    exact = torch.stack([f(row) for f, row in zip(functions, x.double(), strict=True)])
    torch.testing.assert_close(ours.double(), exact, rtol=1e-5, atol=1e-6)
    slopes = (torch.autograd.grad(y.sum(), x)[0] for y in (ours, exact))
    torch.testing.assert_close(*slopes, rtol=1e-4, atol=1e-6)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, d: -d)


TABLE = torch.zeros(4, 4)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda s, q: s if q > 1 else -s, "`if`"),
        (lambda s, q: max(s, 0), r"max\(\)"),
        (lambda s, q: s + (0 < q < 4), "`and`"),
        (lambda s, q: math.exp(s), "no Python number"),
        (lambda s, q: s * [1, 2][q], "index a tensor"),
        (lambda s, q: torch.asin(s), "no torch.asin"),
        (lambda s, q: s.detach(), "no Tensor.detach"),
        (lambda s, q: torch.add(s, q, alpha=2), r"add takes only \(input, other\)"),
        (lambda s, q: F.softplus(s, beta=2), "softplus takes only"),
        (lambda s, q: F.relu(s, inplace=True), "relu takes only"),
        (lambda s, q: s + TABLE[q], "whole tensor"),
        (lambda s, q: s + TABLE, "whole tensor"),
        (lambda s, q: s + TABLE[:, q], "a slice"),
        (lambda s, q: s + TABLE[q > 1, q], "an index is torch.bool"),
        (lambda s, q: s + TABLE[q, q, q], "too many indices"),
        (lambda s, q: s + 3**q, "integer powers"),
        (lambda s, q: Reversed.apply(s), "autograd.Function"),
        (lambda s, q: torch.no_grad()(torch.exp)(s), "no_grad"),
        (lambda s, q: s > 0, "must return a number"),
        (lambda s, q: None, "NoneType"),
    ],
)
def test_what_cannot_be_traced_is_refused_by_name(function, message):
    with pytest.raises(ValueError, match=f"^score_mod cannot be traced: .*{message}"):
        flashgen.trace_mods(lambda score, b, h, q_idx, kv_idx: function(score, q_idx))


def test_a_mask_mod_must_be_a_function_that_gives_a_boolean():
    with pytest.raises(ValueError, match=r"mask_mod .* must return a boolean"):
        flashgen.attention(*qkv(), mask_mod=lambda b, h, q_idx, kv_idx: q_idx - kv_idx)
    with pytest.raises(TypeError, match="mask_mod is a Tensor"):
        flashgen.attention(*qkv(), mask_mod=TABLE)
    with pytest.raises(TypeError, match="pass it as score_mod or mask_mod"):
        flashgen.attention(*qkv(), variant=flex.noop_mask)


SHIFT = """local n = int("n")
function score(s, b, h, q, k) return s + k % n end
function mask(b, h, q, k) return k % n ~= 1 end -- and no line end"""
CAP = """local n = int("n")
function score(s) return n * tanh(s / n) end
function mask(b, h, q, k) return k <= q end
"""


def test_a_list_applies_in_order_and_is_one_text(tmp_path):
    def halve(score, b, h, q_idx, kv_idx):
        return score / 2

    def theirs(q, k, v):
        return dense(
            *(q, k, v),
            lambda s, b, h, q, k: 3 * torch.tanh((s + k % 3) / 3) / 2,
            lambda b, h, q, k: (k % 3 != 1) & (k <= q),
        )

    path = tmp_path / "cap.lua"
    path.write_text(CAP)
    for variant in ([SHIFT, path], flashgen.compose(SHIFT, str(path))):
        keywords = {"variant": variant, "inputs": {"n": 3}, "score_mod": halve}
        ours = functools.partial(flashgen.attention, **keywords)
        assert_matches(ours, theirs, *qkv(), gradients=False)
    assert flashgen.compose(path) == CAP


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([SHIFT, CAP.replace("int(", "float(")], "part 2:1: an earlier part declares 'n' diff"),
        ([SHIFT, "\nfunction mask(q, k) return q > k end"], "part 2:2: mask takes"),
        ([CAP] * 9, "has 9 parts; allowed: 8"),
        ([f'tensor("t{i}", "bool", 1)\n{CAP}' for i in range(7)], "part 7:1: .* have 6 tensors"),
        (["function score(s) for _ = 1, 600 do s = s + 1 end return s end"] * 2, "1000 operations"),
        ([f"--[[\n%%\n]]\n{CAP} x = 1"], r"^variant:7: the only globals"),
    ],
)
def test_faults_in_a_list_are_named(parts, message):
    with pytest.raises(flashgen.ArgumentError, match=message):
        flashgen.attention(*qkv(), variant=parts)


def test_messages_speak_of_pythons_arguments():
    variant, inputs = flashgen.trace_mods(**all_mods(learned_table()))
    for wrong, message in [
        ({k: x for k, x in inputs.items() if k != "captured_1"}, "but inputs lacks it"),
        (dict.fromkeys(inputs, 1), "is a number, but the variant declares a tensor"),
    ]:
        with pytest.raises(flashgen.ArgumentError, match=message):
            flashgen.attention(*qkv(7), variant=variant, inputs=wrong)
    assert repr(flashgen.ArgumentError) == "<class 'flashgen.ArgumentError'>"


def test_the_version_is_the_commands(cli):
    assert flashgen.__version__ in cli("--version").split()
