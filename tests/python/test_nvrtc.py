"""Each version of NVRTC, from the wheels that ./dev installs. The other tests use the machine's."""

import itertools
import json
from pathlib import Path

import pytest
from conftest import WHOLE_SWEEPS

ROOT = Path(__file__).parents[2]
VARIANT = ROOT / "examples/variants/relative_bias.lua"

PASSES = {
    "forward": "--d 128 --causal",
    "fused": "--d 128 --causal --pass backward --tile fused=1",
    "decode": "--d 128 --pass decode",
    "prefill": "--d 128 --causal --kv-cache --packed",
    "append": "--d 128 --pass append",
    "merge": "--d 128 --pass merge",
}
EVERY_FAMILY = PASSES | {"variant": f"--d 128 --variant {VARIANT}"}
HOPPER = EVERY_FAMILY | {
    "saved": "--d 128 --pass backward --tile fused=0,saved=1",
    "split": "--d 64 --pass backward --tile fused=0,saved=0",
    "paired": "--d 256 --causal --pass backward --tile paired=1",
    "ordered": "--d 64 --causal --pass backward --deterministic --tile fused=1",
    "narrow": "--d 64 --causal --pass backward --tile fused=1",
    "e4m3": "--d 128 --causal --q-dtype e4m3",
    "quantised": "--d 128 --causal --quantize",
    "wide": "--d 512 --causal",
}
MMA_SYNC = EVERY_FAMILY | {"split": "--d 64 --pass backward --tile fused=0"}
KERNELS = {
    f"{arch}-{name}": f"--arch {arch} {flags}"
    for arch, family in (("sm_90a", HOPPER), ("sm_80", MMA_SYNC))
    for name, flags in family.items()
}

VERSIONS = "12.0", "12.4", "12.8", "13.0"
EVERY_PAIR = list(itertools.product(VERSIONS, KERNELS))
# Each family's passes with every version, and each other kernel with one.
SAMPLE = [
    (version, kernel)
    for turn, kernel in zip(itertools.cycle(VERSIONS), KERNELS)
    for version in (VERSIONS if kernel.partition("-")[2] in PASSES else [turn])
]


def nvrtc(version):
    found = sorted(ROOT.glob(f".deps/nvrtc-{version}/nvidia/*/lib/libnvrtc.so.1[23]"))
    if not found:
        pytest.skip(f"needs NVRTC {version}; run ./dev test")
    return str(found[0])


def assert_compiles_well(cli, kernel, version):
    report = json.loads(cli(f"compile {KERNELS[kernel]} --json", FLASHGEN_NVRTC=nvrtc(version)))
    assert report["registers"] > 0
    assert not report["serialized"]
    assert report["spill_bytes"] == 0


@pytest.mark.parametrize(("version", "kernel"), EVERY_PAIR if WHOLE_SWEEPS else SAMPLE)
def test_no_kernel_spills_or_serialises(cli, version, kernel):
    assert_compiles_well(cli, kernel, version)


@pytest.mark.parametrize("kernel", ["sm_90a-forward", "sm_80-forward"])
def test_the_first_version_with_the_newer_options(cli, kernel):
    assert_compiles_well(cli, kernel, "12.9")


@pytest.mark.parametrize(
    ("version", "arch", "target"),
    [("12.8", "sm_103", "sm_100"), ("12.8", "sm_121", "sm_120"), ("12.9", "sm_103", "sm_103")],
)
def test_an_unknown_gpu_gets_cubins_that_it_runs(cli, version, arch, target):
    problem, settings = f"--arch {arch} --d 8 --pass merge", {"FLASHGEN_NVRTC": nvrtc(version)}
    assert f".target {target}\n" in cli(f"emit --ptx {problem}", **settings)
    assert json.loads(cli(f"compile {problem} --json", **settings))["arch"] == arch


def test_an_unknown_major_version_is_refused(cli):
    refusal = cli("compile --arch sm_120 --d 8", 1, FLASHGEN_NVRTC=nvrtc("12.4"))
    assert "does not know sm_120" in refusal


def test_without_its_builtins_the_log_comes_back_and_nothing_is_cached(cli, tmp_path):
    alone = tmp_path / "libnvrtc.so.12"
    alone.symlink_to(nvrtc("12.9"))
    assert "libnvrtc-builtins" in cli("compile --d 8", 1, FLASHGEN_NVRTC=str(alone))
    assert "0 entries" in cli("cache list")
