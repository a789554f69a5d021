import json
import subprocess

import pytest
from conftest import BUILD

FULL, RUNTIME = BUILD / "tests/train_on_flashgen", BUILD / "tests/train_on_flashgen-rt"
TRAINING = "--d 64 --causal --deterministic --n 300"


def specs(cli, pack):
    return [json.loads(line)["spec"] for line in cli(f"inspect {pack} --json").splitlines()]


def results(output):
    return [line for line in output.splitlines() if line.startswith(("tiling", "results"))]


def test_a_recorded_program_runs_from_its_pack_with_the_same_bits(cli):
    compiled = cli("", twins=True, program=FULL, FLASHGEN_USAGE_LOG="used.lua")
    assert "packed 2 kernels" in cli("pack -o app.fgpack used.lua", twins=True)
    packed = cli("app.fgpack", twins=True, program=RUNTIME, FLASHGEN_NVRTC="/missing")
    assert results(packed) == results(compiled)
    assert "nvrtc 0, lua 0" in packed
    # The full library tries packs first, and so needs no compiler either.
    settings = {"FLASHGEN_PACKS": ":app.fgpack", "FLASHGEN_NVRTC": "/missing"}
    assert results(cli("", twins=True, program=FULL, **settings)) == results(compiled)


@pytest.mark.parametrize(
    ("program", "settings"), [(RUNTIME, {}), (FULL, {"FLASHGEN_PACKS_ONLY": "1"})]
)
def test_a_miss_names_a_command_that_mends_it(cli, program, settings):
    cli(f"pack -o forward.fgpack {TRAINING}", twins=True)
    miss = cli("forward.fgpack", 1, twins=True, program=program, **settings)
    assert "no pack has backward-bf16-d64-causal-deterministic for sm_90a" in miss
    cli(miss.split("`")[1].removeprefix("flashgen "), twins=True)
    cli("forward.fgpack", twins=True, program=program, FLASHGEN_PACKS="FILE", **settings)


def test_tuned_choices_are_baked_in(cli):
    cli(f"records pin {TRAINING} --tile 64x48", twins=True)
    cli("pack -o app.fgpack --d 64 --causal --deterministic --pass forward,backward", twins=True)
    assert "tiling 64x48," in cli("app.fgpack", twins=True, program=RUNTIME)
    cli("pack -o other.fgpack --d 64 --causal --gpu 'Another GPU'", twins=True)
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


def test_a_failure_leaves_the_old_pack_alone(cli, tmp_path):
    (tmp_path / "old.fgpack").write_text("precious")
    assert "head_dim is 100" in cli("pack -o old.fgpack --d 64,100", 1)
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
    ],
)
def test_manifests_read_the_same_however_they_were_saved(cli, tmp_path, text):
    (tmp_path / "list.lua").write_bytes(text.encode())
    cli("pack -o out.fgpack list.lua")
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
