import json
import os
import subprocess

import pytest
from conftest import BUILD

SMALL = "--d 16 --n 70 --batch 2 --heads 2"


def test_emit_prints_source_or_ptx(cli):
    flags = "--arch sm_90a --d 128 --dtype BF16 --causal --tile 128x128"
    assert "// forward-bf16-d128-causal, for sm_90a, tiling 128x128" in cli(f"emit {flags}")
    assert ".target sm_90a" in cli(f"emit {flags} --ptx")
    assert "\nlaunch fg_forward blocks=" in cli(f"emit {flags} --launches")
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
    check = json.loads(cli(f"check {SMALL} {flags} --json", emulator=True))
    assert check["passed"]
    assert 0 < check["relative_l2"] < 4e-3
    assert "TFLOP/s" in cli(f"bench {SMALL} {flags}", emulator=True)


def test_a_value_of_zero_is_not_replaced_by_a_synthetic_one(cli):
    def error(flags):
        return json.loads(cli(f"check {SMALL} {flags} --json", emulator=True))["relative_l2"]

    # A query that sees one key copies its value, so only the LSE is rounded.
    assert error("--window 0") == error("--window 0,0") < 1e-6 < error("--features window")
    tile = "--tile 192x128,hope=0,split=2"  # dropout's default is not plain attention's
    assert error(f"{tile} --dropout 0") == error(tile) != error(f"{tile} --features dropout")
    assert "softcap is 0" in cli(f"check {SMALL} --softcap 0", 2, emulator=True)


def test_check_fails_on_a_wrong_kernel(cli, tmp_path):
    source = (BUILD.parent / "templates/softmax/softmax.cuh").read_text()
    (tmp_path / "softmax").mkdir()
    (tmp_path / "softmax/softmax.cuh").write_text(source.replace("fast_reciprocal(total)", "1"))
    assert "FAILED" in cli(f"check {SMALL}", 1, emulator=True, FLASHGEN_TEMPLATE_DIR=str(tmp_path))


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
    report = cli("doctor", FLASHGEN_DRIVER="/missing")
    assert "driver 525 or later" in report
    assert "compiled, but not run" in report
    cli("doctor --require-gpu", 1, FLASHGEN_DRIVER="/missing")
    assert "FLASHGEN_NVRTC" in cli("doctor", 1, FLASHGEN_NVRTC="/missing")
    assert "no CUDA driver" in cli("check", 1, FLASHGEN_DRIVER="/missing")


def test_doctor_runs_a_kernel_and_leaves_no_trace(cli, tmp_path):
    report = json.loads(
        cli("doctor --require-gpu --json", emulator=True, FLASHGEN_USAGE_LOG="u.lua")
    )
    assert all(report[key] for key in ("can_run", "can_tune", "healthy"))
    assert [path.name for path in tmp_path.rglob("*")] == ["cache"]
    old = json.loads(cli("doctor --json", 1, emulator=True, EMULATOR_DRIVER_VERSION="12040"))
    assert (old["can_compile"], old["can_run"]) == (True, False)
    assert "the driver supports CUDA 12.4" in old["launch"]["detail"]


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"FLASHGEN_WORKER": "/missing"}, "worker   FAILED: cannot start /missing"),
        ({"FLASHGEN_WORKER": "true"}, "it ended without an answer"),
        ({"FLASHGEN_CACHE_DIR": "file/below"}, "cache    FAILED: cannot write in"),
        ({"FLASHGEN_TEMPLATE_DIR": "."}, "compile  FAILED"),
    ],
)
def test_doctor_fails_where_the_work_would(cli, tmp_path, settings, words):
    (tmp_path / "file").touch()
    if "FLASHGEN_TEMPLATE_DIR" in settings:
        (tmp_path / "sm90").mkdir()
        (tmp_path / "sm90/forward.cu").write_text("nonsense")
    assert words in cli("doctor", 1, FLASHGEN_DRIVER="/missing", **settings)


