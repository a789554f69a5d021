"""The older NVRTC, from the wheel that ./dev installs. The other tests use the machine's own."""

import json
import os
from pathlib import Path

import pytest
from conftest import BUILD

INSTALLED = BUILD.parent / ".deps/nvrtc12/nvidia/cuda_nvrtc/lib/libnvrtc.so.12"
NVRTC = Path(os.environ.get("FLASHGEN_TEST_NVRTC12", INSTALLED))

pytestmark = pytest.mark.skipif(not NVRTC.exists(), reason="needs NVRTC 12; run ./dev test")


@pytest.mark.parametrize(
    "flags",
    [
        "--arch sm_90a --d 128 --causal",
        "--arch sm_90a --d 64 --pass backward --features softcap",
        "--arch sm_90a --d 128 --pass decode",
        "--arch sm_80 --d 64 --causal",
    ],
)
def test_it_compiles_each_family_without_headers(cli, flags):
    report = json.loads(cli(f"compile {flags} --json", FLASHGEN_NVRTC=str(NVRTC)))
    assert report["registers"] > 0
    assert not report["serialized"]


def test_without_its_builtins_the_log_comes_back_and_nothing_is_cached(cli, tmp_path):
    alone = tmp_path / NVRTC.name
    alone.symlink_to(NVRTC.resolve())
    assert "libnvrtc-builtins" in cli("compile --d 8", 1, FLASHGEN_NVRTC=str(alone))
    assert "0 entries" in cli("cache list")
