import functools
import json
import subprocess

import pytest
from conftest import BUILD

FULL, RUNTIME = BUILD / "tests/train_on_flashgen", BUILD / "tests/train_on_flashgen-rt"
STORED = BUILD.parent / "tests/fixtures/v1.fgpack"
TRAINING = "--d 64 --causal --deterministic --n 300 --batch 1 --heads 2"


def specs(cli, pack):
    return [json.loads(line)["spec"] for line in cli(f"inspect {pack} --json").splitlines()]


def results(output):
    return [line for line in output.splitlines() if line.startswith(("tiling", "results"))]


def test_a_recorded_program_runs_from_its_pack_with_the_same_bits(cli):
    compiled = cli("", emulator=True, program=FULL, FLASHGEN_USAGE_LOG="used.lua")
    assert "packed 2 kernels" in cli("pack -o app.fgpack used.lua", emulator=True)
    packed = cli("app.fgpack", emulator=True, program=RUNTIME, FLASHGEN_NVRTC="/missing")
    assert results(packed) == results(compiled)
    assert "nvrtc 0, lua 0" in packed
    # The full library tries packs first, and so needs no compiler either.
    settings = {"FLASHGEN_PACKS": ":app.fgpack", "FLASHGEN_NVRTC": "/missing"}
    assert results(cli("", emulator=True, program=FULL, **settings)) == results(compiled)


@pytest.mark.parametrize(
    ("program", "settings"), [(RUNTIME, {}), (FULL, {"FLASHGEN_PACKS_ONLY": "1"})]
)
def test_a_miss_names_a_command_that_mends_it(cli, program, settings):
    cli(f"pack -o forward.fgpack {TRAINING}", emulator=True)
    miss = cli("forward.fgpack", 1, emulator=True, program=program, **settings)
    assert "no pack has backward-bf16-d64-causal-deterministic for sm_90a" in miss
    cli(miss.split("`")[1].removeprefix("flashgen "), emulator=True)
    cli("forward.fgpack", emulator=True, program=program, FLASHGEN_PACKS="FILE", **settings)


def test_a_stored_pack_of_format_3_opens_and_keeps_its_cubins_apart(cli, tmp_path):
    stored = STORED.with_name("v3.fgpack")
    line = "compile --arch sm_90a --d 64 --causal --json"
    found = json.loads(cli(line, FLASHGEN_PACKS=str(stored), FLASHGEN_PACKS_ONLY="1"))
    assert (found["tiling"][:7], found["cubin_bytes"]) == ("256x64,", 76288)
    cli(f"pack -o again.fgpack {stored} {stored}")
    assert b'"starts":[0,13232]' in (tmp_path / "again.fgpack").read_bytes()


def test_tuned_choices_are_baked_in(cli):
    cli(f"records pin {TRAINING} --tile 64x48", emulator=True)
    cli("pack -o app.fgpack --d 64 --causal --deterministic --pass forward,backward", emulator=True)
    assert "tiling 64x48," in cli("app.fgpack", emulator=True, program=RUNTIME)
    cli("pack -o other.fgpack --d 64 --causal --gpu 'Another GPU'", emulator=True)
    assert "64x48" not in cli("inspect other.fgpack")


def test_packs_are_reproducible_and_can_be_linked_in(cli, tmp_path):
    flags = "--d 8,16 --dtype fp16,BF16 --n 64"
    cli(f"pack -o first.fgpack {flags}")
    cli("cache clear")
    cli(f"pack -o pack.c --c-symbol kernels {flags}")
    assert specs(cli, "first.fgpack") == [
        f"forward-{t}-d{d}" for t in ("fp16", "bf16") for d in (8, 16)
    ]
    main = '#include <stdio.h>\n#include "pack.c"\n'
    main += "int main(void) { fwrite(kernels, kernels_size, 1, stdout); }"
    subprocess.run(["cc", "-I.", "-xc", "-"], input=main, text=True, cwd=tmp_path, check=True)
    assert subprocess.check_output([tmp_path / "a.out"]) == (tmp_path / "first.fgpack").read_bytes()


def kernels(cli, pack):
    return [json.loads(line) for line in cli(f"inspect {pack} --json").splitlines()]


