"""Manifests and variant files of version 1 keep their meaning."""

import json
from pathlib import Path

import pytest

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_the_first_manifest_gives_the_same_shapes_and_tiles(cli, tmp_path):
    # A shape shows only in which record applies.
    spec = "forward-fp16-d16v8-causal"
    record = {"schema": 1, "gpu": "any", "arch": "sm_90a", "spec": spec, "pinned": True}
    record |= {"len_q": 64, "len_k": 128, "rows": 32768, "group": 8, "tiling": "64x48"}
    (tmp_path / "records.jsonl").write_text(json.dumps(record))
    cli("records import records.jsonl")

    cli(f"pack -o v1.fgpack '{FIXTURES}/v1.manifest.lua'", emulator=True)
    kernels = map(json.loads, cli("inspect v1.fgpack --json").splitlines())
    tiles = {kernel["spec"]: kernel["tiling"].partition(",")[0] for kernel in kernels}
    assert len(tiles) == 8
    assert tiles[spec] == "64x48"
    assert tiles["forward-bf16-d8-sm80-shared65536"] == "64x64"


def test_the_first_variant_file_means_the_same(device):
    """Against a formula of its own, since `flashgen check` would follow a change of meaning."""
    torch = pytest.importorskip("torch")
    import unfused

    import flashgen

    len_q, len_k = 70, 130
    q, k, v, slope = unfused.draw((2, len_q, 2, 8), *[(2, len_k, 2, 8)] * 2, (2, 2))
    half, bf16, noise = unfused.draw((len_k,), (len_q,), (len_k,), seed=1)
    i, j = torch.arange(len_q, device=device)[:, None], torch.arange(len_k, device=device)
    inputs = {"gain": 1.5, "half": half.half(), "brain": bf16, "shown": noise > 0}
    inputs |= {"ids": (i[:, 0] % 5).int(), "wide": j % 4}

    distance = (i + len_k - len_q - j).abs()
    steps = (distance // 7 - (j > 0).int() + 1).clamp(0, 3)
    bias = steps / 4 + torch.minimum(half, bf16[:, None].clamp(min=0))
    near = torch.where(i < len_q // 2, i - j <= 40, j - i < 40)
    far = (j % 3 == 0) & ((i ^ j) >> 1 & ~4 | 1 > 2) & inputs["shown"] & (i % 5 != j % 4)

    def ours(q, k, v, slope):
        variant = FIXTURES / "v1.variant.lua"
        return flashgen.attention(q, k, v, variant=variant, inputs=inputs | {"slope": slope})

    def plain(q, k, v, slope):
        s = torch.einsum("bihd,bjhd->bhij", q, k) * 8**-0.5
        bend = s.tanh() + s.sigmoid() + s.sin() + s.cos() + (-(s**2)).exp()
        bend = (bend + (2 + distance).log2().sqrt()) / 6
        s = (1.5 * s + slope[..., None, None] * bend + bias).to(q.dtype)
        weights = s.masked_fill(~(near | far), -torch.inf).softmax(-1)
        return torch.einsum("bhij,bjhd->bihd", weights, v)

    unfused.assert_matches(ours, plain, q, k, v, slope.float())
