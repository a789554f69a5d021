"""The operators under PyTorch's tools: opcheck, torch.compile and autocast."""

import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._python_dispatch import TorchDispatchMode
from unfused import DEVICE, draw, ints, with_gradients

import flashgen
from flashgen import flash_attn

pytestmark = pytest.mark.usefixtures("device")

SHAPES = (2, 9, 4, 64), (2, 20, 2, 64), (2, 20, 2, 64)
VARIANT = """
local reach, gain = int("reach"), float("gain")
local table = tensor("table", "float32", 1, { gradient = true })
function score(s, b, h, q, k) return gain * s + table[k] end
function mask(b, h, q, k) return abs(q - k) <= reach end
"""


def plain(q, k, v):
    return flashgen.attention(q, k, v, causal=True, return_lse=True)


def packed(q, k, v):
    offsets_q, offsets_k = (torch.arange(3, device=DEVICE).int() * x.shape[1] for x in (q, k))
    rows = (x.flatten(0, 1) for x in (q, k, v))
    return flashgen.attention(*rows, causal=True, cu_seqlens_q=offsets_q, cu_seqlens_k=offsets_k)


def featured(q, k, v):
    keywords = {"bias": k[0, :, 0, 0], "sinks": q[0, 0, :, 0], "mask": v[0, :, 0, 0] > -1}
    keywords.update({"softcap": 3.0, "window": (k.shape[1] // 2, None), "chunk": 16})
    return flashgen.attention(q, k, v, alibi_slopes=q.new_ones(4) / 8, **keywords)


def varied(q, k, v):
    inputs = {"reach": k.shape[1] // 2, "gain": 0.5, "table": v[0, :, 0, 0].float()}
    return flashgen.attention(q, k, v, variant=VARIANT, inputs=inputs)


def mapped(q, k, v):
    mask = v[0, :, 0, 0] > -1
    return flashgen.attention(q, k, v, mask=mask, tile_map=flashgen.tile_map(q, k, v, mask=mask))


def merged(q, k, v):
    return flashgen.merge(*plain(q, k, v), *plain(q, v, k))


def through_shims(q, k, v):
    o = flash_attn.flash_attn_kvpacked_func(q, torch.stack([k, v], 2), causal=True)
    heads_first = (x.transpose(1, 2) for x in (o, k, v))
    return flashgen.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)


def step(q, k, v):
    """One step of generation, which changes k and v."""
    new, used, out = q[:, :1, :2], ints([5, 17]), torch.empty_like(q[:, :1])
    flashgen.append(k, v, new, -new, seqused_k=used)
    flashgen.attention_with_cache(q[:, :1], k, v, seqused_k=used, out=out)
    return out + flash_attn.flash_attn_with_kvcache(q[:, 1:2], k, v, new, new, cache_seqlens=used)


TRAINED = [plain, packed, featured, varied, mapped, merged, through_shims]


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "flashgen":
            self.calls.setdefault(operator.__name__.removesuffix(".default"), []).append(args)
        return operator(*args, **(kwargs or {}))


def fresh(args, gradients):
    def copy(x):
        return x.detach().clone().requires_grad_(gradients and x.requires_grad)

    return torch.utils._pytree.tree_map_only(torch.Tensor, copy, args)


@pytest.mark.parametrize(
    ("function", "names"),
    [
        (plain, ["attention", "attention_backward"]),
        (packed, ["attention", "attention_backward"]),
        (featured, ["attention", "attention_backward"]),
        (varied, ["attention", "attention_backward"]),
        (through_shims, ["attention", "attention_backward"]),
        (mapped, ["tile_map"]),
        (merged, ["merge"]),
        (step, ["append", "attention_into", "attention"]),
    ],
)
def test_opcheck(function, names):
    with Recorder() as recorder:
        step(*draw(*SHAPES)) if function is step else with_gradients(function, draw(*SHAPES))
    for name in names:
        operator, backward = getattr(torch.ops.flashgen, name).default, name.endswith("backward")
        torch.library.opcheck(
            operator, fresh(recorder.calls[name][0 if backward else -1], not backward)
        )


@pytest.mark.parametrize("function", TRAINED)
def test_one_graph_serves_all_lengths(function):
    backend = CompileCounterWithBackend("inductor" if function is plain else "aot_eager")
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    for len_q, len_k in ((19, 21), (23, 70)):
        inputs = draw((2, len_q, 4, 64), *[(2, len_k, 2, 64)] * 2)
        got, want = with_gradients(compiled, inputs), with_gradients(function, inputs)
        torch.testing.assert_close(got, want)
    assert backend.frame_count == 1


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_calls_follow_numbers_that_change(backend):
    def attend(x, number):
        inputs = {"reach": 9, "gain": number, "table": x[2][0, :, 0, 0].float()}
        return flashgen.attention(*x, scale=number / 8, variant=VARIANT, inputs=inputs)

    x, compiled = draw(*SHAPES), torch.compile(attend, fullgraph=True, backend=backend)
    for number in (0.5, 1.5, 2.5):
        assert torch.equal(compiled(x, number), attend(x, number))


def test_a_variant_passes_through_a_graph_on_one_line():
    """Inductor puts nodes into comments on a GPU. %0A must not be taken for an escape."""
    text, lines = VARIANT.replace("\n", "\r\n") + "-- %0A not Lua", []

    def attend(x):
        inputs = {"reach": 9, "gain": 0.5, "table": x[2][0, :, 0, 0].float()}
        return flashgen.attention(*x, variant=text, inputs=inputs)

    def backend(graph, _):
        lines.extend(node.format_node() for node in graph.graph.nodes)
        return graph

    x = draw(*SHAPES)
    assert torch.equal(torch.compile(attend, fullgraph=True, backend=backend)(x), attend(x))
    assert any("function mask" in line for line in lines)
    assert all(len(line.splitlines()) == 1 for line in lines)


def test_a_compiled_step_changes_its_caches():
    ours, theirs = draw(*SHAPES), draw(*SHAPES)
    with torch.no_grad():
        assert torch.equal(torch.compile(step, fullgraph=True)(*ours), step(*theirs))
    assert all(map(torch.equal, ours, theirs))
    assert not torch.equal(ours[1], draw(*SHAPES)[1])


def test_a_first_use_inside_the_compiler():
    script = (
        "import flashgen, torch; q = torch.empty(1, 8, 2, 64, dtype=torch.half, device='meta'); "
        "torch.compile(lambda: flashgen.attention(q, q, q), fullgraph=True, backend='eager')()"
    )
    subprocess.run(
        [sys.executable, "-c", script], cwd=Path(flashgen.__file__).parents[1], check=True
    )


def test_meta_tensors_give_shapes():
    o, lse = plain(*(x.to("meta") for x in draw(*SHAPES)))
    assert (o.shape, lse.shape, lse.dtype) == ((2, 9, 4, 64), (2, 4, 9), torch.float32)


def test_autocast():
    narrow = draw(*SHAPES)
    with torch.autocast(DEVICE, torch.bfloat16):
        got = with_gradients(plain, [x.float() for x in narrow])
    assert [x.dtype for x in got] == [torch.bfloat16, *[torch.float32] * 4]
    got[2:] = (x.bfloat16() for x in got[2:])
    torch.testing.assert_close(got, with_gradients(plain, narrow))
