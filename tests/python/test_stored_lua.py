"""Manifests and variant files of version 1 keep their meaning."""

import json
from pathlib import Path

import pytest

FIXTURES = Path(__file__).parents[1] / "fixtures"
MANIFEST, VARIANT = FIXTURES / "v1.manifest.lua", FIXTURES / "v1.variant.lua"
BACKWARD = "backward-bf16-d16v8-causal-packed-deterministic-bias32-bias_gradient-sm80-shared101376"


def test_the_first_manifest_lists_the_same_problems(cli, tmp_path):
    # A shape shows only in which record applies.
    record = {"schema": 1, "gpu": "any", "arch": "sm_90a", "spec": BACKWARD, "pinned": True}
    record |= {"len_q": 128, "len_k": 2048, "rows": 1048576, "group": 8, "tiling": "32x64"}
    (tmp_path / "records.jsonl").write_text(json.dumps(record))
    cli("records import records.jsonl")

    cli(f"pack -o v1.fgpack '{MANIFEST}'", twins=True)
    kernels = [json.loads(line) for line in cli("inspect v1.fgpack --json").splitlines()]
    assert [(kernel["arch"], kernel["spec"]) for kernel in kernels] == [
        ("sm_90a", "forward-fp16-d8"),
        ("sm_90a", "forward-fp16-d16"),
        ("sm_90a", BACKWARD),
        ("sm_86", "decode-bf16-d16-e4m3-invariant"),
        ("sm_86", "append-bf16-d16-e4m3"),
        ("sm_80", "forward-bf16-d8-causal-cb39f0f736b24bbc"),
    ]
    assert kernels[2]["tiling"].startswith("32x64,")
    assert kernels[5]["tiling"].startswith("64x32,")


def test_the_first_variant_file_keeps_its_hash_and_runs(cli):
    problem = "--pass backward --d 8 --n 70 --nk 130 --batch 2 --heads 2"
    report = json.loads(cli(f"check --variant '{VARIANT}' {problem} --json", twins=True))
    assert report["spec"] == "backward-bf16-d8-88ec926e34daec41"
    assert report["passed"]


def test_the_first_variant_file_means_the_same(device):
    torch = pytest.importorskip("torch")
    import unfused

    import flashgen

    q, k, v, slope, noise = unfused.draw((2, 70, 2, 8), *[(2, 130, 2, 8)] * 2, (2,), (2, 130))
    hidden = noise > 0.5
    j = torch.arange(130, device=device)
    distance = (torch.arange(60, 130, device=device)[:, None] - j).abs()
    mask = (j == 129) | ~hidden[:, None, None] & ((distance < 40) | (j % 3 == 0))
    wave = 0.5 * (j % 2) + 0.25 * (j // 2 % 2)

    def ours(q, k, v, slope):
        inputs = {"gain": 1.5, "slope": slope, "hidden": hidden}
        return flashgen.attention(q, k, v, variant=VARIANT, inputs=inputs)

    def plain(q, k, v, slope):
        bias = torch.stack([wave, -wave])[:, None] - slope[:, None, None] * distance.log1p()
        return unfused.attention(q, k, v, scale=1.5 * 8**-0.5, bias=bias, mask=mask)

    unfused.assert_matches(ours, plain, q, k, v, slope.float())