def test_compile_check_and_bench_take_lists_and_manifests(cli, tmp_path):
    def run(line, key):
        return [json.loads(x)[key] for x in cli(f"{line} --json", emulator=True).splitlines()]

    (tmp_path / "m.lua").write_text(
        "kernels { arch = 'sm_80', d = 16, batch = 1, heads = 1, n = { 20, 40, 20 } }"
    )
    assert run("compile --arch sm_90a m.lua", "cached") == [False, True]
    assert run("check --arch sm_90a m.lua", "passed") == [True, True]
    assert run("bench --d 16 --batch 1 --heads 1 --n 20,40", "n") == [20, 40]
    assert "2 of 2 problems failed" in cli("check m.lua", 1, emulator=True)


def test_the_cache_lists_what_was_used_last_first(cli, tmp_path):
    cli("compile --d 8,16 --n 64", emulator=True)
    entries = [json.loads(line) for line in cli("cache list --json").splitlines()]
    os.utime(tmp_path / "cache" / entries[0]["file"], (0, 86400))
    header, new, old, _ = cli("cache list", TZ="UTC").splitlines()
    assert "last used" in header
    assert entries[1]["spec"] in new
    assert "1970-01-02 00:00" in old


def test_clearing_keeps_the_records_unless_told(cli, tmp_path):
    cli("records pin --d 8", emulator=True)
    assert "kept the tuning records" in cli("cache clear")
    assert "forward-bf16-d8" in cli("records")
    assert "removed 1 files" in cli("cache clear --records")
    assert cli("records") == ""


def test_help_takes_a_command(cli):
    assert cli("help tune") == cli("tune --help")
    assert "no command 'tuna'" in cli("help tuna", 2)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("c", "compile check cache completion"),
        ("records ''", "list export import pin remove"),
        ("tune --exh", "--exhaustive"),
        ("emit --exh", ""),
        ("pack --dtype ''", "bf16 fp16"),
        ("inspect ''", ""),
    ],
)
def test_the_shell_completes(cli, typed, offered):
    script = cli("completion") + f"COMP_WORDS=(flashgen {typed}); "
    script += 'COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _flashgen; echo "${COMPREPLY[@]}"'
    assert subprocess.check_output(["bash", "-c", script], text=True).strip() == offered


def test_no_control_character_reaches_the_terminal(cli, tmp_path):
    (tmp_path / "v.lua").write_text("function mask(b, h, q, k) error('\\27[2J\\r\\u{9B}') end")
    outputs = [cli("emit --variant v.lua", 2), cli("emit --dtype \x1b[2J", 2)]
    outputs.append(cli("inspect \x1b[2J", 1))
    cli("records pin --d 8", emulator=True)
    record = json.loads(cli("records")) | {"shape": "\x1b[2J"}
    for status, change in (0, {}), (2, {"\x1b[2J": 1}), (2, {"tiling": "\x1b[2J"}):
        (tmp_path / "r.jsonl").write_text(json.dumps(record | change))
        output = cli("records import r.jsonl", status)
        outputs += [output] if status else [cli("tune --d 8", emulator=True), cli("records list")]
    for output in outputs:
        assert r"\u{1B}[2J" in output
        assert output.replace("\n", "").isprintable()


def test_the_compiler_is_part_of_the_key_and_must_suit_the_driver(cli):
    for version, cached in (("13000", False), ("13000", True), ("13010", False)):
        report = cli(f"compile {SMALL} --json", emulator=True, EMULATOR_NVRTC_VERSION=version)
        assert json.loads(report)["cached"] == cached
    assert "passed" in cli(f"check {SMALL}", emulator=True, EMULATOR_NVRTC_VERSION="13010")
    refusal = cli(f"check {SMALL}", 1, emulator=True, EMULATOR_DRIVER_VERSION="12040")
    assert "NVRTC 13.0, but the driver supports CUDA 12.4" in refusal


def test_the_library_links_neither_cuda_nor_lua():
    needed = subprocess.check_output(["readelf", "-d", BUILD / "libflashgen.so"], text=True)
    assert "libjansson" in needed
    assert not any(name in needed for name in ("libcuda", "libnvrtc", "liblua", "emulator"))