def test_inspect_shows_what_decides_deployment(cli, tmp_path):
    (tmp_path / "half.lua").write_text("function score(s, b, h, q, k) return s / 2 end")
    cli(f"pack -o a.fgpack --d 8 --n 64 --variant {tmp_path}/half.lua")
    (kernel,) = kernels(cli, "a.fgpack")
    nvrtc = json.loads(cli("doctor --json"))["nvrtc"]["detail"].split()[1]
    major, minor = map(int, nvrtc.split("."))
    assert kernel["compiler_version"] == 1000 * major + 10 * minor
    assert kernel["least_driver_version"] == 1000 * major
    assert (kernel["tuned"], kernel["fallback"]) == (False, True)
    assert (kernel["buckets"], kernel["variant_name"]) == ([[64, 64, 1048576, 1]], "half.lua")
    both = cli(f"inspect a.fgpack {STORED}")
    assert f"untuned; NVRTC {nvrtc}, so a driver for CUDA {major} or later; variant half" in both
    assert both.count("all verified") == 2
    assert {kernel["tuned"] for kernel in kernels(cli, STORED)} == {None}


def test_packs_merge_and_each_shape_keeps_its_tiling(cli, tmp_path):
    cli = functools.partial(cli, emulator=True)
    for name, n in ("short", 64), ("long", 4096):
        cli(f"pack -o {name}.fgpack --d 8 --n {n} --arch sm_90a")
    cli(f"pack -o short.fgpack short.fgpack long.fgpack long.fgpack {STORED}")
    assert specs(cli, "short.fgpack") == 2 * ["forward-bf16-d8"] + specs(cli, STORED)
    both = "compile --d 8 --n 64,4096 --arch sm_90a --json"
    packed = {"FLASHGEN_PACKS": "short.fgpack", "FLASHGEN_PACKS_ONLY": "1"}
    runs = [cli(both, **how).splitlines() for how in ({}, packed)]
    compiled, served = ([json.loads(line)["tiling"] for line in run] for run in runs)
    assert compiled == served
    assert len(set(served)) == 2

    # Of a pack for every shape and one for a single shape, the earlier has its way.
    cli("pack -o every.fgpack --d 8 --arch sm_90a")
    cli("records pin --d 8 --n 4096 --tile 64x48")
    cli("pack -o pinned.fgpack --d 8 --n 4096 --arch sm_90a")
    for order, tile in (("every", "pinned"), served[1]), (("pinned", "every"), "64x48"):
        cli("pack -o short.fgpack {}.fgpack {}.fgpack".format(*order))
        lines = cli(both, **packed).splitlines()
        short, long = (json.loads(line)["tiling"] for line in lines)
        assert short == served[0]
        assert long.startswith(tile)

    (tmp_path / "m.lua").write_text("kernels {}")
    assert "not both" in cli("pack -o x.fgpack long.fgpack m.lua", 2)
    assert "it is a pack, not a manifest" in cli("compile long.fgpack", 2)


def test_arch_aims_a_manifest_at_other_gpus(cli, tmp_path):
    cli = functools.partial(cli, emulator=True)
    (tmp_path / "half.lua").write_text("function score(s, b, h, q, k) return s / 2 end")
    line = "check --d 8 --n 64 --batch 1 --heads 1 --variant half.lua"
    cli(line, FLASHGEN_USAGE_LOG="used.lua")
    cli("pack -o fleet.fgpack --arch sm_90a,sm_89 used.lua")
    found = [(kernel["arch"], kernel["variant_name"]) for kernel in kernels(cli, "fleet.fgpack")]
    assert found == [("sm_90a", "half.lua"), ("sm_89", "half.lua")]
    assert "only --arch and --tile go with them" in cli("pack -o x.fgpack --d 8 used.lua", 2)


@pytest.mark.parametrize(
    "name", ["int", "class", "uint64_t", "SIZE_MAX", "__x", "main", "1a", "a-b"]
)
def test_a_symbol_that_would_not_compile_is_refused(cli, name):
    assert "--c-symbol" in cli(f"pack -o pack.c --c-symbol {name}", 2)


