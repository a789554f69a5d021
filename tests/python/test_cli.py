import json
import subprocess

import pytest
from conftest import BUILD

SMALL = "--d 16 --n 70 --batch 2 --heads 2"


def test_emit_prints_source_or_ptx(cli):
    flags = "--arch sm_90a --d 128 --dtype BF16 --causal --tile 128x128"
    assert "// forward-bf16-d128-causal, for sm_90a, tiling 128x128" in cli(f"emit {flags}")
    assert ".target sm_90a" in cli(f"emit {flags} --ptx")
    assert "fg_backward_keys" in cli("emit --pass backward --d 192 --dv 128 --packed")


def test_compile_goes_through_the_cache(cli):
    cold, warm = (json.loads(cli("compile --d 64 --json")) for _ in range(2))
    assert (cold["cached"], warm["cached"]) == (False, True)
    assert warm["registers"] == cold["registers"] > 0
    assert warm["spill_bytes"] == 0
    assert warm["seconds"] > 0

    assert json.loads(cli("cache list --json"))["spec"] == "forward-bf16-d64"
    assert "1 entries" in cli("cache")
    assert "removed 1 files" in cli("cache clear")
    assert "0 entries" in cli("cache list")


@pytest.mark.parametrize("flags", ["--top-left --nk 90 --scale 0", "--pass backward --packed"])
def test_check_and_bench_run_kernels(cli, flags):
    check = json.loads(cli(f"check {SMALL} {flags} --json", twins=True))
    assert check["passed"]
    assert 0 < check["relative_l2"] < 4e-3
    assert "TFLOP/s" in cli(f"bench {SMALL} {flags}", twins=True)


def test_a_value_of_zero_is_not_replaced_by_a_made_up_one(cli):
    def error(flags):
        return json.loads(cli(f"check {SMALL} {flags} --json", twins=True))["relative_l2"]

    # A query that sees one key copies its value, so only the LSE is rounded.
    assert error("--window 0") == error("--window 0,0") < 1e-6 < error("--features window")
    tile = "--tile 192x128,hope=0,split=2"  # dropout's default is not plain attention's
    assert error(f"{tile} --dropout 0") == error(tile) != error(f"{tile} --features dropout")
    assert "softcap is 0" in cli(f"check {SMALL} --softcap 0", 2, twins=True)


def test_check_fails_on_a_wrong_kernel(cli, tmp_path):
    source = (BUILD.parent / "templates/common/softmax.cuh").read_text()
    (tmp_path / "common").mkdir()
    (tmp_path / "common/softmax.cuh").write_text(source.replace("fast_reciprocal(total)", "1"))
    assert "FAILED" in cli(f"check {SMALL}", 1, twins=True, FLASHGEN_TEMPLATE_DIR=str(tmp_path))


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("", 2, "Usage"),
        ("compiel", 2, "no command 'compiel'"),
        ("emit --casual", 2, "--casual: unknown option"),
        ("emit --json", 2, "--json: unknown option"),
        ("emit extra", 2, "unexpected argument 'extra'"),
        ("emit --d", 2, "missing argument"),
        ("emit --d 12x", 2, "--d is '12x'"),
        ("emit --d 99999999999", 2, "--d is '99999999999'"),
        ("emit --dtype int8", 2, "allowed: bf16, fp16"),
        ("emit --dtype fp32", 1, "dtype is fp32"),
        ("emit --dtype float32", 1, "dtype is fp32"),
        ("emit --d 100", 1, "head_dim is 100"),
        ("emit --tile 100x100", 2, "m is 100"),
        ("emit --arch sm_70", 1, "arch is 'sm_70'"),
        ("check --heads 7 --kv-heads 2", 2, "must divide heads"),
        ("cache purge", 2, "allowed: list, clear, dir"),
    ],
)
def test_mistakes_are_named(cli, line, status, words):
    assert words in cli(line, status)


def test_settings_are_not_guessed_at(cli):
    assert "allowed: 0, 1" in cli("emit", 2, FLASHGEN_PACKS_ONLY="false")
    assert "fg_forward" in cli("emit", FLASHGEN_PACKS_ONLY="0")
    assert "'missing', which is no folder" in cli("emit", 1, FLASHGEN_TEMPLATE_DIR="missing")


def test_doctor_says_how_to_get_what_is_missing(cli):
    assert json.loads(cli("doctor --json", twins=True))["can_run"]
    report = cli("doctor", FLASHGEN_DRIVER="/missing")
    assert "driver 525 or later" in report
    assert "compiled, but not run" in report
    assert "FLASHGEN_NVRTC" in cli("doctor", 1, FLASHGEN_NVRTC="/missing")
    assert "no CUDA driver" in cli("check", 1, FLASHGEN_DRIVER="/missing")


def test_the_compiler_is_part_of_the_key_and_must_suit_the_driver(cli):
    for version, cached in (("13000", False), ("13000", True), ("13010", False)):
        report = cli(f"compile {SMALL} --json", twins=True, TWIN_NVRTC_VERSION=version)
        assert json.loads(report)["cached"] == cached
    assert "passed" in cli(f"check {SMALL}", twins=True, TWIN_NVRTC_VERSION="13010")
    refusal = cli(f"check {SMALL}", 1, twins=True, TWIN_DRIVER_VERSION="12040")
    assert "NVRTC 13.0, but the driver supports CUDA 12.4" in refusal


def test_the_library_links_neither_cuda_nor_lua():
    needed = subprocess.check_output(["readelf", "-d", BUILD / "libflashgen.so"], text=True)
    assert "libjansson" in needed
    assert not any(name in needed for name in ("libcuda", "libnvrtc", "liblua", "libtwin"))