def test_a_failure_leaves_the_old_pack_alone(cli, tmp_path):
    (tmp_path / "old.fgpack").write_text("precious")
    assert "head_dim is 100" in cli("pack -o old.fgpack --d 64,100", 1, emulator=True)
    assert "--d is ''" in cli("pack -o old.fgpack --d 64,", 2)
    assert "not a flashgen pack" in cli("inspect old.fgpack", 1)
    assert "FLASHGEN_PACKS: old.fgpack" in cli("compile", 1, FLASHGEN_PACKS="old.fgpack")
    assert (tmp_path / "old.fgpack").read_text() == "precious"


MANIFEST = (
    'for _, d in ipairs { 8, 16 } do\n  kernels { d = d, dtype = "bf16",\n    n = 64 }\nend\n'
)


@pytest.mark.parametrize(
    "text",
    [
        MANIFEST,
        "\ufeff" + MANIFEST.replace("\n", "\r\n\r\n"),
        MANIFEST.replace('dtype = "bf16"', 'DType = "BF16"'),
        f"\ufeff-- “joined”, d = 1, d = 2\n\ufeff{MANIFEST}\ufeff{MANIFEST}",
        MANIFEST.replace("n = 64", "n = 64, --[=[ n = ]] ]=] variant_name = '{“, n = \\''"),
        MANIFEST.replace("n = 64", "n = 64, arch = ' sm_90 '"),
    ],
)
def test_manifests_read_the_same_however_they_were_saved(cli, tmp_path, text):
    (tmp_path / "list.lua").write_bytes(text.encode())
    cli("pack -o out.fgpack list.lua", emulator=True)
    assert specs(cli, "out.fgpack") == ["forward-bf16-d8", "forward-bf16-d16"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (MANIFEST.replace("n = 64", "lenght = 64"), "list.lua:3: there is no key 'lenght'"),
        ("\nkernels { d = 6.5 }", "list.lua:2: d is '6.5'"),
        ("kernels { dtype = bf16 }", "list.lua:1: undefined name 'bf16'"),
        ("kernels { d = {} }", "d lists no values"),
        ("\n\nkernels { tile = '1x1' }", "list.lua:3: tiling is '1x1'"),
        ("kernels { d = 64", "list.lua:1: '}' expected"),
        ("os.exit()", "undefined name 'os'"),
        ("while true do end", "runs for too long"),
        ("kernels { d = 8 }\nkernels = { d = 16 }", "list.lua:2: kernels is called, not assigned"),
        ("kernels({ d = 8 }, { d = 16 })", "list.lua:1: kernels takes one table"),
        ("kernels { d = 8 } return { d = 16 }", "what it returns would be ignored"),
        ("kernels { d = { 8, nil, 16 } }", "the list for d has a gap"),
        ("kernels { d = { 8, n = 16 } }", "the list for d has a gap or a named value"),
        ("kernels { variant = 'mine.lua' }", "the Lua text itself, not a path"),
        ("-- nothing", "lists no kernels"),
        ("kernels { d = 128,\n d = 64 }", "list.lua:2: d is given twice"),
        ("kernels { n = { 1, 2 }; --[[ ]] ['n'] = 3 }", "list.lua:1: n is given twice"),
        ("kernels { d = 128, D = 64 }", "list.lua:1: d is given twice"),
        ("\rkernels { arch = “sm_80” }", "list.lua:2: there is a curly quote (U+201C)"),
        ("kernels {\u00a0d = 8 }", "list.lua:1: there is a no-break space (U+00A0)"),
        ("kernels { d = 8 }\ufeffkernels {}", "a byte order mark (U+FEFF)"),
        ("\x1b[31mkernels {}", "a terminal's escape code (U+001B)"),
        ("kernels { arch = 'sm_80\u00a0' }", r"arch is 'sm_80\u{A0}'"),
        (r"kernels { dtype = '\27[2Jx\ny' }", r"dtype is '\u{1B}[2Jx\u{A}y'"),
    ],
)
def test_mistakes_in_manifests_are_named(cli, tmp_path, text, words):
    (tmp_path / "list.lua").write_text(text)
    assert words in cli("pack -o out.fgpack list.lua", 2)


def test_both_libraries_export_the_same_functions():
    def exports(name):
        table = subprocess.check_output(["nm", "-D", "--defined-only", BUILD / name], text=True)
        return sorted(line.split()[-1] for line in table.splitlines())

    assert exports("libflashgen.so") == exports("libflashgen-rt.so")
    assert all(name.startswith("fg_") for name in exports("libflashgen.so"))
